"""One file is altered, cut or deleted, after a call that has returned or was killed.

It must be an error, be named by `verify`, or be harmless. A repair gives each step as it was or says that
some are lost, and never brings back an erased step or an old value.
"""

import random
import shutil
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

import mmreplay as mr
from campaigns.damage import harm, spoil
from campaigns.editing import promises
from campaigns.editing.cases import run_cases
from campaigns.editing.history import DISCARDED, LATER, REWRITTEN, Round, Rows
from campaigns.editing.kills import kill_call
from campaigns.editing.steps import corrections
from campaigns.system import BrokenPromise, apart, require
from campaigns.workload import TASK
from mmreplay._format.names import CHECKPOINTS

# The files that only edited tasks and those with a `keep` have.
_OWN_FILES = ("_index/erased-*/c.*", "_index/amends*/c.*", "_index/scores*/c.*", "**/*.new")


def run(directory: Path, rounds: int, rng: random.Random) -> Counter[str]:
    def play(round: Round, chosen: int) -> str:
        kill_call(round, chosen)
        shutil.rmtree(round.path / CHECKPOINTS)
        shutil.rmtree(directory / "repaired", ignore_errors=True)
        rows, erased = apart(_look, round, rng.random() < 0.5)
        file, is_resealed, what = _harm(round.path, rng)
        try:
            outcome = (
                "resealed" if is_resealed else apart(_check, round, directory / "repaired", rows, erased)
            )
            apart(_use, round)
        except BrokenPromise as error:
            error.add_note(f"{file}: {what}")
            raise
        return outcome

    return run_cases(directory, rounds, rng, play)


def _look(round: Round, recovers: bool) -> tuple[Rows, tuple[int, ...]]:
    """Return the steps and the erased episodes. All are committed, as damage may silently take others."""
    with mr.open(round.path, "r") as buffer:
        recovers = recovers or buffer[TASK].stop > buffer[TASK]._handle.log().cursor.committed[1]
    with mr.open(round.path, "r+" if recovers else "r") as buffer:
        rows, has_happened = promises.check_task(round, buffer[TASK])
    return rows, DISCARDED if has_happened and "purge" in round.call else ()


def _harm(path: Path, rng: random.Random) -> tuple[Path, bool, str]:
    groups = [sorted((path / TASK).glob(pattern)) for pattern in _OWN_FILES]
    groups = [files for each in groups if (files := [file for file in each if file.stat().st_size])]
    if not groups or rng.random() < 0.6:
        return harm(path, rng)
    file, way = rng.choice(rng.choice(groups)), rng.choice(("flip", "flip", "flip", "cut", "delete"))
    content = file.read_bytes()
    offset = rng.randrange(len(content.rstrip(b"\0")) or 1)  # The rest is mostly a hole.
    spoil(file, way, offset, bytes([content[offset] ^ 1 << rng.randrange(8)]))
    return file, False, f"{way} at {offset}"


def _check(round: Round, repaired: Path, rows: Rows, erased: tuple[int, ...]) -> str:
    warnings.simplefilter("ignore", mr.errors.StorageWarning)
    is_noticed = True
    with suppress(mr.Error), mr.open(round.path, "r") as buffer:
        is_noticed = bool(buffer.verify())
    if not is_noticed:
        with mr.open(round.path, "r") as buffer:
            require(round.read(buffer[TASK]) == rows, "what verify passes is as it was")

    losses = mr.repair(round.path, repaired)
    with mr.open(repaired, "r") as buffer:
        require(not buffer.verify(), "a repaired buffer is intact")
        if any("kept" in loss.problem for loss in losses):  # Mutable values are reset or unchecked.
            found = list(map(tuple, buffer[TASK].read()["where"].tolist()))
        else:
            found = list(round.read(buffer[TASK]).values())
    versions = {episode: version for episode, _, version in rows.values()}
    require(all(versions.get(where[0], where[2]) == where[2] for where in found), "no old value comes back")
    require(not {where[0] for where in found} & set(erased), "no erased step comes back")
    require(losses or found == list(rows.values()), "repair copies each step, or says that some are lost")
    return "noticed" if is_noticed else "harmless"


def _use(round: Round) -> None:
    """Whatever is done with it, nothing but our own errors may come of it."""
    warnings.simplefilter("ignore", mr.errors.StorageWarning)
    with suppress(mr.Error), mr.open(round.path) as buffer:
        task = buffer[TASK]
        ids = task.stop - 1 - round.ids_of(REWRITTEN).argsort() if round.has_keep else round.ids_of(REWRITTEN)
        for call in (
            task.read,
            task.episodes,
            lambda: task.sample(20, view=mr.Sequence(3)),
            lambda: task.rewrite(ids, corrections(round.kind, REWRITTEN, 3)),
            task.purge,
            lambda: round.write(task, *LATER),
            task.read,
        ):
            with suppress(mr.Error):
                call()
