"""Every view, from a million to a hundred million narrow steps in memory.

The last two columns are for the larger task: a process's first batch of `Episode` or by `Prioritized` reads a
whole column, to make a list of the episodes or the sum tree. Growth that fits in freed memory does not show.
"""

from contextlib import ExitStack
from pathlib import Path

import numpy as np

import mmreplay as mr
from benchmarks.harness import STEPS, anonymous_bytes, in_memory, race, require_free, seconds
from benchmarks.report import Report, duration

EPISODE_STEPS = 200


def reward(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    return achieved == desired


CALLS = {
    "256 steps": (256, None, None),
    "256 of `NStep(3)`": (256, mr.NStep(3, 0.99), None),
    "256 of `History(4)`": (256, mr.History(4), None),
    "16 of `Sequence(64)`": (16, mr.Sequence(64), None),
    "16 of `Episode()`": (16, mr.Episode(), None),
    "256 of `Hindsight`": (256, mr.Hindsight(reward), None),
    "256 by `Shuffled`": (256, None, mr.Shuffled()),
    "256 by `Prioritized`": (256, None, mr.Prioritized()),
}


def run(directory: Path, report: Report) -> None:
    require_free(directory, 6)
    values = np.random.default_rng(0).random(STEPS, np.float32)
    steps = {
        "obs": {"desired_goal": values},
        "next_obs": {"desired_goal": values, "achieved_goal": values},
        "rewards": values,
        "terminals": np.arange(STEPS) % EPISODE_STEPS == EPISODE_STEPS - 1,
    }
    with mr.open(directory / "scaling.zarr", seed=0) as buffer, ExitStack() as held:
        small, large = (
            buffer.task(name, capacity=size * STEPS, jumps="allow")
            for name, size in (("small", 1), ("large", 100))
        )
        for task in (small, large):
            task.prioritize()
            while task.stop < task.capacity:
                task.extend(steps)
        buffer.flush()
        held.enter_context(in_memory(directory))
        rows = []
        for name, (n, view, pick) in CALLS.items():
            calls = {
                f"{len(task):,} steps": lambda task=task, n=n, view=view, pick=pick: task.sample(
                    n, view=view, pick=pick
                )
                for task in (small, large)
            }
            before = anonymous_bytes()
            first = seconds(calls[f"{len(large):,} steps"])
            race(calls, rounds=1, round_s=1)  # Until the page tables are filled.
            small_s, large_s = race(calls).values()
            cells = (
                duration(small_s),
                duration(large_s),
                report.at_most(large_s / small_s, 3),
                duration(first),
            )
            rows.append([name, *cells, f"{(anonymous_bytes() - before) / 1e6:.0f} MB"])
    report.table(["batch", "1 million steps", "100 million", "ratio", "first call", "anonymous memory"], rows)
