roce_sources = files(
  'adapter.cpp', 'congestion.cpp', 'diagnosis.cpp', 'engine.cpp', 'queue_pair.cpp', 'rate_control.cpp',
  'requester.cpp', 'requester_receive.cpp', 'requester_send.cpp', 'requester_timers.cpp', 'responder_queue.cpp',
  'responder_receive.cpp', 'responder_reply.cpp', 'short_path.cpp',
)
