unit_tests += files(
  'fault_test.cpp',
)
