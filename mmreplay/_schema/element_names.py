"""The names of a vector's elements, such as a robot's joints: checking them, and comparing them.

A field without names fits any names. Two fields that both have names fit only if those are equal and in the
same order, since otherwise one element would mean two things.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from mmreplay._util.trees import Path, format_path
from mmreplay.errors import ArgumentError, ArgumentTypeError

# The names are in the task's record, which every commit writes anew.
MAX_NAMES = 4096
MAX_NAME_CHARACTERS = 256

Names = tuple[str, ...]


class _Named(Protocol):
    """What this file needs of a `Field`."""

    @property
    def names(self) -> Names | None:
        """The names of its elements, if it has any."""


def checked_names(names: Any, shape: tuple[int | None, ...]) -> Names:
    """Check the `names` that a user gives to a field of that shape, and return them as a tuple."""
    listed = names.tolist() if hasattr(names, "tolist") else names
    if not isinstance(listed, Sequence) or isinstance(listed, (str, bytes)):
        raise ArgumentTypeError(f"names must be a list with a str for each element, not {names!r:.60}")
    if len(shape) != 1 or shape[0] is None:
        raise ArgumentError(
            f"only a vector of a fixed length can have names, not a field of shape {shape}; leave them out"
        )
    if len(listed) != shape[0]:
        raise ArgumentError(f"a field of shape {shape} needs one name for each element, not {len(listed)}")
    if len(listed) > MAX_NAMES:
        raise ArgumentError(f"a field may have {MAX_NAMES} names, not {len(listed)}; leave them out")
    for index, name in enumerate(listed):
        if not isinstance(name, str):
            raise ArgumentTypeError(f"names[{index}] must be a str, not {name!r:.60}")
        has_surrogate = any("\ud800" <= character <= "\udfff" for character in name)
        if not 0 < len(name) <= MAX_NAME_CHARACTERS or has_surrogate:
            raise ArgumentError(
                f"names[{index}] must be 1 to {MAX_NAME_CHARACTERS} characters of Unicode, not {name!r:.60}"
            )
    return tuple(map(str.__str__, listed))  # For a member of an Enum, `str` would not give the value.


def names_by_path(fields: Mapping[Path, _Named]) -> dict[Path, Names]:
    """Return the names of those fields that have some."""
    return {path: field.names for path, field in fields.items() if field.names}


def describe_conflict(path: Path, one: Names, other: Names, one_where: str, other_where: str) -> str:
    """Say where two different lists of names, of one length, first differ."""
    index = next(index for index in range(len(one)) if one[index] != other[index])
    order = " (the names are the same, in another order)" if sorted(one) == sorted(other) else ""
    return (
        f"element {index} of {format_path(path)} is {one[index]!r} in {one_where}, but {other[index]!r} in "
        f"{other_where}{order}"
    )


class KnownNames:
    """The names that several tasks or sources give to their fields' elements, which must all agree.

    To compare each with the first would not do, since the first may have no names.
    """

    def __init__(self, remedy: str) -> None:
        """`remedy` ends the message of a refusal."""
        self._remedy = remedy
        # By a field's path and length, this has its names and where they were first found.
        self._found: dict[tuple[Path, int], tuple[Names, str]] = {}

    def add(self, names: Mapping[Path, Names], where: str) -> None:
        """Add the names that were found in one place. Raise `ArgumentError` if earlier ones contradict them.

        Vectors of different lengths are not compared. That is left to the caller's check of the shapes.
        """
        for path, given in names.items():
            known, known_where = self._found.setdefault((path, len(given)), (given, where))
            if known != given:
                conflict = describe_conflict(path, known, given, known_where, where)
                raise ArgumentError(f"{conflict}; {self._remedy}")

    def for_field(self, path: Path, shape: tuple[int, ...]) -> Names | None:
        """Return the names for a field of that path and shape, or None if none are known."""
        found = self._found.get((path, shape[0])) if len(shape) == 1 else None
        return found[0] if found else None

    def by_path(self) -> dict[Path, Names]:
        """Return all the names that have been added."""
        return {path: names for (path, _), (names, _) in self._found.items()}


def require_same_names(
    ours: Mapping[Path, _Named], theirs: Mapping[Path, _Named], our_name: str, their_name: str, remedy: str
) -> None:
    """Raise `ArgumentError` if both sides name the elements of a field, and do so differently.

    The message calls the two sides `our_name` and `their_name`, and ends with `remedy`.
    """
    known = KnownNames(remedy)
    known.add(names_by_path(ours), our_name)
    known.add(names_by_path(theirs), their_name)
