vfio_sources = files(
  'config_space.cpp', 'function.cpp', 'server.cpp',
)
