"""pvroce-9p's command line, and its jail against requests that Linux's client would never send."""

import contextlib
import os
import socket
import struct
import subprocess

import pytest

ERROR, OPEN, ATTACH, WALK, READ = 7, 12, 104, 110, 116


def text(word):
    return struct.pack("<H", len(word)) + word.encode()


@contextlib.contextmanager
def jailed_diod(programs, folder):
    """Gives a function that sends a request, and gives the reply's body or None."""
    ours, theirs = socket.socketpair()
    keeper = subprocess.Popen(["bash", "-c", f'exec "$@" 3<&{theirs.fileno()} 4<&0 0<&-', "-", programs / "pvroce-9p",
                               "--keep-jail", folder, "rw"], stdin=ours, stdout=subprocess.PIPE,
                              pass_fds=[theirs.fileno()])
    with keeper, ours, theirs:
        assert keeper.stdout.read() == b"ready"

        def ask(kind, body):
            ours.sendall(struct.pack("<IBH", 7 + len(body), kind, 1) + body)
            size, answer, _ = struct.unpack("<IBH", ours.recv(7, socket.MSG_WAITALL))
            reply = ours.recv(size - 7, socket.MSG_WAITALL)
            return None if answer == ERROR else reply
        yield ask


def test_no_walk_leads_out_of_the_folder(programs, tmp_path):
    folder = tmp_path / "export"
    folder.mkdir()
    (folder / "public").write_text("public")
    (tmp_path / "secret").write_text("secret")
    (folder / "absolute").symlink_to(tmp_path)
    (folder / "relative").symlink_to("../secret")
    with jailed_diod(programs, folder) as ask:
        user = struct.pack("<I", os.geteuid() or 1000)
        assert ask(ATTACH, struct.pack("<II", 0, 2**32 - 1) + text("") + text("/") + user)

        def read(number, *names):
            ask(WALK, struct.pack("<IIH", 0, number, len(names)) + b"".join(map(text, names)))
            # A walk that fails part of the way leaves a folder, which opens but cannot be read.
            data = ask(OPEN, struct.pack("<II", number, 0)) and ask(READ, struct.pack("<IQI", number, 0, 100))
            return data and data[4:]

        assert read(1, "..", "public") == b"public"
        ways_out = [("..", "secret"), ("../secret",), ("absolute", "secret"), ("relative",), ("..", "etc", "passwd"),
                    (str(tmp_path / "secret"),)]
        assert [read(number, *names) for number, names in enumerate(ways_out, 2)] == [None] * len(ways_out)


@pytest.mark.parametrize("arguments, complaint", [
    ("--export .", "--listen is required"),
    ("--export missing --listen 127.0.0.1", "Directory does not exist"),
    ("--export / --listen 127.0.0.1", "the root folder cannot be exported"),
    ("--export . --listen localhost", "give an IPv4 or IPv6 address"),
    ("--export . --listen 192.0.2.9", "has to be an RDMA device's address"),
])
def test_a_bad_start_is_explained(copy_host, arguments, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        copy_host.run(f"prefix/bin/pvroce-9p {arguments}")
