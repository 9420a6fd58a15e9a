"""Fails if a source file includes from a folder that its own may not use."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

FOUNDATION = {"emu/base", "emu/abi", "emu/wire", "emu/mem"}
UP_TO_RM = FOUNDATION | {"emu/rm"}
UP_TO_PVRDMA = UP_TO_RM | {"emu/pvrdma"}
MAY_USE: dict[str, set[str]] = {
    "emu/base": set(),
    "emu/abi": {"emu/base"},
    "emu/wire": {"emu/base"},
    "emu/mem": {"emu/base"},
    "emu/rm": FOUNDATION,
    "emu/roce": UP_TO_RM,
    "emu/offload": UP_TO_RM,
    "emu/pvrdma": UP_TO_RM,
    "emu/vfio": UP_TO_PVRDMA,
    "emu/host": UP_TO_PVRDMA,
    "pmd": UP_TO_PVRDMA | {"emu/roce", "emu/offload", "emu/vfio", "emu/host"},
    "client": {"emu/base", "emu/abi"},
}


def layer(path: Path) -> str:
    return "/".join(path.parts[:2]) if path.parts[0] == "emu" else path.parts[0]


def violations(source: Path) -> list[str]:
    own = layer(source)
    if own not in MAY_USE:
        return [f"{source}: {own} is not a known layer"]
    included = re.findall(r'^#include "(.+)"', (ROOT / source).read_text(), re.MULTILINE)
    return [f"{source}: {own} may not include {name}" for name in included
            if layer(Path(name)) not in MAY_USE[own] | {own}]


def main() -> int:
    sources = [path.relative_to(ROOT) for top in ("emu", "pmd", "client") for path in (ROOT / top).rglob("*.[ch]pp")]
    found = [line for source in sorted(sources) for line in violations(source)]
    for line in found:
        print(line, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
