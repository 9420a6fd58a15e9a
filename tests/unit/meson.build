unit_tests = files(
  'abi/ring_test.cpp', 'base/base_test.cpp', 'base/event_pipe_test.cpp', 'base/table_test.cpp',
  'cm/connection_manager_test.cpp', 'cm/port_space_test.cpp', 'net/network_test.cpp', 'daemon/line_writer_test.cpp', 'daemon/vlan_test.cpp', 'daemon/vm_spec_test.cpp', 'diag/fault_test.cpp',
  'main.cpp', 'offload/card_test.cpp', 'pmd/cores_test.cpp', 'pmd/idle_policy_test.cpp', 'pmd/uplink_test.cpp',
  'pvrdma/commands_test.cpp', 'pvrdma/life_cycle_test.cpp', 'pvrdma/rings_test.cpp', 'queue/keys_test.cpp',
  'queue/revocation_test.cpp', 'rm/qp_state_test.cpp', 'rm/ring_scan_test.cpp', 'roce/congestion_test.cpp',
  'roce/datagram_test.cpp', 'roce/recovery_test.cpp', 'roce/rules_test.cpp', 'roce/run_test.cpp',
  'roce/transfer_test.cpp', 'wire/captures_test.cpp', 'wire/icrc_test.cpp',
)
