hook_sources = files('descriptors.cpp', 'files.cpp', 'loader.cpp')
preload_sources = files('rdma_cm.cpp')
