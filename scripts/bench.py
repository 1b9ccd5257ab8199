"""Measure mmreplay beside its peers, all in this one run.

    pip install ".[bench]"    # and fio, for the group "cold"
    python scripts/bench.py [--dir DIRECTORY] [GROUP ...]

The exit status is 1 if a target is missed. Run nothing else meanwhile.
"""

import argparse
import importlib
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Report, machine

GROUPS = (
    "states",
    "footprint",
    "views",
    "scaling",
    "pixels",
    "training",
    "copies",
    "importing",
    "cold",
    "large",
)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"{', '.join(GROUPS)} (default: all)")
    parser.add_argument(
        "--dir", type=Path, help="where to put the buffers (default: the temporary directory)"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}")

    print(machine())
    report = Report()
    for group in arguments.groups or GROUPS:
        with tempfile.TemporaryDirectory(prefix="mmreplay-bench-", dir=arguments.dir) as directory:
            importlib.import_module(f"benchmarks.{group}").run(Path(directory), report)
    print(f"\n{report.met} targets met, {report.missed} missed")
    return 1 if report.missed else 0


if __name__ == "__main__":
    sys.exit(main())
