cm_sources = files(
  'binding.cpp', 'commands.cpp', 'ids.cpp', 'receiving.cpp', 'sending.cpp',
)
