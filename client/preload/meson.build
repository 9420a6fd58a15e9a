hook_sources = files('descriptors.cpp', 'exec.cpp', 'files.cpp', 'loader.cpp', 'mappings.cpp', 'tracer.cpp')
preload_sources = files(
  'device_files.cpp', 'imports.cpp', 'kernel.cpp', 'msan_calls.cpp', 'rdma_cm.cpp', 'rdma_tool.cpp', 'symbols.cpp',
)
