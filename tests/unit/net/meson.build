unit_tests += files(
  'network_test.cpp',
)
