"""Refusing the calls that would have to guess what a task's steps mean.

Some doubts follow from the fields' names. Others show only in the steps, so each new step of a task that may
have such a doubt is looked at once. Most tasks have none, and pay for a sample of their index now and then.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from mmreplay._format.links import MAX_ID
from mmreplay._sampling.steps import Steps
from mmreplay._schema import flags, near_misses
from mmreplay._schema.meaning import Meaning
from mmreplay._schema.roles import Roles, why_unfit, with_usual_flags
from mmreplay._util.arrays import Ids, Mask, blocks, squeezed
from mmreplay._util.trees import Path, format_path, path_as_name
from mmreplay.errors import AmbiguityError

_SAMPLE_RUNS, _RUN_STEPS = 16, 64
_LOOKS_A_TURNOVER = 16  # How often the jumps are counted while as many steps come as are stored.
_OLDEST_STEPS = 1 << 16


class _Watch(NamedTuple):
    """A doubt that shows in single steps."""

    # It takes the task, some ids, and the id before each in its episode or -1. It returns the doubtful ids.
    find: Callable[[Steps, Ids, Ids], Ids]
    text: str  # With {id} for the step, and {repair} for the command that applies `remedy`.
    remedy: Meaning
    stop: int = MAX_ID  # Later steps cannot have it.


class Audit:
    """What is known about the meaning of one task's steps. Safe between threads, which may both look."""

    def __init__(self, roles: Roles) -> None:
        self._roles = roles
        self._watches: list[_Watch] | None = None
        self._scanned = 0  # The steps below this id have been looked at.
        self._doubts: dict[int, int] = {}  # The newest doubtful step, by the place of its watch.
        self._counts_jumps = bool(roles.cutting_successions())
        self._next_count = 0
        self.next_look = 0  # Nothing is in doubt until the task's `stop` reaches this.

    def require_episodes(self, steps: Steps) -> None:
        """Refuse a task if it is not known where its episodes end."""
        start, stop = steps.bounds()
        if not steps.fields:
            return
        for role in ("obs", "next_obs", *flags.END_FLAGS):
            _require_present(steps, role)
        if self._watches is None:
            self._watches = [
                *_unused_marks(self._roles),
                *_unused_hints(self._roles),
                *_agents(self._roles, start),
            ]
        self._scan(steps, self._watches, start, stop)
        for place, watch in enumerate(self._watches):
            if (id := self._doubts.get(place, -1)) >= start:
                text = watch.text.replace("{id}", str(id)).replace("{repair}", _repair(steps, watch.remedy))
                raise AmbiguityError(f"task {steps.name!r}: {text}")
        if self._counts_jumps and stop >= self._next_count:
            _require_few_jumps(steps)
            self._next_count = stop + (stop - start) // _LOOKS_A_TURNOVER + 1
        if any(watch.stop > stop for watch in self._watches):
            self.next_look = stop + 1
        else:
            self.next_look = self._next_count if self._counts_jumps else MAX_ID

    def _scan(self, steps: Steps, watches: list[_Watch], start: int, stop: int) -> None:
        row_bytes = 64 + sum(4 * steps.fields[path].row_bytes for path in self._roles.flags.values())
        stop = min(stop, max((watch.stop for watch in watches), default=0))
        for first, last in blocks(max(self._scanned, start), stop, row_bytes):
            ids = np.arange(first, last)
            before = steps.links.before(ids, 1)[:, 0].copy()
            for place, watch in enumerate(watches):
                if len(found := watch.find(steps, ids, before)):
                    self._doubts[place] = max(int(found.max()), self._doubts.get(place, -1))
            self._scanned = last


def most_steps_jump(steps: Steps) -> bool:
    """Judge by all steps of a small task, and by runs of them that are spread evenly over a large one."""
    start, stop = steps.bounds()
    if stop - start <= _SAMPLE_RUNS * _RUN_STEPS:
        ids = np.arange(start, stop)
    else:
        spacing = (stop - start - _RUN_STEPS) // (_SAMPLE_RUNS - 1)
        ids = np.add.outer(start + spacing * np.arange(_SAMPLE_RUNS), np.arange(_RUN_STEPS)).ravel()
    cut, joined = steps.links.count_cuts(ids)
    return cut > max(joined, 1)


def _require_few_jumps(steps: Steps) -> None:
    if most_steps_jump(steps):
        obs, next_obs = (format_path(steps.roles.names[role]) for role in ("obs", "next_obs"))
        raise AmbiguityError(
            f"task {steps.name!r}: in most steps, {obs} is not the {next_obs} of the step before, so they "
            "form no episodes. If they come from several environments, add them through "
            "task.writer(num_envs=k), and give each thread a writer of its own. If they are an imported "
            "sample of transitions, import it again with --shuffled. If the observations are "
            'normalised or noised between steps, create the task with jumps="allow"; this command applies '
            f"that to the stored steps: {_repair(steps, Meaning(jumps='allow'))}"
        )


