responder_sources = files('responder.cpp', 'responses.cpp')
