"""Making the batch of `read`: a view at the steps that the user names, or at all steps."""

import numpy as np

from mmreplay._sampling.executor import HOST, execute_range
from mmreplay._sampling.request import SampleRequest
from mmreplay._sampling.slots import TaskSlots
from mmreplay._sampling.steps import Steps, StepSet, WindowRule, episode_ends, steps_at_one_moment
from mmreplay._sampling.views.view import STEP
from mmreplay._util.arrays import Ids
from mmreplay._util.trees import Batch
from mmreplay.errors import IdError


def read(steps: Steps, request: SampleRequest, ids: Ids | None, step_set: StepSet | None = None) -> Batch:
    """Return the view at those steps, or at every step where it can start. `step_set` is a selection's."""
    if ids is not None:
        require_stored(steps, ids, step_set)
    if not steps.fields:
        return {"ids": np.empty(0, np.int64) if ids is None else ids}
    choice, executor = request.choice(steps), request.executor
    if ids is not None:
        plan = request.plan(steps, choice, _slots_at(steps, request, ids, step_set))
        return executor.execute(plan) if ids.ndim == 1 else executor.assemble([(plan, 0)], ids.shape)
    step_set, start, stop = steps_at_one_moment(steps, step_set or steps.undiscarded())
    if step_set is None and request.view is STEP and executor is HOST:
        return execute_range(steps, choice.rows, start, stop)
    task = TaskSlots(steps, request.view.rule, step_set, bounds=(start, stop))
    slots = task.all_slots()
    if request.view.rule or step_set:
        slots = task.valid_among(slots)
    return executor.execute(request.plan(steps, choice, slots))


def require_stored(steps: Steps, ids: Ids, step_set: StepSet | None = None) -> None:
    """Raise an `IdError` unless all those steps are stored, and are in the selection if one is given."""
    start, stop = steps.bounds()
    is_stored = steps.which_valid(None, ids, start, stop)
    if is_stored is not None:  # None means that all are stored.
        id = int(ids.flat[is_stored.argmin()])
        held = f"holds steps {start} to {stop - 1}" if start < stop else "is empty"
        if id == -1:
            raise IdError(
                f"-1 is the id of padding, and has no step to read; task {steps.name!r} {held}. To leave the "
                "padding out, pass ids[ids >= 0]. The newest step is task.stop - 1"
            )
        fate = "was evicted" if 0 <= id < start else "does not exist"
        raise IdError(f"step {id} {fate}; task {steps.name!r} {held}")
    _require_not_given_up(steps, ids)
    if step_set is not None:
        is_selected = step_set.contains(ids)
        if not is_selected.all():
            id = int(ids.flat[is_selected.argmin()])
            raise IdError(f"step {id} is not in this selection; read it from task {steps.name!r}")


def _require_not_given_up(steps: Steps, ids: Ids) -> None:
    if steps.erased:
        erased = ids[steps.erased.contains(ids)]
        if len(erased):
            raise IdError(f"step {erased[0]} of task {steps.name!r} was erased")
    displaced = ids[steps.displaced(ids)]
    if len(displaced):
        raise IdError(f"step {displaced[0]} of task {steps.name!r} was evicted, to keep others")


def _slots_at(steps: Steps, request: SampleRequest, ids: Ids, step_set: StepSet | None) -> Ids:
    """Return the slots of the windows that start at those steps. Raise an `IdError` if one does not exist."""
    rule = request.view.read_rule
    if rule is None:
        return ids.ravel()
    start, stop = steps.bounds()
    per_step = rule.before + 1
    slots = ids.ravel() * per_step
    if step_set is None:  # A task reads discarded steps too, if their ids are given.
        valid = steps.which_valid(rule, slots, start * per_step, stop * per_step)
    else:
        valid = TaskSlots(steps, rule, step_set, bounds=(start, stop)).which_valid(slots)
    if valid is not None:
        require_stored(steps, ids)  # If a step has been evicted meanwhile, the error should say that.
        id = int(ids.flat[valid.argmin()])
        raise IdError(
            f"step {id} of task {steps.name!r} cannot start {request.view}: {_why_invalid(steps, rule, id)}. "
            "read() without ids gives all the windows that exist"
        )
    return slots


def _why_invalid(steps: Steps, rule: WindowRule, id: int) -> str:
    """Say which part of the rule a stored step breaks."""
    ids = np.array([id])
    position = int(steps.links.positions(ids)[0])
    if rule.episode == "complete":
        return f"it is at position {position} of its episode" if position else "its episode has not ended"
    if rule.episode == "settled":
        return "its episode is still being written"
    if position % rule.stride:
        return f"its position in its episode, {position}, is not a multiple of {rule.stride}"
    if rule.cross:
        run, count = "stream", steps.links.after(ids, rule.length, cross=True)[1].item()
    else:
        run, count = "episode", episode_ends(steps.links, ids)[1].item() - position + 1
    if count < rule.length - rule.after:
        return f"its {run} has {count} of the {rule.length - rule.after} steps that the window needs"
    if count < rule.length:
        return f"its {run} is still being written, and has {count} of the window's {rule.length} steps"
    if rule.cross:
        return "its window runs on into an episode that is not in this selection"
    return "its window was still being written"
