"""What must not grow: the time to open, disk use, descriptors and anonymous memory.

For the first batch, the files are locked in memory; it pays for a map of each chunk and a page fault for each
value.
"""

import resource
import statistics
from collections.abc import Iterator
from pathlib import Path

import mmreplay as mr
from benchmarks.harness import STEPS, anonymous_bytes, disk_bytes, in_memory, require_free, seconds, states
from benchmarks.report import Report, duration, number


def run(directory: Path, report: Report) -> None:
    require_free(directory, 25)
    parts = (turnover, small_tasks, opening)
    report.table(["what", "measured"], [row for part in parts for row in part(directory, report)])


def turnover(directory: Path, report: Report) -> Iterator[list[str]]:
    steps = states(STEPS // 10 + 1237)
    with mr.open(directory / "turnover.zarr") as buffer:
        task = buffer.task("states", capacity=STEPS)
        worst = 0
        while task.stop < 12 * STEPS:
            task.extend(steps)
            if task.stop >= 11 * STEPS:
                buffer.flush()
                worst = max(worst, disk_bytes(directory / "turnover.zarr"))
    live_bytes = STEPS * sum(array[0].nbytes for array in steps.values())
    yield [
        "disk use after ten turnovers, at its worst",
        report.at_most(worst / live_bytes, 1.25, "× the rows"),
    ]


def small_tasks(directory: Path, report: Report) -> Iterator[list[str]]:
    steps = states(100)
    fields = {name: mr.Field(array.shape[1:], array.dtype) for name, array in steps.items()}

    def fill_and_sample() -> None:
        with mr.open(directory / "small.zarr") as buffer:
            for i in range(1000):
                buffer.task(f"task-{i}", fields=fields).extend(steps)
        with mr.open(directory / "small.zarr") as buffer:
            assert all(len(buffer[name].sample(32)["ids"]) == 32 for name in buffer.tasks)

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        elapsed = seconds(fill_and_sample)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    yield [
        "1,000 tasks of 100 steps under `ulimit -n 256`: create, fill, reopen, sample",
        f"{duration(elapsed)}, {number(disk_bytes(directory / 'small.zarr') / 1e6)} MB",
    ]

    with mr.open(directory / "empty.zarr") as buffer:
        task = buffer.task("states", capacity=10**9, fields=fields)
        yield ["an empty task of capacity 10^9", report.at_most(disk_bytes(buffer.path) / 1e6, 50, " MB")]
        task.add({name: array[0] for name, array in steps.items()})
    yield ["the same with one step", f"{number(disk_bytes(buffer.path) / 1e6)} MB"]


def opening(directory: Path, report: Report) -> Iterator[list[str]]:
    steps = states(STEPS)

    def made(count: int) -> Path:
        with mr.open(directory / f"{count}.zarr") as buffer:
            task = buffer.task("states", capacity=count)
            while task.stop < count:
                task.extend({name: array[:count] for name, array in steps.items()})
        return directory / f"{count}.zarr"

    def first_batch(path: Path) -> float:
        opened: list[mr.Buffer] = []
        elapsed = seconds(lambda: (opened.append(mr.open(path)), opened[0]["states"].sample(256)))
        opened[0].close()
        return elapsed

    for counts in ((STEPS // 100, STEPS), (STEPS, 100 * STEPS)):
        paths = {f"{count:,} steps": made(count) for count in counts}
        with in_memory(directory / f"{counts[0]}.zarr"), in_memory(directory / f"{counts[1]}.zarr"):
            runs = [[first_batch(path) for path in paths.values()] for _ in range(15)]
        times = [statistics.median(column) for column in zip(*runs, strict=True)]
        yield [
            f"open and first batch, from {' to '.join(paths)}",
            f"{' to '.join(map(duration, times))}: {report.at_most(times[1] / times[0], 2)}",
        ]

    with mr.open(made(100 * STEPS), "r") as buffer:
        before = anonymous_bytes()
        for _ in range(10_000):
            buffer["states"].sample(256)
        growth = f"{(anonymous_bytes() - before) / 1e6:.1f} MB"
    yield ["growth of anonymous memory over 10,000 batches from 100,000,000 steps", growth]
