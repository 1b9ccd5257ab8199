"""The rule by which a step's flags, `terminals` and `truncations`, end its episode.

The paths here begin with those two standard names; `roles.py` maps a user's own names to them. A flag is set
if it is a number other than zero. NaN is not set.

`terminals` and `truncations` may each be one flag, an array, or a group with a flag for each agent. By
default, a step ends its episode in two cases:

- Any element is set in a flag that is not a group, or in a group's `__all__` (as RLlib writes it).
- Every agent in the groups is terminated or truncated. Each element of an array in a group is one agent.

With `ends="any"`, the first case covers all flags. With `ends="all"`, a flag that is not a group needs
every element set. The kernel applies this rule as it appends. The functions here apply it to stored rows.
"""

import math
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np

from mmreplay._util.arrays import Array, Mask
from mmreplay._util.trees import Path

END_FLAGS = ("terminals", "truncations")

Ends = Literal["any", "all"]


class FlagRule(IntEnum):
    """What a pair of flags needs to end the episode. The kernel has the same numbers."""

    ANY_ELEMENT = 0
    AGENTS = 1  # It needs every element set, in this pair and in all other pairs that have this rule.
    EVERY_ELEMENT = 2


class FlagPair(NamedTuple):
    """The two flags of one agent, or of the whole episode. If only one exists, both paths name that one."""

    terminals: Path
    truncations: Path
    rule: FlagRule


def flag_paths(paths: Iterable[Path]) -> list[Path]:
    """Return the paths that lie under `terminals` or `truncations`."""
    return [path for path in paths if path[0] in END_FLAGS]


def is_agent_flag(path: Path) -> bool:
    """Whether a flag is that of one agent in a group."""
    return path[1:] not in ((), ("__all__",))


def _rule_of(path: Path, ends: Ends | None) -> FlagRule:
    if is_agent_flag(path) and ends != "any":
        return FlagRule.AGENTS
    return FlagRule.EVERY_ELEMENT if ends == "all" and len(path) == 1 else FlagRule.ANY_ELEMENT


def is_set(flags: Array) -> Mask:
    """Return which elements are neither zero nor NaN."""
    return np.asarray((flags != 0) & (flags == flags) if flags.dtype.kind in "fc" else flags != 0)


def pair_flags(paths: Iterable[Path], ends: Ends | None) -> list[FlagPair]:
    """Pair the terminal flag and the truncation flag of each agent, and of the episode as a whole.

    Paths that are not flags are ignored.
    """
    by_owner: dict[Path, list[Path]] = {}
    for path in sorted(flag_paths(paths)):
        by_owner.setdefault(path[1:], []).append(path)
    return [FlagPair(pair[0], pair[-1], _rule_of(pair[0], ends)) for pair in by_owner.values()]


def ended(rows: Mapping[Path, Array], count: int, ends: Ends | None) -> Mask:
    """Return whether each of `count` steps ends its episode, judging by the flags among `rows`."""
    has_ended = np.zeros(count, bool)
    agents = []  # For each pair with the rule `AGENTS`, the steps in which all its agents are done.
    for pair in pair_flags(rows, ends):
        terminals, truncations = _read_pair(rows, pair, count)
        is_any = terminals.any(axis=1) | truncations.any(axis=1)
        is_every = _done(terminals, truncations).all(axis=1)
        if pair.rule == FlagRule.AGENTS:
            agents.append(is_every)
        else:
            has_ended |= is_any if pair.rule == FlagRule.ANY_ELEMENT else is_any & is_every
    return has_ended | np.all(agents, axis=0) if agents else has_ended


def count_agents_done(rows: Mapping[Path, Array], count: int) -> Array:
    """Count the agents of the groups that are terminated or truncated in each step."""
    counts = np.zeros(count, np.int64)
    for pair in pair_flags(rows, ends=None):
        if pair.rule == FlagRule.AGENTS:
            counts += _done(*_read_pair(rows, pair, count)).sum(axis=1)
    return counts


def _read_pair(rows: Mapping[Path, Array], pair: FlagPair, count: int) -> list[Mask]:
    """Return which elements of both flags are set, each in the shape (count, elements)."""
    return [is_set(rows[path]).reshape(count, math.prod(rows[path].shape[1:])) for path in pair[:2]]


def _done(one: Mask, other: Mask) -> Mask:
    """Return which agents have either flag set. Two flags that differ in size count as a single agent."""
    if one.shape == other.shape:
        return one | other
    return np.asarray(one.all(axis=1, keepdims=True) | other.all(axis=1, keepdims=True))


def terminated(rows: Mapping[Path, Array], count: int, ends: Ends | None) -> Mask:
    """Return whether `terminals` alone would end each step's episode."""
    return ended({path: array for path, array in rows.items() if path[0] == "terminals"}, count, ends)
