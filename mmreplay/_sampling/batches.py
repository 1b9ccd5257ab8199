"""Making a batch: a pick chooses slots from some tasks, and a view plans the rows round them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from mmreplay._sampling.choice import FieldChoice, choice_like, choice_of
from mmreplay._sampling.executor import (
    HOST,
    alike_gatherers,
    execute_across,
)
from mmreplay._sampling.held_values import plan_whole, quiet_sequence
from mmreplay._sampling.picks.pick import UNIFORM
from mmreplay._sampling.picks.prioritized import Prioritized
from mmreplay._sampling.plan import PlacedPlan
from mmreplay._sampling.request import SampleRequest
from mmreplay._sampling.slots import Draws, by_source
from mmreplay._sampling.steps import Reals, Steps, StepSet
from mmreplay._sampling.task_group import TaskGroup
from mmreplay._sampling.views.view import IDS, STEP, weight_axes
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.retries import StaleRead
from mmreplay._util.trees import Batch, Path


class Quota(NamedTuple):
    """So many rows from all steps of some tasks together."""

    tasks: Sequence[Steps]
    size: int
    alone: bool  # Whether it is one named task.
    members: StepSet | None = None  # If that is a selection of it.
    places: Ids | None = None  # Of its rows in the batch, unless they follow those of the group before.
    source: int | None = None  # Its number in a `Mix`.


_TASK_IDS, _SOURCES = frozenset({"task_ids"}), frozenset({"sources"})


def sample_task(steps: Steps, request: SampleRequest, count: int, members: StepSet | None = None) -> Batch:
    """From one task, or a selection of it. The same as `sample_quotas` less "task_ids", with less to do."""
    if request.pick.is_stateless:
        return _sample_task(steps, request, count, members)
    with request.pick.turn():
        return _sample_task(steps, request, count, members)


def _sample_task(steps: Steps, request: SampleRequest, count: int, members: StepSet | None) -> Batch:
    if not steps.fields:
        steps.nonempty_bounds()
    choice, plan, weights = request.choice(steps), None, None
    # Holding mutable values is slow, so transitions are first tried in the hope that no update comes between.
    began = quiet_sequence(request.view, steps) if steps.mutable_paths and request.executor is HOST else None
    if request.pick is UNIFORM and (request.view.keeps_its_rule or request.view is STEP):
        members, (start, stop) = members or steps.undiscarded(), steps.nonempty_bounds()
        slots = None
        try:
            random = request.random
            slots = (
                random.integers(start, stop, count)
                if members is None
                else members.draw(random, start, stop, count)
            )
            plan = plan_whole(request.view, steps, choice, slots, random, began is None)
        except StaleRead:
            if slots is not None:
                request.random.take_back(slots)
    if plan is None:
        drawn = request.draw((steps,), count, True, members)
        plan = request.plan(steps, choice, slots := drawn.slots, began is None)
        if drawn.masses is not None:
            plan.append(weights := request.weights(drawn.masses, weight_axes(steps, request.view, choice)))
    if request.out is None and request.leading is None:
        batch = request.executor.execute(plan)
    else:
        batch = request.assemble([(plan, 0)], (count,))
    if began is None or began == steps.update_sequence():
        return batch
    plan = request.plan(steps, choice, cast(Ids, slots))
    return request.assemble([([*plan, weights] if weights else plan, 0)], (count,))


def sample_quotas(groups: Sequence[Quota], request: SampleRequest, leading: tuple[int, ...]) -> Batch:
    """The rows of each group in turn, with "task_ids"; or for a `Mix` with "sources"."""
    with request.pick.turn():
        return request.assemble(_plan_groups(groups, request), leading)


def sample_task_group(crowd: TaskGroup, request: SampleRequest, count: int) -> Batch:
    """`sample_quotas` for that one group. Single steps need no plan for each task."""
    group = Quota(crowd, count, False)
    is_plain = request.view is STEP and request.out is None and request.executor is HOST
    if is_plain and request.leading is None and count and len(crowd) > 1:
        if (known := crowd.recall(options := (request.prefixes, request.pick.adds))) is None:
            choices = _choices([group], request)
            known = (
                alike_gatherers(choice.rows for choice in choices.values()),
                np.array([steps.id for steps in crowd]),
            )
            crowd.remember(options, known)
        if known[0] is not None:
            with request.pick.turn():
                drawn = request.draw(crowd, count, False)
                batch = execute_across(known[0], cast(Ids, drawn.sources), drawn.slots)
            batch["task_ids"] = known[1][drawn.sources]
            if drawn.masses is not None:
                axes = weight_axes(crowd[0], STEP, choice_of(crowd[0], request.prefixes))
                batch["weights"] = request.weights(against_its_group(drawn), axes)[1]
            return batch
    return sample_quotas([group], request, (count,))


def _plan_groups(groups: Sequence[Quota], request: SampleRequest) -> Iterator[PlacedPlan]:
    first, choices = groups[0].tasks[0], _choices(groups, request)
    is_plain = request.view.rule is None and request.pick is UNIFORM
    picked: list[tuple[Steps, Ids]] = []
    places: list[int | Ids] = []
    owners: list[int] = []
    masses = np.empty(sum(group.size for group in groups)) if isinstance(request.pick, Prioritized) else None
    offset = 0
    for tasks, count, alone, members, own_places, source in groups:
        where = offset if own_places is None else own_places
        # What the pick would draw; there may be thousands of such groups.
        if is_plain and alone and members is None and tasks[0].undiscarded() is None:
            picked.append((tasks[0], request.random.integers(*tasks[0].nonempty_bounds(), count)))
            places.append(where)
        else:
            drawn = request.draw(tasks, count, alone, members, source)
            for i, rows in by_source(drawn.sources) if drawn.sources is not None and count else [(0, None)]:
                picked.append((tasks[i], drawn.slots if rows is None else drawn.slots[rows]))
                places.append(where if rows is None else rows + offset)
            if masses is not None:
                masses[slice(offset, offset + count) if own_places is None else own_places] = (
                    against_its_group(drawn)
                )
        if source is not None:
            owners.append(source)
        offset += count

    view, sizes = request.view.sized(picked), [len(slots) for _, slots in picked]
    joint: dict[Path, Array] = {IDS: np.concatenate([slots for _, slots in picked])} if view is STEP else {}
    joint["sources" if owners else "task_ids",] = np.array(
        owners or [steps.id for steps, _ in picked]
    ).repeat(sizes)
    for (steps, slots), where in zip(picked, places, strict=True):
        choice = choices[id(steps)]
        # The plans of single steps have their ids in one array.
        yield (
            [(choice.rows, slots)]
            if view is STEP
            else plan_whole(view, steps, choice, slots, request.random),
            where,
        )
    everywhere: int | Ids = 0
    if not all(isinstance(where, int) for where in places):
        runs = (
            np.arange(at, at + n) if isinstance(at, int) else at for at, n in zip(places, sizes, strict=True)
        )
        everywhere = np.concatenate(list(runs))
    yield [*joint.items()], everywhere
    if masses is not None:
        yield [request.weights(masses, weight_axes(first, view, choices[id(first)]))], 0


def _choices(groups: Sequence[Quota], request: SampleRequest) -> dict[int, FieldChoice]:
    """By the `id` of each task's object."""
    if not isinstance(crowd := groups[0].tasks, TaskGroup):
        return _checked_choices(groups, request)
    options = (request.prefixes, request.view, request.pick.adds)
    known: tuple[dict[int, FieldChoice], Ids] | None = crowd.recall(options)
    if known is None:
        known = _checked_choices(groups, request), np.zeros(len(crowd), np.int64)
        crowd.remember(options, known)
    choices, next_looks = known
    if request.view is not STEP:
        for i in np.flatnonzero(crowd.stops >= next_looks).tolist():
            next_looks[i] = crowd[i].require_episodes()
    return choices


