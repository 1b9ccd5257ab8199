"""One file of a closed buffer is altered, cut or deleted. It must be an error, be named, or be harmless."""

import json
import mmap
import os
import random
import shutil
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

import mmreplay as mr
from campaigns import updates, workload
from campaigns.system import BrokenPromise, apart, require
from mmreplay._format.documents import seal

OUTCOMES = ("noticed", "harmless", "resealed")
_ODD_NUMBERS = (0, 1, 3, -1, 2**31, 2**40, 2**62, 2**63 - 1, 1e300, None, "x")


def run(directory: Path, rounds: int, rng: random.Random) -> Counter[str]:
    tally: Counter[str] = Counter()
    outcome = np.frombuffer(mmap.mmap(-1, 8), np.int64)
    for kind in workload.KINDS:
        apart(_prepare, directory / kind, kind)
    for round in range(rounds):
        original = directory / list(workload.KINDS)[round % len(workload.KINDS)]
        # Copied back over, so that it is the buffer in its own place and not a copy.
        shutil.copytree(original, spare := directory / "spare")
        file, resealed, what = harm(original, rng)
        try:
            apart(_check, original, directory / "repaired", file, resealed, outcome)
        except BrokenPromise as error:
            error.add_note(f"{file}: {what}")
            raise
        tally.update(["rounds", OUTCOMES[outcome[0]]])
        shutil.rmtree(original)
        shutil.rmtree(directory / "repaired", ignore_errors=True)
        spare.rename(original)
        apart(lambda: mr.open(original)[workload.TASK]._handle.buffer.close())  # noqa: B023
    return tally


def _prepare(path: Path, kind: str) -> None:
    with mr.open(path) as buffer:
        task, ledger = workload.create(buffer, kind), workload.Ledger()
        streams = [workload.Stream(task, ledger, number, True) for number in (1, 2)]
        for turn in range(50):
            streams[turn % 2].write(11)
        task.label(ids := [200, 300, 500], writer=task.read(ids)["writer"], discarded=[False, True, False])
        task.label(ids, text=[f"by {each}" for each in task.read(ids)["writer"]])
        if kind != "plain":
            updates.add_fields(task)
            updates.write(task, updates.UpdateLedger(), 2)
        task.update_attrs(stage=2)
        task.consumer("learner").close()


def harm(path: Path, rng: random.Random) -> tuple[Path, bool, str]:
    files = sorted(file for file in path.rglob("*") if file.is_file() and file.stat().st_size)
    way = rng.choice(("flip", "flip", "flip", "cut", "delete", "number", "offset"))
    ours = [path / "zarr.json", path / workload.TASK / "zarr.json"]
    if way == "number":
        file = rng.choice(ours + ours[1:] * 3)
        document = json.loads(file.read_bytes())
        holder, key = (document["attributes"], "mmreplay") if file == ours[0] else (document, "attributes")
        parent, name = rng.choice(list(_numbers(holder[key])))
        parent[name] = rng.choice((*_ODD_NUMBERS, parent[name] + 1, parent[name] * 2))
        # Half get a fitting checksum, as from a hostile author.
        if resealed := rng.random() < 0.5:
            holder[key] = seal({name: value for name, value in holder[key].items() if name != "checksum"})
        file.write_text(json.dumps(document))
        return file, resealed, f"{name} = {parent[name]}, resealed: {resealed}"
    if way == "offset":
        # A shard's index, a frame's reference, a link, or the live cursor.
        file = rng.choice([file for file in files if file.name.startswith(("c.", "cursor"))])
        offset = 8 * rng.randrange(min(file.stat().st_size // 8, 16 if "cursor" in file.name else 128))
        content = rng.choice([n for n in _ODD_NUMBERS if isinstance(n, int)]).to_bytes(
            8, "little", signed=True
        )
    else:
        file = rng.choice(files + ours * 3)
        offset = rng.randrange(128 if "cursor" in file.name else file.stat().st_size)
        content = bytes([file.read_bytes()[offset] ^ 1 << rng.randrange(8)])
    spoil(file, way, offset, content)
    return file, False, f"{way} at {offset}: {content.hex()}"


def spoil(file: Path, way: str, offset: int, content: bytes) -> None:
    """Delete the file, cut it at the offset, or in any other way write the content there."""
    if way == "delete":
        file.unlink()
    elif way == "cut":
        os.truncate(file, offset)
    else:
        with open(file, "r+b") as opened:
            opened.seek(offset)
            opened.write(content)


def _numbers(node: object) -> object:
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(value, (dict, list)):
            yield from _numbers(value)
        elif type(value) in (int, float):
            yield node, key


def _check(path: Path, repaired: Path, file: Path, resealed: bool, outcome: np.ndarray) -> None:
    warnings.simplefilter("ignore", mr.errors.StorageWarning)
    noticed = True
    with suppress(mr.Error), mr.open(path, "r") as buffer:
        noticed = bool(buffer.verify())
    if not noticed and not resealed:
        with mr.open(path, "r") as buffer:
            require(
                workload.check_buffer(buffer, workload.Ledger(), 550) == 550, "what verify passes is whole"
            )
        updates.check_copy(path)
    outcome[0] = 2 if resealed else int(not noticed)

    if not resealed:
        losses = mr.repair(path, repaired)
        with mr.open(repaired, "r") as buffer:
            workload.check_batch(steps := buffer[workload.TASK].read(np.arange(buffer[workload.TASK].stop)))
            workload.check_notes(buffer[workload.TASK])
            if not any(loss.files for loss in losses):
                updates.check_batch(steps)
            with suppress(mr.errors.EmptyError):
                workload.check_batch(buffer[workload.TASK].sample(50, view=mr.Sequence(3)))
            lost = sum(len(loss.steps) for loss in losses if not loss.files and "kept" not in loss.problem)
            require(
                len(steps["ids"]) + lost == workload.CAPACITY, "repair copies each step or says it is lost"
            )
            require(noticed or not lost, "repair loses nothing where verify finds nothing")

    # Whatever is done with it, nothing but our own errors may come of it.
    for mode in ("r", "r+"):
        with suppress(mr.Error), mr.open(path, mode) as buffer:
            task = buffer[workload.TASK]
            views = (None, mr.Sequence(3), mr.History(2), mr.Episode(), mr.Sequence(4, cross_episodes=True))
            calls = [lambda view=view, task=task: task.sample(50, view=view) for view in views]
            calls += [
                lambda task=task: task.select(episodes=True).split(0.5)[0].sample(9),
                lambda task=task: task.discard(400),
            ]
            calls += [task.episodes, lambda task=task: task.sample(50, pick=mr.Prioritized())]
            calls += [lambda task=task: workload.Stream(task, workload.Ledger(), 3).write(20), buffer.flush]
            if "state" in task.fields:
                calls.append(lambda task=task: updates.write(task, updates.UpdateLedger(), 1))
            for call in calls:
                with suppress(mr.Error):
                    call()
