memory_sources = files('page_mover.cpp', 'process_maps.cpp', 'shared_pages.cpp')
