"""What must not grow: the time to open, disk use, descriptors and anonymous memory."""

import resource
import statistics
from pathlib import Path

import mmreplay as mr
from benchmarks.harness import STEPS, Report, anonymous_bytes, disk_bytes, require_free, seconds, states


def run(directory: Path, report: Report) -> None:
    require_free(directory, 25)
    turnover(directory, report)
    small_tasks(directory, report)
    opening(directory, report)


def turnover(directory: Path, report: Report) -> None:
    print("\ndisk use after ten turnovers, flushed")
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
    report.at_most("against the live rows, at its worst", worst / live_bytes, 1.25)


def small_tasks(directory: Path, report: Report) -> None:
    print("\n1,000 tasks of 100 steps, with 256 descriptors")
    steps = states(100)
    fields = {name: mr.Field(array.shape[1:], array.dtype) for name, array in steps.items()}

    def fill_and_sample() -> None:
        with mr.open(directory / "small.zarr") as buffer:
            for number in range(1000):
                buffer.task(f"task-{number}", fields=fields).extend(steps)
        with mr.open(directory / "small.zarr") as buffer:
            assert all(len(buffer[name].sample(32)["ids"]) == 32 for name in buffer.tasks)

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        report.figure("create, fill, close, reopen and sample", seconds(fill_and_sample), "s")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    report.figure("disk use", disk_bytes(directory / "small.zarr") / 1e6, "MB")

    print("\nan empty task of capacity 10^9")
    with mr.open(directory / "empty.zarr") as buffer:
        task = buffer.task("states", capacity=10**9, fields=fields)
        report.at_most("disk use", disk_bytes(directory / "empty.zarr") / 1e6, 50, "MB")
        task.add({name: array[0] for name, array in steps.items()})
    report.figure("disk use with one step", disk_bytes(directory / "empty.zarr") / 1e6, "MB")


def opening(directory: Path, report: Report) -> None:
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
        runs = [[first_batch(path) for path in paths.values()] for _ in range(15)]
        times = [statistics.median(column) for column in zip(*runs, strict=True)]
        report.times("open and first batch", dict(zip(paths, times, strict=True)))
        report.at_most("time on a hundred times the steps", times[1] / times[0], 2)

    print("\n10,000 batches from 100,000,000 steps")
    with mr.open(made(100 * STEPS), "r") as buffer:
        before = anonymous_bytes()
        for _ in range(10_000):
            buffer["states"].sample(256)
        report.figure("growth of anonymous memory", (anonymous_bytes() - before) / 1e6, "MB")
