service_sources = files(
  'buffered_socket.cpp', 'event_loop.cpp', 'explain.cpp', 'log.cpp',
)
