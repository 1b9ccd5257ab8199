"""Selections, discards, batches of batches and copies, on ten million steps that fit in memory.

The task that selections are compared with has no discards.
"""

import statistics
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import mmreplay as mr
from benchmarks.harness import (
    EPISODE_STEPS,
    STEPS,
    in_memory,
    race,
    require_free,
    require_memory,
    seconds,
    states,
)
from benchmarks.report import Report, duration, number
from mmreplay.types import Selection

COUNT = 10 * STEPS
NEW_STEPS = (1000, 100_000)


def run(directory: Path, report: Report) -> None:
    require_free(directory, 6)
    require_memory(5)
    steps = states(STEPS)
    with mr.open(directory / "large", seed=0) as buffer:
        task, small = buffer.task("large"), buffer.task("small")
        while task.stop < COUNT:
            task.extend(steps)
        small.extend(steps)
        buffer.flush()
        with in_memory(directory / "large"):
            batches(report, task)
            upkeep(report, task, small, steps)
    copies(report, directory, steps)


def choices(task: mr.Task) -> dict[str, Callable[[], Selection]]:
    return {
        "half of the episodes": partial(
            task.select, episodes=lambda e: e["first_ids"] // EPISODE_STEPS % 2 == 0
        ),
        "a thousandth of the episodes": partial(
            task.select, episodes=lambda e: e["first_ids"] // EPISODE_STEPS % 1000 == 0
        ),
        "half of the steps": partial(task.select, lambda steps: steps["rewards"] > 0),
        "a thousandth of the steps": partial(task.select, lambda steps: steps["rewards"] > 3.09),
        "a side of `split(0.5)`": lambda: task.split(0.5)[0],
    }


def batches(report: Report, task: mr.Task) -> None:
    rows, view = [], mr.NStep(3, 0.99)
    for name, select in choices(task).items():
        made = []
        first_s = seconds(lambda: made.append(select()) or len(made[0]))  # noqa: B023
        tracemalloc.start()
        made.append(select())
        len(made[1])
        size_bytes = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        times = race(
            {
                f"{i} {v}": partial(each.sample, 256, view=v)
                for v in (None, view)
                for i, each in enumerate((made[0], task))
            },
            15,
        )
        ours, plain, ours_n, plain_n = times.values()
        ratios = report.at_most(ours / plain, 2), report.at_most(ours_n / plain_n, 2)
        rows.append([name, duration(first_s), f"{number(size_bytes / 1e6)} MB", duration(ours), *ratios])
    report.table(
        [
            "a selection of",
            "making it",
            "its memory",
            "`sample(256)`",
            "against the task's",
            "the same with `NStep(3)`",
        ],
        rows,
    )
    many, single = race(
        {"many": partial(task.sample, (20, 256)), "single": partial(task.sample, 256)}
    ).values()
    report.table(
        ["`sample((20, 256))`", "20 calls", "ratio"],
        [[duration(many), duration(20 * single), report.at_most(many / single / 20, 1)]],
    )


def upkeep(report: Report, task: mr.Task, small: mr.Task, steps: dict[str, np.ndarray]) -> None:
    """The time to catch up with new steps, on a large task and a small one."""
    rows = []
    for name in ("half of the episodes", "half of the steps"):
        selections = [(each, choices(each)[name]()) for each in (task, small)]
        cells = []
        for count in NEW_STEPS:
            runs = []
            for _ in range(9):
                for each, _ in selections:
                    each.extend({key: array[:count] for key, array in steps.items()})
                runs.append([seconds(selection.__len__) for _, selection in selections])
            cells += [duration(statistics.median(column)) for column in zip(*runs, strict=True)]
        rows.append([name, *cells])
    heads = [
        f"{count:,} new steps, {size}"
        for count in NEW_STEPS
        for size in ("after 10 million", "after a million")
    ]
    report.table(["catching up", *heads], rows)


def copies(report: Report, directory: Path, steps: dict[str, np.ndarray]) -> None:
    with mr.open(directory / "copies") as buffer:
        (source := buffer.task("source")).extend(steps)

        def written(write: Callable[[mr.Task], object]) -> float:
            elapsed = seconds(lambda: (write(buffer.task("copy")), buffer.flush()))
            buffer.drop("copy")
            return elapsed

        writes = (lambda task: task.extend_from(source), lambda task: task.extend(steps))
        runs = [[written(write) for write in writes] for _ in range(9)]
    ours, plain = map(statistics.median, zip(*runs, strict=True))
    report.table(
        ["a million steps and `flush`: `extend_from`", "`extend`", "speed against that"],
        [[duration(ours), duration(plain), report.at_least(plain / ours, 0.5)]],
    )
