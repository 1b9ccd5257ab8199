"""What is built round each picked step.

A view never joins two streams, never reads outside the stored range, and crosses an episode's end only when
told to. Views are immutable, and safe between threads.

To add a view, write a frozen dataclass that derives from `View` in a new file of `_sampling/`, and export it
from `mmreplay/__init__.py`. Its members are:

- `plan(steps, choice, slots, random)`: A list: `(rows, ids)` copies steps, and `(path, array)` adds what you
  computed. `choice.rows` is the chosen fields, and `Rows(steps, paths, "group")` puts some under a name. It
  must have `(("ids",), ids)`.
- `rule`: A `Rule`, if not every step can be picked; and then `lack()`, for the error if none can.
- `adds`, `time_axes`: The names that it adds to a batch; how many axes it puts before a field's own.
- `check(steps, choice)`: Refuses a task whose fields do not suit it.

`steps.links` leads through episodes, and `_sampling/steps.py` has the rest. Every pick, mix, bridge and shard
then takes the view. `tests/sampling/listed.py` is a task in a list, to try it on.
"""

from collections.abc import Sequence as SequenceOf
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mmreplay._format.links import LONGEST
from mmreplay._sampling.agents import plan_teams, require_alike, team_entries, teams_of
from mmreplay._sampling.ambiguities import require_rewards, require_transitions
from mmreplay._sampling.choice import FieldChoice
from mmreplay._sampling.plan import Plan, Rows
from mmreplay._sampling.steps import Random, Rule, Steps
from mmreplay._util.arguments import checked_flag, real_number, whole_number
from mmreplay._util.arrays import Ids
from mmreplay._util.classes import PicklesByPublicName
from mmreplay._util.retries import StaleRead
from mmreplay._util.trees import Path, format_path
from mmreplay.errors import AmbiguityError, ArgumentError, ArgumentTypeError

IDS = ("ids",)
_MASK = ("mask",)


class View(metaclass=PicklesByPublicName):
    """The base of all views, for annotations. Its members are the library's own, and may change."""

    rule: Rule | None = None  # Which steps can be picked; None for all.
    adds: frozenset[str] = frozenset()  # The names that it gives a batch, beside "ids".
    groups: tuple[str, ...] = ()  # Those of them that are like a batch, with fields and "ids".
    time_axes = 0  # Between the batch's leading axes and a field's own.
    # Whether `plan` raises `StaleRead` at a step that breaks the rule, and few do. Then nobody asks
    # beforehand.
    keeps_its_rule = False

    @property
    def read_rule(self) -> Rule | None:
        """The rule for the steps that a user names in `read(ids)`."""
        return self.rule

    def check(self, steps: Steps, choice: FieldChoice) -> None:
        """Refuse a task whose fields give the view no meaning."""

    def time_axes_of(self, path: Path) -> int:
        """Return how many axes it puts before that field's own."""
        return self.time_axes

    def sized(self, picked: SequenceOf[tuple[Steps, Ids]]) -> "View":
        """The view that plans for these slots: itself, unless its shape depends on them."""
        return self

    def plan(self, steps: Steps, choice: FieldChoice, slots: Ids, random: Random) -> Plan:
        """The batch for slots that meet the rule. Here: the steps themselves."""
        return [(choice.rows, slots), (IDS, slots)]

    def lack(self) -> str:
        """What a task lacks if nothing can be picked."""
        return "no step"

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def __reduce__(self) -> Any:
        arguments: dict[str, Any] = (
            {each.name: getattr(self, each.name) for each in fields(self)} if is_dataclass(self) else {}
        )
        return partial(type(self), **arguments), ()


class _Step(View):
    """Single steps, which mean the same wherever their episodes end."""

    def __reduce__(self) -> str:
        return "STEP"


STEP = _Step()


