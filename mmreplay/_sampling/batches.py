"""Planning a batch: a pick chooses slots from some tasks, and a view plans the rows round them."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from mmreplay._base.arguments import Array, Batch, Ids, Path
from mmreplay._base.retries import Moved
from mmreplay._sampling.choice import Choice, FieldNames, checked_names, choice_like, choice_of
from mmreplay._sampling.crowd import Crowd
from mmreplay._sampling.executor import (
    HOST,
    Executor,
    alike_gatherers,
    assemble,
    execute_across,
    execute_range,
    importance_weights,
)
from mmreplay._sampling.misreadings import ROLES, misreadings
from mmreplay._sampling.picks import UNIFORM, NothingToDraw, Pick, Prioritized, ZeroPriorities
from mmreplay._sampling.plan import Part, Plan
from mmreplay._sampling.slots import CrowdSlots, Drawn, Slots, by_source
from mmreplay._sampling.steps import Random, Reals, Steps
from mmreplay._sampling.views import IDS, STEP, View, weight_axes
from mmreplay.errors import ArgumentError, ArgumentTypeError, EmptyError, IdError

MAX_BATCH = 2**40

Group = tuple[Sequence[Steps], int, bool]
"""Some tasks, how many rows to draw from all their steps together, and whether it is one named task."""

_TASK_IDS = frozenset({"task_ids"})


class Request:
    """The options of one call, checked."""

    __slots__ = ("executor", "out", "pick", "prefixes", "random", "shares", "view")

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
        self.random = random
        self.view: View = view or STEP
        self.pick: Pick = pick or UNIFORM
        self.prefixes = None if fields is None else checked_names(fields)
        self.out = out
        self.shares = shares  # By task, for a draw from a buffer.
        self.executor: Executor = HOST

    def choice(
        self, steps: Steps, choice: Choice | None = None, added: frozenset[str] = frozenset()
    ) -> Choice:
        """The chosen fields of a task, once the options are known to suit it."""
        choice = choice or choice_of(steps, self.prefixes)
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

    def draw(self, tasks: Sequence[Steps], count: int, alone: bool) -> Drawn:
        rule, newest = self.view.rule, self.pick.newest
        sources: Sequence[Slots] = (
            CrowdSlots(tasks, rule, newest)
            if type(tasks) is Crowd
            else [Slots(steps, rule, newest, alone) for steps in tasks]
        )
        try:
            return self.pick.draw(sources, self.random, count)
        except NothingToDraw as reason:
            if any(source.is_outrun() for source in sources):
                raise Moved from None
            raise self.emptiness([steps.name for steps in tasks], reason) from None

    def emptiness(self, names: Sequence[str], reason: NothingToDraw) -> EmptyError:
        shown = ", ".join(map(repr, names[:5])) + ", ..." * (len(names) > 5)
        tasks = f"tasks {shown} have" if len(names) > 1 else f"task {shown} has"
        among = "" if self.pick.newest is None else f" among the newest {self.pick.newest} steps"
        lack = f"{self.view.lack()}{among}, so nothing can be drawn"
        if isinstance(reason, ZeroPriorities):
            lack = "a priority of zero on all that could be drawn; add a small constant to the priorities"
        return EmptyError(f"{tasks} {lack}", names[0] if len(names) == 1 else None)

    def plan(self, steps: Steps, choice: Choice, slots: Ids) -> Plan:
        """For a batch that has only these slots."""
        return self.view.sized([(steps, slots)]).plan(steps, choice, slots, self.random)

    def weights(self, masses: Reals, axes: tuple[int, ...]) -> tuple[Path, Array]:
        """The entry of a plan, for a pick that gives masses."""
        weights = importance_weights(masses, getattr(self.pick, "beta", 0))
        return ("weights",), weights.reshape(len(weights), *axes) if axes else weights


def sample_task(steps: Steps, request: Request, count: int) -> Batch:
    """From one task. The same as `sample_groups` less "task_ids", with less to work out."""
    if request.pick.is_stateless:
        return _sample_task(steps, request, count)
    with request.pick.turn():
        return _sample_task(steps, request, count)


def _sample_task(steps: Steps, request: Request, count: int) -> Batch:
    if not steps.fields:
        steps.stored_bounds()
    choice, plan = request.choice(steps), None
    if request.pick is UNIFORM and (request.view.keeps_its_rule or request.view is STEP):
        slots = request.random.integers(*steps.stored_bounds(), count)
        try:
            plan = request.view.plan(steps, choice, slots, request.random)
        except Moved:
            request.random.take_back(slots)
    if plan is None:
        drawn = request.draw((steps,), count, True)
        plan = request.plan(steps, choice, drawn.slots)
        if drawn.masses is not None:
            plan.append(request.weights(drawn.masses, weight_axes(steps, request.view)))
    return (
        request.executor.execute(plan)
        if request.out is None
        else assemble([(plan, 0)], (count,), request.out)
    )


def sample_groups(groups: Sequence[Group], request: Request, leading: tuple[int, ...]) -> Batch:
    """The rows of each group in turn, with "task_ids"."""
    with request.pick.turn():
        parts = _plan_groups(groups, request)
        return (
            request.executor.assemble(parts, leading)
            if request.out is None
            else assemble(parts, leading, request.out)
        )


def sample_crowd(crowd: Crowd, request: Request, count: int) -> Batch:
    """`sample_groups` for that one group. Single steps need no plan for each task."""
    group = (crowd, count, False)
    is_plain = request.view is STEP and request.out is None and request.executor is HOST
    if is_plain and count and len(crowd) > 1:
        if (known := crowd.recall(options := (request.prefixes, request.pick.adds))) is None:
            choices = _choices([group], request)
            known = alike_gatherers(choice.rows for choice in choices.values()), np.array([*choices])
            crowd.remember(options, known)
        if known[0] is not None:
            with request.pick.turn():
                drawn = request.draw(crowd, count, False)
                batch = execute_across(known[0], cast(Ids, drawn.sources), drawn.slots)
            batch["task_ids"] = known[1][drawn.sources]
            if drawn.masses is not None:
                batch["weights"] = request.weights(
                    against_its_group(drawn, STEP), weight_axes(crowd[0], STEP)
                )[1]
            return batch
    return sample_groups([group], request, (count,))


def _plan_groups(groups: Sequence[Group], request: Request) -> Iterator[Part]:
    first, choices = groups[0][0][0], _choices(groups, request)
    is_plain = request.view.rule is None and request.pick is UNIFORM
    picked: list[tuple[Steps, Ids]] = []
    places: list[int | Ids] = []
    masses = []
    offset = 0
    for tasks, count, alone in groups:
        if is_plain and alone:  # What the pick would draw; there may be thousands of such groups.
            picked.append((tasks[0], request.random.integers(*tasks[0].stored_bounds(), count)))
            places.append(offset)
        else:
            drawn = request.draw(tasks, count, alone)
            for i, rows in by_source(drawn.sources) if drawn.sources is not None and count else [(0, None)]:
                picked.append((tasks[i], drawn.slots if rows is None else drawn.slots[rows]))
                places.append(offset if rows is None else rows + offset)
            if isinstance(request.pick, Prioritized):
                masses.append(against_its_group(drawn, request.view))
        offset += count

    view = request.view.sized(picked)
    joint: dict[Path, Array] = {
        ("task_ids",): np.array([steps.id for steps, _ in picked]).repeat([len(slots) for _, slots in picked])
    }
    if view is STEP:  # Its plans, with the ids of all in one array.
        joint = {IDS: np.concatenate([slots for _, slots in picked]), **joint}
    for (steps, slots), where in zip(picked, places, strict=True):
        choice = choices[steps.id]
        yield (
            [(choice.rows, slots)] if view is STEP else view.plan(steps, choice, slots, request.random),
            where,
        )
    everywhere: int | Ids = 0
    if not all(alone for _, _, alone in groups):
        rows_of = (np.arange(p, p + len(s)) if isinstance(p, int) else p for p, (_, s) in zip(places, picked))  # noqa: B905
        everywhere = np.concatenate(list(rows_of))
    yield [*joint.items()], everywhere
    if masses:
        yield [request.weights(np.concatenate(masses), weight_axes(first, view))], 0


def _choices(groups: Sequence[Group], request: Request) -> dict[int, Choice]:
    """By task id."""
    if not isinstance(crowd := groups[0][0], Crowd):
        return _checked_choices(groups, request)
    options = (request.prefixes, request.view, request.pick.adds)
    choices: dict[int, Choice] | None = crowd.recall(options)
    if choices is None:
        crowd.remember(options, choices := _checked_choices(groups, request))
    return choices


def _checked_choices(groups: Sequence[Group], request: Request) -> dict[int, Choice]:
    first = groups[0][0][0]
    first.stored_bounds()
    model = choice_of(first, request.prefixes)
    choices: dict[int, Choice] = {}
    for tasks, _, _ in groups:
        for steps in tasks:
            if steps.id not in choices:
                steps.stored_bounds()
                if first.notices.told:  # Tasks that are sampled together have the same faults.
                    steps.notices.told.update(misreadings(first, ROLES).keys() & first.notices.told)
                like = choice_like(steps, request.prefixes, model, first.name)
                choices[steps.id] = request.choice(steps, like, _TASK_IDS)
    return choices


def against_its_group(drawn: Drawn, view: View) -> Reals:
    """A group's share is given, so what needs correcting is each row's chance against its group's mean."""
    if drawn.masses is None or view.rule is None or not len(drawn.masses):
        return np.ones(len(drawn.slots)) if drawn.masses is None else drawn.masses / drawn.mean_mass
    # The tree's mean takes in steps that start no window. The draws' harmonic mean estimates the right one.
    return drawn.masses * float((1 / drawn.masses).mean())


