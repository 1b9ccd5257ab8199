"""The part of `NStep` for tasks with flags by agent, in which each agent stops at its own end.

Agents are stored in two ways: each under its own name, as in `terminals["red"]`, or along the first axes of
one array. A `Team` covers both.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from mmreplay._sampling.plan import FieldRows, Plan
from mmreplay._sampling.steps import Steps
from mmreplay._schema.flags import END_FLAGS, FlagRule, is_agent_flag, pair_flags
from mmreplay._util.arrays import Array, Ids, blocks
from mmreplay._util.trees import Path
from mmreplay.errors import ArgumentError

_DISCOUNTS = "agent_discounts"


class Team(NamedTuple):
    """One agent, or an array of agents, with the fields that belong to it."""

    owner: Path  # The rest of its flags' paths: ("red",) for `terminals["red"]`, and () for one array.
    flags: tuple[Path, ...]  # Its flags, under their standard names.
    agents: tuple[int, ...]  # Its flags' shape without trailing axes of size 1. () for a single agent.
    shape: tuple[int, ...]  # The shape of its discounts, which broadcast against its rewards.
    rewards: tuple[Path, ...]
    outcomes: tuple[Path, ...]  # Its fields that a transition takes from its last step.


def teams_of(steps: Steps, chosen: Collection[Path]) -> list[Team]:
    """Return a task's teams, with their chosen fields. There are none unless it has flags by agent."""
    teams, roles = [], steps.roles
    from_last = roles.outcomes().intersection(chosen)
    # A pair has one owner's terminal flag and truncation flag, or the same flag twice if it has only one.
    for one, other, rule in pair_flags(roles.flags, roles.semantics.ends):
        owner, flags = one[1:], tuple(dict.fromkeys((one, other)))
        shapes = [steps.fields[roles.flags[flag]].shape for flag in flags]
        shape: tuple[int, ...] = max(shapes, key=lambda each: (np.prod(each), len(each)))
        agents = shape[: max((axis + 1 for axis, size in enumerate(shape) if size != 1), default=0)]
        if not is_agent_flag(one) and not (rule == FlagRule.EVERY_ELEMENT and agents):
            continue  # These flags are for the whole episode.
        team_paths = [
            path
            for path, field in steps.fields.items()
            if _belongs_to(owner, *roles.locate(path)) and field.shape[: len(agents)] == agents
        ]
        rewards = [path for path in team_paths if path in roles.rewards]
        if rewards:
            shape = agents + (1,) * (len(steps.fields[rewards[0]].shape) - len(agents))
        others_flags = {path for flag, path in roles.flags.items() if flag not in flags}
        outcomes = tuple(path for path in team_paths if path in from_last and path not in others_flags)
        teams.append(Team(owner, flags, agents, shape, tuple(p for p in rewards if p in chosen), outcomes))
    if teams and any(path[0] == _DISCOUNTS for path in chosen):
        raise ArgumentError(
            f"NStep adds {_DISCOUNTS} to the batch, and task {steps.name!r} has a field of that name; leave "
            "the field out with fields="
        )
    return teams


def _belongs_to(owner: Path, role: str | None, inside: Path) -> bool:
    """Return whether a field belongs to a team, given its role and its path inside that role's group."""
    return inside[: len(owner)] == owner if owner else role in ("rewards", "next_obs", *END_FLAGS)


