"""One file of a checkpoint or its backup is altered, cut or deleted, and the buffer is then rewound to it.

The rewind must be refused and change nothing, or give the right state, unless `verify` has named the damage.
"""

import itertools
import os
import random
import warnings
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path

import mmreplay as mr
from campaigns import workload
from campaigns.checkpoints import promises
from campaigns.checkpoints.history import Round, make_original, state_of
from campaigns.damage import spoil
from campaigns.system import BrokenPromise, apart, require
from mmreplay._format.names import CHECKPOINT, CHECKPOINTS


def run(directory: Path, rounds: int, rng: random.Random) -> Counter[str]:
    tally: Counter[str] = Counter()
    original = cache(lambda kind: make_original(directory, kind))
    for kind in itertools.islice(itertools.cycle(workload.KINDS), rounds):
        round = original(kind).copy_to(directory / "world", rng.choice(("rewind", "rewind", "undo", "fetch")))
        tally.update(["rounds", apart(_scenario, round, random.Random(rng.random()))])
    return tally


def _scenario(round: Round, rng: random.Random) -> str:
    warnings.simplefilter("ignore", mr.errors.StorageWarning)
    mr.open(round.path).close()  # From now on it is a buffer in its own place, and not a copy.
    what = _harm(round.backup if round.call == "fetch" else round.path / CHECKPOINTS / round.target, rng)
    try:
        return _check(round, round.backup if round.call == "fetch" or rng.random() < 0.25 else None)
    except Exception as error:
        error.add_note(f"{round.kind}, {round.call}: {what}")
        raise


def _harm(folder: Path, rng: random.Random) -> str:
    files = sorted(file for file in folder.rglob("*") if file.is_file() and file.stat().st_size)
    file = rng.choice(files + [file for file in files if CHECKPOINT in file.parts] * 4)
    status, way = file.stat(), rng.choice(("flip", "flip", "rot", "cut", "delete"))
    content = file.read_bytes()
    offset = rng.randrange(len(content.rstrip(b"\0")) or 1)  # The rest is mostly a hole.
    spoil(file, way, offset, bytes([content[offset] ^ 1 << rng.randrange(8)]))
    if way == "rot":  # A failing disk does not move the file's time.
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    return f"{way} at {offset} of {file}"


def _check(round: Round, backup: Path | None) -> str:
    """Return the outcome. A chunk may be shared, so the buffer itself may be damaged too."""
    wanted, serial = round.saved[round.target]
    with mr.open(round.path) as buffer:
        is_named, before = bool(buffer.verify()), _state_if_readable(buffer)
        try:
            checkpoint = buffer.rewind(round.target, backup=backup)
        except mr.errors.DamagedError:
            require(_state_if_readable(buffer) == before, "a rewind that is refused changes nothing")
            require(is_named or round.call == "fetch", "verify names the damage that a rewind refuses")
            return "refused"
        promises.check_files(checkpoint, serial)
        if _state_if_readable(buffer) == wanted:
            return "right"
        require(is_named, "verify names a checkpoint that gives a wrong state")
        return "only named by verify"


def _state_if_readable(buffer: mr.Buffer) -> object:
    with suppress(mr.Error, BrokenPromise):
        return state_of(buffer)
    return None
