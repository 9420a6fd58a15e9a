wire_data_path_sources = files(
  'builder.cpp', 'icrc.cpp', 'ipv4_id.cpp', 'offloads.cpp', 'packet.cpp', 'segments.cpp',
)
wire_sources = files(
  'neighbours.cpp',
)
