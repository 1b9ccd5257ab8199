"""Checkpoints and rewinds of 10 GB beside `cp -r`, for narrow steps and for steps with a wide mutable field.

Between two checkpoints, 1% more steps are added, and 100 batches of 256 steps are updated at random. Times
are medians of three turns, but that of the first checkpoint is one run. The waits are the longest single
calls of another process during three further checkpoints, and then during as long a time without any. Both
include page faults and the system's scheduling. That process makes a call every millisecond: an `add`, or an
update of 256 priorities and of 16 steps' latents.

The disk's file system matters for the latents: XFS and Btrfs share the blocks that have not changed.
"""

import multiprocessing
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import mmreplay as mr
from benchmarks.harness import STEPS, require_free, seconds, states
from benchmarks.report import Report, duration, number

GIGABYTES = 10.2
TURNS = 3
LATENT = 2048 + 32 * 16  # The numbers in the recurrent state of DreamerV3's model of 12 million parameters.
Steps = dict[str, np.ndarray]


def dreamer_steps(count: int) -> Steps:
    rng = np.random.default_rng(0)
    return {
        "image": rng.integers(0, 256, (count, 64, 64, 3), np.uint8),
        "latent": rng.standard_normal((count, LATENT), np.float32),
        "rewards": rng.standard_normal(count, np.float32),
    }


def run(directory: Path, report: Report) -> None:
    require_free(directory, 50)
    columns = [measure(directory, steps, report) for steps in (states(STEPS), dreamer_steps(4096))]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    report.table(["10 GB with priorities", "`states`", "images, and 10 kB of mutable latents"], rows)


def measure(directory: Path, steps: Steps, report: Report) -> dict[str, str]:
    path, rng = directory / "replay.zarr", np.random.default_rng(0)
    fields = {
        name: mr.Field(each.shape[1:], each.dtype, mutable=name == "latent") for name, each in steps.items()
    }
    total = int(GIGABYTES * 1e9) // (24 + sum(each[0].nbytes for each in steps.values()))
    with mr.open(path) as buffer:
        task = buffer.task("a", fields=fields)
        task.prioritize()

        def extend(count: int) -> None:
            for done in range(0, count, len(steps["rewards"])):
                task.extend({name: array[: count - done] for name, array in steps.items()})

        def train() -> None:
            extend(total // 100)
            for _ in range(100):
                update(task, rng, latents=256)
            buffer.flush()

        def checkpoint() -> tuple[float, float]:
            """The seconds, and the bytes that the checkpoint shares with nothing."""
            os.sync()
            free = shutil.disk_usage(path).free
            return seconds(lambda: buffer.checkpoint(keep=9)), max(free - shutil.disk_usage(path).free, 0)

        def copy() -> float:
            os.sync()
            command = ["cp", "-r", "--reflink=never", path / "a", directory / "copy"]
            copy_s = seconds(lambda: subprocess.run(command, check=True))
            shutil.rmtree(directory / "copy")
            return copy_s

        extend(total)
        buffer.flush()
        first = checkpoint()
        turns = []
        for _ in range(TURNS):
            unchanged = checkpoint()
            extend(total // 100)
            buffer.flush()
            added = checkpoint()
            train()
            trained = checkpoint()
            buffer.checkpoint(keep=1)
            train()
            os.sync()
            turns.append((*unchanged, *added, *trained, seconds(buffer.rewind), copy()))
            buffer.checkpoint(keep=1)
        *costs, rewind_s, copy_s = map(statistics.median, zip(*turns, strict=True))
        one_step = {name: array[0] for name, array in steps.items()}
        add_s = longest_calls(buffer, lambda: task.add(one_step))
        update_s = longest_calls(buffer, lambda: update(task, rng, latents=16))
    shutil.rmtree(path)

    def cost(time_s: float, size_bytes: float) -> str:
        return f"{duration(time_s)}, {number(size_bytes / 1e6)} MB"

    def wait(during_s: float, without_s: float) -> str:
        return f"{report.at_most(1e3 * during_s, 50, ' ms')}; {duration(without_s)} without checkpoints"

    return {
        "the first checkpoint": cost(*first),
        "another, with nothing changed": cost(*costs[0:2]),
        "after 1% more steps": cost(*costs[2:4]),
        "after 1% more, and updates all over": cost(*costs[4:6]),
        "a writer's longest `add`": wait(*add_s),
        "an updater's longest call": wait(*update_s),
        "`cp -r`, unsynced": duration(copy_s),
        "a rewind, synced": f"{duration(rewind_s)}, {report.at_most(rewind_s / copy_s, 0.1)}",
    }


def update(task: mr.Task, rng: np.random.Generator, latents: int) -> None:
    ids = rng.integers(task.stop, size=256)
    task.update_priorities(ids, rng.random(256))
    if "latent" in task.fields:
        task.update(ids[:latents], latent=np.full((latents, LATENT), rng.random(), np.float32))


def longest_calls(buffer: mr.Buffer, call: Callable[[], object]) -> tuple[float, float]:
    """Another process's longest call while this one takes checkpoints, and while it rests."""
    fork = multiprocessing.get_context("fork")
    longest, stop = fork.RawValue("d", 0), fork.RawValue("b", 0)

    def keep_calling() -> None:
        while not stop.value:
            call_s = seconds(call)
            longest.value = max(longest.value, call_s)
            time.sleep(0.001)

    process = fork.Process(target=keep_calling)
    process.start()
    time.sleep(3)  # It opens the buffer, and maps the chunks.
    longest.value = 0
    busy_s = seconds(lambda: [buffer.checkpoint(keep=2) for _ in range(TURNS)])
    during_s, longest.value = longest.value, 0
    time.sleep(busy_s)
    without_s, stop.value = longest.value, 1
    process.join()
    return during_s, without_s
