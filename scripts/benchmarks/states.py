"""Sampling, priorities and writing, on a million steps that fit in memory.

`add` is to a full buffer, over rounds long enough to take in commits and evictions. NumPy is `take` and plain
assignment. The batches of Stable-Baselines3 and TorchRL are tensors.
"""

import os
import shutil
import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np

import mmreplay as mr
from benchmarks import peers
from benchmarks.harness import STEPS, numpy_sampler, race, require_free, seconds, states
from benchmarks.report import Report, duration

ENVS = 4096
TARGETS = {
    "sample(256)": {"cpprb": 5, "NumPy in RAM": 1.5, "TorchRL memmap": 10},
    "add": {"Stable-Baselines3": 2},
    "prioritized sample(256) and update": {"cpprb": 6},
}


def run(directory: Path, report: Report) -> None:
    require_free(directory, 3)
    steps = states(STEPS)
    others = (
        peers.cpprb_buffer(steps),
        peers.sb3_buffer(steps),
        peers.torchrl_buffer(steps, directory / "torchrl"),
    )
    with mr.open(directory / "states.zarr", seed=0) as buffer:
        task = buffer.task("states", capacity=STEPS)
        task.extend(steps)
        buffer.flush()
        os.sync()
        report.chart["sample(256)"] = sample(task, steps, *others)
        report.chart["add"] = add(task, steps, *others)
        buffer.drop("states")
        (task := buffer.task("prioritized", capacity=STEPS)).extend(steps)
        buffer.flush()
        report.chart["prioritized sample(256) and update"] = prioritized(task, steps)
    tabulate(report)
    bulk(report, directory, steps)


def tabulate(report: Report) -> None:
    names = list(report.chart["sample(256)"])
    report.table(
        ["time", *names],
        [
            [work, *(duration(times[name]) if name in times else "" for name in names)]
            for work, times in report.chart.items()
        ],
    )
    report.table(
        ["speed of", "against", "ratio"],
        [
            [work, peer, report.at_least(times[peer] / times["mmreplay"], target)]
            for work, times in report.chart.items()
            for peer, target in TARGETS[work].items()
        ],
    )


def sample(task, steps, cpprb, sb3, torchrl) -> dict[str, float]:
    return race(
        {
            "mmreplay": lambda: task.sample(256),
            "NumPy in RAM": numpy_sampler(steps, 0),
            "cpprb": lambda: cpprb.sample(256),
            "Stable-Baselines3": lambda: sb3.sample(256),
            "TorchRL memmap": lambda: torchrl.sample(256),
        }
    )


def prioritized(task: mr.Task, steps: dict[str, np.ndarray]) -> dict[str, float]:
    task.prioritize(alpha=0.6)
    peer = peers.cpprb_buffer(steps, peers.cpprb.PrioritizedReplayBuffer, alpha=0.6)
    rng = np.random.default_rng(0)
    everything = rng.random(STEPS)
    task.update_priorities(np.arange(STEPS), everything)
    peer.update_priorities(np.arange(STEPS), everything)
    priorities, pick = rng.random(256, np.float32), mr.Prioritized(beta=0.4)
    return race(
        {
            "mmreplay": lambda: task.update_priorities(task.sample(256, pick=pick)["ids"], priorities),
            "cpprb": lambda: peer.update_priorities(peer.sample(256, beta=0.4)["indexes"], priorities),
        }
    )


def add(task, steps, cpprb, sb3, torchrl) -> dict[str, float]:
    obs, actions, next_obs = (steps[name][0].copy() for name in ("obs", "actions", "obs"))  # It stands still.
    batched = obs[None], next_obs[None], actions[None], np.ones(1, np.float32), np.zeros(1, bool), [{}]
    tensor = peers.tensors(steps)[0]
    arrays = list(steps.values())
    position = 0

    def assign() -> None:
        nonlocal position
        i = position = (position + 1) % STEPS
        a, b, c, d, e, f = arrays
        a[i], b[i], c[i], d[i], e[i], f[i] = obs, actions, 1.0, next_obs, False, False

    def into(buffer) -> Callable[[], object]:
        return lambda: buffer.add(
            obs=obs, actions=actions, rewards=1.0, next_obs=next_obs, terminals=False, truncations=False
        )

    # Rounds this long take in the creation of chunks, and the commits and evictions in the background.
    times = race(
        {"mmreplay": into(task), "Stable-Baselines3": lambda: sb3.add(*batched)}, rounds=5, round_s=5
    )
    return times | race(
        {"NumPy in RAM": assign, "cpprb": into(cpprb), "TorchRL memmap": lambda: torchrl.add(tensor)}
    )


def bulk(report: Report, directory: Path, steps: dict[str, np.ndarray]) -> None:
    steps = {name: array[: STEPS // ENVS * ENVS] for name, array in steps.items()}
    vector_steps = [
        {name: array[i :: STEPS // ENVS].copy() for name, array in steps.items()}
        for i in range(STEPS // ENVS)
    ]
    fields = {name: mr.Field(array.shape[1:], array.dtype) for name, array in steps.items()}
    place = directory / "bulk"

    def plain() -> float:
        def write() -> None:
            with open(place / "file", "wb", buffering=0) as file:
                for array in steps.values():
                    file.write(array.data)
                os.fsync(file.fileno())

        return seconds(write)

    def stored(write: Callable[[mr.Task], object]) -> float:
        with mr.open(place) as buffer:
            task = buffer.task("states", capacity=STEPS, fields=fields)
            return seconds(lambda: (write(task), buffer.flush()))

    def vector(task: mr.Task) -> None:
        writer = task.writer(ENVS)
        for step in vector_steps:
            writer.add(step)

    calls = {
        "file write and fsync": plain,
        "extend": lambda: stored(lambda task: task.extend(steps)),
        f"vector add of {ENVS}": lambda: stored(vector),
    }
    runs: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(9):
        for name, call in calls.items():
            place.mkdir()
            runs[name].append(call())
            shutil.rmtree(place)
            os.sync()
    times = {name: statistics.median(values) for name, values in runs.items()}
    file_s = times.pop("file write and fsync")
    report.table(
        ["a million steps, and `flush`", "mmreplay", "one file's write and fsync", "speed against that"],
        [
            [name, duration(s), duration(file_s), report.at_least(file_s / s, 0.5)]
            for name, s in times.items()
        ],
    )
