"""N-step transitions in which each agent stops at its own end."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from mmreplay._sampling.plan import FieldRows, Plan
from mmreplay._sampling.steps import Steps
from mmreplay._schema.flags import END_FLAGS, FlagRule, is_agent_flag, pair_flags
from mmreplay._util.arrays import Array, Ids, blocks
from mmreplay._util.trees import Path
from mmreplay.errors import ArgumentError

DISCOUNTS = "agent_discounts"


class Team(NamedTuple):
    """One agent, or an array of them, with the fields that are its own."""

    owner: Path  # What follows "terminals" in its flags' paths.
    flags: tuple[Path, ...]  # Under their standard names.
    agents: tuple[int, ...]  # The flags' shape, without the axes of size 1 at its end.
    shape: tuple[int, ...]  # Of its discounts, which broadcast against its rewards.
    rewards: tuple[Path, ...]
    outcomes: tuple[Path, ...]  # Those that a transition takes from its last step.


def teams_of(steps: Steps, chosen: Collection[Path]) -> list[Team]:
    """Empty unless the task has flags by agent."""
    teams, roles = [], steps.roles
    from_last = roles.outcomes().intersection(chosen)
    for one, other, role in pair_flags(roles.flags, roles.meaning.ends):
        owner, flags = one[1:], tuple(dict.fromkeys((one, other)))
        shape: tuple[int, ...] = max(
            (steps.fields[roles.flags[flag]].shape for flag in flags), key=lambda s: (np.prod(s), len(s))
        )
        agents = shape[: max((axis + 1 for axis, size in enumerate(shape) if size != 1), default=0)]
        if not is_agent_flag(one) and not (role == FlagRule.EVERY_ELEMENT and agents):
            continue
        own = [
            path
            for path, field in steps.fields.items()
            if _is_own(owner, *roles.locate(path)) and field.shape[: len(agents)] == agents
        ]
        if rewards := [path for path in own if path in roles.rewards]:
            shape = agents + (1,) * (len(steps.fields[rewards[0]].shape) - len(agents))
        others = {path for flag, path in roles.flags.items() if flag not in flags}
        outcomes = tuple(path for path in own if path in from_last and path not in others)
        teams.append(Team(owner, flags, agents, shape, tuple(p for p in rewards if p in chosen), outcomes))
    if teams and any(path[0] == DISCOUNTS for path in chosen):
        raise ArgumentError(
            f"NStep adds {DISCOUNTS} to the batch, and task {steps.name!r} has a field of that name; leave "
            "the field out with fields="
        )
    return teams


def _is_own(owner: Path, role: str | None, inside: Path) -> bool:
    return inside[: len(owner)] == owner if owner else role in ("rewards", "next_obs", *END_FLAGS)


def require_alike(tasks: Sequence[Steps]) -> None:
    """Refuse to put transitions into one batch if their tasks would build them differently."""
    forms = [steps.cache.get(Team) or steps.remember(Team, _form(steps)) for steps in tasks]
    teams, sources = forms[0]
    for steps, form in zip(tasks, forms, strict=True):
        if form != forms[0] and (form[0] != teams or any(sources.get(p, s) != s for p, s in form[1].items())):
            raise ArgumentError(
                f"tasks {tasks[0].name!r} and {steps.name!r} differ in their agents, roles or `ends`, so "
                "their transitions mean different things; sample them apart"
            )


def _form(steps: Steps) -> tuple[list[tuple[Path, tuple[int, ...]]], dict[Path, str]]:
    """Return a task's teams, and from which of a transition's steps each field comes."""
    sources = dict.fromkeys(steps.fields, "first") | dict.fromkeys(steps.roles.outcomes(), "last")
    sources |= dict.fromkeys(steps.roles.rewards, "all")
    return [(team.owner, team.shape) for team in teams_of(steps, ())], sources


def plan_teams(
    steps: Steps, teams: Sequence[Team], slots: Ids, last_ids: Ids, gamma: float, sums: dict[Path, Array]
) -> list[tuple[Ids, Array]]:
    """For each team (its agents' last ids, their discounts). It corrects `sums` where an agent ends early."""
    found = [(np.empty((len(slots), *t.agents), np.int64), np.empty((len(slots), *t.agents))) for t in teams]
    lengths = steps.links.positions(last_ids) - steps.links.positions(slots) + 1
    width = int(lengths.max(initial=1))
    roles = steps.roles
    paths = [*roles.flags.values(), *(path for team in teams for path in team.rewards)]
    step_bytes = max(16 * int(np.prod(steps.fields[path].shape)) for path in paths)
    powers = np.cumprod(np.r_[1.0, np.full(width, gamma)])
    for first, last in blocks(0, len(slots), width * (step_bytes + 16)):
        ids, counts = steps.links.after(slots[first:last], width, False)[0], lengths[first:last]
        for team, (own_ids, discounts) in zip(teams, found, strict=True):
            rows = _before(np.arange(len(ids)), 1 + len(team.agents))
            flags = roles.read_flags(steps.take, ids, team.flags)
            is_set = {flag[0]: _set_for_each(own, team.agents) for flag, own in flags.items()}
            is_done = np.logical_or.reduce([*is_set.values()])
            places = np.where(is_done.any(axis=1), is_done.argmax(axis=1), width)
            places = np.minimum(places, counts[rows] - 1)
            own_ids[first:last], discounts[first:last] = ids[rows, places], powers[places + 1]
            if "terminals" in is_set:
                is_terminal = np.take_along_axis(is_set["terminals"], places[:, None], axis=1)[:, 0]
                discounts[first:last][is_terminal] = 0
            for path in team.rewards:
                rewards = steps.take(path, ids).swapaxes(0, 1)
                times = _before(np.arange(width), rewards.ndim)
                terms = np.where(times <= _before(places, rewards.ndim - 1), rewards, 0) * powers[times]
                sums[path][first:last] = terms.cumsum(axis=0)[-1]  # In order, as the kernel sums.
    # A terminal of the whole episode is one for each agent that has lasted until then.
    shared = [p for p in (("terminals",), ("terminals", "__all__")) if p in roles.flags]
    for path in (p for p in shared if len(slots) and not any(p in team.flags for team in teams)):
        is_terminal = steps.terminated(last_ids, [path])
        for own_ids, discounts in found:
            discounts[(own_ids == _before(last_ids, own_ids.ndim)) & _before(is_terminal, own_ids.ndim)] = 0
    return found


def team_entries(
    steps: Steps, team: Team, rows: FieldRows, last_ids: Ids, own_ids: Ids, discounts: Array
) -> Plan:
    """`rows` is for the team's outcomes, and `last_ids` are the windows' own."""
    shaped = discounts.reshape(len(discounts), *team.shape)
    plan: Plan = [((DISCOUNTS, *team.owner), shaped)]
    if not team.agents or not len(last_ids):
        return [*plan, (rows, last_ids if team.agents else own_ids)]
    is_early = own_ids != _before(last_ids, own_ids.ndim)
    for path in team.outcomes:
        values = steps.take(path, last_ids)
        for agent in map(tuple, np.argwhere(is_early.any(axis=0))):
            at = (np.flatnonzero(is_early[:, *agent]), *agent)
            values[at] = steps.take(path, own_ids[at])[:, *agent]
        plan.append((path, values))
    return plan


def _before(array: Array, ndim: int) -> Array:
    """With axes of size 1 after its own."""
    return array.reshape(*array.shape, *[1] * (ndim - array.ndim))


def _set_for_each(flags: Array, agents: tuple[int, ...]) -> Array:
    """(rows, time, *agents). A smaller flag speaks for all."""
    leading = flags.shape[:2]
    flat: Array = flags.reshape(*leading, -1)
    if flat.shape[2] == np.prod(agents):
        return flat.reshape(leading + agents)
    return np.broadcast_to(_before(np.asarray(flat.all(axis=2)), 2 + len(agents)), leading + agents)
