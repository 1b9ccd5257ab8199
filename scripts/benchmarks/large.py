"""One run on a buffer of 1.5 times the machine's memory: written, killed, resumed and sampled.

Each samples batches of 256 for 15 seconds. Afterwards 100 of mmreplay's batches are compared with the source.
"""

import multiprocessing
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import mmreplay as mr
from benchmarks.atari import GAMES, play
from benchmarks.harness import anonymous_bytes, memory_bytes, require_free, seconds
from benchmarks.report import Report, number

BLOCK = 250
SAMPLING_S = 15


def run(directory: Path, report: Report) -> None:
    require_free(directory, 1.6 * memory_bytes() / 1e9)
    stacks = np.concatenate([play(game, 2 * BLOCK)["obs"] for game in GAMES])
    np.save(directory / "stacks.npy", stacks)
    count = (int(1.5 * memory_bytes()) // stacks.nbytes + 1) * len(stacks)

    # In processes of their own, which hold none of the peers' libraries.
    context = multiprocessing.get_context("spawn")
    figures = context.Array("d", 2, lock=False)
    began = time.perf_counter()
    with mr.open(directory / "ours") as buffer:
        buffer.task("rows", capacity=count)
    with mr.open(directory / "ours", "r") as buffer:
        (writer := context.Process(target=write, args=(directory, count, figures))).start()
        buffer["rows"].wait(count // 2, timeout=3600)
        writer.kill()
        writer.join()
    for function in (write, sample):
        (process := context.Process(target=function, args=(directory, count, figures))).start()
        process.join()
        if process.exitcode:
            raise SystemExit(f"{function.__name__} failed")
        if function is write:
            writing = count / (time.perf_counter() - began)
    shutil.rmtree(directory / "ours")

    from benchmarks import peers

    peer = peers.ReplayBuffer(storage=peers.LazyMemmapStorage(count, scratch_dir=directory / "torchrl"))
    data = peers.tensors({"obs": stacks})
    elapsed = seconds(lambda: [peer.extend(data) for _ in range(count // len(stacks))])
    report.table(
        [f"{count * stacks[0].nbytes / 1e9:.1f} GB", "mmreplay", "TorchRL memmap"],
        [
            ["rows written a second", number(writing), number(count / elapsed)],
            ["rows sampled a second", number(figures[1]), number(rows_a_second(lambda: peer.sample(256)))],
            ["peak anonymous memory", report.at_most(figures[0] / 1e6, 300, " MB"), ""],
        ],
    )


def rows_a_second(draw: Callable[[], object]) -> float:
    batches, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < SAMPLING_S:
        draw()
        batches += 1
    return 256 * batches / elapsed


def write(directory: Path, count: int, figures: Any) -> None:
    stacks = np.load(directory / "stacks.npy", mmap_mode="r")
    with mr.open(directory / "ours") as buffer:
        task = buffer["rows"]
        while (stop := task.stop) < count:
            task.extend(obs=stacks[stop % len(stacks) :][:BLOCK])
            figures[0] = max(figures[0], anonymous_bytes())


def sample(directory: Path, count: int, figures: Any) -> None:
    stacks = np.load(directory / "stacks.npy", mmap_mode="r")
    with mr.open(directory / "ours", "r") as buffer:
        task = buffer["rows"]
        figures[1] = rows_a_second(lambda: task.sample(256))
        for _ in range(100):
            batch = task.sample(256)
            if len(task) != count or not np.array_equal(batch["obs"], stacks[batch["ids"] % len(stacks)]):
                raise SystemExit("a row is wrong")
            figures[0] = max(figures[0], anonymous_bytes())
