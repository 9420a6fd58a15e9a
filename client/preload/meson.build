hook_sources = files('descriptors.cpp', 'files.cpp', 'loader.cpp', 'mappings.cpp', 'tracer.cpp')
preload_sources = files('rdma_cm.cpp')
