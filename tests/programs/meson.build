# The C programs are compiled by the tests that run them.
verbs_check_sources = files('verbs_check.cpp')
verbs_edges_sources = files('verbs_edges.cpp')
verbs_load_sources = files('verbs_load.cpp')
pair_load_sources = files('pair_load.cpp')
machine_limits_sources = files('machine_limits.cpp')
udp_floor_sources = files('udp_floor.cpp')
without_process_vm_sources = files('without_process_vm.cpp')
start_time_sources = files('start_time.cpp')
