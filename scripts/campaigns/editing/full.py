"""A file system that has room for only a part of the call. The outcome is checked while it is still full."""

import itertools
import random
from collections import Counter
from pathlib import Path

from campaigns.checkpoints.full import full_after, play_round
from campaigns.editing import promises
from campaigns.editing.cases import originals
from campaigns.editing.history import Round

_MOST_ROOM_BYTES = 1 << 18  # A call needs about so much.


def run(directory: Path, rounds: int, rng: random.Random) -> Counter[str]:
    tally: Counter[str] = Counter()
    for original in itertools.islice(originals(directory, rng), rounds):
        system, room_bytes = rng.choice(("tmpfs", "ext4")), int(rng.random() ** 2 * _MOST_ROOM_BYTES)
        case = f"{original.kind}, {original.call}"
        tally.update(play_round(directory, system, room_bytes, original.copy_to, _scenario, case))
    return tally


def _scenario(round: Round, room_bytes: int) -> bool:
    buffer, call = round.prepare_call()
    with full_after(call, round.directory, room_bytes):
        rows, has_happened = promises.check_outcome(round)
    promises.check_going_on(round, buffer, rows)
    return has_happened
