"""A file system that has room for only a part of the call. The outcome is checked while it is still full."""

import errno
import itertools
import os
import random
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from campaigns.checkpoints import promises
from campaigns.checkpoints.cases import kinds_and_calls
from campaigns.checkpoints.failures import attempt
from campaigns.checkpoints.history import Round, make_original
from campaigns.full import fill, mounted_small
from campaigns.system import apart

_MOST_ROOM_BYTES = 1 << 19  # A call needs about so much.
_Round = TypeVar("_Round")


def run(directory: Path, rounds: int, rng: random.Random) -> Counter[str]:
    tally: Counter[str] = Counter()
    original = cache(lambda kind: make_original(directory, kind))
    for kind, call in itertools.islice(kinds_and_calls(rng), rounds):
        system, room_bytes = rng.choice(("tmpfs", "ext4")), rng.randrange(_MOST_ROOM_BYTES)
        copy_to = partial(original(kind).copy_to, call=call)
        tally.update(play_round(directory, system, room_bytes, copy_to, _scenario, f"{kind}, {call}"))
    return tally


def play_round(
    directory: Path,
    system: str,
    room_bytes: int,
    copy_to: Callable[[Path], _Round],
    scenario: Callable[[_Round, int], bool],
    case: str,
) -> Counter[str]:
    """Play the scenario on a copy in a small file system, and return what it adds to the tally."""
    with mounted_small(directory, system) as place:
        try:
            has_happened = apart(scenario, copy_to(place / "world"), room_bytes)
        except Exception as error:
            error.add_note(f"{case}, on {system} with {room_bytes} bytes free")
            raise
    return Counter({"rounds": 1, "in which the call happened": int(has_happened)})


def _scenario(round: Round, room_bytes: int) -> bool:
    buffer, call = round.prepare_call()
    with full_after(call, round.directory, room_bytes):
        has_happened = promises.check_outcome(round)
    promises.check_every_checkpoint(round, buffer)
    buffer.close()
    return has_happened


@contextmanager
def full_after(call: Callable[[], object], directory: Path, room_bytes: int) -> Iterator[None]:
    """Attempt the call with so many bytes free. The file system is then full until the block ends."""
    filler = leave_room(directory, room_bytes)
    attempt(call, errno.ENOSPC)
    fill(filler)
    yield
    os.truncate(filler, 0)
    commit_journal(filler)


def leave_room(directory: Path, room_bytes: int) -> Path:
    """Fill the file system but for so many bytes, and return the file that fills it."""
    room, filler = directory.with_name("room"), directory.with_name("filler")
    room.write_bytes(bytes(room_bytes))
    fill(filler)
    room.unlink()
    commit_journal(filler)
    return filler


def commit_journal(file: Path) -> None:
    """Commit ext4's journal, which it does before it gives out the blocks that were freed."""
    with open(file, "ab") as opened:
        os.utime(file)
        os.fsync(opened.fileno())
