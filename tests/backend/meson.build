backend_tests = files(
  'card_test.cpp', 'conformance_test.cpp', 'live_guest.cpp', 'rping_test.cpp', 'uplink_test.cpp',
)
