# These link nothing, so that they can go into other people's processes.
base_sources = files(
  'address.cpp', 'runtime_dir.cpp', 'unix_socket.cpp',
)
service_sources = files(
  'buffered_socket.cpp', 'event_loop.cpp', 'event_pipe.cpp', 'explain.cpp', 'line_writer.cpp', 'log.cpp',
  'socket_address.cpp',
)
