unit_tests += files(
  'congestion_test.cpp', 'datagram_test.cpp', 'direct_keys_test.cpp', 'recovery_test.cpp', 'rules_test.cpp',
  'run_test.cpp', 'transfer_test.cpp',
)
