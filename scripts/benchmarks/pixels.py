"""Deduplicated and compressed Atari frames, in memory.

5,000 steps of each game are repeated until a task of 50,000 has turned over. With zstd, a batch is 160 frames
to decode.
"""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from stable_baselines3.common.buffers import ReplayBuffer

import mmreplay as mr
from benchmarks.atari import GAMES, play
from benchmarks.harness import disk_bytes, race, require_free
from benchmarks.report import Report, duration

PLAYED = 5000
CAPACITY = 10 * PLAYED


def run(directory: Path, report: Report) -> None:
    require_free(directory, 2)
    torch.set_num_threads(1)
    rows = []
    for game in GAMES:
        rows.append([game, *compare(directory / game, report, play(game, PLAYED))])
        shutil.rmtree(directory / game)
    header = ["disk a step, deduplicated", "with zstd", "`sample(32)`: Stable-Baselines3"]
    report.table(["game", *header, "deduplicated, and its speed", "with zstd, and its time"], rows)


def compare(path: Path, report: Report, steps: dict[str, np.ndarray]) -> list[str]:
    peer = ReplayBuffer(
        CAPACITY, Box(0, 255, (4, 84, 84), np.uint8), Discrete(18), "cpu", handle_timeout_termination=False
    )
    peer.observations.reshape(-1, *steps["obs"].shape)[:] = steps["obs"]
    peer.next_observations.reshape(-1, *steps["obs"].shape)[:] = steps["next_obs"]
    peer.full = True
    fields = {name: mr.Field(array.shape[1:], array.dtype) for name, array in steps.items()}
    with mr.open(path, seed=0) as buffer:
        for name, codec in (("deduplicated", None), ("zstd", "zstd")):
            obs = mr.Field((4, 84, 84), "uint8", dedupe=True, stack=4, codec=codec)
            task = buffer.task(name, capacity=CAPACITY, fields={**fields, "obs": obs})
            # Past the capacity, so that what is kept behind the window counts too.
            while task.stop < 1.2 * CAPACITY:
                task.extend(steps)
        buffer.flush()
        sizes = {name: disk_bytes(path / name) / CAPACITY / 1000 for name in buffer.tasks}
        times = race(
            {"Stable-Baselines3": partial(peer.sample, 32)}
            | {n: partial(buffer[n].sample, 32) for n in buffer.tasks}
        )
    theirs, deduplicated, zstd = times.values()
    return [
        report.at_most(sizes["deduplicated"], 7.6, " kB"),
        report.at_most(sizes["zstd"], 1.5, " kB"),
        duration(theirs),
        f"{duration(deduplicated)}: {report.at_least(theirs / deduplicated, 1.5)}",
        f"{duration(zstd)}: {report.at_most(zstd / theirs, 3)}",
    ]
