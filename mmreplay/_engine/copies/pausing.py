"""Appending steps together with their labels to a task that others write to.

The other writers wait, so the ids that the steps will get are known, and the labels are written first. After
a failure or a death, the task's revision stays odd. Whoever attaches next then forgets the labels of the
steps that did not come, before it issues any id.
"""

from mmreplay._engine.copies.steps.copier import BlockLabels, WriteAttempt
from mmreplay._engine.durability import metadata_changes
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog
from mmreplay._format.names import cursor_name
from mmreplay._kernel import core


def append_with_labels(root: BufferDirectory, log: TaskLog, append: WriteAttempt, labels: BlockLabels) -> int:
    """Return what `append` does. It needs the metadata lock."""
    metadata_changes.create_journal(
        root, log, log.labels
    )  # That is a change of the task, which would end the pause.
    cursor = core.Cursor(root.locks.file, cursor_name(log.id), True)
    own = TaskLog(root.record(log.name, log.id), cursor, True)
    cursor.begin_pause()
    try:
        metadata_changes.set_labels(root, log, labels(own.bounds()[1]))
        first = append(own)
    finally:
        own.release()
    if first >= 0:
        cursor.end_pause()
    return first
