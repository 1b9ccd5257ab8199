"""Turning a refusal's remedies into whole commands, each of which has been tried on the source."""

import shlex
from collections.abc import Callable, Iterator
from itertools import count, islice

from mmreplay._util.text import printable
from mmreplay.errors import Error
from mmreplay.formats._reading.layout import Layout, as_options
from mmreplay.formats._refusals import IdleOptionError, RefusalError

_MOST_COMMANDS = 4
_MOST_TRIALS = 24
_MOST_REMEDIES = 4  # One command applies at most this many, one after another.


def find_advice(
    refusal: RefusalError, layout: Layout, command: list[str], attempt: Callable[[Layout], str]
) -> list[str]:
    """Return the lines that show each command that works, after the condition under which it is right.

    `command` has the words before the layout's options. `attempt` checks the source under a layout and
    describes the result, or raises an error. If that error has remedies of its own, they are added in turn.
    """
    trials, tried, given = count(), [layout], layout

    def search(error: RefusalError, layout: Layout, conditions: list[str]) -> Iterator[tuple[str, str]]:
        for remedy in error.remedies if len(conditions) < _MOST_REMEDIES else ():
            if isinstance(error, IdleOptionError) and given.updated(**remedy.changes) == given:
                continue  # It would only take back an earlier remedy.
            changed = layout.updated(**remedy.changes)
            line = shlex.join(command + as_options(changed.stated()))
            # A name that cannot be typed, or that an option would split, makes no command.
            if changed in tried or not line.isprintable() or any("=" in name for name in changed.map):
                continue
            if next(trials) >= _MOST_TRIALS:
                return
            tried.append(changed)
            said = [
                *conditions,
                remedy.condition[0].lower() + remedy.condition[1:] if conditions else remedy.condition,
            ]
            try:
                outcome = attempt(changed)
            except RefusalError as further:
                yield from search(further, changed, said)
            except Error:
                continue
            else:
                yield printable(f"{', and '.join(said)} ({outcome}):"), line

    return [line for pair in islice(search(refusal, layout, []), _MOST_COMMANDS) for line in pair]
