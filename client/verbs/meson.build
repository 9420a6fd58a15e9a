verbs_sources = files(
  'address.cpp', 'builder.cpp', 'context.cpp', 'cq.cpp', 'device.cpp', 'events.cpp', 'fallback.cpp', 'memory.cpp',
  'pairs.cpp', 'post.cpp', 'qp.cpp', 'query.cpp', 'queue_memory.cpp', 'sanitized_calls.cpp', 'srq.cpp', 'unsupported.cpp',
)
