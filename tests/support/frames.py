"""Raw frames on an interface inside a namespace."""

import socket
import struct
import subprocess
import sys
import zlib

from scapy.layers.inet import IP
from scapy.layers.inet6 import IPv6

OPENER = """
import socket, sys
packets = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
packets.setsockopt(263, 23, 1)  # PACKET_IGNORE_OUTGOING
packets.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
packets.bind((sys.argv[1], int(sys.argv[2])))
socket.send_fds(socket.socket(fileno=0), [b"x"], [packets.fileno()])
"""
EVERY_TYPE = 3


def packet_socket(namespace, interface, ether_type=EVERY_TYPE):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        subprocess.run([*namespace.launcher, sys.executable, "-c", OPENER, interface, str(ether_type)],
                       stdin=theirs, check=True, timeout=30)
        packets = socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0])
    packets.settimeout(20)
    return packets


def with_icrc(frame):
    """scapy has the ICRC only for IPv4."""
    data = bytes(frame)
    if IP in frame:
        return data
    packet = bytearray(bytes(frame[IPv6])[:-4])
    packet[0] |= 0x0f
    for variant in (1, 2, 3, 7, 46, 47, 52):
        packet[variant] = 0xff
    return data[:-4] + struct.pack("<I", zlib.crc32(b"\xff" * 8 + packet))
