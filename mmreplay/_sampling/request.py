"""Planning a batch: a pick chooses slots from some tasks, and a view plans the rows round them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mmreplay._sampling.choice import FieldChoice, FieldNames, check_field_names, choice_of
from mmreplay._sampling.executor import (
    HOST,
    Executor,
    assemble,
    importance_weights,
)
from mmreplay._sampling.held_values import plan_whole
from mmreplay._sampling.picks.pick import UNIFORM, NothingToDraw, Pick, ZeroPriorities
from mmreplay._sampling.picks.prioritized import Prioritized
from mmreplay._sampling.plan import PlacedPlan, Plan
from mmreplay._sampling.slots import Draws, GroupSlots, Slots, is_thinned
from mmreplay._sampling.steps import Random, Reals, Steps, StepSet
from mmreplay._sampling.task_group import TaskGroup
from mmreplay._sampling.views.view import STEP, View
from mmreplay._util.arguments import whole_number
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.retries import StaleRead
from mmreplay._util.trees import Batch, Path
from mmreplay.errors import ArgumentError, ArgumentTypeError, EmptyError

MAX_BATCH = 2**40

_MOST_AXES = 8

Size = int | tuple[int, ...]


class SampleRequest:
    """The options of one call, checked."""

    __slots__ = ("executor", "leading", "out", "pick", "prefixes", "random", "shares", "view")

    def __init__(
        self,
        random: Random,
        view: Any,
        pick: Any = None,
        fields: FieldNames = None,
        out: Batch | None = None,
        shares: dict[str, float] | None = None,
    ) -> None:
        # `isinstance` is slow on a class that has a metaclass.
        if view is not None and View not in type(view).__mro__:
            raise ArgumentTypeError(f"view must be one view, such as mr.NStep(3, 0.99), not {view!r:.60}")
        if pick is not None and Pick not in type(pick).__mro__:
            raise ArgumentTypeError(f"pick must be one pick, such as mr.Recent(1000), not {pick!r:.60}")
        if view is not None and type(pick) is Prioritized:
            _require_own_priorities(view)
        self.random = random
        self.view: View = view or STEP
        self.pick: Pick = pick or UNIFORM
        self.prefixes = None if fields is None else check_field_names(fields)
        self.out = out
        self.shares = shares  # By task, for a draw from a buffer.
        self.executor: Executor = HOST
        self.leading: tuple[int, ...] | None = None  # The batch's axes, if they are not one.

    def count(self, n: Any) -> int:
        """The rows of a batch for the argument `n`, which may be a shape."""
        if not isinstance(n, (tuple, list)):
            return whole_number("n", n, 0, MAX_BATCH)
        whole_number("the number of axes in n", len(n), 0, _MOST_AXES)
        self.leading = tuple(whole_number("each size in n", size, 0, MAX_BATCH) for size in n)
        whole_number("the product of n", math.prod(max(size, 1) for size in self.leading), 0, MAX_BATCH)
        return math.prod(self.leading)

    def assemble(self, parts: Iterable[PlacedPlan], leading: tuple[int, ...]) -> Batch:
        leading = leading if self.leading is None else self.leading
        return (
            self.executor.assemble(parts, leading) if self.out is None else assemble(parts, leading, self.out)
        )

    def choice(
        self, steps: Steps, choice: FieldChoice | None = None, added: frozenset[str] = frozenset()
    ) -> FieldChoice:
        """The chosen fields of a task, once the options are known to suit it."""
        choice = choice or choice_of(steps, self.prefixes)
        if self.view is not STEP:
            steps.require_episodes()
        options = (self.view, self.pick.adds, added)
        if choice.last_checked == options:
            return choice
        for adds in (self.view.adds, self.pick.adds, added):
            if not adds.isdisjoint(choice.names):
                raise ArgumentError(
                    f"this call adds {min(adds & choice.names)!r} to the batch, and task {steps.name!r} has "
                    "a field of that name; leave the field out with fields="
                )
        self.view.check(steps, choice)
        choice.last_checked = options
        return choice

    def draw(
        self,
        tasks: Sequence[Steps],
        count: int,
        alone: bool,
        members: StepSet | None = None,
        source: int | None = None,
    ) -> Draws:
        rule, newest = self.view.rule, self.pick.newest
        sources: Sequence[Slots]
        if type(tasks) is TaskGroup:
            sources = GroupSlots(tasks, rule, newest)
        else:
            sources = [Slots(steps, rule, newest, alone, None, members) for steps in tasks]
            if source is not None:  # A buffer and its snapshot are alike in all else.
                sources[0].key += f" as source {source}"
        try:
            drawn = self.pick.draw(sources, self.random, count)
        except NothingToDraw as reason:
            if any(each.has_any(isinstance(reason, ZeroPriorities)) for each in sources):
                raise StaleRead from None
            error = self.emptiness([steps.name for steps in tasks], reason)
            if members is not None and members.key:
                error.args = (f"the selection of {error}",)
            if thinned := next((each.members for each in sources if each.members), None):
                error.args = (
                    f"{error}. {thinned.exclusions() if len(tasks) == 1 else 'Some steps are discarded'}",
                )
            raise error from None
        if drawn.masses is not None:
            drawn.is_thinned = is_thinned(sources)
        return drawn

    def emptiness(self, names: Sequence[str], reason: NothingToDraw) -> EmptyError:
        shown = ", ".join(map(repr, names[:5])) + ", ..." * (len(names) > 5)
        tasks = f"tasks {shown} have" if len(names) > 1 else f"task {shown} has"
        among = "" if self.pick.newest is None else f" among the newest {self.pick.newest} steps"
        lack = f"{self.view.lack()}{among}, so nothing can be drawn"
        if isinstance(reason, ZeroPriorities):
            lack = "a priority of zero on all that could be drawn; add a small constant to the priorities"
        return EmptyError(f"{tasks} {lack}", names[0] if len(names) == 1 else None)

    def plan(self, steps: Steps, choice: FieldChoice, slots: Ids, holds: bool = True) -> Plan:
        """For a batch that has only these slots."""
        return plan_whole(self.view.sized([(steps, slots)]), steps, choice, slots, self.random, holds)

    def weights(self, masses: Reals, axes: tuple[int, ...]) -> tuple[Path, Array]:
        """The entry of a plan, for a pick that gives masses."""
        beta = getattr(self.pick, "beta", 0)
        if self.leading and len(masses):  # Each batch along the last axis has its own largest.
            weights = np.concatenate(
                [importance_weights(own, beta) for own in masses.reshape(-1, self.leading[-1])]
            )
        else:
            weights = importance_weights(masses, beta)
        return ("weights",), weights.reshape(len(weights), *axes) if axes else weights


def _require_own_priorities(view: View) -> None:
    """A window has the priority of its first stored step, so no two windows may have the same one."""
    rule = view.rule
    if rule is not None and rule.before >= rule.stride:
        raise ArgumentError(
            f"Prioritized cannot draw {view}: {rule.before // rule.stride + 1} windows begin with each "
            "episode's first step, which has only one priority. Make the padding before less than the "
            f"stride, as in pad=({rule.stride - 1}, {rule.after}), or use another pick"
        )
