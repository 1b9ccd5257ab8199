"""Calls that must not cost much more than their kin: large batches, lists, frames and many writers.

Flashbax is its item buffer, with the key's split and the draw in one jitted call. A vector `add` waits only
when it has outrun the disk; the disk's time is that of one file's write and fsync.
"""

import os
import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import mmreplay as mr
from benchmarks.harness import (
    STEPS,
    WIDE,
    fields_of,
    numpy_sampler,
    race,
    require_free,
    require_memory,
    seconds,
    states,
)
from benchmarks.processes import SPAWN, rate
from benchmarks.report import Report, duration, number

WRITERS = (1, 2, 4, 15)
ENVS = 4096
STALLS_S = 20


def run(directory: Path, report: Report) -> None:
    require_free(directory, 8)
    require_memory(6)
    rows = []
    for part in (batches, wide_batches, lists, frames):
        with mr.open(directory / part.__name__, seed=0) as buffer:
            for work, other, (ours, theirs), target in part(buffer):
                rows.append(
                    [work, duration(ours), other, duration(theirs), report.at_most(ours / theirs, target)]
                )
    report.table(["work", "time", "beside", "time", "ratio"], rows)
    writers(directory / "writers", report)
    stalls(directory, report)


def filled(buffer: mr.Buffer, steps: dict[str, np.ndarray]) -> mr.Task:
    (task := buffer.task("states", capacity=len(steps["obs"]))).extend(steps)
    buffer.flush()
    return task


def pair(ours: Any, theirs: Any, **options: Any) -> list[float]:
    return list(race({"ours": ours, "theirs": theirs}, **options).values())


def batches(buffer: mr.Buffer) -> Iterator[tuple[Any, ...]]:
    from benchmarks.jax_peer import flashbax_sampler  # Not in the writers' processes.

    task = filled(buffer, steps := states(STEPS))
    large, small = pair(lambda: task.sample(4096), lambda: task.sample(256))
    yield "256 rows of `sample(4096)`", "`sample(256)`", (large / 16, small), 1
    out = task.sample(256)
    yield (
        "`sample(256, out=)`",
        "without `out`",
        pair(lambda: task.sample(256, out=out), lambda: task.sample(256)),
        1.05,
    )
    for n in (256, 4096):
        yield (
            f"`sample({n})`",
            "Flashbax on the CPU",
            pair(partial(task.sample, n), flashbax_sampler(steps, n, "cpu")),
            1,
        )


def wide_batches(buffer: mr.Buffer) -> Iterator[tuple[Any, ...]]:
    task = filled(buffer, steps := states(STEPS, widths=WIDE))
    yield (
        "a batch of 50 MB",
        "NumPy's `take`",
        pair(lambda: task.sample(32768), numpy_sampler(steps, 0, 32768), rounds=11),
        0.6,
    )


def lists(buffer: mr.Buffer) -> Iterator[tuple[Any, ...]]:
    task = filled(buffer, states(STEPS))
    step = {name: array[0] if array.ndim > 1 else array[0].item() for name, array in states(1).items()}
    listed = {name: np.asarray(value).tolist() for name, value in step.items()}
    yield "`add` of lists", "of arrays", pair(lambda: task.add(**listed), lambda: task.add(**step)), 5


def frames(buffer: mr.Buffer) -> Iterator[tuple[Any, ...]]:
    first = states(1024)
    second = first | {"obs": first["next_obs"], "next_obs": states(1024, 1)["obs"]}
    third = first | {"obs": second["next_obs"], "next_obs": first["obs"]}

    def adder(name: str, **options: Any) -> Any:
        writer = buffer.task(name, capacity=STEPS, fields=fields_of(first, **options)).writer(1024)
        return lambda: [writer.add(step) for step in (first, second, third)]

    times = pair(adder("deduplicated", dedupe=True), adder("plain"), rounds=9, round_s=0.5)
    yield "a vector `add` of 1,024, deduplicated", "plain", [each / 3 for each in times], 4


def write(path: Path, pipe: Any) -> None:
    """Add for as long as is asked, and send the rate back."""
    task, step = mr.open(path)["states"], {name: array[0] for name, array in states(1).items()}
    while request := pipe.recv():
        count, began = 0, time.perf_counter()
        while time.perf_counter() - began < request[1]:
            for _ in range(20):
                task.add(step)
            count += 20
        pipe.send(count)


def writers(path: Path, report: Report) -> None:
    with mr.open(path) as buffer:
        filled(buffer, states(STEPS))
    pipes, processes = [], []
    for _ in range(max(WRITERS)):
        ours, theirs = SPAWN.Pipe()
        processes.append(SPAWN.Process(target=write, args=(path, theirs), daemon=True))
        processes[-1].start()
        pipes.append(ours)
    rate(pipes, "", 0.5)

    def total(count: int) -> float:
        began = time.perf_counter()
        return rate(pipes[:count], "", 1.5) / (time.perf_counter() - began)

    totals = np.median([[total(count) for count in WRITERS] for _ in range(7)], axis=0)
    for pipe, process in zip(pipes, processes, strict=True):
        pipe.send(None)
        process.join()
    cells = [number(totals[0]), *(f"{number(n)}: {report.at_least(n / totals[0], 1)}" for n in totals[1:])]
    report.table(
        ["processes that `add` to one task", *map(str, WRITERS)], [["steps a second, in all", *cells]]
    )


def stalls(directory: Path, report: Report) -> None:
    """The longest wait of a vector `add`, beside the disk's time for as many bytes as the task holds."""
    step, rows = states(ENVS), []
    data = np.random.default_rng(0).bytes(sum(array.nbytes for array in step.values()) * STEPS // ENVS)

    def plain() -> None:
        with open(directory / "file", "wb", buffering=0) as file:
            file.write(data)
            os.fsync(file.fileno())
        os.remove(directory / "file")

    with mr.open(directory / "stalls") as buffer:
        writer = filled(buffer, states(STEPS)).writer(ENVS)
        for name, gap_s in (("100 calls a second", 0.01), ("as fast as it can", 0)):
            times, end = [], time.perf_counter() + STALLS_S
            while time.perf_counter() < end:
                times.append(seconds(lambda: writer.add(step)))
                time.sleep(max(gap_s - times[-1], 0))
            buffer.flush()
            disk_s = statistics.median(seconds(plain) for _ in range(5))
            cells = map(duration, (*np.quantile(times, [0.5, 0.999, 1]), disk_s))
            rows.append([name, *cells, report.at_most(max(times) / disk_s, 2)])
    header = [
        "median",
        "99.9% within",
        "longest",
        "the disk's time for the task's size",
        "longest against that",
    ]
    report.table([f"a vector `add` of {ENVS:,}", *header], rows)
