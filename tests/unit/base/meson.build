unit_tests += files(
  'base_test.cpp', 'event_pipe_test.cpp', 'table_test.cpp',
)
