"""What one more labelled episode costs among many, and what one long label costs in memory.

It uses only calls that release 2 has, so it also runs with that release first on `PYTHONPATH`.
"""

import statistics
import tracemalloc
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import mmreplay as mr
from benchmarks.harness import seconds
from benchmarks.report import Report, duration, number

COUNTS = (50_000, 500_000)
EPISODE_STEPS = 4
ROUNDS = 101
TEXTS = 100_000


def run(directory: Path, report: Report) -> None:
    upkeep(report, directory)
    memory(report, directory)


def episodes(count: int) -> dict[str, np.ndarray]:
    ids = np.arange(count * EPISODE_STEPS)
    return {"rewards": np.ones(len(ids), np.float32), "terminals": ids % EPISODE_STEPS == EPISODE_STEPS - 1}


def upkeep(report: Report, directory: Path) -> None:
    """The two sizes take turns, so that they meet the same noise."""
    times: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    with (
        mr.open(directory / "few", sync_every=None) as few,
        mr.open(directory / "many", sync_every=None) as many,
    ):
        work = {COUNTS[0]: prepared(few, COUNTS[0]), COUNTS[1]: prepared(many, COUNTS[1])}
        for _ in range(ROUNDS):
            for count, calls in work.items():
                for name, call in calls.items():
                    times[name][count].append(seconds(call))
    rows = []
    for name, by_count in times.items():
        low, high = (statistics.median(by_count[count]) for count in COUNTS)
        rows.append([name, duration(low), duration(high), report.at_most(high / low, 1.5)])
    report.table(["for each new episode", *(f"among {count:,}" for count in COUNTS), "ratio"], rows)


def prepared(buffer: mr.Buffer, count: int) -> dict[str, Callable[[], object]]:
    """Fill a task with labelled episodes, and return the calls of one round, in their order."""
    task = buffer.task("episodes")
    first_ids = task.extend(episodes(count))[::EPISODE_STEPS]
    task.label(first_ids, good=np.arange(count) % 2 == 0, score=np.arange(count) % 100)
    buffer.flush()
    good = task.select(episodes={"good": True})
    return {
        "`extend`": partial(task.extend, episodes(1)),
        "`label`": lambda: task.label(task.stop - 1, good=True, score=7),
        "`sample` from a selection by that label": partial(good.sample, 32),
        "`flush`": buffer.flush,
    }


def memory(report: Report, directory: Path) -> None:
    peaks = []
    with mr.open(directory / "texts") as buffer:
        task = buffer.task("episodes")
        task.label(task.extend(episodes(TEXTS))[::EPISODE_STEPS], note="short")
        for text in ("brief", "x" * 1000):
            task.label(0, note=text)
            buffer.flush()
            tracemalloc.start()
            with mr.open(directory / "texts", "r") as reader:
                reader["episodes"].episodes()
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    cells = [*(f"{number(peak / 1e6)} MB" for peak in peaks), report.at_most(peaks[1] / peaks[0], 1.05)]
    report.table(
        ["a reader's peak memory", "all short", "one of 1,000 characters", "ratio"],
        [[f"`episodes()` with {TEXTS:,} texts", *cells]],
    )
