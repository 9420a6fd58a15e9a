"""Compares both doorbell modes with Soft-RoCE, between pairs of guests of one image."""

import contextlib
import sys
from pathlib import Path

from .daemon import Daemon, wait_until
from .demo import results
from .guest import Guest, PvrdmaGuest, guest_image
from .pairs import run_pair

REPEATS = 3
# A label, the command, the column of its report, and whether more is better.
MEASURES = (
    ("ib_write_bw, 64 KiB, Gb/s", "ib_write_bw --report_gbits -n 1000", 3, True),
    ("ib_write_bw, 64 B, M/s", "ib_write_bw -s 64 -n 10000 -N", 4, True),
    ("ib_write_lat, typical, us", "ib_write_lat -n 500", 4, False),
)
Pair = tuple[Guest, Guest, str]


def pvrdma_pair(stack: contextlib.ExitStack, daemon: Daemon, mode: str, first: int) -> Pair:
    guests = []
    for number in first, first + 1:
        daemon.tool("vm", "add", f"{mode}{number},doorbell={mode}")
        guests.append(stack.enter_context(PvrdmaGuest(guest_image(), daemon, f"{mode}{number}", number)))
    for job in [guest.bring_up() for guest in guests]:
        job.wait()
    return guests[0], guests[1], guests[0].ipv4


def soft_roce_pair(stack: contextlib.ExitStack, link: Path) -> Pair:
    guests = []
    for number, serves in (1, "on"), (2, "off"):
        guests.append(stack.enter_context(Guest(guest_image(), [
            "-m", "768M", "-netdev", f"stream,id=link,server={serves},addr.type=unix,addr.path={link}",
            "-device", f"virtio-net-pci,netdev=link,mac=02:00:00:00:00:0{number},romfile="])))
        wait_until(link.exists, "the link's socket")
    for number, guest in enumerate(guests, 1):
        guest.run(f"""
            modprobe -a virtio_net rdma_rxe
            ip link set eth0 mtu 9000 up
            ip address add 192.0.2.{number}/24 dev eth0
            rdma link add rxe0 type rxe netdev eth0
        """)
    return guests[0], guests[1], "192.0.2.1"


def measure(pair: Pair, command: str, column: int) -> float:
    server, client, address = pair
    output = run_pair(server, f"{command} -F -x 1", client, f"{command} -F -x 1 {address}", 300)[1]
    return float(results(output).splitlines()[1].split()[column])


def main(programs: Path) -> None:
    with Daemon(programs) as daemon, contextlib.ExitStack() as stack:
        pairs = {"Soft-RoCE": soft_roce_pair(stack, daemon.folder.parent / "link"),
                 "trapped": pvrdma_pair(stack, daemon, "trapped", 1), "mapped": pvrdma_pair(stack, daemon, "mapped", 3)}
        print(f"\n{f'Between guests, best of {REPEATS}':<30}", *(f"{name:>10}" for name in pairs),
              "  mapped / Soft-RoCE")
        for label, command, column, more_is_better in MEASURES:
            rounds = [[measure(pair, command, column) for pair in pairs.values()] for _ in range(REPEATS)]
            best = [max(samples) if more_is_better else min(samples) for samples in zip(*rounds)]
            print(f"{label:<30}", *(f"{figure:>10.4g}" for figure in best), f"{best[2] / best[0]:>10.3g}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
