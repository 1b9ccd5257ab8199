"""Choosing each round's kind of task, its call, and the file operation at which the fault strikes."""

import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from campaigns import system
from campaigns.checkpoints.cases import choose_operation, count_operations
from campaigns.editing.history import CALLS, Round, make_original
from campaigns.editing.steps import KINDS
from campaigns.system import apart

only_call: str | None = None


def originals(directory: Path, rng: random.Random) -> Iterator[Round]:
    """Yield the original of every kind and call in turn. Even the first few have each kind and each call."""
    kinds = rng.sample(list(KINDS), len(KINDS))
    return itertools.cycle(
        make_original(directory, kinds[(turn + place) % len(kinds)], call)
        for turn in range(len(kinds))
        for place, call in enumerate([only_call] if only_call else CALLS)
    )


def run_cases(
    directory: Path,
    rounds: int,
    rng: random.Random,
    play: Callable[[Round, int], bool | str],
    place: Path | None = None,
    errno: int = 0,
) -> Counter[str]:
    """Call `play` with a new round at `place` and the number of an operation, again and again.

    `play` returns whether the call has happened, or another outcome to count. With `errno`, only operations
    that can fail so are counted.
    """
    world, tally = (place or directory) / "world", Counter[str]()
    operations: dict[Path, tuple[int, list[int]]] = {}
    for original in itertools.islice(originals(directory, rng), rounds):
        if original.directory not in operations:
            operations[original.directory] = apart(count_operations, original.copy_to(world), errno)
        number = choose_operation(*operations[original.directory], rng)
        try:
            outcome = play(original.copy_to(world), number)
        except system.BrokenPromise as error:
            error.add_note(f"kind, call, operation: {original.kind}, {original.call}, {number}")
            raise
        tally["rounds"] += 1
        tally.update([outcome] if isinstance(outcome, str) else {"in which the call happened": int(outcome)})
    return tally
