unit_tests += files(
  'captures_test.cpp', 'icrc_test.cpp', 'segments_test.cpp',
)
