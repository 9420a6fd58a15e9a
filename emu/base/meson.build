service_sources = files(
  'buffered_socket.cpp', 'event_loop.cpp', 'explain.cpp', 'line_writer.cpp', 'log.cpp',
)
