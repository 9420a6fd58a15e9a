host_unit_tests = files('connection_manager_test.cpp')
