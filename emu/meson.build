subdir('base')
subdir('host')
subdir('offload')

# The part of base that links nothing, so that it can go into other people's processes.
base_library = static_library(
  'base',
  'base/address.cpp', 'base/runtime_dir.cpp', 'base/unix_socket.cpp',
  include_directories: root,
  gnu_symbol_visibility: 'hidden',
)
base = declare_dependency(link_with: base_library, include_directories: root)

service_library = static_library(
  'service',
  service_sources,
  dependencies: [base, fmt, spdlog],
)

data_path_library = static_library(
  'data_path',
  'wire/builder.cpp', 'wire/icrc.cpp', 'wire/offloads.cpp', 'wire/packet.cpp',
  'mem/copier.cpp', 'mem/process_memory.cpp',
  'rm/key_table.cpp', 'rm/publisher.cpp', 'rm/ring_scan.cpp',
  'roce/adapter.cpp', 'roce/congestion.cpp', 'roce/diagnosis.cpp', 'roce/engine.cpp', 'roce/queue_pair.cpp', 'roce/rate_control.cpp',
  'roce/requester.cpp', 'roce/requester_receive.cpp', 'roce/requester_send.cpp', 'roce/requester_timers.cpp',
  'roce/responder_queue.cpp', 'roce/responder_receive.cpp', 'roce/responder_reply.cpp', 'roce/short_path.cpp',
  dependencies: [base, fmt, isal],
  cpp_args: '-fno-semantic-interposition',
  override_options: get_option('optimization') == '2' ? ['optimization=3'] : [],
)

device_library = static_library(
  'device',
  'wire/neighbours.cpp', 'mem/flat_view.cpp', 'mem/page_list.cpp', 'mem/ring_memory.cpp', 'mem/shared_ram.cpp',
  'rm/client.cpp', 'rm/client_qps.cpp', 'rm/gid_claims.cpp', 'rm/qp_state.cpp',
  'pvrdma/capabilities.cpp', 'pvrdma/guest_device.cpp', 'pvrdma/guest_events.cpp', 'pvrdma/guest_session.cpp',
  'pvrdma/verbs.cpp',
  dependencies: [base, fmt],
)

offload_library = static_library(
  'offload',
  offload_sources,
  dependencies: [base, fmt, ibverbs, ibumad, netlink],
)

vfio_library = static_library(
  'vfio',
  'vfio/config_space.cpp', 'vfio/function.cpp', 'vfio/server.cpp',
  dependencies: [base, fmt],
  override_options: 'optimization=1',
)

host_library = static_library(
  'host',
  host_sources,
  dependencies: [base, fmt, netlink],
  override_options: ['optimization=1', 'unity_size=9'],
)

emu = declare_dependency(
  link_with: [host_library, vfio_library, offload_library, device_library, data_path_library, service_library],
  dependencies: [base, fmt, isal, threads],
)
