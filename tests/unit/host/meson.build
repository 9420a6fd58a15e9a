host_unit_tests = files('connection_manager_test.cpp', 'event_pipe_test.cpp')
