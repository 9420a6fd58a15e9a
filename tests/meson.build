gtest = dependency('gtest', include_type: 'system')

stepped = declare_dependency(
  link_with: static_library('stepped', 'support/program.cpp', 'support/stepped_cores.cpp', dependencies: [harness, dpdk],
                            override_options: 'optimization=1'),
  dependencies: [harness, dpdk],
)

rig = declare_dependency(
  link_with: static_library('rig', 'support/rig.cpp', dependencies: [harness, gtest], override_options: unoptimised),
  dependencies: [harness, gtest],
)

subdir('unit')

executable(
  'unit-tests',
  unit_tests,
  cpp_args: '-DPVROCE_CAPTURES="@0@"'.format(meson.current_source_dir() / 'data/captures'),
  dependencies: [rig, stepped],
  override_options: unoptimised + ['unity_size=10'],
)

executable(
  'backend-tests',
  'unit/main.cpp', 'backend/card_test.cpp', 'backend/conformance_test.cpp', 'backend/rping_test.cpp', 'backend/live_guest.cpp',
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
