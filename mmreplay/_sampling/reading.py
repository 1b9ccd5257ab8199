"""Planning a batch of given steps, or of all."""

import numpy as np

from mmreplay._format.links import MAX_EPISODE_STEPS
from mmreplay._sampling.executor import HOST, execute_range
from mmreplay._sampling.request import SampleRequest
from mmreplay._sampling.slots import Slots
from mmreplay._sampling.steps import Steps, StepSet, WindowRule, steps_at_one_moment
from mmreplay._sampling.views.view import STEP
from mmreplay._util.arrays import Ids
from mmreplay._util.trees import Batch
from mmreplay.errors import IdError


def read(steps: Steps, request: SampleRequest, ids: Ids | None, members: StepSet | None = None) -> Batch:
    """The view at those steps, or at all where it can start. `members` is a selection's."""
    if ids is not None:
        require_stored(steps, ids, members)
    if not steps.fields:
        return {"ids": np.empty(0, np.int64) if ids is None else ids}
    choice, executor = request.choice(steps), request.executor
    if ids is None:
        members, start, stop = steps_at_one_moment(steps, members or steps.undiscarded())
        if members is None and request.view is STEP and executor is HOST:
            return execute_range(steps, choice.rows, start, stop)
        source = Slots(steps, request.view.rule, None, True, (start, stop), members)
        slots = source.every()
        if (request.view.rule or members) and (valid := source.which_valid(slots)) is not None:
            slots = slots[valid]
        return executor.execute(request.plan(steps, choice, slots))
    plan = request.plan(steps, choice, _slots_at(steps, request, ids, members))
    return executor.execute(plan) if ids.ndim == 1 else executor.assemble([(plan, 0)], ids.shape)


def require_stored(steps: Steps, ids: Ids, members: StepSet | None = None) -> None:
    start, stop = steps.bounds()
    if (stored := steps.which_valid(None, ids, start, stop)) is not None:
        id = int(ids.flat[stored.argmin()])
        held = f"holds steps {start} to {stop - 1}" if start < stop else "is empty"
        if id == -1:
            raise IdError(
                f"-1 is the id of padding, and has no step to read; task {steps.name!r} {held}. To leave the "
                "padding out, pass ids[ids >= 0]. The newest step is task.stop - 1"
            )
        raise IdError(
            f"step {id} {'was evicted' if 0 <= id < start else 'does not exist'}; task {steps.name!r} {held}"
        )
    if members is not None and not (selected := members.contains(ids)).all():
        raise IdError(
            f"step {ids.flat[selected.argmin()]} is not in this selection; read it from task {steps.name!r}"
        )


def _slots_at(steps: Steps, request: SampleRequest, ids: Ids, members: StepSet | None) -> Ids:
    rule = request.view.read_rule
    if rule is None:
        return ids.ravel()
    (start, stop), variants = steps.bounds(), rule.before + 1
    slots = ids.ravel() * variants
    if members is None:
        valid = steps.which_valid(rule, slots, start * variants, stop * variants)
    else:
        valid = Slots(steps, rule, None, True, (start, stop), members).which_valid(slots)
    if valid is not None:
        require_stored(steps, ids)
        id = int(ids.flat[valid.argmin()])
        raise IdError(
            f"step {id} of task {steps.name!r} cannot start {request.view}: {_breach(steps, rule, id)}. "
            "read() without ids gives all the windows that exist"
        )
    return slots


def _breach(steps: Steps, rule: WindowRule, id: int) -> str:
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
        run, found = "stream", int(steps.links.after(ids, rule.length, True)[1][0])
    else:
        run, found = "episode", int(steps.links.seek(ids, np.array([MAX_EPISODE_STEPS]))[1][0]) - position + 1
    if found < rule.length - rule.after:
        return f"its {run} has {found} of the {rule.length - rule.after} steps that the window needs"
    if found < rule.length:
        return f"its {run} is still being written, and has {found} of the window's {rule.length} steps"
    if rule.cross:
        return "its window runs on into an episode that is not in this selection"
    return "its window was still being written"
