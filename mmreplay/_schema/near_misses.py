"""Reading the names of fields that seem meant to have a role, but do not have its standard name."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from mmreplay._schema.fields import Field
from mmreplay._schema.spellings import SPELLINGS, SUCCESSOR_PATTERNS, is_spelled, normalize_name
from mmreplay._util.arrays import squeezed
from mmreplay._util.trees import Path

_MARKS = ("terminals", "truncations", "done", "not_done", "episode_starts", "episode_ends")
_COMMON_WORDS = ("first", "last", "start", "term")  # Only as bools do they count as marks.
_HOLDERS = ("next", "info", "infos", "extras")  # The groups in which other libraries keep a step's outcome.
_TERMINAL_HINTS = {
    True: ("donenomax", "donenotimeout", "donebool"),
    False: ("mask", "discount", "timelimit", "timelimitreached", "timedout", "badtransition"),
}
_CLOCK_WORDS = ("time", "times", "timestamp", "timestamps", "stamp", "clock", "walltime", "elapsed")
_OBS_WORDS = [word for rank in SPELLINGS["obs"] for word in rank]
_SURE_PATTERNS = [pattern for pattern in SUCCESSOR_PATTERNS if pattern != "{}2"]  # obs2 may be a camera.
_PATTERNS_OF_ANY_FIELD = ("next{}", "{}next", "{}tp1")  # new_goal is a field in its own right.


class EpisodeMarker(NamedTuple):
    """A field or group whose name says that it marks where episodes begin or end."""

    path: Path
    kind: str  # Its key in `SPELLINGS`.
    is_sure: bool  # Whether the name leaves no doubt. `d` may be a distance, and `timeout` some seconds.


def find_markers(fields: Mapping[Path, Field]) -> list[EpisodeMarker]:
    found, candidates = [], _candidates(fields)
    for path, members in candidates.items():
        if len(path) == 1 and (("next", *path) in candidates or (f"next_{path[0]}",) in candidates):
            continue  # As in TorchRL, it tells of the state before the action.
        name = path[-1].removeprefix("next_")
        kind = next((kind for kind in _MARKS if _spells(name, kind)), None)
        if kind is None or not all(field.form.has_fixed_shape for field in members):
            continue
        are_bools = all(field.dtype.kind == "b" for field in members)
        is_wide = any(math.prod(field.shape) > 1 for field in members)
        is_common, is_letter = is_spelled(name, _COMMON_WORDS), is_spelled(name, ["d"])
        if are_bools or not (is_common or (is_wide and is_letter)):
            is_sure = not (is_common or is_letter) and (are_bools or normalize_name(name) != "timeout")
            found.append(EpisodeMarker(path, kind, is_sure))
    return found


def find_inner_markers(fields: Mapping[Path, Field]) -> list[EpisodeMarker]:
    """Return the sure marks that lie deeper, as `agent_0/done` does. They may concern only their group."""
    return [
        mark._replace(path=path)
        for path in _inner(fields)
        for mark in find_markers({path[-1:]: fields[path]})
        if mark.is_sure
    ]


def terminal_hints(fields: Mapping[Path, Field]) -> list[tuple[Path, bool]]:
    """Return the numbers that tell terminals from time limits, each with whether a terminal sets it."""
    return [
        (path, is_set)
        for path, field in fields.items()
        for is_set, words in _TERMINAL_HINTS.items()
        if is_spelled(path[-1], words) and field.form.has_fixed_shape and math.prod(field.shape) == 1
    ]


def is_of_next_step(name: str) -> bool:
    return name == "next" or name.startswith(("next_", "real_next_", "true_next_"))


def is_done(path: Path) -> bool:
    """Whether a name says that the field is set at every end of an episode, time limits too."""
    return _spells(path[-1].removeprefix("next_"), "done")


def usual_spellings(fields: Mapping[Path, Field], role: str, obs: Path | None) -> list[Path]:
    """Return the fields and groups whose names are sure to stand for a role that is no flag."""
    if role == "next_obs":
        return [] if obs is None else next_obs_candidates(fields, obs, _SURE_PATTERNS)
    spelled = [path for path in _candidates(fields) if is_spelled(path[-1], SPELLINGS[role][0])]
    found: list[Path] = [path for path in spelled if len(path) == 1]
    if role == "rewards" and not found:
        found = spelled
    if role == "obs" and not found:
        # `state` and `s` may be anything, unless they have a successor.
        others = [path for path in _candidates(fields) if len(path) == 1 and _spells(path[0], "obs")]
        found = [path for path in others if next_obs_candidates(fields, path, SUCCESSOR_PATTERNS)]
    return found


def reward_candidates(fields: Mapping[Path, Field]) -> list[Path]:
    """Return the fields and groups that may be the rewards."""
    inner = [path for path in _inner(fields) if is_spelled(path[-1], SPELLINGS["rewards"][0])]
    return [path for path in _candidates(fields) if _spells(path[-1], "rewards")] + inner


def next_obs_candidates(
    fields: Mapping[Path, Field], obs: Path, patterns: list[str] | tuple[str, ...] = SUCCESSOR_PATTERNS
) -> list[Path]:
    """Return those that are shaped like `obs`, and named like its successor and no other field's."""
    words = [normalize_name(obs[-1]), *_OBS_WORDS]
    spellings = [pattern.format(word) for word in words for pattern in patterns]
    owners = successors(fields)
    found = []
    for path in _candidates(fields):
        if len(path) == 1:
            is_named = is_spelled(path[0], spellings) and owners.get(path[0], obs[0]) == obs[0]
        else:
            is_named = path[0] == "next" and is_spelled(path[1], words)
        if is_named and _shapes(fields, path) == _shapes(fields, obs):
            found.append(path)
    return found


