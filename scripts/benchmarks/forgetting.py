"""`purge` and `rewrite` in a small and a large task, and tasks with a `keep` beside plain ones."""

import itertools
import shutil
import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np

import mmreplay as mr
from benchmarks.harness import ACTIONS, OBS, race, require_free, seconds, states
from benchmarks.report import Report, duration, number

WIDTHS = {"20 kB": (2496, 6), "166 B": (OBS, ACTIONS)}  # Of observations and actions.
CAPACITIES = {"20 kB": 5_000, "166 B": 100_000}
EPISODE_STEPS = 100
TURNOVERS = 100
EDITS = 5


def run(directory: Path, report: Report, gigabytes: float = 10) -> None:
    require_free(directory, 1.5 * gigabytes)
    header = ["one episode", f"in {gigabytes / 10:g} GB", f"in {gigabytes:g} GB", "ratio of the times"]
    report.table(header, [row for size in WIDTHS for row in edit_rows(directory, report, size, gigabytes)])
    report.table(
        [
            "`keep`",
            "steps",
            "ids spanned / capacity",
            "most disk / live bytes",
            "`sample(256)` / a plain task's",
        ],
        [keep_row(directory, report, name, size) for size in WIDTHS for name in POLICIES],
    )
    report.table(
        ["`add`", "rejected", "stored", "ratio", "in a plain task"],
        [add_row(directory, report, unit, size) for size in WIDTHS for unit in ("episode", "step")],
    )


def episodes(size: str, count: int) -> dict[str, np.ndarray]:
    steps = states(count, widths=WIDTHS[size])
    return steps | {"truncations": np.arange(count) % EPISODE_STEPS == EPISODE_STEPS - 1}


def step_bytes(steps: dict[str, np.ndarray]) -> int:
    return sum(array[0].nbytes for array in steps.values())


def edit_rows(directory: Path, report: Report, size: str, gigabytes: float) -> list[list[str]]:
    small, large = (edit_costs(directory / "edited", size, each) for each in (gigabytes / 10, gigabytes))
    return [
        [
            f"`{call}`, steps of {size}",
            *(
                f"{duration(time)}, {number(written / 1e6)} MB"
                for time, written in (small[call], large[call])
            ),
            report.at_most(large[call][0] / small[call][0], 2),
        ]
        for call in small
    ]


def edit_costs(path: Path, size: str, gigabytes: float) -> dict[str, tuple[float, float]]:
    """The median seconds that each call takes, and the bytes of the new files that it leaves."""
    block = episodes(size, CAPACITIES[size])
    with mr.open(path) as buffer:
        task = buffer.task("edited")
        while task.stop * step_bytes(block) < gigabytes * 1e9:
            task.extend(block)
        buffer.flush()
        firsts = np.linspace(0.1, 0.8, 2 * EDITS) * task.stop // EPISODE_STEPS * EPISODE_STEPS
        places = (np.arange(first, first + EPISODE_STEPS) for first in firsts.astype(int))
        values = {name: array[:EPISODE_STEPS] for name, array in block.items() if array.dtype != bool}
        calls = {
            "rewrite": lambda: task.rewrite(next(places), values),
            "purge": lambda: (task.discard(next(places)[0]), task.purge()),
        }
        costs = {name: [cost_of(call, path) for _ in range(EDITS)] for name, call in calls.items()}
    shutil.rmtree(path)
    return {name: tuple(map(statistics.median, zip(*each, strict=True))) for name, each in costs.items()}


def cost_of(call: Callable[[], object], path: Path) -> tuple[float, int]:
    def chunks() -> set[tuple[Path, int, int]]:
        return {(file, file.stat().st_mtime_ns, file.stat().st_blocks) for file in path.rglob("c.*")}

    before = chunks()
    return seconds(call), sum(512 * blocks for _, _, blocks in chunks() - before)


# By name, the `keep` and what a block's number adds to its rewards.
POLICIES = {
    "`Reservoir()`": (mr.Reservoir(), 0),
    '`Reservoir(unit="step")`': (mr.Reservoir(unit="step"), 0),
    "`Best()`, random returns": (mr.Best(), 0),
    "`Best()`, rising returns": (mr.Best(), 1),
}


def keep_row(directory: Path, report: Report, name: str, size: str) -> list[str]:
    """Offer a hundred times the capacity, a tenth of it at a time."""
    keep, rise = POLICIES[name]
    capacity, rng = CAPACITIES[size], np.random.default_rng(0)
    block, most_bytes = episodes(size, capacity // 10), 0
    with mr.open(directory / "kept", seed=0) as buffer:
        task, plain = buffer.task("kept", capacity, keep=keep), buffer.task("plain", capacity)
        for count in range(10 * TURNOVERS):
            task.extend(block | {"rewards": rng.standard_normal(capacity // 10) + rise * count})
            most_bytes = max(most_bytes, task.disk_bytes())
        while plain.stop < capacity:
            plain.extend(block)
        buffer.flush()
        times = race({"kept": lambda: task.sample(256), "plain": lambda: plain.sample(256)})
        span, disk = (task.stop - task.start) / capacity, most_bytes / (len(task) * step_bytes(block))
    shutil.rmtree(directory / "kept")
    shown_disk = report.at_most(disk, 2) if size == "20 kB" else f"{number(disk)}×"
    return [name, size, f"{number(span)}×", shown_disk, report.at_most(times["kept"] / times["plain"], 2)]


def add_row(directory: Path, report: Report, unit: str, size: str) -> list[str]:
    """The mean time of a step, with its share of the episode's end and of the erasures."""
    block = episodes(size, CAPACITIES[size])
    step = {name: array[0] for name, array in block.items()} | {"next_obs": block["obs"][0]}

    def adder(task: mr.Task, rise: float) -> Callable[[], None]:
        rewards = itertools.count(0.0, rise)

        def add_an_episode() -> None:
            for position in range(EPISODE_STEPS):
                step["rewards"], step["truncations"] = next(rewards), position == EPISODE_STEPS - 1
                task.add(step)

        return add_an_episode

    with mr.open(directory / "added") as buffer:
        best = mr.Best("returns" if unit == "episode" else "rewards", unit=unit)
        tasks = [
            buffer.task(name, CAPACITIES[size], keep=keep)
            for name, keep in (("a", best), ("b", best), ("c", None))
        ]
        for task in tasks:
            task.extend(block | {"rewards": block["rewards"] + 10})
        calls = {"rejected": adder(tasks[0], -1), "stored": adder(tasks[1], 1), "plain": adder(tasks[2], 1)}
        turns = [
            {name: seconds(call) for name, call in calls.items()}
            for _ in range(2 * len(block["obs"]) // EPISODE_STEPS)
        ]
    shutil.rmtree(directory / "added")
    rejected, stored, plain = (
        statistics.mean(turn[name] for turn in turns) / EPISODE_STEPS for name in calls
    )
    shown = f'{size}, `Best(unit="{unit}")`'
    return [
        shown,
        duration(rejected),
        duration(stored),
        report.at_most(rejected / stored, 1),
        duration(plain),
    ]
