net_sources = files(
  'network.cpp',
)
