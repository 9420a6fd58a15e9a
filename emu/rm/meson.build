rm_data_path_sources = files(
  'qp.cpp', 'ring_scan.cpp',
)
rm_sources = files(
  'context.cpp', 'core_access.cpp', 'gid_claims.cpp', 'placement.cpp', 'qp_state.cpp', 'qp_verbs.cpp',
  'queue_verbs.cpp', 'region_verbs.cpp', 'resources.cpp',
)
