queue_sources = files(
  'key_table.cpp', 'publisher.cpp',
)
