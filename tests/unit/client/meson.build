unit_tests += files(
  'tables_test.cpp',
)
