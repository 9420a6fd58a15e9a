queue_sources = files(
  'key_table.cpp', 'completion_writer.cpp',
)
