"""Each file operation of a scenario fails in turn, and the next one works again."""

import errno
import itertools
import mmap
import random
import shutil
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np

import mmreplay as mr
from campaigns import system, updates, workload
from campaigns.system import apart, require
from mmreplay._remote import files as remote_files

CAPACITY = 60
# Snapshots and backups take most of the operations, and this kind has every sort of file that they handle.
COPIED_KIND = "deduplicated"


def run(
    directory: Path, rounds: int | None, rng: random.Random, action: int = system.FAIL_ONCE
) -> Counter[str]:
    """All cases, or that many of them."""
    remote_files._RETRY_DELAYS_S = (0,)
    results = np.frombuffer(mmap.mmap(-1, 16), np.int64)
    cases = []
    for kind, code in itertools.product(workload.KINDS, (errno.ENOSPC, errno.EIO)):
        _case(directory, results, kind, code, system.COUNT, 0)
        cases += [(kind, code, action, number) for number in range(1, results[0] + 1)]
    tally = Counter({"cases in all": len(cases)})
    for case in cases if rounds is None else rng.sample(cases, rounds):
        _case(directory, results, *case)
        tally.update({"rounds": 1, "with an error raised": int(results[1] > 0)})
    return tally


def _case(directory: Path, results: np.ndarray, *case: object) -> None:
    try:
        apart(_scenario, directory / "world", results, *case)
    except system.BrokenPromise as error:
        error.add_note(f"kind, errno, action, operation: {case}")
        raise
    shutil.rmtree(directory / "world")


def _scenario(world: Path, results: np.ndarray, kind: str, code: int, action: int, chosen: int) -> None:
    path, ledger, failures, done = world / "replay.zarr", workload.Ledger(), [], set()

    def attempt(call: Callable[..., object], *arguments: object, **options: object) -> object:
        try:
            result = call(*arguments, **options)
        except mr.Error as error:
            require(
                isinstance(error, OSError) and error.errno == code, f"the failure is told as it is: {error!r}"
            )
            failures.append(error)
            return None
        done.add(call.__name__)
        return result

    updated = updates.UpdateLedger()

    def write(stream: workload.Stream, count: int) -> None:
        attempt(stream.write, count)

    world.mkdir()
    system.arm(world, action, chosen, code)
    for number in (1, 2):
        if (buffer := attempt(mr.open, path, sync_every=3600)) is None:
            continue
        if task := attempt(workload.create, buffer, kind, CAPACITY):
            stream = workload.Stream(task, ledger, number)
            write(stream, 1)
            write(stream, 50)
            if number == 1:
                if consumer := attempt(task.consumer, "learner"):
                    attempt(workload.take_notes, task, stream, consumer)
                attempt(ledger.flush, buffer)
                attempt(task.add_field, "extra", mr.Field((), "int16", default=7))
                write(stream, 1)
                if kind == COPIED_KIND:
                    attempt(updates.add_fields, task)
                if "add_fields" in done and ledger.acknowledged:
                    attempt(updates.write, task, updated, 1)
                if kind == COPIED_KIND:
                    attempt(buffer.snapshot, world / "snapshot")
            else:
                if (batch := attempt(workload.sample, task)) and attempt(lambda: task.alpha):
                    attempt(task.update_priorities, batch["ids"], 2)
                attempt(task.resize, CAPACITY - 10)
                if kind == COPIED_KIND:
                    attempt(buffer.backup, world / "backup")
        attempt(buffer.close)
    if "backup" in done and (restored := attempt(mr.restore, world / "backup", world / "restored")):
        attempt(restored.close)
    results[:] = system.disarm(), len(failures)

    stop = workload.check_path(path, ledger, ledger.acknowledged, CAPACITY - 10)
    require(stop == ledger.acknowledged, "a call that fails stores nothing")
    updates.check_after_a_kill(path, updated, "r")
    workload.check_promised_notes(path, ledger.noted)
    for name, call in {"snapshot": "snapshot", "restored": "restore"}.items():
        if call in done or (world / name).exists():
            workload.check_path(world / name, ledger, 1, CAPACITY - 10)
    workload.check_writable(path, kind, 1)
