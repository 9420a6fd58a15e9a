bridge_sources = files(
  'bridge.cpp', 'qemu_netdev.cpp', 'tap.cpp', 'vlan_learner.cpp',
)
