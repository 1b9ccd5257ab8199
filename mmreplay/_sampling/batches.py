"""Making a batch from one task or from several: the pick draws, the view plans and the executor copies."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mmreplay._sampling.executor import HOST, alike_gatherers, execute_across
from mmreplay._sampling.held_values import plan_with_held_values, quiet_sequence
from mmreplay._sampling.picks.independent import UNIFORM
from mmreplay._sampling.plan import FieldChoice, PlacedPlan, Plan, choice_like, choice_of, names_of_batch
from mmreplay._sampling.request import SampleRequest
from mmreplay._sampling.slots import indices_by_task
from mmreplay._sampling.steps import Reals, Steps, StepSet
from mmreplay._sampling.task_group import TaskGroup
from mmreplay._sampling.views.view import IDS, STEP, require_same_meanings, weight_axes
from mmreplay._util.arrays import Ids
from mmreplay._util.retries import StaleRead
from mmreplay._util.trees import Batch
from mmreplay.errors import EmptyError

EMPTY_BUFFER = "the buffer is empty; add steps first, or wait for them with task.wait(n)"

_TASK_IDS, _SOURCES = frozenset({"task_ids"}), frozenset({"sources"})


class Quota(NamedTuple):
    """A number of a batch's rows, and what they are drawn from."""

    tasks: Sequence[Steps]  # A `TaskGroup`, or a sequence of one task.
    size: int = 0
    step_set: StepSet | None = None  # The steps of a selection of that one task.
    source_number: int | None = None  # The task's place among the sources of a `Mix`.
    rows: Ids | None = None  # Where the rows go in the batch. By default they follow the previous quota's.


def sample_task(steps: Steps, request: SampleRequest, count: int, step_set: StepSet | None = None) -> Batch:
    """Sample one task, or a selection of it.

    The result is that of `sample_quotas` without "task_ids", and takes less work.
    """
    if request.pick.is_stateless:
        return _sample_task(steps, request, count, step_set)
    with request.pick.lock():
        return _sample_task(steps, request, count, step_set)


def _sample_task(steps: Steps, request: SampleRequest, count: int, step_set: StepSet | None) -> Batch:
    if not steps.fields:
        steps.nonempty_bounds()  # This raises `EmptyError`, or `StaleRead` if steps have just come.
    view, choice = request.view, request.choice(steps)
    # Holding mutable values (see `held_values.py`) is slow. So, if the view allows it, the batch is first
    # made without holding them, and is made again if an update has come in between.
    sequence = quiet_sequence(view, steps) if steps.mutable_paths and request.executor is HOST else None
    plan = slots = None
    weights: Plan = []
    if request.pick is UNIFORM and view.checks_rule_in_plan:
        # Few slots are invalid for such a view, so draw without checking them, and let `plan` check.
        step_set, (start, stop) = step_set or steps.undiscarded(), steps.nonempty_bounds()
        try:
            if step_set is None:
                slots = request.random.integers(start, stop, count)
            else:
                slots = step_set.draw(request.random, start, stop, count)
            plan = request.plan(steps, choice, slots, sequence is None)
        except StaleRead:  # A slot was not valid. The pick draws again, from the same random numbers.
            if slots is not None:
                request.random.take_back(slots)
    if plan is None or slots is None:
        draws = request.draw((steps,), count, step_set)
        slots = draws.slots
        plan = request.plan(steps, choice, slots, sequence is None)
        if "weights" in request.pick.adds:
            weights = [request.weights_entry(draws.mass_of_each(), weight_axes(steps, view, choice))]
            plan += weights
    if request.out is None and request.leading is None:
        batch = request.executor.execute(plan)
    else:
        batch = request.assemble([(plan, 0)], (count,))
    if sequence is None or sequence == steps.update_sequence():
        return batch
    return request.assemble([(request.plan(steps, choice, slots) + weights, 0)], (count,))


def sample_quotas(quotas: Sequence[Quota], request: SampleRequest, leading: tuple[int, ...]) -> Batch:
    """Sample each quota's rows into one batch. The batch gets "task_ids", or "sources" for a `Mix`."""
    with request.pick.lock():
        return request.assemble(_plan_quotas(quotas, request), leading)


def sample_task_group(group: TaskGroup, request: SampleRequest, count: int) -> Batch:
    """Sample all steps of a buffer's tasks together.

    The result is that of `sample_quotas` for one quota. Single steps of plain fields take a quicker way, with
    one kernel call for all tasks and no plan for each.
    """
    if not group:
        raise EmptyError(EMPTY_BUFFER)
    quotas = [Quota(group, count)]
    is_simple = request.view is STEP and request.out is None and request.executor is HOST
    if not (is_simple and request.leading is None and count and len(group) > 1):
        return sample_quotas(quotas, request, (count,))
    options = (request.prefixes, request.pick.adds)
    cached = group.recall(options)
    if cached is None:
        gatherers = alike_gatherers(choice.rows for choice in _field_choices(quotas, request).values())
        cached = gatherers, np.array([steps.id for steps in group])
        group.remember(options, cached)
    gatherers, task_ids = cached
    if gatherers is None:
        return sample_quotas(quotas, request, (count,))
    with request.pick.lock():
        draws = request.draw(group, count)
        task_numbers = draws.task_of_each()
        batch = execute_across(gatherers, task_numbers, draws.slots)
    batch["task_ids"] = task_ids[task_numbers]
    if "weights" in request.pick.adds:
        axes = weight_axes(group[0], STEP, choice_of(group[0], request.prefixes))
        _, batch["weights"] = request.weights_entry(draws.relative_masses(), axes)
    return batch


