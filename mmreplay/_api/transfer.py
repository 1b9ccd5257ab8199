"""Copying steps from one task to the end of another that is in use: `extend_from` and `mmreplay copy`."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from mmreplay._api.selection import LocalSteps, handle_of, step_set_of
from mmreplay._api.stream_appender import retry_if_disk_full
from mmreplay._api.task_handle import TaskHandle
from mmreplay._engine.copies.pausing import append_with_labels
from mmreplay._engine.copies.steps.copier import BlockLabels, StepCopier, WriteAttempt, adopt_settings
from mmreplay._engine.copies.steps.resuming import end_copied_episodes, leave_out_copied
from mmreplay._engine.copies.steps.source import StepBlock, StepsToCopy, read_blocks, require_steps_fit
from mmreplay._engine.durability import metadata_changes
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.query.identities import StepIndex
from mmreplay._schema.attrs import rate_to_adopt, require_same_rate
from mmreplay._schema.labels import DISCARDED, Label, require_compatible
from mmreplay._util.retries import attempts
from mmreplay.errors import ArgumentError, StorageError


def transfer(source: LocalSteps, target: TaskHandle) -> int:
    """Copy the steps that the source has now, unless they are evicted first. Return how many."""
    dest, chosen = _begin(source, target)
    count = 0
    with closing(StepCopier(dest)) as copier:
        for block, labels in _labelled_blocks(source, chosen, dest):
            copier.store(block, labels)
            count += len(block.ids)
    return count


def transfer_missing(source: LocalSteps, target: TaskHandle) -> int:
    """Copy only the steps that the target lacks. Return how many.

    Episodes that an earlier copy left unfinished go on. Such copies into one task take turns.
    """
    origin = handle_of(source)
    target.refresh(writing=True)  # It refuses a buffer that is only open for reading.
    with target.buffer.store.root.locks.copying(target.id):
        dest, chosen = _begin(source, target)
        # Older steps would be evicted at once, and would evict those that an earlier copy has left.
        chosen.keep_newest(dest.log().capacity or len(chosen))
        had = target.run_scan(StepIndex.of)
        count = 0
        end_copied_episodes(dest, leave_out_copied(origin.run_read, chosen, had), _labels_of(source))
        with closing(StepCopier(dest)) as copier:
            for block, labels in _labelled_blocks(source, chosen, dest):
                copier.store(block, labels, origin.run_read(had.find, block.predecessors))
                count += len(block.ids)
    return count


def _labelled_blocks(
    source: LocalSteps, chosen: StepsToCopy, dest: "_SharedDestination"
) -> Iterator[tuple[StepBlock, dict[str, Label]]]:
    """Read the labels before each block, since afterwards its steps may be evicted, and their labels gone."""
    labels = _labels_of(source)
    for block in read_blocks(handle_of(source).run_read, chosen, dest.log().fields):
        yield block, labels
        labels = _labels_of(source)


def _labels_of(source: LocalSteps) -> dict[str, Label]:
    """The chosen steps were not discarded when the copy began."""
    return {name: own for name, own in handle_of(source).log().labels.now().items() if name != DISCARDED}


def _begin(source: LocalSteps, target: TaskHandle) -> tuple["_SharedDestination", StepsToCopy]:
    """Refuse a copy that cannot work, hand on the source's settings and attrs, and choose the steps."""
    origin, dest = handle_of(source), _SharedDestination(target)
    ours, theirs = dest.log(), origin.log()
    if (origin.buffer.path, origin.id) == (target.buffer.path, target.id):
        raise ArgumentError(f"task {target.name!r} cannot be extended from itself; copy into another")
    our_attrs, their_attrs = ours.current_attrs(), theirs.current_attrs()
    require_same_rate(our_attrs, their_attrs, f"task {target.name!r}", f"the source, task {origin.name!r},")
    require_compatible(ours.labels.now(), theirs.labels.now())
    adopt_settings(dest, theirs, origin.run_scan)
    chosen = origin.run_scan(lambda log: StepsToCopy.of_members(log, step_set_of(source)(log)))
    attrs = rate_to_adopt(our_attrs, their_attrs)
    if not ours.bounds()[1]:
        attrs |= {key: value for key, value in their_attrs.items() if key not in our_attrs}
    origin.run_read(
        require_steps_fit, chosen, dest.log()
    )  # A copy that is refused must leave nothing behind.
    if attrs:
        dest.change(metadata_changes.update_attrs, attrs)
    return dest, chosen


class _SharedDestination:
    """A task that other threads and processes may be writing to, and changing."""

    def __init__(self, task: TaskHandle) -> None:
        self._task = task

    def log(self) -> TaskLog:
        return self._task.refresh(writing=True)

    def change(self, function: Callable[..., None], *arguments: Any) -> None:
        self._task.change(function, *arguments)

    def write(self, attempt: WriteAttempt, labels: BlockLabels | None = None) -> int:
        def once() -> int:
            if labels is None:
                return attempt(self.log())
            return self._task.change(append_with_labels, attempt, labels)

        for _ in attempts():
            result = retry_if_disk_full(self._task, once)
            if result >= 0:
                return result
        raise StorageError(f"other handles keep changing task {self._task.name!r} under this copy; try again")
