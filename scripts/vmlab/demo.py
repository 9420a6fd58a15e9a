"""Runs perftest between two stock guests, and prints its results."""

import sys
from pathlib import Path

from .daemon import Daemon
from .guest import PvrdmaGuest, guest_image, kvm_works, run_pair

TOOLS = ("ib_write_bw --report_gbits", "ib_read_bw --report_gbits", "ib_send_bw --report_gbits", "ib_read_lat")


def results(report: str) -> str:
    lines = report.splitlines()
    heading = next(number for number, line in enumerate(lines) if "#bytes" in line)
    return "\n".join(lines[heading:heading + 2])


def main(programs: Path) -> None:
    image = guest_image()
    print("== Booting two VMs")
    with (Daemon(programs, ["--vm", "a", "--vm", "b"]) as daemon,
          PvrdmaGuest(image, daemon, "a", 1) as client,
          PvrdmaGuest(image, daemon, "b", 2) as server):
        for job in [client.bring_up(), server.bring_up()]:
            job.wait()
        for tool in TOOLS:
            print(f"== {tool}, VM to VM")
            command = f"{tool} -F -x 1"
            print(results(run_pair(server, command, client, f"{command} {server.ipv4}")[1]))
        print("== pvroce stat")
        print(daemon.tool("stat"), end="")
    if not kvm_works():
        print("KVM does not work here, so the VMs' figures are an emulated CPU's. "
              f"{programs / 'pvroce-bench'} shows the daemon's own speed.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
