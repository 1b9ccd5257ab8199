"""Measure mmreplay beside its peers, all in this one run.

    pip install ".[bench]"    # and fio, for the group "cold"
    python scripts/bench.py [--write] [--dir DIRECTORY] [GROUP ...]

The exit status is 1 if a target is missed. Run nothing else meanwhile.
"""

import argparse
import importlib
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import machine, processor
from benchmarks.report import DOCS, Report, write_block

GROUPS = (
    "states",
    "views",
    "baseline",
    "updates",
    "choosing",
    "labels",
    "cliffs",
    "tasks",
    "device",
    "processes",
    "training",
    "scaling",
    "footprint",
    "pixels",
    "single_file",
    "robot",
    "cold",
    "large",
    "copies",
    "checkpoints",
    "forgetting",
    "importing",
    "streaming",
    "sharded",
)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"{', '.join(GROUPS)} (default: all)")
    parser.add_argument("--write", action="store_true", help="put the tables and the chart into docs/")
    parser.add_argument(
        "--dir", type=Path, help="where to put the buffers (default: the temporary directory)"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}")

    print(hardware := f"{processor()}, {machine(arguments.dir or Path(tempfile.gettempdir()))}")
    met = missed = 0
    for group in arguments.groups or GROUPS:
        print(f"\n## {group}", flush=True)
        with tempfile.TemporaryDirectory(prefix="mmreplay-bench-", dir=arguments.dir) as directory:
            importlib.import_module(f"benchmarks.{group}").run(Path(directory), report := Report())
        met, missed = met + report.met, missed + report.missed
        if arguments.write:
            if arguments.groups:
                report.tables.append(f"From a run of its own, on {processor()}.")
            else:
                write_block("machine", hardware)
            write_block(group, "\n\n".join(report.tables))
            if report.chart:
                importlib.import_module("benchmarks.chart").draw(report.chart, DOCS / "benchmarks.png")
    print(f"\n{met} targets met, {missed} missed")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
