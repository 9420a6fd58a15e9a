subdir('port')

pmd_sources = files(
  'context_set.cpp', 'data_plane.cpp', 'eal.cpp', 'forwarder.cpp', 'forwarder_backlog.cpp',
  'forwarder_instruments.cpp', 'idle_policy.cpp', 'poll_core.cpp',
)

pmd = declare_dependency(
  link_with: static_library('data_plane', pmd_sources, port_sources, dependencies: [emu, dpdk],
                            cpp_args: '-fno-semantic-interposition'),
  dependencies: emu,
)
