"""The checked options of one call that samples or reads, and the parts of a batch that follow from them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mmreplay._sampling.executor import HOST, Executor, assemble
from mmreplay._sampling.held_values import plan_with_held_values
from mmreplay._sampling.picks.independent import UNIFORM
from mmreplay._sampling.picks.pick import NothingToDraw, Pick, ZeroMasses
from mmreplay._sampling.plan import FieldChoice, FieldNames, PlacedPlan, Plan, check_field_names, choice_of
from mmreplay._sampling.slots import Draws, GroupSlots, TaskSlots, any_may_be_invalid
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
    """What one call asks for: its view, its pick and its fields, and where the batch is to go."""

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
        # These tests use `__mro__` because `isinstance` is slow on a class that has a metaclass.
        if view is not None and View not in type(view).__mro__:
            raise ArgumentTypeError(f"view must be one view, such as mr.NStep(3, 0.99), not {view!r:.60}")
        if pick is not None and Pick not in type(pick).__mro__:
            raise ArgumentTypeError(f"pick must be one pick, such as mr.Recent(1000), not {pick!r:.60}")
        self.random = random
        self.view: View = view or STEP
        self.pick: Pick = pick or UNIFORM
        if pick is not None:
            pick.check(self.view)
        self.prefixes = None if fields is None else check_field_names(fields)  # The paths in `fields=`.
        self.out = out
        self.shares = shares  # A buffer's `mix=`: each task's share of the batch, by the task's name.
        self.executor: Executor = HOST
        self.leading: tuple[int, ...] | None = None  # The batch's leading axes, if `n` was a shape.

    def count(self, n: Any) -> int:
        """Check the argument `n`, and return the number of rows. If it is a shape, it becomes `leading`."""
        if not isinstance(n, (tuple, list)):
            return whole_number("n", n, 0, MAX_BATCH)
        whole_number("the number of axes in n", len(n), 0, _MOST_AXES)
        self.leading = tuple(whole_number("each size in n", size, 0, MAX_BATCH) for size in n)
        whole_number("the product of n", math.prod(max(size, 1) for size in self.leading), 0, MAX_BATCH)
        return math.prod(self.leading)

    def choice(
        self, steps: Steps, choice: FieldChoice | None = None, added: frozenset[str] = frozenset()
    ) -> FieldChoice:
        """Return the chosen fields of a task, after checking that the view and the pick suit them.

        A caller that has the `choice` already passes it. `added` has the names that the caller will add.
        """
        choice = choice or choice_of(steps, self.prefixes)
        if self.view is not STEP:
            if not steps.has_windows:
                raise ArgumentError(
                    f'task {steps.name!r} keeps single steps (unit="step"), which have no windows for '
                    f'{self.view}; leave the view out, or use a task with unit="episode"'
                )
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
        step_set: StepSet | None = None,
        source_number: int | None = None,
    ) -> Draws:
        """Have the pick draw `count` slots from a `TaskGroup`, or from a sequence of one task.

        For one task, `step_set` holds a selection's steps, and `source_number` is its place in a `Mix`. If
        nothing can be drawn, raise an `EmptyError`, or `StaleRead` if a second try may succeed.
        """
        rule, newest = self.view.rule, self.pick.newest
        slots: Sequence[TaskSlots]
        if type(tasks) is TaskGroup:
            slots = GroupSlots(tasks, rule, newest)
        else:
            slots = [TaskSlots(tasks[0], rule, step_set, newest=newest)]
            if source_number is not None:
                # A `Mix` may hold a task and its snapshot, which a pick could not tell apart otherwise.
                slots[0].key += f" as source {source_number}"
        try:
            draws = self.pick.draw(slots, self.random, count)
        except NothingToDraw as failure:
            if any(self.pick.can_draw(task, failure) for task in slots):
                raise StaleRead from None
            raise self._explain(failure, slots) from None
        if draws.masses is not None:
            draws.may_be_invalid = any_may_be_invalid(slots)
        return draws

    def _explain(self, failure: NothingToDraw, slots: Sequence[TaskSlots]) -> EmptyError:
        """Return the error for a failed draw, with what selections and discards have left out."""
        error = self.empty_error([task.steps.name for task in slots], failure)
        step_set = next((task.step_set for task in slots if task.step_set), None)
        if step_set is not None:
            subject = "the selection of " if step_set.key else ""
            left_out = step_set.exclusions() if len(slots) == 1 else "Some steps are discarded"
            error.args = (f"{subject}{error}. {left_out}",)
        return error

    def empty_error(self, names: Sequence[str], failure: NothingToDraw) -> EmptyError:
        """Return an error that says what the named tasks lack for this view and pick."""
        if isinstance(failure, ZeroMasses):
            lack = self.pick.zero_masses_reason
        else:
            among = "" if self.pick.newest is None else f" among the newest {self.pick.newest} steps"
            lack = f"{self.view.lack()}{among}, so nothing can be drawn"
        if len(names) == 1:
            return EmptyError(f"task {names[0]!r} has {lack}", names[0])
        more = ", ..." if len(names) > 5 else ""
        return EmptyError(f"tasks {', '.join(map(repr, names[:5]))}{more} have {lack}")

    def plan(self, steps: Steps, choice: FieldChoice, slots: Ids, holds_values: bool = True) -> Plan:
        """Return the view's plan for a batch that has only these slots.

        With `holds_values`, no update can come between two reads of a step (see `held_values.py`). A caller
        may do without that if it checks a `quiet_sequence` afterwards.
        """
        view = self.view.sized_for([(steps, slots)]) if self.view.pads_to_batch else self.view
        if holds_values and steps.mutable_paths:
            return plan_with_held_values(view, steps, choice, slots, self.random)
        return view.plan(steps, choice, slots, self.random)

    def weights_entry(self, masses: Reals, axes: tuple[int, ...]) -> tuple[Path, Array]:
        """Return a plan's entry for the pick's "weights", with those further axes of size 1."""
        if self.leading and len(masses):
            # Each run along the last axis is a batch, and is weighted by itself.
            weights = np.concatenate([self.pick.weights(run) for run in masses.reshape(-1, self.leading[-1])])
        else:
            weights = self.pick.weights(masses)
        return ("weights",), weights.reshape(len(weights), *axes) if axes else weights

    def assemble(self, parts: Iterable[PlacedPlan], leading: tuple[int, ...]) -> Batch:
        """Carry the plans out into one batch. It has the axes `leading`, unless the call gave a shape."""
        leading = leading if self.leading is None else self.leading
        if self.out is None:
            return self.executor.assemble(parts, leading)
        return assemble(parts, leading, self.out)