def require_rewards(steps: Steps) -> None:
    """Refuse a task that has no rewards, but a field that may be meant as those."""
    roles = steps.roles
    _require_present(steps, "rewards")
    if roles.rewards or "rewards" in roles.meaning.given:
        return
    if paths := [path for path in near_misses.reward_candidates(steps.fields) if not roles.has_role(path)]:
        raise AmbiguityError(
            f"task {steps.name!r}: {_either(paths)} may be the rewards. Say so with "
            f"{_call(steps, 'rewards', paths[0])}, or pass None there if no field is"
            + ". For several agents' rewards, add a group `rewards` with task.add_field"
            * (len(paths) > 1)
        )


def require_transitions(steps: Steps, chosen: tuple[Path, ...]) -> None:
    """Refuse chosen fields of which it is not known from which of its steps a transition takes them."""
    roles, outcomes = steps.roles, steps.roles.outcomes()
    if "obs" in roles.names and "next_obs" not in roles.names and "next_obs" not in roles.meaning.given:
        for prefix in near_misses.next_obs_candidates(steps.fields, roles.names["obs"]):
            if any(path in chosen and path not in outcomes for path in steps.paths_under(prefix)):
                raise AmbiguityError(
                    f"task {steps.name!r}: {format_path(prefix)} may be the next observation, which a "
                    f"transition takes from its last step. Say so with {_call(steps, 'next_obs', prefix)}, "
                    "or pass None there if no field is"
                )
    for path in chosen:
        if (
            len(path) > 1
            and path[-1] == "reward"
            and path in outcomes
            and "rewards" not in roles.meaning.given
        ):
            raise AmbiguityError(
                f"task {steps.name!r}: {format_path(path)} would not be summed over the steps. Make it the "
                f"rewards with {_call(steps, 'rewards', path)}, or leave it out with fields="
            )
    has_agents = any(flags.is_agent_flag(flag) for flag in roles.flags)
    is_exported = any(path[0] == "agent_terminals" for path in steps.fields)
    if is_exported and not has_agents and "terminals" not in roles.meaning.given:
        raise AmbiguityError(
            f"task {steps.name!r}: agent_terminals, as exports call the agents' flags, would stop no agent's "
            f'sum. Make them its flags with buffer.task({steps.name!r}, roles={{"terminals": '
            '"agent_terminals", "truncations": "agent_truncations"}), or name the fields that are'
        )


def _require_present(steps: Steps, role: str) -> None:
    path = steps.roles.meaning.given.get(role)
    if path is not None and role not in steps.roles.names and steps.fields:
        reason = why_unfit(steps.fields, role, path)
        raise AmbiguityError(
            f"task {steps.name!r} was told that {format_path(path)} is its {role}, but {reason}. Name "
            "another "
            f'field, or None, with buffer.task({steps.name!r}, roles={{"{role}": ...}})'
        )


def _unused_marks(roles: Roles) -> Iterator[_Watch]:
    """Watch the fields that are named like flags, but have no role, unless the roles are settled."""
    given = roles.meaning.given
    settled = {role for role in flags.END_FLAGS if role in given or role in roles.names}
    inner = [] if settled else near_misses.find_inner_markers(roles.fields)
    usual = with_usual_flags(roles.fields, roles.meaning).taken  # An earlier release took none of them.
    usual = {role: path for role, path in usual.items() if role not in settled}
    for path, kind, _ in near_misses.find_markers(roles.fields) + inner:
        if kind in ("terminals", "not_done", "truncations"):
            is_settled = ("truncations" if kind == "truncations" else "terminals") in settled
        else:
            is_settled = len(settled) == 2 or given.get("terminals", path) is None
        if is_settled or roles.has_role(path):
            continue
        is_terminal = kind in ("terminals", "done", "not_done") and "terminals" not in settled
        role = "terminals" if is_terminal or kind == "episode_starts" else "truncations"
        remedy = usual or {role: path}
        if len(inner) > 1 and any(mark.path == path for mark in inner):
            advice = (
                "If each group is an agent, store the terminals as a dict by agent. For the stored steps, "
                "add such a group under another name with task.add_field, and give it that role"
            )
        elif kind in ("episode_starts", "not_done") and not usual:
            advice = (
                "Store terminals or truncations in each episode's last step. For the stored steps, add such "
                "a field under another name with task.add_field, and give it that role"
            )
        else:
            written = ", ".join(f'"{each}": {path_as_name(field)!r}' for each, field in remedy.items())
            advice = (
                f"Otherwise pass roles={{{written}}}. If that would change the stored episodes, it is "
                "refused, and this command makes a copy with the right ones: {repair}"
            )
        verb = "begin" if kind == "episode_starts" else "end"
        text = (
            f"{format_path(path)} seems to {verb} an episode at step {{id}}, but has no role. If it says "
            "nothing "
            f'about episodes, pass roles={{"{"truncations" if "terminals" in settled else role}": None}} to '
            f"buffer.task. {advice}"
        )
        yield _Watch(partial(_find_marked, path, kind, is_terminal), text, Meaning(remedy))


