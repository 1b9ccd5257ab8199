"""The memory of a single-file Atari trainer, with Stable-Baselines3's buffer and with ours in its place.

The memory is that which only swap could free; the pages of mapped files are the system's to drop.
"""

from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Discrete
from stable_baselines3.common.buffers import ReplayBuffer

from benchmarks.atari import play
from benchmarks.harness import anonymous_bytes, disk_bytes, require_free, require_memory
from benchmarks.report import Report
from mmreplay.integrations.sb3 import DiskReplayBuffer

PLAYED, STEPS = 5000, 50_000
SPACES = Box(0, 255, (4, 84, 84), np.uint8), Discrete(18)


def run(directory: Path, report: Report) -> None:
    require_free(directory, 1)
    require_memory(5)
    steps, rows = play("Breakout", PLAYED), []
    for name, kind, options in (
        ("mmreplay", DiskReplayBuffer, {"path": directory / "plain"}),
        ("mmreplay with zstd", DiskReplayBuffer, {"path": directory / "zstd", "codec": "zstd"}),
        ("stock, with `optimize_memory_usage` (DQN)", ReplayBuffer, {"optimize_memory_usage": True}),
        ("stock (SAC)", ReplayBuffer, {}),
    ):
        before = anonymous_bytes()
        replay = kind(STEPS, *SPACES, "cpu", handle_timeout_termination=False, **options)
        for number in range(STEPS):
            at = slice(number % PLAYED, number % PLAYED + 1)
            replay.add(
                *(steps[key][at] for key in ("obs", "next_obs", "actions", "rewards", "terminals")), {}
            )
            if number % 40 == 39:
                replay.sample(32)
        memory, disk = anonymous_bytes() - before, 0
        if "path" in options:
            replay.close()
            disk = disk_bytes(options["path"])
        del replay
        rows.append([name, f"{memory / 1e6:,.0f} MB", f"{disk / 1e6:,.0f} MB"])
    report.table([f"{STEPS:,} steps of Breakout", "memory that the process adds", "disk"], rows)
