stepped = declare_dependency(
  link_with: static_library('stepped', 'program.cpp', 'stepped_cores.cpp', dependencies: [harness, dpdk, boost_context],
                            override_options: 'optimization=1'),
  dependencies: [harness, dpdk, boost_context],
)

rig = declare_dependency(
  link_with: static_library('rig', 'rig.cpp', dependencies: [harness, gtest], override_options: unoptimised),
  dependencies: [harness, gtest],
)
