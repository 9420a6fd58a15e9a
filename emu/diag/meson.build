diag_data_path_sources = files(
  'fault_rule.cpp',
)
diag_sources = files(
  'fault_spec.cpp',
)
