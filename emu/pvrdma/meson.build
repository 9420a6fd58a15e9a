pvrdma_sources = files(
  'capabilities.cpp', 'guest_device.cpp', 'guest_events.cpp', 'guest_session.cpp', 'verbs.cpp',
)
