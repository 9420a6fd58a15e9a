unit_tests += files(
  'card_test.cpp',
)
