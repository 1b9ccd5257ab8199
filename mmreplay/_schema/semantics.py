"""What a task was told about its steps: which field has which role, where episodes end, and their rate."""

import math
import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Literal, get_args

from mmreplay._schema.flags import Ends
from mmreplay._util.trees import Path, field_path, path_as_name
from mmreplay.errors import ArgumentError, ArgumentTypeError

ROLES = ("obs", "actions", "rewards", "next_obs", "terminals", "truncations")
RATE = "fps"  # The attr that says how many steps make a second.

Jumps = Literal["cut", "allow"]


@dataclass(frozen=True)
class TaskSemantics:
    """The arguments `roles`, `ends` and `jumps` of `buffer.task`, and what the task has concluded by itself.

    Attributes:
        given: The field or group that the user gave each role. None says that no field has that role. A role
            that is absent was not mentioned.
        ends, jumps: As the user gave them, or None.
        taken: The flags that the task chose by their usual spellings. The choice is stored, since those flags
            have already ended episodes.
    """

    given: Mapping[str, Path | None] = field(default_factory=dict)
    ends: Ends | None = None
    jumps: Jumps | None = None
    taken: Mapping[str, Path] = field(default_factory=dict)

    def updated(self, other: "TaskSemantics") -> "TaskSemantics":
        """Return a copy with the settings that `other` has in the place of these."""
        # To cut is the default, so "cut" is not stored.
        jumps: Jumps | None = "allow" if (other.jumps or self.jumps) == "allow" else None
        return replace(self, given={**self.given, **other.given}, ends=other.ends or self.ends, jumps=jumps)

    def lacks(self, other: "TaskSemantics") -> bool:
        """Whether `other` has a setting that is missing or different here."""
        return self.updated(other) != self

    def contradictions(self, other: "TaskSemantics", open_roles: Collection[str] = ()) -> list[str]:
        """Return a phrase for each setting that both have, with different values.

        The roles in `open_roles` may still be changed, and so are not compared.
        """
        phrases = [
            f"roles[{role!r}] is {path_as_name(path)!r}, but stored as {path_as_name(self.given[role])!r}"
            for role, path in other.given.items()
            if role not in open_roles and self.given.get(role, path) != path
        ]
        for name, ours, theirs in (("ends", self.ends, other.ends), ("jumps", self.jumps, other.jumps)):
            if ours and theirs and ours != theirs:
                phrases.append(f"{name} is {theirs!r}, but stored as {ours!r}")
        return phrases

    def without(self, is_gone: Callable[[Path], bool]) -> "TaskSemantics":
        """Return a copy without the roles of the fields that are gone."""
        given = {role: path for role, path in self.given.items() if path is None or not is_gone(path)}
        taken = {role: path for role, path in self.taken.items() if not is_gone(path)}
        return replace(self, given=given, taken=taken)

    def repair_command(self, buffer_path: str, task_name: str) -> str:
        """Return the command that copies a buffer, and applies these settings to one task's stored steps."""
        dest = buffer_path.removesuffix(".zarr") + "-repaired.zarr"
        words = ["mmreplay", "repair", buffer_path, dest, "--task", task_name]
        for role, path in self.given.items():
            words += ["--role", f"{role}={'/'.join(path or ())}"]
        if self.ends:
            words += ["--ends", self.ends]
        if self.jumps:
            words += ["--jumps", self.jumps]
        return shlex.join(words)


def checked_semantics(roles: Any, ends: Any, jumps: Any) -> TaskSemantics:
    """Check the arguments `roles`, `ends` and `jumps`, and return what they say."""
    for name, value, choices in (("ends", ends, get_args(Ends)), ("jumps", jumps, get_args(Jumps))):
        if value is not None and not (isinstance(value, str) and value in choices):
            raise ArgumentError(f'{name} must be "{choices[0]}" or "{choices[1]}", not {value!r:.60}')
    return TaskSemantics(_checked_roles({} if roles is None else roles), ends, jumps)


def _checked_roles(roles: Any) -> dict[str, Path | None]:
    if not isinstance(roles, Mapping):
        raise ArgumentTypeError(f'roles must be a dict such as {{"terminals": "dones"}}, not {roles!r:.60}')
    given: dict[str, Path | None] = {}
    for role, name in roles.items():
        if role not in ROLES:
            raise ArgumentError(
                f"{role!r:.60} is no role. The keys of roles are {', '.join(ROLES)}, and its values are the "
                "names of your fields"
            )
        path = None if name is None else field_path(name)
        if path is not None and path in given.values():
            raise ArgumentError(f"roles gives {name!r} two roles; a field has one at most")
        given[role] = path
    return given


def require_same_rate(
    ours: Mapping[str, Any], theirs: Mapping[str, Any], our_name: str, their_name: str
) -> None:
    """Refuse to merge steps whose attrs give different rates, since a task has one rate for all."""
    our_rate, their_rate = ours.get(RATE), theirs.get(RATE)
    if our_rate is not None and their_rate is not None and not _are_alike(our_rate, their_rate):
        raise ArgumentError(
            f"{our_name} has {RATE}={our_rate!r:.60} and {their_name} has {RATE}={their_rate!r:.60}, but a "
            "task has one rate for all its steps; give each rate a task of its own"
        )


def _are_alike(one: Any, other: Any) -> bool:
    if isinstance(one, (int, float)) and isinstance(other, (int, float)):
        return math.isclose(one, other, rel_tol=1e-6)  # One of them may have been a float32.
    return bool(one == other)


def thinned_rate(rate: Any, stride: Fraction | None) -> Any:
    """Return the rate of a copy that has one step for every `stride` steps, or None if that is unknown."""
    if stride == 1:
        return rate
    if stride is None or not isinstance(rate, (int, float)):
        return None
    thinned = float(Fraction(rate) / stride)
    return int(thinned) if thinned.is_integer() else thinned


def rate_to_adopt(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the source's rate as attrs if the task has none, so that later sources must match it."""
    return {RATE: theirs[RATE]} if ours.get(RATE) is None and theirs.get(RATE) is not None else {}
