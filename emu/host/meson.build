host_sources = files(
  'addresses.cpp', 'connection.cpp', 'event_pipe.cpp', 'mad_port.cpp', 'server.cpp',
  'network.cpp', 'session.cpp', 'shared_parts.cpp', 'sysfs.cpp',
  'cm_binding.cpp', 'cm_commands.cpp', 'cm_ids.cpp', 'cm_receiving.cpp', 'cm_sending.cpp',
)
