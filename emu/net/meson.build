net_sources = files(
  'change_monitor.cpp', 'netlink.cpp', 'network.cpp',
)
