unit_tests += files(
  'ring_test.cpp', 'version_test.cpp',
)
