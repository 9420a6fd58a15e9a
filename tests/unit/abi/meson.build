unit_tests += files(
  'ring_test.cpp',
)
