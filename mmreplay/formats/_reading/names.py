"""Finding the standard names of a source's arrays, from the names that people use."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from mmreplay._schema.spellings import SPELLINGS, SUCCESSOR_PATTERNS, is_spelled, normalize_name
from mmreplay._util.trees import Path
from mmreplay.errors import FormatError

MARKS = ("done", "not_done", "episode_starts", "episode_ends")
"""These arrays say where episodes end. An import turns them into the two flags, and does not store them."""
FLAGS = ("terminals", "truncations", *MARKS)
"""The two flags and the marks."""
ENDING = ("terminals", "truncations", "done")
"""The two flags and the most usual mark. Each is set at an episode's last step."""
CORE = ("obs", "actions", "rewards", "next_obs", *FLAGS)
"""All standard names. Such an array is never left out silently: if it does not fit, the import fails."""
CORE_BUT_OBS = CORE[1:]
"""These have exactly one row a step, while `obs` may have one more."""
LACKS_SUCCESSOR = "\0"
"""The name of a mask of the rows in which `next_obs` is only a stand-in. No source's array has this name."""

# The paths of the columns that are used most.
TERMINALS, TRUNCATIONS, REWARDS = ("terminals",), ("truncations",), ("rewards",)
LACKS_NEXT_OBS = (LACKS_SUCCESSOR,)

# These spellings are as `normalize_name` gives them. A *cursor* is the row that a ring would write next.
CURSORS = "ptr pos position idx index cursor top ctr pointer insertindex nextidx".split()  # noqa: SIM905
_EPISODE_NUMBERS = "episodeindex episodeid episodeidx episode trajid trajectoryid epid epsid".split()  # noqa: SIM905
_ENV_NUMBERS = ("env", "envid", "envidx", "envindex", "environmentid")
_LAST_OBSERVATIONS = [word + obs for word in ("last", "final", "terminal") for obs in ("obs", "observation")]


def is_episode_number(path: Path) -> bool:
    return len(path) == 1 and is_spelled(path[0], _EPISODE_NUMBERS)


def is_env_number(path: Path) -> bool:
    return len(path) == 1 and normalize_name(path[0]) in _ENV_NUMBERS


def is_last_observation(path: Path) -> bool:
    return len(path) == 1 and is_spelled(path[0], _LAST_OBSERVATIONS)


def next_path(path: Path) -> Path:
    """Return the path of a field's value after the step, such as `next_obs["image"]` for `obs["image"]`."""
    return (f"next_{path[0]}", *path[1:])


def standard_names(names: Collection[str], taken: Collection[str] = ()) -> dict[str, str]:
    """Map each name that is a known spelling to its standard name, as in `{"acts": "actions"}`.

    The standard names in `taken` are not given out. Raise `FormatError` if two names fit one equally well.
    """
    found: dict[str, str] = {}

    def assign(role: str, ranks: list[list[str]]) -> None:
        present = _present_ranks(names, ranks)
        if not present or role in taken:
            return
        name, *rivals = [name for name in names if is_spelled(name, present[0])]
        if rivals:
            raise FormatError(
                f"both {name!r} and {rivals[0]!r} could be {role}; say which, with --map {name}={role}"
            )
        found[name] = role

    for role, ranks in SPELLINGS.items():
        assign(role, ranks)
    # If there are both "observations" and "states", "next_states" belongs to "states" and is not `next_obs`.
    present = _present_ranks(names, SPELLINGS["obs"])
    obs_ranks = present[:1] if len(present) > 1 else SPELLINGS["obs"]
    next_obs_ranks = [[form.format(obs) for obs in rank for form in SUCCESSOR_PATTERNS] for rank in obs_ranks]
    assign("next_obs", next_obs_ranks)
    if any(normalize_name(name) == "donesfloat" for name in found):
        assign("not_done", [["mask"]])  # As in jaxrl.
    return found


def _present_ranks(names: Collection[str], ranks: list[list[str]]) -> list[list[str]]:
    """Return the ranks that hold one of the names. A *rank* is a list of equally good spellings."""
    return [rank for rank in ranks if any(is_spelled(name, rank) for name in names)]


def rename_paths(
    paths: Collection[Path], chosen: Mapping[str, str], format_renames: Mapping[Path, Path]
) -> dict[Path, Path]:
    """Return the new path of each array. An empty new path leaves the array out.

    The names that the user has `chosen` come first, then `format_renames`, and then the usual spellings. The
    user may rename an array or a group, and writes "/" between the levels.
    """
    choices = {tuple(old.split("/")): tuple(filter(None, new.split("/"))) for old, new in chosen.items()}
    renamed = _apply_rules(paths, choices, set())
    rest = [path for path in paths if path not in renamed]
    renamed |= _apply_rules(rest, format_renames, _core_names_in(renamed.values()))
    rest = [path for path in paths if path not in renamed]
    taken = _core_names_in(renamed.values())
    standard = standard_names(dict.fromkeys(path[0] for path in rest), taken)
    for name, *inner in rest:
        # An array cannot keep a name that another has been given, nor "ids", which is a key of every batch.
        fallback = f"source_{name}" if name == "ids" or name in taken else name
        renamed[name, *inner] = (standard.get(name, fallback), *inner)
    return renamed


def _core_names_in(paths: Collection[Path]) -> set[str]:
    return {path[0] for path in paths if path and path[0] in CORE}


def _apply_rules(paths: Collection[Path], rules: Mapping[Path, Path], taken: set[str]) -> dict[Path, Path]:
    """Rename each path by the rule for its longest prefix, but give out none of the names that are `taken`.

    A rule may also spell the prefix as one name with dots.
    """
    renamed = {}
    for path in paths:
        for size in range(len(path), 0, -1):
            new = rules.get(path[:size], rules.get((".".join(path[:size]),)))
            if new is not None and not (new and new[0] in taken):
                renamed[path] = new + path[size:] if new else ()
                break
    return renamed


def find_stated_number(tree: Mapping[Any, Any], spellings: Collection[str], most: int) -> int | None:
    """Return the first integer from 0 to `most` that the tree's top level has under one of the spellings."""
    values = [tree[key] for key in tree if isinstance(key, str) and normalize_name(key) in spellings]
    return next((int(v) for v in values if isinstance(v, (int, np.integer)) and 0 <= v <= most), None)