def read(steps: Steps, request: Request, ids: Ids | None) -> Batch:
    """The view at those steps, or at all where it can start."""
    start, stop = steps.bounds()
    view, rule = request.view, request.view.rule
    if ids is not None and (stored := steps.judge(None, ids, start, stop)) is not None:
        id = int(ids.flat[stored.argmin()])
        held = f"holds steps {start} to {stop - 1}" if start < stop else "is empty"
        raise IdError(
            f"step {id} {'was evicted' if 0 <= id < start else 'does not exist'}; task {steps.name!r} {held}"
        )
    if not steps.fields:
        return {"ids": np.empty(0, np.int64) if ids is None else ids}
    choice = request.choice(steps)
    if ids is None and view is STEP and request.executor is HOST:
        return execute_range(steps, choice.rows, start, stop)
    variants = 1 if rule is None else rule.before + 1
    slots = np.arange(start * variants, stop * variants) if ids is None else ids.ravel() * variants
    if (
        rule is not None
        and (valid := steps.judge(rule, slots, start * variants, stop * variants)) is not None
    ):
        if ids is not None:
            id = int(ids.flat[valid.argmin()])
            raise IdError(
                f"step {id} of task {steps.name!r} cannot start {view}; read() without ids gives all that can"
            )
        slots = slots[valid]
    plan = request.plan(steps, choice, slots)
    executor = request.executor
    return (
        executor.execute(plan) if ids is None or ids.ndim == 1 else executor.assemble([(plan, 0)], ids.shape)
    )
