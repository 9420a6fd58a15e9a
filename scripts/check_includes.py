"""Fails if a source file includes from a folder that its own may not use, or a folder has too many files."""

import re
import sys
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

UP_TO_QUEUE = {"emu/base", "emu/abi", "emu/mem", "emu/queue"}
UP_TO_RM = UP_TO_QUEUE | {"emu/wire", "emu/diag", "emu/direct", "emu/rm"}
UP_TO_PVRDMA = UP_TO_RM | {"emu/pvrdma"}
EMU = UP_TO_PVRDMA | {"emu/roce", "emu/offload", "emu/vfio", "emu/cm", "emu/net", "emu/host"}
MAY_USE: dict[str, set[str]] = {
    "emu/base": set(),
    "emu/abi": {"emu/base"},
    "emu/wire": {"emu/base"},
    "emu/mem": {"emu/base"},
    "emu/net": {"emu/base"},
    "emu/queue": UP_TO_QUEUE,
    "emu/diag": {"emu/base", "emu/abi", "emu/wire"},
    "emu/direct": UP_TO_QUEUE,
    "emu/rm": UP_TO_RM,
    "emu/roce": UP_TO_RM,
    "emu/offload": UP_TO_RM,
    "emu/pvrdma": UP_TO_RM,
    "emu/cm": UP_TO_RM,
    "emu/vfio": UP_TO_PVRDMA,
    "emu/host": UP_TO_PVRDMA | {"emu/cm", "emu/net"},
    "pmd": EMU,
    "daemon": EMU | {"pmd"},
    "harness": EMU | {"pmd", "daemon"},
    "client": UP_TO_QUEUE,
    "apps": EMU | {"pmd", "daemon", "harness", "client"},
    "tests": EMU | {"pmd", "daemon", "harness", "client"},
}
MOST_FILES_IN_A_FOLDER = 36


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
    tops = {name.split("/")[0] for name in MAY_USE}
    sources = [path.relative_to(ROOT) for top in tops for path in (ROOT / top).rglob("*.[ch]pp")]
    found = [line for source in sorted(sources) for line in violations(source)]
    scripts = [path.relative_to(ROOT) for top in ("scripts", "tests") for path in (ROOT / top).rglob("*.py")]
    found += [f"{folder}: {count} source files are more than {MOST_FILES_IN_A_FOLDER}"
              for folder, count in Counter(source.parent for source in sources + scripts).items()
              if count > MOST_FILES_IN_A_FOLDER]
    for line in found:
        print(line, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
