"""Raises `AmbiguityError` for the calls that would have to guess what a task's steps mean.

Some ambiguities follow from the names of the fields alone. Others show only in the values, such as a field
called `is_first` that is set in the middle of an episode. If a task's fields allow one of those, each new
step is checked once. Most tasks have no such fields, and only a sample of their index is read now and then,
to see whether most steps are jumps.

A *marker* is a field that is named as if it marked the ends or beginnings of episodes. A *hint* is a field
that is named as if it told terminals from time limits. `_schema/spellings.py` finds both.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from mmreplay._format.links import MAX_ID
from mmreplay._sampling.steps import Steps
from mmreplay._schema import flags, spellings
from mmreplay._schema.roles import Roles, why_unfit, with_usual_flags
from mmreplay._schema.semantics import TaskSemantics
from mmreplay._util.arrays import Ids, Mask, blocks, squeezed
from mmreplay._util.trees import Path, format_path, path_as_name
from mmreplay.errors import AmbiguityError

# Jumps are counted in a sample of so many runs of so many steps.
_SAMPLE_RUNS, _RUN_STEPS = 16, 64
# Jumps are counted this many times while the task receives as many new steps as it holds.
_JUMP_COUNTS_PER_TURNOVER = 16
# Only release 1.0 could have stored a missed end of an episode, so only this many oldest steps are checked.
_OLDEST_STEPS = 1 << 16


class _StepCheck(NamedTuple):
    """A check for one ambiguity that shows in the values of single steps."""

    # `find(steps, ids, before)` returns the ambiguous ids. `before` has the id of the step before each one in
    # its episode, or -1.
    find: Callable[[Steps, Ids, Ids], Ids]
    message: str  # In it, {id} stands for the step, and {repair} for the command that applies `remedy`.
    remedy: TaskSemantics
    stop: int = MAX_ID  # The steps from this id on need no check.


class AmbiguityChecker:
    """Checks that one task's episodes are well defined, and remembers how far it has come.

    Threads may share it. At worst, two of them check the same steps.
    """

    def __init__(self, roles: Roles) -> None:
        self._roles = roles
        self._checks: list[_StepCheck] | None = None
        self._scanned_stop = 0  # The steps below this id have been checked.
        self._newest_found: dict[int, int] = {}  # The newest ambiguous step, by the index of its check.
        self._counts_jumps = bool(roles.cutting_successions())
        self._next_count = 0  # The jumps are counted again when the task's `stop` reaches this.
        self.next_check = 0  # `require_episodes` need not be called until the task's `stop` reaches this.

    def require_episodes(self, steps: Steps) -> None:
        """Check the new steps, and raise if a stored step leaves it unclear where the episodes end."""
        start, stop = steps.bounds()
        if not steps.fields:
            return
        for role in ("obs", "next_obs", *flags.END_FLAGS):
            _require_role_field(steps, role)
        if self._checks is None:
            roles = self._roles
            self._checks = [*_marker_checks(roles), *_hint_checks(roles), *_agent_checks(roles, start)]
        self._scan(steps, self._checks, start, stop)
        for index, check in enumerate(self._checks):
            id = self._newest_found.get(index, -1)
            if id >= start:
                repair = check.remedy.repair_command(steps.buffer_path, steps.name)
                message = check.message.replace("{id}", str(id)).replace("{repair}", repair)
                raise AmbiguityError(f"task {steps.name!r}: {message}")
        if self._counts_jumps and stop >= self._next_count:
            _require_few_jumps(steps)
            self._next_count = stop + (stop - start) // _JUMP_COUNTS_PER_TURNOVER + 1
        if any(check.stop > stop for check in self._checks):
            self.next_check = stop + 1
        else:
            self.next_check = self._next_count if self._counts_jumps else MAX_ID

    def _scan(self, steps: Steps, checks: list[_StepCheck], start: int, stop: int) -> None:
        """Run the checks on the steps that they have not seen yet."""
        row_bytes = 64 + sum(4 * steps.fields[path].row_bytes for path in self._roles.flags.values())
        stop = min(stop, max((check.stop for check in checks), default=0))
        for first, last in blocks(max(self._scanned_stop, start), stop, row_bytes):
            ids = steps.erased.gaps(first, last).members()
            before = steps.links.before(ids, 1)[:, 0].copy()
            before[steps.erased.contains(before)] = -1
            for index, check in enumerate(checks):
                ambiguous = check.find(steps, ids, before)
                if len(ambiguous):
                    self._newest_found[index] = max(int(ambiguous.max()), self._newest_found.get(index, -1))
            self._scanned_stop = last


def most_steps_jump(steps: Steps) -> bool:
    """Return whether most steps were cut from the step before them because of a jump.

    A small task is counted in full. In a large one, only some evenly spread runs of steps are counted.
    """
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
        repair = TaskSemantics(jumps="allow").repair_command(steps.buffer_path, steps.name)
        raise AmbiguityError(
            f"task {steps.name!r}: in most steps, {obs} is not the {next_obs} of the step before, so they "
            "form no episodes. If they come from several environments, add them through "
            "task.writer(num_envs=k), and give each thread a writer of its own. If they are an imported "
            "sample of transitions, import it again with --shuffled. If the observations are "
            'normalised or noised between steps, create the task with jumps="allow"; this command applies '
            f"that to the stored steps: {repair}"
        )


def require_rewards(steps: Steps) -> None:
    """Raise if the task has no rewards, but has a field whose name suggests that it holds them."""
    roles = steps.roles
    _require_role_field(steps, "rewards")
    if roles.rewards or "rewards" in roles.semantics.given:
        return
    paths = [path for path in spellings.reward_candidates(steps.fields) if not roles.has_role(path)]
    if paths:
        for_several = ". For several agents' rewards, add a group `rewards` with task.add_field"
        raise AmbiguityError(
            f"task {steps.name!r}: {' or '.join(map(format_path, paths))} may be the rewards. Say so with "
            f"{_roles_call(steps, 'rewards', paths[0])}, or pass None there if no field is"
            f"{for_several if len(paths) > 1 else ''}"
        )


def require_transitions(steps: Steps, chosen: tuple[Path, ...]) -> None:
    """Raise if it is unclear how a transition over several steps should treat one of the chosen fields.

    A transition takes most fields from its first step, and sums the rewards. It takes the *outcomes*, such as
    `next_obs` and the flags, from its last step.
    """
    roles, outcomes = steps.roles, steps.roles.outcomes()
    if "obs" in roles.names and "next_obs" not in roles.names and "next_obs" not in roles.semantics.given:
        for prefix in spellings.next_obs_candidates(steps.fields, roles.names["obs"]):
            if any(path in chosen and path not in outcomes for path in steps.paths_under(prefix)):
                raise AmbiguityError(
                    f"task {steps.name!r}: {format_path(prefix)} may be the next observation, which a "
                    f"transition takes from its last step. Say so with "
                    f"{_roles_call(steps, 'next_obs', prefix)}, or pass None there if no field is"
                )
    for path in chosen:
        is_nested_reward = len(path) > 1 and path[-1] == "reward" and path in outcomes
        if is_nested_reward and "rewards" not in roles.semantics.given:
            raise AmbiguityError(
                f"task {steps.name!r}: {format_path(path)} would not be summed over the steps. Make it the "
                f"rewards with {_roles_call(steps, 'rewards', path)}, or leave it out with fields="
            )
    has_agents = any(flags.is_agent_flag(flag) for flag in roles.flags)
    is_exported = any(path[0] == "agent_terminals" for path in steps.fields)
    if is_exported and not has_agents and "terminals" not in roles.semantics.given:
        raise AmbiguityError(
            f"task {steps.name!r}: agent_terminals, as exports call the agents' flags, would stop no agent's "
            f'sum. Make them its flags with buffer.task({steps.name!r}, roles={{"terminals": '
            '"agent_terminals", "truncations": "agent_truncations"}), or name the fields that are'
        )


def _require_role_field(steps: Steps, role: str) -> None:
    """Raise if the user has given the role to a field that is missing, or cannot have that role."""
    path = steps.roles.semantics.given.get(role)
    if path is not None and role not in steps.roles.names and steps.fields:
        reason = why_unfit(steps.fields, role, path)
        raise AmbiguityError(
            f"task {steps.name!r} was told that {format_path(path)} is its {role}, but {reason}. Name "
            f'another field, or None, with buffer.task({steps.name!r}, roles={{"{role}": ...}})'
        )


def _marker_checks(roles: Roles) -> Iterator[_StepCheck]:
    """Yield a check for each marker that has no role.

    A role is *settled* if a field has it, or if the user has said that none does. A marker is not checked if
    the role that it suggests is settled.
    """
    given = roles.semantics.given
    settled = {role for role in flags.END_FLAGS if role in given or role in roles.names}
    # Inner markers lie deeper in a group, as `agent_0/done` does.
    inner = [] if settled else spellings.find_inner_markers(roles.fields)
    # These are the flags that a new task would find by their names. A task from an older release lacks them.
    usual = with_usual_flags(roles.fields, roles.semantics).taken
    usual = {role: path for role, path in usual.items() if role not in settled}
    for path, kind, _ in spellings.find_markers(roles.fields) + inner:
        if kind in ("terminals", "not_done", "truncations"):
            is_settled = ("truncations" if kind == "truncations" else "terminals") in settled
        else:
            is_settled = len(settled) == 2 or given.get("terminals", path) is None
        if is_settled or roles.has_role(path):
            continue
        is_terminal = kind in ("terminals", "done", "not_done") and "terminals" not in settled
        role = "terminals" if is_terminal or kind == "episode_starts" else "truncations"
        remedy = usual or {role: path}
        if len(inner) > 1 and any(marker.path == path for marker in inner):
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
            roles_text = ", ".join(f'"{each}": {path_as_name(field)!r}' for each, field in remedy.items())
            advice = (
                f"Otherwise pass roles={{{roles_text}}}. If that would change the stored episodes, it is "
                "refused, and this command makes a copy with the right ones: {repair}"
            )
        verb = "begin" if kind == "episode_starts" else "end"
        unset_role = "truncations" if "terminals" in settled else role
        message = (
            f"{format_path(path)} seems to {verb} an episode at step {{id}}, but has no role. If it says "
            f'nothing about episodes, pass roles={{"{unset_role}": None}} to buffer.task. {advice}'
        )
        yield _StepCheck(partial(_find_marked, path, kind, is_terminal), message, TaskSemantics(remedy))


def _find_marked(prefix: Path, kind: str, is_terminal: bool, steps: Steps, ids: Ids, before: Ids) -> Ids:
    """Return the steps at which the marker `prefix` says something that the task's own flags do not.

    `is_terminal` means that the marker suggests terminals and the task has none, so every step where it is
    set counts. Any other marker counts only where it begins or ends an episode in the middle of a stored one.
    """
    if kind == "episode_starts":
        ids = ids[before >= 0]
    elif not is_terminal:
        ids = before[before >= 0]
    rows = {}
    for path in steps.paths_under(prefix):
        is_set = flags.is_set(steps.take(path, ids))
        rows["terminals", *path[len(prefix) :]] = ~is_set if kind == "not_done" else is_set
    return ids[flags.ended(rows, len(ids), "any" if is_terminal else steps.roles.semantics.ends)]


def _hint_checks(roles: Roles) -> Iterator[_StepCheck]:
    """Yield a check for each field that tells terminals from time limits, if the task has only one flag."""
    named = [role for role in flags.END_FLAGS if role in roles.names]
    if len(named) != 1 or any(flags.is_agent_flag(flag) for flag in roles.flags):
        return
    flag = roles.names[named[0]]
    lacking = "truncations" if named == ["terminals"] else "terminals"
    # Only truncations, or a flag named like `done`, may be set at terminals and at time limits alike.
    may_be_both = lacking == "terminals" or spellings.is_done(flag)
    if not may_be_both or lacking in roles.semantics.given:
        return
    for path, is_set_at_terminals in spellings.terminal_hints(roles.fields):
        if not roles.has_role(path):
            said = "a terminal" if lacking == "terminals" else "a time limit"
            message = (
                f"{format_path(path)} seems to say that step {{id}} is {said}, which {format_path(flag)} "
                f'does not. If it says no such thing, pass roles={{"{lacking}": None}} to buffer.task. '
                f"Otherwise store {lacking} too, and give the stored steps theirs with "
                f"task.add_field({lacking!r}, mr.Field((), bool), values)"
            )
            is_set = is_set_at_terminals == (lacking == "terminals")
            yield _StepCheck(partial(_find_hinted, path, is_set), message, TaskSemantics())


def _find_hinted(path: Path, is_set: bool, steps: Steps, ids: Ids, before: Ids) -> Ids:
    """Return the last steps of episodes at which the hinting field has the value `is_set`."""
    ids = ids[steps.roles.ended(steps.take, ids)]
    is_hinted: Mask = flags.is_set(steps.take(path, ids)).reshape(len(ids)) == is_set
    return ids[is_hinted]


def _agent_checks(roles: Roles, start: int) -> Iterator[_StepCheck]:
    """Yield the checks on the flags of several agents. Most apply only if the user has not given `ends`.

    `start` is the id of the oldest stored step.
    """
    shared = [path for flag, path in roles.flags.items() if not flags.is_agent_flag(flag)]
    has_groups = len(shared) < len(roles.flags)  # Whether a flag is a dict with a field for each agent.
    has_arrays = any(squeezed(roles.fields[path].shape) for path in shared)
    if has_groups:
        message = (
            "every agent is done in step {id}, but its episode goes on, since mmreplay 1.0 ended none by a "
            "dict of flags. This command makes a copy with the right ends: {repair}"
        )
        yield _StepCheck(_find_missed_ends, message, TaskSemantics(), start + _OLDEST_STEPS)
    if has_arrays and roles.semantics.ends is None:
        message = (
            "only some of the flags in step {id} are set. If that ends the episode for all agents, pass "
            'ends="any" to buffer.task. If it ends when every agent is done, create the task with '
            'ends="all"; this command applies that to the stored steps: {repair}'
        )
        yield _StepCheck(_find_partly_set, message, TaskSemantics(ends="all"))
    if has_groups and roles.semantics.ends is None:
        message = (
            "an agent that was done is no longer so in step {id}. An episode ends only at a step in which "
            "every agent's flag is set, so keep it set until then, or declare the agents' terminals with "
            'default=True. If agents do come back, pass ends="all" to buffer.task'
        )
        yield _StepCheck(_find_revived, message, TaskSemantics(ends="all"))


def _find_missed_ends(steps: Steps, ids: Ids, before: Ids) -> Ids:
    """Return the steps whose flags end an episode, but which are stored as going on."""
    before = before[before >= 0]
    return before[steps.roles.ended(steps.take, before)]


def _find_partly_set(steps: Steps, ids: Ids, before: Ids) -> Ids:
    """Return the steps that end their episode, but would not under `ends="all"`."""
    rows = steps.roles.read_flags(steps.take, ids)
    return ids[flags.ended(rows, len(ids), None) & ~flags.ended(rows, len(ids), "all")]


def _find_revived(steps: Steps, ids: Ids, before: Ids) -> Ids:
    """Return the steps in which fewer agents are done than in the step before."""
    ids, before = ids[before >= 0], before[before >= 0]
    rows, rows_before = (steps.roles.read_flags(steps.take, each) for each in (ids, before))
    is_fewer = flags.count_agents_done(rows, len(ids)) < flags.count_agents_done(rows_before, len(ids))
    return ids[is_fewer & ~flags.ended(rows, len(ids), None)]


def _roles_call(steps: Steps, role: str, path: Path) -> str:
    """Return the call that gives the role to the field, as text for an error."""
    return f'buffer.task({steps.name!r}, roles={{"{role}": {path_as_name(path)!r}}})'
