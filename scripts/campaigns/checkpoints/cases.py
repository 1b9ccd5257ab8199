"""Choosing each round's kind of task, its call, and the file operation at which the fault strikes."""

import itertools
import random
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path

from campaigns import system, workload
from campaigns.checkpoints.history import CALLS, Round, make_original
from campaigns.system import apart

every_operation_of: str | None = None  # A call. If it is set, it takes the place of the random choice.
_THOROUGH_EVERY = 20  # When every operation is gone through, only one round in so many is thorough.
_FULLEST_KIND = "prioritized"  # It has mutable values, priorities, labels, attrs and a consumer.


def kinds_and_calls(rng: random.Random) -> "itertools.cycle[tuple[str, str]]":
    """Yield every pair in turn. Even the first few have every kind and every call."""
    kinds = rng.sample(list(workload.KINDS), len(workload.KINDS))
    return itertools.cycle(
        (kinds[(turn + place) % len(kinds)], call)
        for turn in range(len(kinds))
        for place, call in enumerate(CALLS)
    )


def run_cases(
    directory: Path,
    rounds: int,
    rng: random.Random,
    play: Callable[[Round, int], bool],
    place: Path | None = None,
    errno: int = 0,
) -> Counter[str]:
    """Call `play` with a new round at `place` and the number of an operation, again and again.

    `play` returns whether the call has happened. With `errno`, only operations that can fail so are counted.
    """
    original = cache(lambda kind: make_original(directory, kind))

    def begin(kind: str, call: str) -> Round:
        return original(kind).copy_to((place or directory) / "world", call)

    operations = cache(lambda kind, call: apart(count_operations, begin(kind, call), errno))
    if every_operation_of:
        pair = _FULLEST_KIND, every_operation_of
        cases = ((*pair, number) for number in range(1, min(operations(*pair)[0], rounds) + 1))
    else:
        pairs = itertools.islice(kinds_and_calls(rng), rounds)
        cases = ((*pair, choose_operation(*operations(*pair), rng)) for pair in pairs)
    tally: Counter[str] = Counter()
    for kind, call, number in cases:
        round = begin(kind, call)
        round.is_thorough = not every_operation_of or number % _THOROUGH_EVERY == 0
        try:
            has_happened = play(round, number)
        except system.BrokenPromise as error:
            error.add_note(f"kind, call, operation: {kind}, {call}, {number}")
            raise
        tally.update({"rounds": 1, "in which the call happened": int(has_happened)})
    return tally


def count_operations(round: Round, errno: int) -> tuple[int, list[int]]:
    """Return how many file operations the call makes, and the numbers of those that rename a document."""
    _, call = round.prepare_call()
    system.arm(round.directory, system.COUNT, errno=errno)
    call()
    return system.disarm(), system.renames()


def choose_operation(count: int, renames: list[int], rng: random.Random) -> int:
    """Most operations only build what is staged, so favour the renames, and the time after the call."""
    way = rng.random()
    if way < 0.15:
        return 2 * count
    return max(rng.choice(renames) + rng.randrange(-2, 8), 1) if way < 0.65 else rng.randrange(1, count + 1)