def spells_next_obs(name: str) -> bool:
    return is_spelled(name, [pattern.format(word) for word in _OBS_WORDS for pattern in SUCCESSOR_PATTERNS])


def is_measurement(path: Path) -> bool:
    """Whether a field is named like observations, actions or rewards, whose size says little of their use."""
    is_named = any(_spells(path[0], role) for role in ("obs", "actions", "rewards"))
    return (is_named or spells_next_obs(path[0]) or path[0] == "next") and not is_clock(path)


def is_clock(path: Path) -> bool:
    """Whether a field is named like a time, whose small differences matter however large it grows."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", path[-1])
    return normalize_name(path[-1]) in ("t", "ts") or any(word.lower() in _CLOCK_WORDS for word in words)


def successors(fields: Mapping[Path, Field]) -> dict[str, str]:
    """Return, for names such as `goal_next`, the name of the field that they follow."""
    names = dict.fromkeys(path[0] for path in fields)
    owners = {
        pattern.format(normalize_name(name)): name for name in names for pattern in _PATTERNS_OF_ANY_FIELD
    }
    return {name: owners[normalize_name(name)] for name in names if normalize_name(name) in owners}


def _candidates(fields: Mapping[Path, Field]) -> dict[Path, list[Field]]:
    """Return the members of each field or group at the top level, and inside the usual holders."""
    found: dict[Path, list[Field]] = {}
    for path, field in fields.items():
        found.setdefault(path[:1], []).append(field)
        if path[0] in _HOLDERS and len(path) > 1:
            found.setdefault(path[:2], []).append(field)
    return found


def _inner(fields: Mapping[Path, Field]) -> list[Path]:
    """Return the fields in groups, but for those that are candidates themselves."""
    return [path for path in fields if len(path) > (2 if path[0] in _HOLDERS else 1)]


def _shapes(fields: Mapping[Path, Field], prefix: Path) -> dict[Path, tuple[int, ...]]:
    size = len(prefix)
    return {path[size:]: squeezed(field.shape) for path, field in fields.items() if path[:size] == prefix}


def _spells(name: str, role: str) -> bool:
    return any(is_spelled(name, rank) for rank in SPELLINGS[role])