def find_agent_ends(
    steps: Steps, teams: Sequence[Team], slots: Ids, last_ids: Ids, gamma: float, sums: dict[Path, Array]
) -> list[tuple[Ids, Array]]:
    """For each team, return the ids of its agents' last steps in each window, and their discounts.

    The windows go from `slots` to `last_ids`. The teams' rewards in `sums` are summed again, in place, each
    up to its agent's own end.
    """
    ends = [(np.empty((len(slots), *t.agents), np.int64), np.empty((len(slots), *t.agents))) for t in teams]
    lengths = steps.links.positions(last_ids) - steps.links.positions(slots) + 1
    width = int(lengths.max(initial=1))
    roles = steps.roles
    paths = [*roles.flags.values(), *(path for team in teams for path in team.rewards)]
    step_bytes = max(16 * int(np.prod(steps.fields[path].shape)) for path in paths)
    powers = np.cumprod(np.r_[1.0, np.full(width, gamma)])
    for first, last in blocks(0, len(slots), width * (step_bytes + 16)):
        windows, _ = steps.links.after(slots[first:last], width, cross=False)
        for team, (end_ids, discounts) in zip(teams, ends, strict=True):
            rows = _with_axes(np.arange(len(windows)), 1 + len(team.agents))
            flags = roles.read_flags(steps.take, windows, team.flags)
            is_set = {flag[0]: _for_each_agent(values, team.agents) for flag, values in flags.items()}
            is_done = np.logical_or.reduce([*is_set.values()])
            # An agent's last step is the first that has a flag of its own, or else the window's last.
            columns = np.where(is_done.any(axis=1), is_done.argmax(axis=1), width)
            columns = np.minimum(columns, lengths[first:last][rows] - 1)
            end_ids[first:last] = windows[rows, columns]
            discounts[first:last] = powers[columns + 1]
            if "terminals" in is_set:
                is_terminal = np.take_along_axis(is_set["terminals"], columns[:, None], axis=1)[:, 0]
                discounts[first:last][is_terminal] = 0
            for path in team.rewards:
                rewards = steps.take(path, windows).swapaxes(0, 1)
                times = _with_axes(np.arange(width), rewards.ndim)
                terms = np.where(times <= _with_axes(columns, rewards.ndim - 1), rewards, 0) * powers[times]
                sums[path][first:last] = terms.cumsum(axis=0)[-1]  # This sums in order, as the kernel does.
    # A terminal flag of the whole episode also terminates each agent that has lasted until then.
    for path in (("terminals",), ("terminals", "__all__")):
        if path in roles.flags and len(slots) and not any(path in team.flags for team in teams):
            is_terminal = steps.terminated(last_ids, [path])
            for end_ids, discounts in ends:
                has_lasted = end_ids == _with_axes(last_ids, end_ids.ndim)
                discounts[has_lasted & _with_axes(is_terminal, end_ids.ndim)] = 0
    return ends


def plan_team(
    steps: Steps, team: Team, rows: FieldRows, last_ids: Ids, end_ids: Ids, discounts: Array
) -> Plan:
    """Plan a team's discounts, and its outcomes `rows` from each agent's own last step.

    `last_ids` has each window's last step, and `end_ids` has each agent's last step in that window.
    """
    plan: Plan = [((_DISCOUNTS, *team.owner), discounts.reshape(len(discounts), *team.shape))]
    if not team.agents or not len(last_ids):
        return [*plan, (rows, last_ids if team.agents else end_ids)]
    ends_early = end_ids != _with_axes(last_ids, end_ids.ndim)
    for path in team.outcomes:
        values = steps.take(path, last_ids)
        for agent in map(tuple, np.argwhere(ends_early.any(axis=0))):
            index = (np.flatnonzero(ends_early[:, *agent]), *agent)
            values[index] = steps.take(path, end_ids[index])[:, *agent]
        plan.append((path, values))
    return plan


def _with_axes(array: Array, ndim: int) -> Array:
    """Append axes of size 1 until the array has `ndim` axes."""
    return array.reshape(*array.shape, *[1] * (ndim - array.ndim))


def _for_each_agent(flags: Array, agents: tuple[int, ...]) -> Array:
    """Give a flag the shape (rows, time, *agents). A flag with fewer elements speaks for all agents."""
    leading = flags.shape[:2]
    flat: Array = flags.reshape(*leading, -1)
    if flat.shape[2] == np.prod(agents):
        return flat.reshape(leading + agents)
    return np.broadcast_to(_with_axes(np.asarray(flat.all(axis=2)), 2 + len(agents)), leading + agents)
