unit_tests += files(
  'qp_state_test.cpp', 'ring_scan_test.cpp',
)
