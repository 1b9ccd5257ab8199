"""The task that steps are copied into, and how it gets the source's settings and labels."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from mmreplay._engine.copies.steps.source import LogAccess
from mmreplay._engine.durability import metadata_changes, schema_changes
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.query.boundaries import describe_moved_boundary
from mmreplay._format.names import cursor_name
from mmreplay._kernel import core
from mmreplay._schema.labels import Label, move_labels
from mmreplay._schema.meaning import Meaning
from mmreplay._schema.roles import Roles
from mmreplay._util.arrays import Ids
from mmreplay._util.retries import attempts
from mmreplay.errors import ArgumentError, StorageError

WriteAttempt = Callable[[TaskLog], int]
"""One try at a write to the destination's log.

A negative result says that it did nothing, and needs another.
"""
BlockLabels = Callable[[int], dict[str, Label]]
"""Returns the labels of a block of steps, given the id that its first step will get."""


class Destination(Protocol):
    """The task that steps are copied into."""

    def log(self) -> TaskLog:
        """Return the task's current log."""

    def change(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call `function(root, log, *arguments)` under the metadata lock."""

    def write(self, attempt: WriteAttempt, labels: BlockLabels | None = None) -> int:
        """Call `attempt` until it succeeds, and return its result.

        If it appends steps, `labels` gives their labels, which must be stored if the steps are.
        """


class ExclusiveDestination:
    """A `Destination` that nobody else writes to, and that is thrown away or mended if the copy fails."""

    def __init__(self, log: Callable[[], TaskLog], change: Callable[..., None]) -> None:
        self.log = log
        self.change = change

    def write(self, attempt: WriteAttempt, labels: BlockLabels | None = None) -> int:
        if labels is not None:
            self.change(metadata_changes.set_labels, labels(self.log().bounds()[1]))
        # An append fails if it refers to a frame beyond the task's reach. A second try stores it anew.
        for _ in attempts():
            result = attempt(self.log())
            if result >= 0:
                return result
        raise StorageError(f"task {self.log().name!r} does not take the steps that are copied into it")


def append_with_labels(root: BufferDirectory, log: TaskLog, append: WriteAttempt, labels: BlockLabels) -> int:
    """Store steps and their labels in a task that others write to, and return what `append` does.

    It needs the metadata lock. The other writers are paused, so the ids that the steps will get are known,
    and the labels are written first. After a failure or a death, the task's revision stays odd. Whoever
    attaches next then forgets the labels of the steps that did not come, before any of their ids is given
    out.
    """
    # Creating the journal is a change of the task, which would end the pause. So it comes first.
    metadata_changes.create_journal(root, log, log.labels)
    cursor = core.Cursor(root.locks.file, cursor_name(log.id), writable=True)
    pausing_log = TaskLog(root.record(log.name, log.id), cursor, writable=True)
    cursor.begin_pause()
    try:
        metadata_changes.set_labels(root, log, labels(pausing_log.bounds()[1]))
        first_id = append(pausing_log)
    finally:
        pausing_log.release()
    if first_id >= 0:
        cursor.end_pause()
    return first_id


def adopt_settings(dest: Destination, source: TaskLog, scan_source: LogAccess) -> None:
    """Give a new task the source's fields, roles, `ends` and `jumps`.

    Refuse one that would form other episodes.
    """

    def require_same_episodes(log: TaskLog, meaning: Meaning) -> None:
        if reason := describe_moved_boundary(log, log.roles, Roles(log.fields, meaning)):
            suggested = replace(meaning, jumps=meaning.jumps or "cut")
            raise ArgumentError(
                f"task {dest.log().name!r} and the source differ in roles, ends or jumps, so that in the "
                f"source {reason}. Copy into a new task, or first give a copy of the source this task's "
                f"meaning: {suggested.repair_command(log.buffer_path, log.name)}"
            )

    if source.fields and not dest.log().fields:
        meaning = source.meaning.updated(dest.log().meaning)
        scan_source(require_same_episodes, meaning)
        dest.change(schema_changes.define_fields, source.fields, meaning)
        if dest.log().meaning == meaning:  # Otherwise another writer has defined the fields first.
            return
    scan_source(require_same_episodes, dest.log().meaning)


def declare_labels(dest: Destination, labels: Mapping[str, Label]) -> None:
    """Make the source's labels known, even those that no copied episode has.

    An unset bool then stays false.
    """
    known = dest.log().labels.now()
    new = {name: Label.empty(label.dtype) for name, label in labels.items() if name not in known}
    if new:
        dest.change(metadata_changes.set_labels, new)


def label_copies(dest: Destination, labels: Mapping[str, Label], first_ids: Ids, copies: Ids) -> None:
    """Give the labels of the source's episodes `first_ids` to the episodes of the new steps `copies`."""
    for name, by_row in move_labels(labels, first_ids, np.arange(len(copies))).items():
        if len(by_row.first_ids):
            dest.change(metadata_changes.label_episodes, copies[by_row.first_ids], {name: by_row.values})
