"""Runs perftest between two host programs and then between two stock guests, and prints its results."""

import sys
from pathlib import Path

from .daemon import Daemon
from .guest import PvrdmaGuest, guest_image, kvm_works
from .host import Host, Namespace
from .pairs import run_pair

BANDWIDTH = ("ib_write_bw --report_gbits", "ib_read_bw --report_gbits", "ib_send_bw --report_gbits")


def results(report: str) -> str:
    lines = report.splitlines()
    heading = next(number for number, line in enumerate(lines) if "#bytes" in line)
    return "\n".join(lines[heading:heading + 2])


def show_host(programs: Path) -> None:
    with Namespace(privileged=True) as namespace, Daemon(programs, launcher=namespace.launcher) as daemon:
        for memory in ("copy", "map"):
            for tool in (*BANDWIDTH, "ib_write_lat"):
                print(f"== pvroce run --memory={memory} -- {tool}")
                command = f"{tool} -F -n 10000"
                print(results(Host(namespace, daemon, memory).run_pair(command, f"{command} 127.0.0.1")[1]))


def show_vms(programs: Path) -> None:
    print("== Preparing the guest image")
    image = guest_image()
    print("== Booting two VMs")
    with (Daemon(programs, ["--vm", "a", "--vm", "b"]) as daemon,
          PvrdmaGuest(image, daemon, "a", 1) as client,
          PvrdmaGuest(image, daemon, "b", 2) as server):
        for job in [client.bring_up(), server.bring_up()]:
            job.wait()
        for tool in (*BANDWIDTH, "ib_read_lat"):
            print(f"== {tool}, VM to VM")
            command = f"{tool} -F -x 1"
            print(results(run_pair(server, command, client, f"{command} {server.ipv4}")[1]))
        print("== pvroce stat")
        print(daemon.tool("stat"), end="")
    if not kvm_works():
        print("KVM does not work here, so the VMs' figures are an emulated CPU's.")


if __name__ == "__main__":
    show_host(Path(sys.argv[1]))
    if sys.argv[2:] != ["host"]:
        show_vms(Path(sys.argv[1]))
