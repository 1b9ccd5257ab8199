"""What `terminals` and `truncations` say about a step's episode. `roles.py` maps users' names to these.

A flag is set if it is a number other than zero. NaN is not set.
Either may be one flag, an array, or a group with a flag for each agent. An episode ends at a step in which
- any element of a flag that is no group is set, or of a group's `__all__`, as RLlib has it; or
- every agent in the groups is terminated or truncated. Each element of an array there is an agent.
A task with `ends="any"` has the first rule for all flags. With "all", an array too needs every element.
The kernel applies this rule as it appends. The functions here apply it to rows that were read.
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
    """How a pair of flags ends the episode."""

    ANY_ELEMENT = 0
    AGENTS = 1  # Together with all other pairs of this role.
    EVERY_ELEMENT = 2


class FlagPair(NamedTuple):
    """The fields of one agent, or of the whole episode. If there is only one, both are that."""

    terminals: Path
    truncations: Path
    role: FlagRule


def flag_paths(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if path[0] in END_FLAGS]


def is_agent_flag(path: Path) -> bool:
    """Whether a flag is that of one agent in a group."""
    return path[1:] not in ((), ("__all__",))


def rule_of(path: Path, ends: Ends | None) -> FlagRule:
    if is_agent_flag(path) and ends != "any":
        return FlagRule.AGENTS
    return FlagRule.EVERY_ELEMENT if ends == "all" and len(path) == 1 else FlagRule.ANY_ELEMENT


def is_set(flags: Array) -> Mask:
    return np.asarray((flags != 0) & (flags == flags) if flags.dtype.kind in "fc" else flags != 0)


def pair_flags(paths: Iterable[Path], ends: Ends | None) -> list[FlagPair]:
    by_owner: dict[Path, list[Path]] = {}
    for path in sorted(flag_paths(paths)):
        by_owner.setdefault(path[1:], []).append(path)
    return [FlagPair(own[0], own[-1], rule_of(own[0], ends)) for own in by_owner.values()]


def ended(rows: Mapping[Path, Array], count: int, ends: Ends | None) -> Mask:
    """Whether each of `count` steps ends its episode, by the flags among its fields."""
    whole, agents = np.zeros(count, bool), []
    for flag in pair_flags(rows, ends):
        one, other = _both(rows, flag, count)
        is_any, is_every = one.any(axis=1) | other.any(axis=1), _done(one, other).all(axis=1)
        if flag.role == FlagRule.AGENTS:
            agents.append(is_every)
        else:
            whole |= is_any if flag.role == FlagRule.ANY_ELEMENT else is_any & is_every
    return whole | np.all(agents, axis=0) if agents else whole


def count_agents_done(rows: Mapping[Path, Array], count: int) -> Array:
    """Count the agents of the groups that are terminated or truncated in each step."""
    counts = np.zeros(count, np.int64)
    for flag in pair_flags(rows, None):
        if flag.role == FlagRule.AGENTS:
            counts += _done(*_both(rows, flag, count)).sum(axis=1)
    return counts


def _both(rows: Mapping[Path, Array], flag: FlagPair, count: int) -> list[Mask]:
    return [is_set(rows[path]).reshape(count, math.prod(rows[path].shape[1:])) for path in flag[:2]]


def _done(one: Mask, other: Mask) -> Mask:
    """Return which agents have either flag set. Flags of different sizes count as one agent."""
    if one.shape == other.shape:
        return one | other
    return np.asarray(one.all(axis=1, keepdims=True) | other.all(axis=1, keepdims=True))


def terminated(rows: Mapping[Path, Array], count: int, ends: Ends | None) -> Mask:
    """Whether `terminals` alone would end the episode."""
    return ended({path: array for path, array in rows.items() if path[0] == "terminals"}, count, ends)
