host_tests = files(
  'cm_test.cpp', 'events_test.cpp', 'flush_test.cpp', 'loader_test.cpp', 'map_test.cpp', 'memory_test.cpp',
  'posting_test.cpp', 'process_test.cpp', 'scenarios.cpp', 'transport_test.cpp', 'verbs_test.cpp', 'wire_scenarios.cpp',
)
