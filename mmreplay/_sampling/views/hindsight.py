"""Hindsight experience replay: goals that the episode did reach, in the place of the one that was set."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from mmreplay._sampling.ambiguities import require_rewards
from mmreplay._sampling.plan import FieldChoice, FieldRows, Plan
from mmreplay._sampling.steps import Links, Random, Steps, WindowRule, episode_ends
from mmreplay._sampling.views.view import IDS, View
from mmreplay._schema.conversion import conform_value
from mmreplay._util.arguments import real_number
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Path, format_path
from mmreplay.errors import ArgumentError, ArgumentTypeError


class _Goals(NamedTuple):
    """The fields that `Hindsight` reads and replaces in one task."""

    achieved: Path  # The achieved goal in `next_obs`.
    desired: tuple[Path, Path]  # The desired goal in `obs`, and in `next_obs`.
    rewards: Path


@dataclass(frozen=True)
class Hindsight(View):
    """A view of steps in which some rows get another desired goal, and the reward for that goal.

    The new goal is one that a step of the same episode achieved. It replaces the desired goal in `obs` and
    `next_obs`. The flags stay as they are stored.

    Args:
        reward_fn: A function of `(achieved, desired)` arrays of shape (rows, *goal) that returns the rewards.
        strategy: Which step's goal is taken: this one's or a later one's ("future"), any one's ("episode"),
            or the last one's ("final"). With "final", steps are picked only from episodes that are over.
        ratio: The share of the rows that get another goal.
        achieved_key, desired_key: The goals' names in `obs` and `next_obs`.

    Examples:
        >>> obs = {"achieved_goal": [0.0, 1.0], "desired_goal": [9.0, 9.0]}
        >>> next_obs = obs | {"achieved_goal": [1.0, 2.0]}
        >>> reach = buffer.task("reach")
        >>> ids = reach.extend(obs=obs, next_obs=next_obs, rewards=[0, 0], terminals=[False, True])
        >>> reach.read(ids, view=mr.Hindsight(np.equal, "final", ratio=1))["rewards"].tolist()
        [0.0, 1.0]
    """

    reward_fn: Callable[[Array, Array], Any]
    strategy: Literal["future", "episode", "final"] = "future"
    ratio: float = 0.8
    achieved_key: str = field(default="achieved_goal", kw_only=True)
    desired_key: str = field(default="desired_goal", kw_only=True)

    def __post_init__(self) -> None:
        if not callable(self.reward_fn):
            raise ArgumentTypeError(
                f"reward_fn must be a function of (achieved, desired), not {self.reward_fn!r:.60}"
            )
        if self.strategy not in ("future", "episode", "final"):
            raise ArgumentError(f'strategy must be "future", "episode" or "final", not {self.strategy!r}')
        if not (isinstance(self.achieved_key, str) and isinstance(self.desired_key, str)):
            raise ArgumentTypeError("achieved_key and desired_key must be the names of fields in obs")
        rule = WindowRule(episode="settled") if self.strategy == "final" else None
        self._set(ratio=real_number("ratio", self.ratio, 0, 1), rule=rule)

    def _goals(self, steps: Steps) -> _Goals:
        names = steps.roles.names
        obs, next_obs, rewards = (names.get(role, (role,)) for role in ("obs", "next_obs", "rewards"))
        desired = (*obs, self.desired_key), (*next_obs, self.desired_key)
        return _Goals((*next_obs, self.achieved_key), desired, rewards)

    def check(self, steps: Steps, choice: FieldChoice) -> None:
        require_rewards(steps)
        achieved, desired, rewards = self._goals(steps)
        if steps.roles.rewards != [rewards]:
            raise ArgumentError(
                f"Hindsight needs a field rewards that is no group, which task {steps.name!r} lacks"
            )
        for path in (achieved, *desired):
            if path not in steps.fields:
                raise ArgumentError(
                    f"Hindsight needs a field {format_path(path)}, which task {steps.name!r} lacks; "
                    "achieved_key= and desired_key= name the goals"
                )
        if any(steps.fields[path].shape != steps.fields[achieved].shape for path in desired):
            raise ArgumentError(f"the achieved and desired goals of task {steps.name!r} differ in shape")
        goals = [steps.fields[path] for path in (achieved, *desired)]
        if not all(goal.form.has_fixed_shape for goal in goals) and len({goal.dtype for goal in goals}) > 1:
            raise ArgumentError(f"the text or ragged goals of task {steps.name!r} differ in dtype")

    def plan(self, steps: Steps, choice: FieldChoice, slots: Ids, random: Random) -> Plan:
        def between(first: Ids, stop: Ids) -> Ids:
            return first + (random.fractions(len(first)) * (stop - first)).astype(np.int64)

        achieved, desired, rewards = self._goals(steps)
        chosen = np.flatnonzero(random.fractions(len(slots)) < self.ratio)  # These rows get another goal.
        goals = steps.take(achieved, goal_steps(steps.links, slots[chosen], self.strategy, between))
        replaced = dict.fromkeys(desired, goals)
        if rewards in choice.paths and len(chosen):
            arguments = steps.take(achieved, slots[chosen]), goals.copy()
            replaced[rewards] = self.reward_fn(*map(steps.fields[achieved].form.to_batch, arguments))
        plan: Plan = []
        changed = [path for path in (*desired, rewards) if path in choice.paths]
        for path in changed:
            if not len(slots):  # An empty array would not show its form, so let the field make it.
                plan.append((FieldRows(steps, (path,)), slots))
                continue
            values, stored = steps.take(path, slots), steps.fields[path]
            if not stored.form.has_fixed_shape:
                values[chosen] = goals
            elif path in replaced:
                new = conform_value(path, replaced[path], chosen.shape, stored, steps.name)
                values[chosen] = new.reshape(len(chosen), *stored.shape)
            plan.append((path, values))
        key = (Hindsight, self.desired_key)
        if key not in choice.cache:
            choice.cache[key] = FieldRows(steps, tuple(path for path in choice.paths if path not in changed))
        return [*plan, (choice.cache[key], slots), (IDS, slots)]

    def lack(self) -> str:
        return "no episode that is over"


def goal_steps(links: Links, ids: Ids, strategy: str, between: Callable[[Ids, Ids], Ids]) -> Ids:
    """Return, for each step, the step whose achieved goal it gets.

    `between(first, stop)` draws a number uniformly from each range.
    """
    last_ids, last = episode_ends(links, ids)
    if strategy == "final":
        return last_ids
    first = links.positions(ids) if strategy == "future" else links.seek(ids, np.zeros_like(ids))[1]
    return links.seek(ids, between(first, last + 1))[0]