def _checked_choices(groups: Sequence[Quota], request: SampleRequest) -> dict[int, FieldChoice]:
    first, is_mix = groups[0].tasks[0], groups[0].source is not None
    first.nonempty_bounds()
    model = choice_of(first, request.prefixes)
    choices: dict[int, FieldChoice] = {}
    for group in groups:
        for steps in group.tasks:
            if id(steps) not in choices:
                steps.nonempty_bounds()
                like = choice_of(steps, request.prefixes)
                if like.signature != model.signature:
                    names = _called(first, groups[0]), _called(steps, group)
                    like = choice_like(steps, request.prefixes, model, *names, is_mix)
                choices[id(steps)] = request.choice(steps, like, _SOURCES if is_mix else _TASK_IDS)
    return choices


def _called(steps: Steps, group: Quota) -> str:
    """The sources of a `Mix` may be tasks of one name in several buffers."""
    task = f"task {steps.name!r}"
    return task if group.source is None else f"the Mix's source {group.source} ({task})"


def against_its_group(drawn: Draws) -> Reals:
    """A group's share is given, so what needs correcting is each row's chance against its group's mean."""
    if drawn.masses is None or not drawn.is_thinned or not len(drawn.masses):
        return np.ones(len(drawn.slots)) if drawn.masses is None else drawn.masses / drawn.mean_mass
    # The tree's mean takes in steps that cannot be picked. The draws' harmonic mean estimates the right one.
    return drawn.masses * float((1 / drawn.masses).mean())
