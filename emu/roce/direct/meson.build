direct_path_sources = files('lending.cpp', 'pairing.cpp', 'peer.cpp', 'transfer.cpp')