def _find_marked(prefix: Path, kind: str, is_terminal: bool, steps: Steps, ids: Ids, before: Ids) -> Ids:
    """Return the steps at which a mark says something that the episodes do not."""
    if kind == "episode_starts":
        ids = ids[before >= 0]
    elif not is_terminal:
        ids = before[before >= 0]
    rows = {}
    for path in steps.paths_under(prefix):
        is_set = flags.is_set(steps.take(path, ids))
        rows["terminals", *path[len(prefix) :]] = ~is_set if kind == "not_done" else is_set
    return ids[flags.ended(rows, len(ids), "any" if is_terminal else steps.roles.meaning.ends)]


def _unused_hints(roles: Roles) -> Iterator[_Watch]:
    """Watch the fields that tell terminals from time limits, if the task's one flag does not."""
    named = [role for role in flags.END_FLAGS if role in roles.names]
    if len(named) != 1 or any(flags.is_agent_flag(flag) for flag in roles.flags):
        return
    flag, lacking = roles.names[named[0]], "truncations" if named == ["terminals"] else "terminals"
    may_be_both = lacking == "terminals" or near_misses.is_done(flag)
    if not may_be_both or lacking in roles.meaning.given:
        return
    for path, is_set_at_terminals in near_misses.terminal_hints(roles.fields):
        if not roles.has_role(path):
            said = "a terminal" if lacking == "terminals" else "a time limit"
            text = (
                f"{format_path(path)} seems to say that step {{id}} is {said}, which {format_path(flag)} "
                "does not. If it "
                f'says no such thing, pass roles={{"{lacking}": None}} to buffer.task. Otherwise store '
                f"{lacking} too, and give the stored steps theirs with task.add_field({lacking!r}, "
                "mr.Field((), bool), values)"
            )
            is_set = is_set_at_terminals == (lacking == "terminals")
            yield _Watch(partial(_find_hinted, path, is_set), text, Meaning())


def _find_hinted(path: Path, is_set: bool, steps: Steps, ids: Ids, before: Ids) -> Ids:
    ids = ids[steps.roles.ended(steps.take, ids)]
    is_hinted: Mask = flags.is_set(steps.take(path, ids)).reshape(len(ids)) == is_set
    return ids[is_hinted]


def _agents(roles: Roles, start: int) -> Iterator[_Watch]:
    """Watch the flags of several agents, for as long as the task has not been told their rule."""
    has_groups = any(flags.is_agent_flag(flag) for flag in roles.flags)
    has_arrays = any(
        squeezed(roles.fields[path].shape)
        for flag, path in roles.flags.items()
        if not flags.is_agent_flag(flag)
    )
    if has_groups:
        text = (
            "every agent is done in step {id}, but its episode goes on, since mmreplay 1.0 ended none by a "
            "dict of flags. This command makes a copy with the right ends: {repair}"
        )
        yield _Watch(_find_passed, text, Meaning(), start + _OLDEST_STEPS)
    if has_arrays and roles.meaning.ends is None:
        text = (
            "only some of the flags in step {id} are set. If that ends the episode for all agents, pass "
            'ends="any" to buffer.task. If it ends when every agent is done, create the task with '
            'ends="all"; this command applies that to the stored steps: {repair}'
        )
        yield _Watch(_find_partly_set, text, Meaning(ends="all"))
    if has_groups and roles.meaning.ends is None:
        text = (
            "an agent that was done is no longer so in step {id}. An episode ends only at a step in which "
            "every agent's flag is set, so keep it set until then, or declare the agents' terminals with "
            'default=True. If agents do come back, pass ends="all" to buffer.task'
        )
        yield _Watch(_find_revived, text, Meaning(ends="all"))


def _flags_at(steps: Steps, ids: Ids) -> dict[Path, Mask]:
    return steps.roles.read_flags(steps.take, ids)


def _find_passed(steps: Steps, ids: Ids, before: Ids) -> Ids:
    before = before[before >= 0]
    return before[steps.roles.ended(steps.take, before)]


def _find_partly_set(steps: Steps, ids: Ids, before: Ids) -> Ids:
    rows = _flags_at(steps, ids)
    return ids[flags.ended(rows, len(ids), None) & ~flags.ended(rows, len(ids), "all")]


def _find_revived(steps: Steps, ids: Ids, before: Ids) -> Ids:
    ids, before = ids[before >= 0], before[before >= 0]
    rows = _flags_at(steps, ids)
    is_fewer = flags.count_agents_done(rows, len(ids)) < flags.count_agents_done(
        _flags_at(steps, before), len(ids)
    )
    return ids[is_fewer & ~flags.ended(rows, len(ids), None)]


def _repair(steps: Steps, remedy: Meaning) -> str:
    return remedy.repair_command(steps.buffer_path, steps.name)


def _call(steps: Steps, role: str, path: Path) -> str:
    return f'buffer.task({steps.name!r}, roles={{"{role}": {path_as_name(path)!r}}})'


def _either(paths: list[Path]) -> str:
    return " or ".join(map(format_path, paths))
