executable(
  'pvroced',
  'config.cpp', 'main.cpp',
  dependencies: [daemon, dependency('tomlplusplus', include_type: 'system')],
  override_options: unoptimised,
  install: true,
)