@dataclass(frozen=True)
class NStep(View):
    """A view of transitions over several steps, with their rewards summed.

    In the batch, `rewards` is the discounted sum over `k` steps: `n`, or those that were left before the
    episode ended or was cut. The next observation, `next_*` and the flags are the last step's.
    It adds "discounts": `gamma ** k`,
    or 0 after a terminal (of every agent, if they have a flag each). A step whose window is still being
    written is not picked.

    With flags by agent, an agent's rewards are summed up to its own end, its `next_*` and flags are those of
    that step, and "agent_discounts", nested like the flags, has its own discount.

    Args:
        n: The most steps in a transition.
        gamma: The discount, from 0 to 1.

    Examples:
        >>> batch = task.read([0], view=mr.NStep(3, 0.5))
        >>> batch["rewards"].tolist(), batch["discounts"].tolist()
        ([3.0], [0.125])
    """

    n: int
    gamma: float

    def __post_init__(self) -> None:
        self._set(n=whole_number("n", self.n, 1, LONGEST), gamma=real_number("gamma", self.gamma, 0, 1))
        self._set(rule=Rule(self.n, after=self.n - 1), adds=frozenset({"discounts"}), keeps_its_rule=True)

    def check(self, steps: Steps, choice: FieldChoice) -> None:
        if NStep in choice.derived:
            return
        require_rewards(steps)
        rewards = steps.roles.rewards
        if not rewards or any(steps.fields[path].dtype.kind == "c" for path in rewards):
            raise ArgumentError(
                f"NStep sums rewards, and task {steps.name!r} has no real-valued field 'rewards'; if another "
                'field holds them, pass roles={"rewards": ...} to buffer.task'
            )
        require_transitions(steps, choice.paths)
        summed, outcomes = _shaping_rewards(steps, choice), steps.roles.outcomes()
        last = tuple(p for p in choice.paths if p in outcomes)
        first = tuple(p for p in choice.paths if p not in last and p not in rewards)
        teams = {team: Rows(steps, team.outcomes) for team in teams_of(steps, choice.paths)}
        shared = tuple(p for p in last if not any(p in team.outcomes for team in teams))
        choice.derived[NStep] = (
            Rows(steps, first),
            Rows(steps, shared),
            summed,
            summed[0] not in choice.paths,
            teams,
        )

    def sized(self, picked: SequenceOf[tuple[Steps, Ids]]) -> View:
        if len(picked) > 1:
            require_alike([steps for steps, _ in picked])
        return self

    def plan(self, steps: Steps, choice: FieldChoice, slots: Ids, random: Random) -> Plan:
        first, last, summed, omits_first, teams = choice.derived[NStep]
        last_ids, sums, discounts = steps.returns(slots, self.n, self.gamma, summed)
        plan: Plan = [
            *zip(summed, sums, strict=True),
            (("discounts",), discounts),
            (IDS, slots),
            (first, slots),
            (last, last_ids),
        ]
        if teams:
            found = plan_teams(
                steps, [*teams], slots, last_ids, self.gamma, dict(zip(summed, sums, strict=True))
            )
            for (team, rows), (ids, own) in zip(teams.items(), found, strict=True):
                plan += team_entries(steps, team, rows, last_ids, ids, own.astype(discounts.dtype))
        return plan[1:] if omits_first else plan

    def lack(self) -> str:
        return f"no step whose {self.n}-step window is complete yet"


@dataclass(frozen=True)
class History(View):
    """A view of the step, and under "history" the steps before it in its episode.

    Those lie along axis 1, oldest first, padded with zeros on the left. They have their own "mask" and "ids".

    Args:
        k: How many earlier steps.

    Examples:
        >>> task.read([12], view=mr.History(3))["history"]["ids"].tolist()
        [[-1, 10, 11]]
    """

    k: int

    def __post_init__(self) -> None:
        self._set(
            k=whole_number("k", self.k, 1, LONGEST), adds=frozenset({"history", "mask"}), groups=("history",)
        )

    def plan(self, steps: Steps, choice: FieldChoice, slots: Ids, random: Random) -> Plan:
        if History not in choice.derived:
            choice.derived[History] = Rows(steps, choice.paths, "history")
        earlier = steps.links.before(slots, self.k)
        return [
            *super().plan(steps, choice, slots, random),
            (choice.derived[History], earlier),
            (("history", "mask"), earlier >= 0),
            (("history", "ids"), earlier),
        ]


