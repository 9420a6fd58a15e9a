executable(
  'pvroce-bench',
  'main.cpp',
  link_with: static_library('bench', 'direct_writes.cpp', 'floor.cpp', 'simulated_link.cpp',
                            dependencies: harness),
  dependencies: harness,
  override_options: unoptimised,
  install: true,
)
