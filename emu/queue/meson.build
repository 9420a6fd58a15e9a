queue_sources = files(
  'key_table.cpp', 'executor.cpp',
)
