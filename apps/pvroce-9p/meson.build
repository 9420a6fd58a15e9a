executable(
  'pvroce-9p',
  'jail.cpp', 'listener.cpp', 'main.cpp', 'messages.cpp', 'mount.cpp',
  dependencies: [base, fmt, threads, ibverbs, rdmacm],
  override_options: unoptimised,
  install: true,
)
