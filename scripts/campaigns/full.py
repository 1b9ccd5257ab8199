"""File systems that are really full."""

import errno
import itertools
import os
import random
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import mmreplay as mr
from campaigns import workload
from campaigns.system import apart, make_image, mounted, require


def run(directory: Path, rounds: int, rng: random.Random) -> Counter[str]:
    tally: Counter[str] = Counter()
    for kind, system in itertools.islice(
        itertools.cycle(itertools.product(workload.KINDS, ("tmpfs", "ext4"))), rounds
    ):
        with mounted_small(directory, system) as place:
            apart(_scenario, place, kind, random.Random(rng.random()))
        tally["rounds"] += 1
    return tally


def mounted_small(directory: Path, system: str) -> AbstractContextManager[Path]:
    if system == "tmpfs":
        return mounted("tmpfs", directory / "mount", "-t", "tmpfs", "-o", "size=24m")
    return mounted(make_image(directory / "image", 32), directory / "mount", "-o", "loop")


def fill(file: Path) -> None:
    with open(file, "ab", buffering=0) as opened:
        for size_bytes in (1 << 20, 4096, 4096):
            with suppress(OSError):
                while True:
                    opened.write(bytes(size_bytes))
            with suppress(OSError):
                os.fsync(opened.fileno())


def _is_refused(call: Callable[..., object], *arguments: object) -> bool:
    try:
        call(*arguments)
    except OSError as error:
        require(error.errno == errno.ENOSPC and isinstance(error, mr.Error), f"it says ENOSPC, not {error!r}")
        return True
    return False


def _scenario(place: Path, kind: str, rng: random.Random) -> None:
    path, ledger = place / "replay.zarr", workload.Ledger()

    def write_until_full(stream: workload.Stream) -> None:
        sizes = rng.choice(((1,), (1, 30), (700,)))
        while not _is_refused(stream.write, rng.choice(sizes)):
            pass
        require(stream.task.stop == ledger.acknowledged, "a call that fails stores nothing")

    (place / "filler").touch()
    (place / "room").write_bytes(bytes(rng.randrange(1 << 20, 3 << 20)))
    with mr.open(path) as buffer:
        stream = workload.Stream(task := workload.create(buffer, kind, 60_000), ledger, 1)
        stream.write(rng.randrange(1000, 3000))
        fill(place / "filler")
        write_until_full(stream)
        if kind == "prioritized":
            _is_refused(task.update_priorities, range(task.stop), 2)
        require(_is_refused(buffer.snapshot, place / "snapshot"), "a snapshot needs room")
        require(not (place / "snapshot").exists(), "a snapshot is complete or absent")
        fill(place / "filler")
        buffer.flush()
        workload.check_buffer(buffer, ledger, ledger.acknowledged, 60_000)
    fill(place / "filler")
    with mr.open(path) as buffer:
        stop = workload.check_buffer(buffer, ledger, ledger.acknowledged, 60_000)
        os.remove(place / "room")
        os.sync()
        write_until_full(stream := workload.Stream(task := buffer[workload.TASK], ledger, 2))
        require(task.stop > stop, "writing goes on once there is room")
        fill(place / "filler")
        task.clear() if rng.random() < 0.5 else task.resize(100)
        os.remove(place / "filler")
        os.sync()
        stream.write(100)
        workload.check_buffer(buffer, ledger, ledger.acknowledged, 100)
