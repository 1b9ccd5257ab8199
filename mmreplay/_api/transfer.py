"""The work of `Task.extend_from`: copying steps to the end of a task that others may be using."""

from collections.abc import Callable
from contextlib import closing
from typing import Any, TypeVar

from mmreplay._api.full_disk import retry_if_disk_full
from mmreplay._api.handles import TaskHandle
from mmreplay._api.selection import LocalSteps, handle_of, step_set_of
from mmreplay._api.timeline_guard import TimelineGuard
from mmreplay._engine.copies.steps import copier
from mmreplay._engine.copies.steps.copier import BlockLabels, StepCopier, WriteAttempt
from mmreplay._engine.copies.steps.source import StepsToCopy, read_blocks, require_steps_fit
from mmreplay._engine.durability import metadata_writer
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.query.identities import StepIndex
from mmreplay._schema.element_names import require_same_names
from mmreplay._schema.labels import DISCARDED, Label, require_compatible
from mmreplay._schema.semantics import rate_to_adopt, require_same_rate
from mmreplay._util.retries import attempts
from mmreplay.errors import ArgumentError, StorageError

_T = TypeVar("_T")


def transfer(source: LocalSteps, target: TaskHandle, only_new: bool) -> int:
    """Copy the steps that the source has now, unless they are evicted first. Return how many were copied.

    With `only_new`, copy only the steps that the target lacks, and continue the episodes that an earlier copy
    left unfinished. Only one such copy into a task runs at a time.

    A rewind of either buffer stops the copy. What was read from the source is stored only after a check that
    it is all from one timeline.
    """
    target.refresh(writing=True)  # This refuses a buffer that is open for reading only.
    reading = TimelineGuard(handle_of(source).buffer, "the copy")
    dest = SharedDestination(target)
    if not only_new:
        with reading, dest.guard:
            chosen = _prepare(source, target, dest)
        return _copy_blocks(source, reading, chosen, dest, earlier=None)
    with target.buffer.store.root.locks.copying(dest.log().id):
        with reading, dest.guard:
            chosen = _prepare(source, target, dest)
            # Steps beyond the capacity would be evicted at once, after evicting those of an earlier copy.
            chosen.keep_newest(dest.log().capacity or len(chosen))
            earlier = target.run_scan(StepIndex.of)
            ended_since = copier.leave_out_copied(handle_of(source).run_read, chosen, earlier)
            labels = _labels_of(source)
        with dest.guard:
            copier.end_copied_episodes(dest, ended_since, labels)
        return _copy_blocks(source, reading, chosen, dest, earlier)


def _copy_blocks(
    source: LocalSteps,
    reading: TimelineGuard,
    chosen: StepsToCopy,
    dest: "SharedDestination",
    earlier: StepIndex | None,
) -> int:
    """Copy the chosen steps with their labels, and return their number.

    `earlier` finds the steps that the target has from earlier copies, so that their successors follow them.
    """
    origin = handle_of(source)
    count = 0
    with closing(StepCopier(dest)) as step_copier:
        blocks = read_blocks(origin.run_read, chosen, dest.log().fields)
        while True:
            with reading:
                # The labels are read first. Afterwards the steps may be evicted, and their labels gone.
                labels = _labels_of(source)
                block = next(blocks, None)
                if block is None:
                    return count
                predecessors = None if earlier is None else origin.run_read(earlier.find, block.predecessors)
            with dest.guard:
                step_copier.store(block, labels, predecessors)
            count += len(block.ids)


def _labels_of(source: LocalSteps) -> dict[str, Label]:
    """Return the source's labels without `discarded`, since discarded steps were not chosen for the copy."""
    return {name: label for name, label in handle_of(source).log().labels.now().items() if name != DISCARDED}


def _prepare(source: LocalSteps, target: TaskHandle, dest: "SharedDestination") -> StepsToCopy:
    """Get the target ready for the copy, and return the steps to copy.

    Refuse a copy that cannot work. Give the target those of the source's fields, roles, `ends`, `jumps` and
    attrs that `Task.extend_from` says it takes.
    """
    origin = handle_of(source)
    ours, theirs = dest.log(), origin.log()
    require_other_task(origin, target)
    our_attrs, their_attrs = ours.current_attrs(), theirs.current_attrs()
    require_same_rate(our_attrs, their_attrs, f"task {target.name!r}", f"the source, task {origin.name!r},")
    sides = f"task {target.name!r}", f"the source, task {origin.name!r}"
    require_same_names(ours.fields, theirs.fields, *sides, "copy into another task")
    require_compatible(ours.labels.now(), theirs.labels.now())
    copier.adopt_settings(dest, theirs, origin.run_scan)
    chosen = origin.run_scan(lambda log: StepsToCopy.of_step_set(log, step_set_of(source)(log)))
    attrs = rate_to_adopt(our_attrs, their_attrs)
    if ours.bounds()[1] == 0:  # The target has never had steps.
        attrs |= {key: value for key, value in their_attrs.items() if key not in our_attrs}
    # This comes before the attrs are stored, since a copy that is refused must leave nothing behind.
    origin.run_read(require_steps_fit, chosen, dest.log())
    if attrs:
        dest.change(metadata_writer.update_attrs, attrs)
    return chosen


def require_other_task(origin: TaskHandle, target: TaskHandle) -> None:
    if (origin.buffer.path, origin.id) == (target.buffer.path, target.id):
        raise ArgumentError(f"task {target.name!r} cannot be extended from itself; copy into another")


class SharedDestination:
    """A `Destination` that other threads and processes may write to and change during the copy.

    It takes no write after a rewind, since the ids that the copier holds would then mean other steps.
    """

    def __init__(self, task: TaskHandle) -> None:
        self._task = task
        self.guard = TimelineGuard(task.buffer, "the copy")

    def log(self) -> TaskLog:
        with self.guard:
            return self._task.refresh(writing=True)

    def change(self, function: Callable[..., _T], *arguments: Any) -> _T:
        def guarded(root: BufferDirectory, log: TaskLog) -> _T:
            self.guard.check(log.timeline)
            return function(root, log, *arguments)

        with self.guard:
            return self._task.change(guarded)

    def write(self, attempt: WriteAttempt, labels: BlockLabels | None = None) -> int:
        def write_once() -> int:
            if labels is None:
                return attempt(self.log())
            return self.change(copier.append_with_labels, attempt, labels)

        for _ in attempts():
            result = retry_if_disk_full(self._task, write_once)
            if result >= 0:
                return result
        raise StorageError(f"other handles keep changing task {self._task.name!r} under this copy; try again")
