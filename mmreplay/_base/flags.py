"""What the fields `terminals` and `truncations` say about a step's episode.

Either may be one flag, an array, or a group with a flag for each agent. An episode ends at a step in which
- any element of a flag that is no group is set, or of a group's `__all__`, as RLlib has it; or
- every agent in the groups is terminated or truncated. Each element of an array there is an agent.
The kernel applies this rule as it appends. The functions here apply it to rows that were read.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from mmreplay._base.arguments import Array, Mask, Path

END_FLAGS = ("terminals", "truncations")


class Flag(NamedTuple):
    """The fields of one agent, or of the whole episode. If there is only one, both are that."""

    terminals: Path
    truncations: Path
    is_agent: bool


def flag_paths(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if path[0] in END_FLAGS]


def is_agents(path: Path) -> bool:
    """Whether a flag is that of one agent in a group."""
    return path[1:] not in ((), ("__all__",))


def paired(paths: Iterable[Path]) -> list[Flag]:
    by_owner: dict[Path, list[Path]] = {}
    for path in sorted(flag_paths(paths)):
        by_owner.setdefault(path[1:], []).append(path)
    return [Flag(own[0], own[-1], is_agents(own[0])) for own in by_owner.values()]


def ended(rows: Mapping[Path, Array], count: int) -> Mask:
    """Whether each of `count` steps ends its episode, by the flags among its fields."""
    whole, agents = np.zeros(count, bool), []
    for flag in paired(rows):
        one, other = (rows[path].reshape(count, rows[path].size // max(count, 1)) != 0 for path in flag[:2])
        if not flag.is_agent:
            whole |= one.any(axis=1) | other.any(axis=1)
        elif one.shape == other.shape:
            agents.append((one | other).all(axis=1))
        else:
            agents.append(one.all(axis=1) | other.all(axis=1))
    return whole | np.all(agents, axis=0) if agents else whole


def terminated(rows: Mapping[Path, Array], count: int) -> Mask:
    """Whether `terminals` alone would end the episode."""
    return ended({path: array for path, array in rows.items() if path[0] == "terminals"}, count)
