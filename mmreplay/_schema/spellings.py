"""Reading the names of fields: the spellings that people use for each role, and which fields have them.

A task uses this to give roles to fields that lack the standard names, and to warn of fields that seem meant
for a role. Imports use the same spellings.
"""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from mmreplay._schema.fields import Field
from mmreplay._util.arrays import squeezed
from mmreplay._util.trees import Path

# The spellings of each standard name, normalized and in ranks. A later rank counts only where no field has a
# spelling of an earlier one.
_RANKS = {
    "obs": ["obs observation ob obst observ observationvector", "state statefeature", "o s"],
    "actions": ["action act ac", "a"],
    "rewards": ["reward rew", "r"],
    "terminals": ["terminal terminated termination term isterminal isterminated"],
    "truncations": ["truncation truncated trunc timeout timelimittruncated istruncated istimeout"],
    # The rest are not roles. They mark where episodes begin or end, and an import does not store them.
    "done": ["done isdone", "donesfloat", "d"],
    "not_done": ["notdone nonterminal notterminal"],
    "episode_starts": ["episodestart isfirst first start newepisode epstart isstart"],
    "episode_ends": ["episodeterminal episodeend islast last"],
}
SPELLINGS = {role: [rank.split() for rank in ranks] for role, ranks in _RANKS.items()}
# The names for the *successor* of the field `{}`, which is the field that holds its next value.
SUCCESSOR_PATTERNS = ("next{}", "{}next", "{}snext", "new{}", "{}2", "{}tp1", "{}prime", "{}sprime")

_MARKER_KINDS = ("terminals", "truncations", "done", "not_done", "episode_starts", "episode_ends")
_COMMON_WORDS = ("first", "last", "start", "term")  # These count as markers only if the field is a bool.
_HOLDERS = ("next", "info", "infos", "extras")  # The groups in which other libraries keep a step's outcome.
# The names of fields that tell terminals from time limits. The key is whether they are set at a terminal.
_TERMINAL_HINTS = {
    True: ("donenomax", "donenotimeout", "donebool"),
    False: ("mask", "discount", "timelimit", "timelimitreached", "timedout", "badtransition"),
}
_CLOCK_WORDS = ("time", "times", "timestamp", "timestamps", "stamp", "clock", "walltime", "elapsed")
_OBS_WORDS = [word for rank in SPELLINGS["obs"] for word in rank]
# The patterns that surely name the successor of the observation. `obs2` may be a second camera.
_SURE_PATTERNS = [pattern for pattern in SUCCESSOR_PATTERNS if pattern != "{}2"]
# The patterns that name the successor of any field. `new_goal` may be a field in its own right.
_GENERAL_PATTERNS = ("next{}", "{}next", "{}tp1")


@lru_cache(1024)
def normalize_name(name: str) -> str:
    """Drop case, separators and endings such as "_buf". A final prime or "_" becomes "prime"."""
    name = re.sub(r"(?<=[a-z])[_']$", "prime", name.lower().strip())
    return re.sub(r"[\W_]", "", re.sub(r"_(buf|buffer|memory)$", "", name))


def is_spelled(name: str, spellings: Collection[str]) -> bool:
    """Whether a name, or its singular, is one of some normalized spellings."""
    return any(normalize_name(name).removesuffix(ending) in spellings for ending in ("", "s", "es"))


class EpisodeMarker(NamedTuple):
    """A field or group whose name says that it marks where episodes begin or end."""

    path: Path
    kind: str  # Its key in `SPELLINGS`.
    is_sure: bool  # Whether the name leaves no doubt. `d` may be a distance, and `timeout` some seconds.


def find_markers(fields: Mapping[Path, Field]) -> list[EpisodeMarker]:
    """Return the fields and groups that seem to mark where episodes begin or end."""
    markers = []
    candidates = _candidates(fields)
    for path, members in candidates.items():
        if len(path) == 1 and (("next", *path) in candidates or (f"next_{path[0]}",) in candidates):
            continue  # It has a successor, so it describes the state before the action, as in TorchRL.
        name = path[-1].removeprefix("next_")
        kind = next((kind for kind in _MARKER_KINDS if _spells(name, kind)), None)
        if kind is None or not all(field.form.has_fixed_shape for field in members):
            continue
        are_bools = all(field.dtype.kind == "b" for field in members)
        is_wide = any(math.prod(field.shape) > 1 for field in members)
        is_common_word = is_spelled(name, _COMMON_WORDS)
        is_letter = is_spelled(name, ["d"])
        if not are_bools and (is_common_word or (is_wide and is_letter)):
            continue
        may_be_seconds = not are_bools and normalize_name(name) == "timeout"
        markers.append(EpisodeMarker(path, kind, is_sure=not (is_common_word or is_letter or may_be_seconds)))
    return markers


