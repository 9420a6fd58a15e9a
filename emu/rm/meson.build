rm_data_path_sources = files(
  'ring_scan.cpp',
)
rm_sources = files(
  'context.cpp', 'context_qps.cpp', 'gid_claims.cpp', 'qp_state.cpp',
)
