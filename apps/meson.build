executable('pvroced', 'pvroced/main.cpp', dependencies: pmd, override_options: unoptimised, install: true)

executable(
  'pvroce',
  'pvroce/admin_client.cpp', 'pvroce/main.cpp', 'pvroce/on_demand.cpp', 'pvroce/qemu_args.cpp', 'pvroce/run.cpp',
  'pvroce/stat.cpp',
  cpp_args: '-DPVROCE_LIBRARY_FROM_BIN="@0@"'.format(library_from_bin),
  dependencies: [base, fmt],
  override_options: unoptimised,
  install: true,
)

# The tests drive the device with this too.
bench_library = static_library(
  'bench',
  'pvroce-bench/floor.cpp', 'pvroce-bench/guest_driver.cpp', 'pvroce-bench/workload.cpp',
  dependencies: emu,
)
bench = declare_dependency(link_with: bench_library, dependencies: pmd)

executable('pvroce-bench', 'pvroce-bench/main.cpp', dependencies: bench, override_options: unoptimised, install: true)
