offload_sources = files(
  'address_handles.cpp', 'backend.cpp', 'card.cpp', 'card_qp.cpp', 'card_sender.cpp', 'card_watch.cpp', 'domain.cpp',
  'gsi_qp.cpp', 'mad_agent.cpp', 'mad_relay.cpp', 'managed_addresses.cpp', 'poller.cpp', 'providers.cpp',
  'queue_pair.cpp', 'queues.cpp', 'slow_path_thread.cpp',
)
