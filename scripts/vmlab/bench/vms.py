"""Guests of one image: both doorbell modes against Soft-RoCE, an idle daemon, and the offload against its card."""

import contextlib
import json
import shutil
import time
from functools import partial
from pathlib import Path

from ..daemon import Daemon, wait_until
from ..guest import CardGuest, Guest, PvrdmaGuest, guest_image
from ..host import Host, Namespace
from ..pairs import run_pair
from . import tools
from .results import Figures, Results

# A label, the command, the column of its report, and the target for mapped doorbells.
MEASURES = (
    ("ib_write_bw, 64 KiB, Gb/s", "ib_write_bw --report_gbits -n 1000", 3, ">= 5"),
    ("ib_write_bw, 64 B, M/s", "ib_write_bw -s 64 -n 10000 -N", 4, ">= 5"),
    ("ib_write_lat, typical, us", "ib_write_lat -n 500", 4, "<= 0.2"),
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


def perftest(name: str, pair: Pair) -> Figures:
    server, client, address = pair
    figures = {}
    for label, command, column, _ in MEASURES:
        output = run_pair(server, f"{command} -F -x 1", client, f"{command} -F -x 1 {address}", 300)[1]
        figures[f"guests, {name}, {label}"] = tools.perftest_row(output)[column]
    return figures


def checked(name: str, pair: Pair) -> Figures:
    server, client, address = pair
    command = "verbs-load stream 65536 2 1 18600"
    return {f"guests, {name}, checked, Gb/s":
            float(run_pair(server, command, client, f"{command} {address}")[1]) * 65536 * 8e-9}


def idle_load(host: Host, guests: Pair, load: Path) -> Figures:
    def busy_seconds() -> float:
        threads = Path(f"/proc/{host.daemon.process.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    with contextlib.ExitStack() as stack:
        holders = [stack.enter_context(host.start(f"exec {load} hold 100")).output for _ in range(4)]
        holders += [stack.enter_context(guest.start("exec verbs-load hold 100")).output for guest in guests[:2]]
        wait_until(lambda: all(output() == "100\n" for output in holders), "the idle QPs", 120)
        before = busy_seconds()
        time.sleep(5)
        share = (busy_seconds() - before) / 5
    return {"idle, with 4 programs and 2 VMs, % of a core": share * 100}


def measure(results: Results, programs: Path, load: Path) -> None:
    with (Namespace(privileged=True) as namespace, Daemon(programs, launcher=namespace.launcher) as daemon,
          contextlib.ExitStack() as stack):
        pairs = {}
        for name, make in (("trapped", partial(pvrdma_pair, stack, daemon, "trapped", 1)),
                           ("Soft-RoCE", partial(soft_roce_pair, stack, daemon.folder.parent / "link")),
                           ("mapped", partial(pvrdma_pair, stack, daemon, "mapped", 3))):
            pairs[name] = make()
            for guest in pairs[name][:2]:
                shutil.copy(load, guest.share)
        results.add(idle_load(Host(namespace, daemon), pairs["trapped"], load))
        results.interleave((partial(perftest, *entry) for entry in pairs.items()), 3)
        results.interleave((partial(checked, *entry) for entry in pairs.items()), 1)
    for label, _, _, target in MEASURES:
        results.compare(f"guests, mapped, {label}", f"guests, Soft-RoCE, {label}", target)


def measure_offload(results: Results, programs: Path, _: Path) -> None:
    with CardGuest(guest_image(), programs.parent, ["-m", "1G", "-device", "virtio-net-pci,romfile="]) as guest:
        guest.bring_up()
        for _number in range(3):
            row = json.loads(guest.run("hosted pvroce-bench --offload rxe0 --seconds 1 --repeat 2 --json 2>/dev/null",
                                       600))["offload"]
            results.add({"Soft-RoCE as the card, offloaded, Gb/s": row["gigabits_per_second"],
                         "Soft-RoCE as the card, direct, Gb/s": row["direct_gigabits_per_second"],
                         "Soft-RoCE as the card, checked, Gb/s": row["checked_messages_per_second"] * 65536 * 8e-9})
    results.compare("Soft-RoCE as the card, offloaded, Gb/s", "Soft-RoCE as the card, direct, Gb/s", ">= 0.9")
