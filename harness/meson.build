harness_sources = files(
  'guest_driver.cpp', 'virtual_core.cpp', 'virtual_network.cpp', 'workload.cpp',
)
harness = declare_dependency(link_with: static_library('harness', harness_sources, dependencies: emu), dependencies: daemon)