@dataclass(frozen=True)
class Sequence(View):
    """A view of consecutive steps of one episode, along axis 1. All windows that exist are equally likely.

    A window is drawn once it is complete, or its episode has ended or is cut. It never overhangs a start that
    was evicted. `cross_episodes` does not go with `pad=(before, after)`.

    Args:
        length: The steps in a window, from the picked one on.
        pad: With True, a window that overhangs the episode's end is filled with zeros, and the batch has a
            "mask". `read(ids)` then also gives windows that are still being written. With `(before, after)`,
            a window can overhang the episode's ends by that much, and repeats the edge step. `Prioritized`
            needs `before` to be less than `stride`, because a step has only one priority.
        stride: A window starts at a position in its episode that is a multiple of this.
        cross_episodes: Follow the stream over the ends of episodes, and add "is_first".
        mask: Add a "mask" of the real steps, whatever `pad` is.

    Examples:
        >>> task.sample(32, view=mr.Sequence(8))["obs"].shape
        (32, 8, 3)
    """

    length: int
    pad: bool | tuple[int, int] = field(default=False, kw_only=True)
    stride: int = field(default=1, kw_only=True)
    cross_episodes: bool = field(default=False, kw_only=True)
    mask: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        length = whole_number("length", self.length, 1, LONGEST)
        stride = whole_number("stride", self.stride, 1, LONGEST)
        cross = checked_flag("cross_episodes", self.cross_episodes)
        mask = checked_flag("mask", self.mask)
        pad: Any = self.pad
        if isinstance(pad, (bool, np.bool_)):
            pad = bool(pad)
            rule = Rule(length, 0, length - 1 if pad else 0, stride, cross, span=length * cross)
        elif not isinstance(pad, (tuple, list)) or len(pad) != 2:
            raise ArgumentTypeError(f"pad must be True, False or (before, after), not {pad!r}")
        elif cross:
            raise ArgumentError(
                "pad=(before, after) overhangs an episode's ends, and cross_episodes has none"
            )
        else:
            pad = tuple(
                whole_number(f"each part of pad for a length of {length}", n, 0, length - 1) for n in pad
            )
            rule = Rule(length, pad[0], pad[1], stride)
        adds = frozenset(["mask"] * (mask or pad is True) + ["is_first"] * cross)
        self._set(
            length=length,
            stride=stride,
            cross_episodes=cross,
            pad=pad,
            mask=mask,
            rule=rule,
            adds=adds,
            time_axes=1,
        )

    @property
    def read_rule(self) -> Rule | None:
        return self.rule._replace(length=1, after=0) if self.rule and self.pad is True else self.rule

    def plan(self, steps: Steps, choice: FieldChoice, slots: Ids, random: Random) -> Plan:
        before, after = self.pad if isinstance(self.pad, tuple) else (0, 0)
        starts, overhangs = np.divmod(slots, before + 1) if before else (slots, 0)
        ids, counts = steps.links.after(starts, self.length, self.cross_episodes)
        covered = counts + overhangs if before else counts
        if self.pad is not True and len(slots) and covered[covered.argmin()] < self.length - after:
            raise StaleRead
        copied = ids
        if before or after:
            places = np.arange(self.length) - np.reshape(overhangs, (-1, 1))
            nearest = np.clip(places, 0, counts[:, None] - 1)
            copied = np.take_along_axis(ids, nearest, axis=1)
            ids = np.where(places == nearest, copied, -1)
        plan: Plan = [(_MASK, ids >= 0)] if "mask" in self.adds else []
        if self.cross_episodes:
            plan.append((("is_first",), steps.links.positions(ids) == 0))
        return [*plan, (choice.rows, copied), (IDS, ids)]

    def lack(self) -> str:
        before, after = (0, self.length - 1) if self.pad is True else self.pad or (0, 0)
        run = "stream" if self.cross_episodes else "episode"
        stride = f" from a multiple of {self.stride}" * (self.stride > 1)
        over = f", and none that is over with {max(self.length - before - after, 1)}" if after else ""
        return f"no {run} with {self.length - before} stored steps{stride}{over}"


@dataclass(frozen=True)
class Episode(View):
    """A view of ended, wholly stored episodes, along axis 1, each equally likely. Adds "mask" and "lengths".

    Args:
        max_length: Pad with zeros, or cut, to exactly this length. By default, pad to the batch's longest.

    Examples:
        >>> task.sample(4, view=mr.Episode())["obs"].shape
        (4, 10, 3)
    """

    max_length: int | None = None

    def __post_init__(self) -> None:
        if self.max_length is not None:
            self._set(max_length=whole_number("max_length", self.max_length, 1, LONGEST))
        self._set(rule=Rule(episode="complete"), adds=frozenset({"mask", "lengths"}), time_axes=1)

    def sized(self, picked: SequenceOf[tuple[Steps, Ids]]) -> View:
        if self.max_length is not None:
            return self
        spans = (
            (steps.links.seek(ids, np.full(len(ids), LONGEST)), ids) for steps, ids in picked if len(ids)
        )
        # An episode has no more steps than ids, whatever a damaged index says.
        longest = max((int(np.minimum(ends, last - ids).max()) for (last, ends), ids in spans), default=0)
        return replace(self, max_length=longest + 1)

    def plan(self, steps: Steps, choice: FieldChoice, slots: Ids, random: Random) -> Plan:
        ids, lengths = steps.links.after(slots, self.max_length or 1, False)
        return [(choice.rows, ids), (_MASK, ids >= 0), (("lengths",), lengths), (IDS, ids)]

    def lack(self) -> str:
        return "no episode that has ended and is wholly stored"


def weight_axes(steps: Steps, view: View, choice: FieldChoice) -> tuple[int, ...]:
    """The axes of size 1 that make one value a row broadcast against the batch's rewards."""
    if (rewards := choice.derived.get(weight_axes)) is None:
        rewards = choice.derived[weight_axes] = _shaping_rewards(steps, choice)
    if not rewards:
        return (1,) * view.time_axes_of(())
    return (1,) * (view.time_axes_of(rewards[0]) + len(steps.fields[rewards[0]].shape))


def _shaping_rewards(steps: Steps, choice: FieldChoice) -> list[Path]:
    """Return the rewards that give discounts and weights their shape: the chosen ones, or else the first."""
    rewards = [path for path in steps.roles.rewards if path in choice.paths] or steps.roles.rewards[:1]
    for path in rewards[1:]:
        if len(steps.fields[path].shape) != len(steps.fields[rewards[0]].shape):
            raise AmbiguityError(
                f"task {steps.name!r}: {format_path(rewards[0])} and {format_path(path)} differ in their "
                "number of axes, so no shape of discounts or weights broadcasts rightly against both. "
                "Choose rewards of one form with fields=, or declare the smaller with axes of size 1"
            )
    return rewards