def _plan_quotas(quotas: Sequence[Quota], request: SampleRequest) -> Iterator[PlacedPlan]:
    """Yield a plan for each task that rows are drawn from, and then for the entries that span all tasks."""
    choices = _field_choices(quotas, request)
    picked, places, masses = _draw_quotas(quotas, request)
    view = request.view.sized_for(picked)
    if len(picked) > 1 and view.field_meanings(picked[0][0]):
        require_same_meanings([(steps.name, view.field_meanings(steps)) for steps, _ in picked])
    for (steps, slots), place in zip(picked, places, strict=True):
        choice = choices[id(steps)]
        if view is STEP:  # The ids of single steps follow below, in one array for all tasks.
            yield [(choice.rows, slots)], place
        else:
            yield plan_with_held_values(view, steps, choice, slots, request.random), place

    sizes = [len(slots) for _, slots in picked]
    shared: Plan = [(IDS, np.concatenate([slots for _, slots in picked]))] if view is STEP else []
    if quotas[0].source_number is None:
        shared.append((("task_ids",), np.array([steps.id for steps, _ in picked]).repeat(sizes)))
    else:
        shared.append((("sources",), np.array([quota.source_number for quota in quotas]).repeat(sizes)))
    yield shared, _all_places(places, sizes)
    if masses is not None:
        first = quotas[0].tasks[0]
        yield [request.weights_entry(masses, weight_axes(first, view, choices[id(first)]))], 0


def _draw_quotas(
    quotas: Sequence[Quota], request: SampleRequest
) -> tuple[list[tuple[Steps, Ids]], list[int | Ids], Reals | None]:
    """Draw the slots of all quotas.

    Return three things: a list of (task, its slots); the places of each such pair's rows in the batch, as in
    a `PlacedPlan`; and the relative mass of each row of the batch, or None if the pick adds no weights.
    """
    picked: list[tuple[Steps, Ids]] = []
    places: list[int | Ids] = []
    masses = np.empty(sum(quota.size for quota in quotas)) if "weights" in request.pick.adds else None
    is_uniform = (
        request.view.rule is None and request.pick is UNIFORM and type(quotas[0].tasks) is not TaskGroup
    )
    offset = 0
    for tasks, count, step_set, source_number, rows in quotas:
        place = offset if rows is None else rows
        if is_uniform and step_set is None and tasks[0].undiscarded() is None:
            # This is what the pick would draw, with less work. There may be thousands of such quotas.
            picked.append((tasks[0], request.random.integers(*tasks[0].nonempty_bounds(), count)))
            places.append(place)
        else:
            draws = request.draw(tasks, count, step_set, source_number)
            if draws.task_numbers is None or not count:
                picked.append((tasks[0], draws.slots))
                places.append(place)
            else:
                for number, indices in indices_by_task(draws.task_numbers):
                    picked.append((tasks[number], draws.slots[indices]))
                    places.append(indices + offset)
            if masses is not None:
                masses[slice(offset, offset + count) if rows is None else rows] = draws.relative_masses()
        offset += count
    return picked, places, masses


def _all_places(places: list[int | Ids], sizes: list[int]) -> int | Ids:
    """Join the places of all tasks' rows into the places for one plan that has those rows end to end."""
    if all(isinstance(place, int) for place in places):
        return 0
    pairs = zip(places, sizes, strict=True)
    return np.concatenate([np.arange(at, at + size) if isinstance(at, int) else at for at, size in pairs])


def _field_choices(quotas: Sequence[Quota], request: SampleRequest) -> dict[int, FieldChoice]:
    """Return the chosen fields of each task, by the `id` of its object.

    A `TaskGroup` remembers them, so that a call need not look at each of its tasks.
    """
    group = quotas[0].tasks
    if not isinstance(group, TaskGroup):
        return _check_field_choices(quotas, request)
    options = (request.prefixes, request.view, request.pick.adds)
    cached: tuple[dict[int, FieldChoice], Ids] | None = group.recall(options)
    if cached is None:
        cached = _check_field_choices(quotas, request), np.zeros(len(group), np.int64)
        group.remember(options, cached)
    choices, next_checks = cached  # For each task, the `stop` at which its episodes must be checked again.
    if request.view is not STEP:
        for number in np.flatnonzero(group.stops >= next_checks).tolist():
            next_checks[number] = group[number].require_episodes()
    return choices


def _check_field_choices(quotas: Sequence[Quota], request: SampleRequest) -> dict[int, FieldChoice]:
    """Return the chosen fields of each task, in the first one's order. Refuse tasks whose fields differ."""
    first, is_mix = quotas[0].tasks[0], quotas[0].source_number is not None
    first.nonempty_bounds()
    reference = choice_of(first, request.prefixes)
    choices: dict[int, FieldChoice] = {}
    known_names = names_of_batch()  # The first task may have none, so the others must agree among themselves.
    for quota in quotas:
        for steps in quota.tasks:
            if id(steps) in choices:
                continue
            steps.nonempty_bounds()
            choice = choice_of(steps, request.prefixes)
            if choice.signature != reference.signature:
                names = _describe(first, quotas[0]), _describe(steps, quota)
                choice = choice_like(steps, request.prefixes, reference, *names, any_dtype=is_mix)
                known_names.add(choice.element_names, names[1])
            choices[id(steps)] = request.choice(steps, choice, _SOURCES if is_mix else _TASK_IDS)
    return choices


def _describe(steps: Steps, quota: Quota) -> str:
    """Name a task in an error. The sources of a `Mix` may be tasks of one name in several buffers."""
    task = f"task {steps.name!r}"
    return task if quota.source_number is None else f"the Mix's source {quota.source_number} ({task})"
