unit_tests += files(
  'line_writer_test.cpp', 'vlan_test.cpp', 'vm_spec_test.cpp',
)
