requester_sources = files('complete.cpp', 'recovery.cpp', 'segment.cpp')
