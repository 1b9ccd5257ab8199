"""Fields that seem meant to have a meaning, but have another name than the one that gives it."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from mmreplay._base.arguments import Path, label
from mmreplay._base.fields import Field, is_varied
from mmreplay._base.flags import END_FLAGS
from mmreplay._base.spellings import SPELLINGS, SUCCESSOR_PATTERNS, is_spelled, plain

# For each kind of mark: the flags of which any makes it harmless, and what to store.
_MARKS = {
    "terminals": (("terminals",), "it as terminals"),
    "truncations": (("truncations",), "it as truncations"),
    "done": (("terminals",), "it as terminals, and a time limit as truncations"),
    "not_done": (("terminals",), "its opposite as terminals"),
    "episode_starts": (END_FLAGS, "terminals or truncations in each episode's last step"),
    "episode_ends": (END_FLAGS, "it as terminals or truncations"),
}
_COMMON_WORDS = ("first", "last", "start", "term")  # They count only as bools.
_HOLDERS = ("next", "info", "infos")  # The groups in which other libraries keep a step's outcome.


class NearMiss(NamedTuple):
    path: Path  # Of a field, or a group.
    role: str  # "ends", "rewards" or "successors".
    text: str


def near_misses(fields: Mapping[Path, Field]) -> Iterator[NearMiss]:
    names = {path[0] for path in fields}
    for path, members in _candidates(fields).items():
        if (mark := _mark(path, members)) and names.isdisjoint(_MARKS[mark][0]):
            text = f"{label(path)} ends no episode, so windows run on past it; store {_MARKS[mark][1]}."
            yield NearMiss(path, "ends", text)
        elif "rewards" not in names and _spells(path[-1], "rewards"):
            yield NearMiss(path, "rewards", f"{label(path)} is not summed into returns; store it as rewards.")
        elif len(path) == 1 and not path[0].startswith("next_") and (right := _successor(path[0], fields)):
            text = f"NStep takes {path[0]} from the first of its steps, not the last; store it as {right}."
            yield NearMiss(path, "successors", text)
    for path in fields:
        if len(path) > 1 and path[0].startswith("next_") and path[-1] == "reward":
            text = (
                f"{label(path)} is not summed over the steps; store each agent's reward in the group rewards."
            )
            yield NearMiss(path, "rewards", text)


def done_fields(fields: Mapping[Path, Field]) -> list[Path]:
    """Those that may hold the time limits of a task which has no `truncations`."""
    if any(path[0] == "truncations" for path in fields):
        return []
    return [path for path, field in fields.items() if len(path) == 1 and _mark(path, [field]) == "done"]


def _candidates(fields: Mapping[Path, Field]) -> dict[Path, list[Field]]:
    found: dict[Path, list[Field]] = {}
    for path, field in fields.items():
        for prefix in {path[:1]: None, path[: 1 + (path[0] in _HOLDERS)]: None}:
            found.setdefault(prefix, []).append(field)
    return found


def _spells(name: str, role: str) -> bool:
    return any(is_spelled(name, rank) for rank in SPELLINGS[role])


def _mark(path: Path, members: list[Field]) -> str | None:
    name = path[-1].removeprefix("next_")
    if any(map(is_varied, members)):
        return None
    if not all(field.dtype.kind == "b" for field in members):
        is_wide = any(math.prod(field.shape) > 1 for field in members)
        if is_spelled(name, _COMMON_WORDS) or (is_wide and is_spelled(name, ["d"])):
            return None
    return next((mark for mark in _MARKS if _spells(name, mark)), None)


def _successor(name: str, fields: Mapping[Path, Field]) -> str | None:
    """The standard name of a field that seems to hold what follows another."""
    if name == "next":
        return "next_obs, next_<name> and so on, at the top level"

    def shapes(name: str) -> dict[Path, tuple[int, ...]]:
        return {path[1:]: field.shape for path, field in fields.items() if path[0] == name}

    names = dict.fromkeys(path[0] for path in fields)
    for other in names if any(word in plain(name) for word in ("next", "new", "2", "tp1", "prime")) else ():
        # "camera2" and "new_goal" are fields in their own right.
        words, patterns = [plain(other)], ("next{}", "{}next", "{}tp1")
        if _spells(other, "obs"):
            words += [word for rank in SPELLINGS["obs"] for word in rank]
        is_like = is_spelled(
            name,
            [each.format(word) for word in words for each in (SUCCESSOR_PATTERNS if words[1:] else patterns)],
        )
        if is_like and f"next_{other}" not in names and shapes(other) == shapes(name):
            return f"next_{other}"
    return None
