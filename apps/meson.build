executable(
  'pvroced',
  'pvroced/config.cpp', 'pvroced/main.cpp',
  dependencies: [daemon, dependency('tomlplusplus', include_type: 'system')],
  override_options: unoptimised,
  install: true,
)

executable(
  'pvroce',
  'pvroce/admin_client.cpp', 'pvroce/main.cpp', 'pvroce/on_demand.cpp', 'pvroce/qemu_args.cpp', 'pvroce/run.cpp',
  'pvroce/stat.cpp', 'pvroce/capture.cpp', 'pvroce/run_instruments.cpp', 'pvroce/vm.cpp',
  'pvroce/doctor.cpp', 'pvroce/prometheus.cpp', 'pvroce/self_test.cpp', 'pvroce/status_view.cpp',
  cpp_args: '-DPVROCE_LIBRARY_FROM_BIN="@0@"'.format(library_from_bin),
  # This part has to keep up with a poll core.
  link_with: [
    static_library('capture', 'pvroce/capture_writer.cpp', 'pvroce/pcapng.cpp', dependencies: base),
    # The macros of curses would clash with the rest of a unity file.
    static_library('screen', 'pvroce/screen.cpp', dependencies: [base, dependency('ncursesw')], override_options: unoptimised),
  ],
  dependencies: [base, fmt, threads, ibverbs],
  override_options: unoptimised,
  install: true,
)

executable(
  'pvroce-9p',
  'pvroce-9p/jail.cpp', 'pvroce-9p/listener.cpp', 'pvroce-9p/main.cpp', 'pvroce-9p/messages.cpp', 'pvroce-9p/mount.cpp',
  dependencies: [base, fmt, threads, ibverbs, rdmacm],
  override_options: unoptimised,
  install: true,
)

executable(
  'pvroce-bench',
  'pvroce-bench/main.cpp',
  link_with: static_library('bench', 'pvroce-bench/direct_writes.cpp', 'pvroce-bench/floor.cpp', 'pvroce-bench/incast.cpp',
                            dependencies: harness),
  dependencies: harness,
  override_options: unoptimised,
  install: true,
)
