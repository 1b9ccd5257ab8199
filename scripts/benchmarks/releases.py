"""Timing the same calls under this release and under another.

Build the other's kernel in place, and name its directory in `MMREPLAY_BASELINE`. Each release runs
in a process of its own, and they take turns of a twentieth of a second. The processes are made anew several
times, since the places of their memory move a time by some percent.
"""

import importlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import mmreplay as mr
from benchmarks.harness import STEPS, turn
from benchmarks.report import Report, duration

STARTS, TURNS = 7, 15


def compare(group: str, directory: Path, report: Report, steps: int, limits: dict[str, float]) -> None:
    """Tabulate the `calls(directory, steps)` of a group. `limits` has the largest ratios of some."""
    releases = [Path(mr.__file__).parents[1]]
    if "MMREPLAY_BASELINE" in os.environ:
        releases.append(Path(os.environ["MMREPLAY_BASELINE"]).resolve())
    times: dict[str, list[list[float]]] = defaultdict(list)  # For each turn, a time for each release.
    for _ in range(STARTS if steps >= STEPS else 1):
        with ExitStack() as stack:
            workers = [stack.enter_context(_start(group, each, directory, steps)) for each in releases]
            works, *_ = [worker.stdout.readline().rstrip("\n").split("\t") for worker in workers]
            for work in works * (TURNS if steps >= STEPS else 1):
                times[work].append([_ask(worker, work) for worker in workers])
    rows = []
    for work, turns in times.items():
        rows.append([work, *(duration(statistics.median(own)) for own in zip(*turns, strict=True))])
        if len(releases) > 1:
            ratio = statistics.median(ours / theirs for ours, theirs in turns)
            rows[-1].append(report.at_most(ratio, limits[work]) if work in limits else f"{ratio:.2f}×")
    report.table(["work", "time", "baseline", "ratio"][: len(rows[0])], rows)


def _start(group: str, release: Path, directory: Path, steps: int) -> subprocess.Popen:
    return subprocess.Popen(
        [sys.executable, "-m", "benchmarks.releases", group, release, directory.resolve(), str(steps)],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYTHONPATH": str(release)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _ask(worker: subprocess.Popen, work: str) -> float:
    print(work, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def _serve(group: str, release: str, directory: str, steps: str) -> None:
    if Path(mr.__file__).parents[1] != Path(release):
        raise SystemExit(f"{release} has no package mmreplay")
    with tempfile.TemporaryDirectory(dir=directory) as folder, mr.open(folder, seed=0) as buffer:
        calls = importlib.import_module(f"benchmarks.{group}").calls(buffer, int(steps))
        buffer.flush()
        print(*calls, sep="\t", flush=True)
        for line in sys.stdin:
            print(turn(calls[line.rstrip("\n")], 0.05), flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