def find_inner_markers(fields: Mapping[Path, Field]) -> list[EpisodeMarker]:
    """Return the sure markers inside other groups, such as `agent_0/done`. They may concern only those."""
    return [
        marker._replace(path=path)
        for path in _inner(fields)
        for marker in find_markers({path[-1:]: fields[path]})
        if marker.is_sure
    ]


def terminal_hints(fields: Mapping[Path, Field]) -> list[tuple[Path, bool]]:
    """Return the fields that tell terminals from time limits, each with whether it is set at a terminal."""
    return [
        (path, is_set)
        for path, field in fields.items()
        for is_set, words in _TERMINAL_HINTS.items()
        if is_spelled(path[-1], words) and field.form.has_fixed_shape and math.prod(field.shape) == 1
    ]


def is_of_next_step(name: str) -> bool:
    """Whether a top-level name says that the field or group describes the step that follows."""
    return name == "next" or name.startswith(("next_", "real_next_", "true_next_"))


def is_done(path: Path) -> bool:
    """Whether a name says that the field is set at every end of an episode, time limits too."""
    return _spells(path[-1].removeprefix("next_"), "done")


def usual_spellings(fields: Mapping[Path, Field], role: str, obs: Path | None) -> list[Path]:
    """Return the fields and groups whose names surely stand for `role`. It must not be a flag's role.

    `obs` is the field or group that has the role `obs`, if there is one.
    """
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
    fields: Mapping[Path, Field], obs: Path, patterns: Sequence[str] = SUCCESSOR_PATTERNS
) -> list[Path]:
    """Return the fields and groups that have the shape of `obs`, and are named like its successor.

    A name is left out if it is the successor of another field, as `next_state` is beside a field `state`.
    """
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
    """Whether a name is a usual spelling of `next_obs`."""
    return is_spelled(name, [pattern.format(word) for word in _OBS_WORDS for pattern in SUCCESSOR_PATTERNS])


def is_measurement(path: Path) -> bool:
    """Whether a field is named like observations, actions or rewards.

    Rounding such values to float32 does no harm, even if they are large. It would harm a clock or a count.
    """
    is_named = any(_spells(path[0], role) for role in ("obs", "actions", "rewards"))
    return (is_named or spells_next_obs(path[0]) or path[0] == "next") and not is_clock(path)


def is_clock(path: Path) -> bool:
    """Whether a field is named like a time, whose small differences matter however large it grows."""
    # This splits both snake_case and camelCase.
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", path[-1])
    return normalize_name(path[-1]) in ("t", "ts") or any(word.lower() in _CLOCK_WORDS for word in words)


def successors(fields: Mapping[Path, Field]) -> dict[str, str]:
    """Map each top-level name such as `goal_next` to the name of the field that it follows."""
    normalized = {path[0]: normalize_name(path[0]) for path in fields}
    owners = {
        pattern.format(word): name for name, word in normalized.items() for pattern in _GENERAL_PATTERNS
    }
    return {name: owners[word] for name, word in normalized.items() if word in owners}


def _candidates(fields: Mapping[Path, Field]) -> dict[Path, list[Field]]:
    """Return the fields and groups that may have a role, each with the fields in it.

    They are those at the top level, and those directly inside one of the `_HOLDERS`.
    """
    members: dict[Path, list[Field]] = {}
    for path, field in fields.items():
        members.setdefault(path[:1], []).append(field)
        if path[0] in _HOLDERS and len(path) > 1:
            members.setdefault(path[:2], []).append(field)
    return members


def _inner(fields: Mapping[Path, Field]) -> list[Path]:
    """Return the fields that lie too deep in groups to be candidates."""
    return [path for path in fields if len(path) > (2 if path[0] in _HOLDERS else 1)]


def _shapes(fields: Mapping[Path, Field], prefix: Path) -> dict[Path, tuple[int, ...]]:
    """Return the shapes of the fields under `prefix`, without axes of size 1, keyed by their paths there."""
    size = len(prefix)
    return {path[size:]: squeezed(field.shape) for path, field in fields.items() if path[:size] == prefix}


def _spells(name: str, standard_name: str) -> bool:
    """Whether a name is a spelling of a standard name, in any rank."""
    return any(is_spelled(name, rank) for rank in SPELLINGS[standard_name])
