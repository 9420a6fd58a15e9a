direct_library_sources = files('completion_queue.cpp', 'host.cpp', 'peer_memory.cpp', 'receiver.cpp', 'sender.cpp')
