gtest = dependency('gtest', include_type: 'system')

stepped = declare_dependency(
  link_with: static_library('stepped', 'support/program.cpp', 'support/stepped_cores.cpp', dependencies: [bench, dpdk],
                            override_options: 'optimization=1'),
  dependencies: [bench, dpdk],
)

rig = declare_dependency(
  link_with: static_library('rig', 'support/rig.cpp', dependencies: [bench, gtest], override_options: unoptimised),
  dependencies: [bench, gtest],
)

subdir('unit/host')

executable(
  'unit-tests',
  'unit/main.cpp',
  'unit/abi/ring_test.cpp',
  'unit/base/base_test.cpp',
  host_unit_tests,
  'unit/offload/card_test.cpp',
  'unit/pmd/cores_test.cpp', 'unit/pmd/fault_test.cpp', 'unit/pmd/idle_policy_test.cpp', 'unit/pmd/uplink_test.cpp',
  'unit/pmd/vlan_test.cpp', 'unit/pmd/vm_spec_test.cpp',
  'unit/pvrdma/commands_test.cpp', 'unit/pvrdma/life_cycle_test.cpp', 'unit/pvrdma/rings_test.cpp',
  'unit/rm/keys_test.cpp', 'unit/rm/qp_state_test.cpp', 'unit/rm/revocation_test.cpp',
  'unit/rm/ring_scan_test.cpp', 'unit/rm/table_test.cpp',
  'unit/roce/congestion_test.cpp', 'unit/roce/datagram_test.cpp', 'unit/roce/recovery_test.cpp',
  'unit/roce/rules_test.cpp', 'unit/roce/run_test.cpp', 'unit/roce/transfer_test.cpp',
  'unit/wire/captures_test.cpp', 'unit/wire/icrc_test.cpp',
  cpp_args: '-DPVROCE_CAPTURES="@0@"'.format(meson.current_source_dir() / 'data/captures'),
  dependencies: [rig, stepped],
  override_options: unoptimised + ['unity_size=10'],
)

executable(
  'backend-tests',
  'unit/main.cpp', 'backend/card_test.cpp', 'backend/conformance_test.cpp', 'backend/rping_test.cpp', 'backend/station.cpp',
  'backend/uplink_test.cpp',
  dependencies: rig,
  override_options: unoptimised,
)

executable(
  'simulator',
  'sim/main.cpp', 'sim/node.cpp', 'sim/script.cpp', 'sim/simulation.cpp', 'sim/stream.cpp',
  dependencies: stepped,
  override_options: 'optimization=1',
)

executable('verbs-check', 'programs/verbs_check.cpp', dependencies: ibverbs, include_directories: root, override_options: 'optimization=1')

executable('verbs-load', 'programs/verbs_load.cpp', dependencies: ibverbs, include_directories: root)

executable('mistakes', 'host/mistakes.cpp', dependencies: ibverbs, include_directories: root, override_options: unoptimised)

executable('verbs-edges', 'programs/verbs_edges.cpp', dependencies: ibverbs, include_directories: root, override_options: unoptimised)

subdir('fuzz')
subdir('plugins')

subdir('host')

# These use the preloaded library, so pytest runs them under `pvroce run`.
executable(
  'host-tests',
  host_tests,
  dependencies: [dependency('gtest_main', include_type: 'system'), rdmacm, ibverbs, threads],
  include_directories: root,
  build_rpath: '$ORIGIN/plugins',
  override_options: unoptimised,
)
