"""Random rows that are not in memory, beside TorchRL's storage, a plain map and the disk itself.

fio reads 8 kB and 28 kB blocks directly into buffers that it reuses, at a queue depth of 64. mmreplay reads
through the page cache, which costs CPU time for each page. The disk is shared, and its speed swings, so each
contender has the best of five turns.
"""

import ctypes
import json
import mmap
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import mmreplay as mr
from benchmarks import peers
from benchmarks.atari import GAMES, play
from benchmarks.harness import require_free, seconds
from benchmarks.report import Report, number

FILE_BYTES = 4 * 10**9
REST_S = 2  # A virtual disk may ration its reads, and one contender must not use up the next one's.


def run(directory: Path, report: Report) -> None:
    require_free(directory, 10)
    if not shutil.which("fio"):
        raise SystemExit('the group "cold" needs fio')
    stacks = np.concatenate([play(game, 1000)["obs"] for game in GAMES])
    table = []
    for rows in (stacks[:, -1].copy(), stacks):
        (directory / "rows").mkdir()
        ours, torchrl, plain, fio = compare(directory / "rows", rows)
        shutil.rmtree(directory / "rows")
        ratios = (
            report.at_least(ours / torchrl, 10),
            report.at_least(ours / plain, 10),
            report.at_least(100 * ours / fio, 90, "%"),
        )
        table.append([f"{rows[0].nbytes / 1000:.0f} kB", *map(number, (ours, torchrl, plain, fio)), *ratios])
    report.table(
        [
            "rows a second",
            "mmreplay",
            "TorchRL memmap",
            "`np.memmap`",
            "fio",
            "against TorchRL",
            "against `np.memmap`",
            "of fio",
        ],
        table,
    )


def drop_from_cache(directory: Path) -> None:
    """Only our own files, and only the pages that nobody maps."""
    for file in filter(Path.is_file, directory.rglob("*")):
        with open(file, "rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def compare(directory: Path, rows: np.ndarray) -> list[float]:
    row_bytes = rows[0].nbytes
    count = FILE_BYTES // rows.nbytes * len(rows)
    peer = peers.ReplayBuffer(storage=peers.LazyMemmapStorage(count, scratch_dir=directory / "torchrl"))
    with mr.open(directory / "ours") as buffer:
        task = buffer.task("rows", capacity=count)
        while task.stop < count:
            task.extend(obs=rows)
            peer.extend(peers.tensors({"obs": rows}))

    # Each reads a few percent of its file, so that hardly any row is found in memory.
    def ours() -> float:
        drop_from_cache(directory)
        batches = count // 256 // 25
        with mr.open(directory / "ours", "r") as buffer:
            return 256 * batches / seconds(lambda: all(buffer["rows"].sample(256) for _ in range(batches)))

    (file,) = (directory / "torchrl").rglob("obs.memmap")

    def forget() -> None:
        tensor = peer.storage._storage["obs"]
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes), mmap.MADV_DONTNEED
        )
        drop_from_cache(directory)

    def torchrl() -> float:
        forget()
        return 512 / seconds(lambda: (peer.sample(256), peer.sample(256)))

    def plain() -> float:
        forget()
        mapped, ids = np.memmap(file, np.uint8, "r").reshape(count, -1), np.random.randint(count, size=512)
        return 512 / seconds(lambda: mapped[ids])

    def fio() -> float:
        options = f"--rw=randread --direct=1 --ioengine=libaio --iodepth=64 --bs={-(-row_bytes // 4096) * 4}k"
        command = [
            "fio",
            "--name=disk",
            f"--filename={file}",
            "--readonly",
            "--time_based",
            "--runtime=1",
            "--output-format=json",
        ]
        return json.loads(subprocess.check_output(command + options.split()))["jobs"][0]["read"]["iops"]

    def rested(call: Callable[[], float]) -> float:
        time.sleep(REST_S)
        return call()

    runs = [[rested(call) for call in (ours, torchrl, plain, fio)] for _ in range(5)]
    # The disk's speed is the most that it was seen to give, so each has its best turn.
    return np.max(runs, axis=0).tolist()
