"""Deduplicated and compressed Atari frames, in memory."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from stable_baselines3.common.buffers import ReplayBuffer

import mmreplay as mr
from benchmarks.atari import GAMES, play
from benchmarks.harness import Report, disk_bytes, race, require_free

PLAYED = 5000
CAPACITY = 10 * PLAYED


def run(directory: Path, report: Report) -> None:
    require_free(directory, 2)
    torch.set_num_threads(1)
    for game in GAMES:
        compare(directory / game, report, game, play(game, PLAYED))
        shutil.rmtree(directory / game)


def compare(path: Path, report: Report, game: str, steps: dict[str, np.ndarray]) -> None:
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
    report.times(f"{game}: sample(32)", times)
    report.at_least(
        "deduplicated: speed against SB3", times["Stable-Baselines3"] / times["deduplicated"], 1.5
    )
    report.at_most("zstd: time against SB3", times["zstd"] / times["Stable-Baselines3"], 3)
    report.at_most("deduplicated: disk a step", sizes["deduplicated"], 7.6, "kB")
    report.at_most("zstd: disk a step", sizes["zstd"], 1.5, "kB")
