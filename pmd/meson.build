data_plane_library = static_library(
  'data_plane',
  'data_plane.cpp', 'eal.cpp', 'idle_policy.cpp', 'poll_core.cpp', 'client_set.cpp',
  'forwarder.cpp', 'forwarder_backlog.cpp', 'forwarder_instruments.cpp', 'fault_rule.cpp',
  'port.cpp', 'port_traits.cpp', 'dpdk_port.cpp', 'netdev_port.cpp', 'packet_socket.cpp',
  dependencies: [emu, dpdk],
  cpp_args: '-fno-semantic-interposition',
)

daemon_library = static_library(
  'daemon',
  'admin_server.cpp', 'arena.cpp', 'bridge.cpp', 'daemon.cpp', 'qemu_netdev.cpp', 'statistics.cpp', 'tap.cpp',
  'served_device.cpp', 'vm.cpp', 'vm_set.cpp', 'vm_spec.cpp', 'admin_commands.cpp',
  'fault_spec.cpp', 'instrument_desk.cpp', 'link_monitor.cpp', 'vlan_learner.cpp',
  dependencies: [emu, tbb],
  override_options: 'optimization=1',
)

telemetry_library = static_library('telemetry', 'telemetry.cpp', dependencies: [emu, dpdk], override_options: unoptimised)

pmd = declare_dependency(link_with: [daemon_library, telemetry_library, data_plane_library], dependencies: emu)
