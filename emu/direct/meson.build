direct_data_path_sources = files('end.cpp')
direct_sources = files('exports.cpp', 'pair.cpp', 'peer_thread.cpp')
