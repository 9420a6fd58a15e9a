verbs_sources = files(
  'address.cpp', 'builder.cpp', 'context.cpp', 'cq.cpp', 'device.cpp', 'events.cpp', 'memory.cpp', 'pairs.cpp', 'post.cpp',
  'qp.cpp', 'query.cpp', 'queue_memory.cpp', 'srq.cpp', 'unsupported.cpp',
)
