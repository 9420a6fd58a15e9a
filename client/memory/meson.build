memory_sources = files(
  'area_settings.cpp', 'buffer_pages.cpp', 'fork_snapshots.cpp', 'held_pages.cpp', 'ledger.cpp', 'moved_pages.cpp',
  'proc_reader.cpp', 'process_maps.cpp', 'process_status.cpp', 'shared_pages.cpp',
)
