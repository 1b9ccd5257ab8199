"""Writers, a learner and an annotator run for a long time. Memory, descriptors and disk must stay flat."""

import mmap
import os
import random
import shutil
import statistics
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

import mmreplay as mr
from campaigns import workload
from campaigns.system import Child, apart, require

CAPACITY = 2000
# How much the last quarter's median may exceed the second's. The first is for warming up.
SLACK = {"kB of memory": (1.05, 2000), "descriptors": (1, 2), "maps": (1.1, 20), "kB of disk": (1.1, 1000)}


def run(directory: Path, seconds: int, rng: random.Random) -> Counter[str]:
    """A round is a second."""
    path, turns = directory / "replay.zarr", np.frombuffer(mmap.mmap(-1, 32), np.int64)
    ledgers = {kind: workload.Ledger() for kind in workload.KINDS}
    apart(_create, path)
    seen: list[dict[str, int]] = []
    with ExitStack() as stack:
        children = [
            stack.enter_context(Child(_repeat, role, path, ledgers, number, rng.random(), turns))
            for number, role in enumerate((_write, _write, _learn, _annotate))
        ]
        for _ in range(seconds):
            time.sleep(1)
            for child in children:
                require(
                    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None, "all go on"
                )
            seen.append(_use([child.pid for child in children], directory))
    tally = Counter({"rounds": seconds, "batches": int(turns[2]) * len(ledgers)})
    with mr.open(path) as buffer:
        require(not buffer.verify(), "verify finds nothing")
        tally["steps"] = sum(buffer[kind].stop for kind in ledgers)
    for name, (factor, more) in SLACK.items():
        early, late = (
            int(
                statistics.median(
                    each[name] for each in seen[part * seconds // 4 : (part + 1) * seconds // 4]
                )
            )
            for part in (1, 3)
        )
        require(late <= early * factor + more, f"{name} stay flat, and do not go from {early} to {late}")
        tally[f"{name} (from {early})"] = late
    return tally


def _use(pids: list[int], directory: Path) -> dict[str, int]:
    use: Counter[str] = Counter()
    for process in (Path("/proc", str(pid)) for pid in pids):
        use["kB of memory"] += int((process / "status").read_text().partition("RssAnon:")[2].split()[0])
        use["descriptors"] += len(os.listdir(process / "fd"))
        use["maps"] += (process / "maps").read_text().count("\n")
    for folder, _, names in os.walk(directory):
        for name in names:
            with suppress(FileNotFoundError):
                use["kB of disk"] += os.lstat(os.path.join(folder, name)).st_blocks // 2
    return use


def _create(path: Path) -> None:
    with mr.open(path) as buffer:
        for kind in workload.KINDS:
            workload.Stream(workload.create(buffer, kind, CAPACITY, kind), workload.Ledger(), 99).write(
                CAPACITY
            )


def _repeat(role: Callable, path: Path, ledgers: dict, number: int, seed: float, turns: np.ndarray) -> None:
    buffer, rng = mr.open(path, sync_every=1), random.Random(seed)
    streams = [workload.Stream(buffer[kind], ledger, number + 1) for kind, ledger in ledgers.items()]
    for _ in role(buffer, streams, rng):
        turns[number] += 1
        time.sleep(0.05)


def _write(buffer: mr.Buffer, streams: list[workload.Stream], rng: random.Random):
    while True:
        for stream in streams:
            stream.write(rng.choice((1, 1, 1, 30)))
        yield


def _learn(buffer: mr.Buffer, streams: list[workload.Stream], rng: random.Random):
    selections = [stream.task.select(episodes=True).split(0.2)[0] for stream in streams]
    while True:
        for stream, selection in zip(streams, selections, strict=True):
            workload.check_batch(selection.sample(16))
            if (batch := workload.sample(task := stream.task)) and task.alpha is not None:
                task.update_priorities(batch["ids"], batch["count"] % 5 + 1)
        yield


def _annotate(buffer: mr.Buffer, streams: list[workload.Stream], rng: random.Random):
    consumers, beside = [stream.task.consumer("learner") for stream in streams], Path(buffer.path).parent
    while True:
        for _ in range(40):
            for stream, consumer in zip(streams, consumers, strict=True):
                workload.take_notes(stream.task, stream, consumer)
            yield
        shutil.rmtree(beside / "snapshot", ignore_errors=True)
        buffer.snapshot(beside / "snapshot")
        buffer.backup(beside / "backup", keep=1)
        with mr.open(buffer.path, "r") as other:
            workload.sample(other["plain"])
