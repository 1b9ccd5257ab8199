"""From the names that people use to the standard ones."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from mmreplay._schema.spellings import SPELLINGS, SUCCESSOR_PATTERNS, is_spelled, normalize_name
from mmreplay._util.trees import Path
from mmreplay.errors import FormatError

MARKS = ("done", "not_done", "episode_starts", "episode_ends")
FLAGS = ("terminals", "truncations", *MARKS)
LACKS_SUCCESSOR = "\0"  # A mark of the rows in which `next_obs` holds only a stand-in.
CORE = ("obs", "actions", "rewards", "next_obs", "terminals", "truncations", *MARKS)
CURSORS = (
    "ptr",
    "pos",
    "position",
    "idx",
    "index",
    "cursor",
    "top",
    "ctr",
    "pointer",
    "insertindex",
    "nextidx",
)
_EPISODE_NUMBERS = (
    "episodeindex",
    "episodeid",
    "episodeidx",
    "episode",
    "trajid",
    "trajectoryid",
    "epid",
    "epsid",
)
_ENV_NUMBERS = ("env", "envid", "envidx", "envindex", "environmentid")


def is_episode_number(path: Path) -> bool:
    return len(path) == 1 and is_spelled(path[0], _EPISODE_NUMBERS)


def is_last_observation(path: Path) -> bool:
    spellings = [f"{word}{obs}" for word in ("last", "final", "terminal") for obs in ("obs", "observation")]
    return len(path) == 1 and is_spelled(path[0], spellings)


def is_env_number(path: Path) -> bool:
    return len(path) == 1 and normalize_name(path[0]) in _ENV_NUMBERS


def standard_names(names: Collection[str], chosen: Collection[str] = ()) -> dict[str, str]:
    """By their name, the standard one of those that have one. Those in `chosen` are spoken for."""
    found: dict[str, str] = {}

    def take(role: str, ranks: list[list[str]]) -> None:
        matches = _present(names, ranks)
        if matches and role not in chosen:
            if len(spelled := [name for name in names if is_spelled(name, matches[0])]) > 1:
                raise FormatError(
                    f"both {spelled[0]!r} and {spelled[1]!r} could be {role}; say which, with --map "
                    f"{spelled[0]}={role}"
                )
            found[spelled[0]] = role

    for role, ranks in SPELLINGS.items():
        take(role, ranks)
    # Beside "observations", "next_states" follows "states".
    states = _present(names, SPELLINGS["obs"])
    states = states[:1] if states[1:] else SPELLINGS["obs"]
    take(
        "next_obs",
        [[pattern.format(word) for word in rank for pattern in SUCCESSOR_PATTERNS] for rank in states],
    )
    if any(normalize_name(name) == "donesfloat" for name in found):
        take("not_done", [["mask"]])  # As in jaxrl.
    return found


def _present(names: Collection[str], ranks: list[list[str]]) -> list[list[str]]:
    return [rank for rank in ranks if any(is_spelled(name, rank) for name in names)]


def rename_paths(
    paths: Collection[Path], chosen: Mapping[str, str], fixed: Mapping[Path, Path]
) -> dict[Path, Path]:
    """Each path's new one: by the user's choice, else by the format's `fixed` ones, else by its spelling.

    A choice names a field or a group, with "/" between the levels. To map it to nothing leaves it out.
    """
    new: dict[Path, Path] = {}
    for rules in (
        {tuple(theirs.split("/")): tuple(filter(None, ours.split("/"))) for theirs, ours in chosen.items()},
        fixed,
    ):
        taken = {path[0] for path in new.values() if path} & set(CORE)
        for path in paths:
            for size in range(len(path), 0, -1):
                ours = rules.get(path[:size], rules.get((".".join(path[:size]),)))
                if path not in new and ours is not None and not (ours and ours[0] in taken):
                    new[path] = ours and ours + path[size:]
    taken = {path[0] for path in new.values() if path}
    spelled = standard_names({path[0]: None for path in paths if path not in new}, taken)
    for path in paths:
        if path not in new:
            is_in_the_way = path[0] == "ids" or (path[0] in taken and path[0] in CORE)
            new[path] = (spelled.get(path[0]) or "source_" * is_in_the_way + path[0], *path[1:])
    return new


def find_stated_number(tree: Mapping[Any, Any], spellings: tuple[str, ...], most: int) -> int | None:
    values = [tree[key] for key in tree if isinstance(key, str) and normalize_name(key) in spellings]
    return next((int(v) for v in values if isinstance(v, (int, np.integer)) and 0 <= v <= most), None)
