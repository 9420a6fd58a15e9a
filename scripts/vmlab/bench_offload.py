"""Runs `pvroce-bench --offload` in a guest, whose Soft-RoCE device is the card."""

import sys
from pathlib import Path

from .guest import CardGuest, guest_image


def main(programs: Path) -> None:
    with CardGuest(guest_image(), programs.parent, ["-m", "1G", "-device", "virtio-net-pci,romfile="]) as guest:
        guest.bring_up()
        print(guest.run("hosted pvroce-bench --offload rxe0 --seconds 3", 600), end="")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
