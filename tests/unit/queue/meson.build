unit_tests += files(
  'keys_test.cpp', 'revocation_test.cpp',
)
