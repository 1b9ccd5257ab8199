"""The errors by which an import is refused, and the remedies that they suggest.

A cause never names an option. It comes with remedies, and `_importing/advice.py` shows those that work.
"""

from collections.abc import Sequence
from typing import Any

from mmreplay.errors import ArgumentError, FormatError


class Remedy:
    """Changes to the user's options, as `SourceLayout.updated` takes them, which are right under a condition.

    The condition is printed above the command, as in "If done is 1 - done".
    """

    def __init__(self, condition: str, **changes: Any) -> None:
        self.condition, self.changes = condition, changes


class RefusalError(FormatError):
    """A source cannot be imported with these options. `remedies` has the likeliest one first."""

    def __init__(self, cause: str, *remedies: Remedy) -> None:
        super().__init__(cause)
        self.cause, self.remedies = cause, remedies
        self.advice: Sequence[str] = ()  # The lines that follow the cause.

    def __str__(self) -> str:
        return "\n".join([self.cause, *self.advice])


class IdleOptionError(RefusalError, ArgumentError):
    """An option does not apply to the source."""


class UnevenListsError(RefusalError):
    """The lists in a table's column differ in shape."""


def leaving_out(*names: str) -> Remedy:
    """Return the remedy that leaves out some of the source's arrays."""
    return Remedy(f"If you do not need {', '.join(names)}", map=dict.fromkeys(names, ""))
