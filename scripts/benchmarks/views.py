"""Priorities, windows and tasks, on a million steps that fit in memory."""

import os
from pathlib import Path

import cpprb
import numpy as np
from torchrl.data import SliceSampler

import mmreplay as mr
from benchmarks import peers
from benchmarks.harness import EPISODE_STEPS, STEPS, Report, race, require_free, states


def run(directory: Path, report: Report) -> None:
    require_free(directory, 2)
    steps = states(STEPS)
    with mr.open(directory / "views.zarr", seed=0) as buffer:
        task = buffer.task("states", capacity=STEPS)
        task.extend(steps)
        buffer.flush()
        sequences(report, task, steps, directory)
        n_step(report, task)
        prioritized(report, task, steps)
    tasks(report, directory)


def prioritized(report: Report, task: mr.Task, steps: dict[str, np.ndarray]) -> None:
    task.prioritize(alpha=0.6)
    peer = peers.cpprb_buffer(steps, cpprb.PrioritizedReplayBuffer, alpha=0.6)
    rng = np.random.default_rng(0)
    everything = rng.random(STEPS)
    task.update_priorities(np.arange(STEPS), everything)
    peer.update_priorities(np.arange(STEPS), everything)
    priorities, pick = rng.random(256, np.float32), mr.Prioritized(beta=0.4)
    times = race(
        {
            "mmreplay": lambda: task.update_priorities(task.sample(256, pick=pick)["ids"], priorities),
            "cpprb": lambda: peer.update_priorities(peer.sample(256, beta=0.4)["indexes"], priorities),
        }
    )
    report.times("prioritized sample(256) and update", times)
    report.at_least("speed against cpprb", times["cpprb"] / times["mmreplay"], 4)


def sequences(report: Report, task: mr.Task, steps: dict[str, np.ndarray], directory: Path) -> None:
    sampler = SliceSampler(slice_len=64, traj_key="episode", cache_values=True, truncated_key=None)
    peer = peers.torchrl_buffer(
        {**steps, "episode": np.arange(STEPS) // EPISODE_STEPS}, directory / "torchrl", sampler=sampler
    )
    os.sync()
    view = mr.Sequence(64)
    times = race(
        {"mmreplay": lambda: task.sample(16, view=view), "TorchRL SliceSampler": lambda: peer.sample(16 * 64)}
    )
    report.times("16 sequences of 64", times)
    report.at_least("speed against TorchRL", times["TorchRL SliceSampler"] / times["mmreplay"], 10)


def n_step(report: Report, task: mr.Task) -> None:
    view = mr.NStep(3, gamma=0.99)
    times = race({"plain": lambda: task.sample(256), "NStep(3)": lambda: task.sample(256, view=view)})
    report.times("sample(256) with NStep(3)", times)
    report.at_most("time against a plain sample", times["NStep(3)"] / times["plain"], 2)


def tasks(report: Report, directory: Path) -> None:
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
    report.times("sample_tasks(16, 64) over 50 tasks", times)
    report.at_least("speed against the loop", times["NumPy loop"] / times["mmreplay"], 1)
