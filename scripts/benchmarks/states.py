"""Uniform sampling and writing, on a million steps that fit in memory."""

import os
import shutil
import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np

import mmreplay as mr
from benchmarks import peers
from benchmarks.harness import STEPS, Report, race, require_free, seconds, states

ENVS = 4096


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
        sample(report, task, steps, *others)
        add(report, task, steps, *others)
    bulk(report, directory, steps)


def sample(report, task, steps, cpprb, sb3, torchrl) -> None:
    rng = np.random.default_rng(0)

    def take() -> object:
        ids = rng.integers(STEPS, size=256)
        return {name: array.take(ids, axis=0) for name, array in steps.items()}

    times = race(
        {
            "mmreplay": lambda: task.sample(256),
            "ndarray.take": take,
            "cpprb": lambda: cpprb.sample(256),
            "Stable-Baselines3": lambda: sb3.sample(256),
            "TorchRL memmap": lambda: torchrl.sample(256),
        }
    )
    report.times("sample(256)", times)
    for peer, target in (("cpprb", 3), ("TorchRL memmap", 10), ("ndarray.take", 1)):
        report.at_least(f"speed against {peer}", times[peer] / times["mmreplay"], target)


def add(report, task, steps, cpprb, sb3, torchrl) -> None:
    obs, actions, next_obs = (steps[name][0].copy() for name in ("obs", "actions", "next_obs"))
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
    times |= race(
        {"NumPy assignment": assign, "cpprb": into(cpprb), "TorchRL memmap": lambda: torchrl.add(tensor)}
    )
    report.times("add, to a full buffer", times)
    report.at_least("speed against Stable-Baselines3", times["Stable-Baselines3"] / times["mmreplay"], 1.5)


def bulk(report: Report, directory: Path, steps: dict[str, np.ndarray]) -> None:
    steps = {name: array[: STEPS // ENVS * ENVS] for name, array in steps.items()}
    vector_steps = [
        {name: array[i : i + ENVS] for name, array in steps.items()} for i in range(0, STEPS - ENVS, ENVS)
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
    report.times("a million steps, through flush", times)
    for name in list(calls)[1:]:
        report.at_least(f"speed of {name} against the file", times["file write and fsync"] / times[name], 0.5)
