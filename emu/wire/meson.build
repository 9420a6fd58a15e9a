wire_data_path_sources = files(
  'builder.cpp', 'icrc.cpp', 'offloads.cpp', 'packet.cpp',
)
wire_sources = files(
  'neighbours.cpp',
)
