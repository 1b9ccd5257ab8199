"""Windows and tasks, on a million steps that fit in memory.

`SliceSampler` has its cache on.
"""

import os
from pathlib import Path

import numpy as np
from torchrl.data import SliceSampler

import mmreplay as mr
from benchmarks import peers
from benchmarks.harness import EPISODE_STEPS, STEPS, race, require_free, states
from benchmarks.report import Report, duration


def run(directory: Path, report: Report) -> None:
    require_free(directory, 2)
    steps = states(STEPS)
    with mr.open(directory / "views.zarr", seed=0) as buffer:
        task = buffer.task("states", capacity=STEPS)
        task.extend(steps)
        buffer.flush()
        rows = [sequences(report, task, steps, directory), n_step(report, task)]
    report.table(["work", "mmreplay", "beside", "ratio"], [*rows, tasks(report, directory)])


def row(work: str, times: dict[str, float], ratio: str) -> list[str]:
    (_, ours), (peer, theirs) = times.items()
    return [work, duration(ours), f"{peer}: {duration(theirs)}", ratio]


def sequences(report: Report, task: mr.Task, steps: dict[str, np.ndarray], directory: Path) -> list[str]:
    sampler = SliceSampler(slice_len=64, traj_key="episode", cache_values=True, truncated_key=None)
    peer = peers.torchrl_buffer(
        {**steps, "episode": np.arange(STEPS) // EPISODE_STEPS}, directory / "torchrl", sampler=sampler
    )
    os.sync()
    view = mr.Sequence(64)
    times = race(
        {"mmreplay": lambda: task.sample(16, view=view), "TorchRL SliceSampler": lambda: peer.sample(16 * 64)}
    )
    ratio = report.at_least(times["TorchRL SliceSampler"] / times["mmreplay"], 10, "× the speed")
    return row("16 sequences of 64", times, ratio)


def n_step(report: Report, task: mr.Task) -> list[str]:
    view = mr.NStep(3, gamma=0.99)
    times = race({"mmreplay": lambda: task.sample(256, view=view), "a plain one": lambda: task.sample(256)})
    ratio = report.at_most(times["mmreplay"] / times["a plain one"], 2, "× the time")
    return row("`sample(256)` with `NStep(3)`", times, ratio)


def tasks(report: Report, directory: Path) -> list[str]:
    count = STEPS // 50
    arrays = [states(count, seed) for seed in range(50)]
    rng = np.random.default_rng(0)

    def loop() -> object:
        batch = {name: np.empty((16, 64, *array.shape[1:]), array.dtype) for name, array in arrays[0].items()}
        for row, (task, ids) in enumerate(
            zip(rng.integers(50, size=16), rng.integers(count, size=(16, 64)), strict=True)
        ):
            for name, array in arrays[task].items():
                batch[name][row] = array.take(ids, axis=0)
        return batch

    with mr.open(directory / "tasks.zarr", seed=0) as buffer:
        for number, steps in enumerate(arrays):
            buffer.task(f"task-{number}", capacity=count).extend(steps)
        buffer.flush()
        times = race({"mmreplay": lambda: buffer.sample_tasks(16, 64), "NumPy loop": loop})
    ratio = report.at_least(times["NumPy loop"] / times["mmreplay"], 1, "× the speed")
    return row("`sample_tasks(16, 64)` of 50 tasks", times, ratio)
