unit_tests += files(
  'connection_manager_test.cpp', 'port_space_test.cpp',
)
