"""Appending a whole log to a task, so that a death at any point leaves all of its steps there or none.

The steps are written past `stop`, through a cursor that no other handle knows, and are synced. The
replacement of the record commits them together with the new attrs. The live cursor is then moved up to the
record; if the process dies before that, the next writer moves it. The labels are durable before the steps,
and are forgotten if those do not come.
"""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from mmreplay._engine.copies.steps.copier import ExclusiveDestination, StepCopier, declare_labels
from mmreplay._engine.copies.steps.source import StepsToCopy, direct_access, read_blocks
from mmreplay._engine.durability import metadata_writer
from mmreplay._engine.durability.commit import commit_unpublished
from mmreplay._engine.durability.schema_changes import quiesce
from mmreplay._engine.live import task_files
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog
from mmreplay._format.names import RUNTIME
from mmreplay._format.record import SOURCES_ATTR, SPLICING_ATTR, UNBOUNDED, TaskRecord, checked_attrs
from mmreplay._kernel import core
from mmreplay._schema.labels import require_compatible
from mmreplay.errors import Error, StorageError

_CURSOR_FILE = f"{RUNTIME}/splicing"

_Attrs = dict[str, Any]


def splice(
    root: BufferDirectory, log: TaskLog, source: TaskLog, new_attrs: Callable[[_Attrs], _Attrs | None]
) -> bool:
    """Append all steps of `source` to the task, and return whether that was done. Needs the metadata lock.

    `new_attrs` gets the record's attrs, and returns those to commit with the steps, or None to append
    nothing.
    """

    def change(function: Callable[..., None], *arguments: Any) -> None:
        function(root, log, *arguments)

    require_compatible(log.labels.now(), source.labels.now())
    declare_labels(ExclusiveDestination(lambda: log, change), source.labels.now())
    with quiesce(root, log) as (held, record):
        # A task that `extend_from` has filled has its list of sources among the updated attrs.
        inherited = {key: value for key, value in log.current_attrs().items() if key == SOURCES_ATTR}
        attrs = new_attrs(inherited | held.attrs)
        if attrs is None:
            return False
        if held.fields != source.fields:
            raise StorageError(f"the fields of task {log.name!r} have changed meanwhile; try again")
        marked = replace(record, attrs=checked_attrs(record.attrs | {SPLICING_ATTR: record.stop}))
        record = replace(record, attrs=checked_attrs(attrs))
        # The mark tells a recovery that has no live cursor to go by that later rows do not count.
        root.replace(marked.documents())
        hidden = TaskLog(record, _hidden_cursor(root, record), writable=True)
        try:
            hidden.labels = log.labels
            dest = ExclusiveDestination(lambda: hidden, change)
            with closing(StepCopier(dest, keeps_identities=False)) as copier:
                steps = StepsToCopy.of_step_set(source, None)
                for block in read_blocks(direct_access(source), steps, hidden.fields):
                    copier.store(block, source.labels.now())
            metadata_writer.commit_metadata(root, log)
            commit_unpublished(root, hidden, record)
        finally:
            hidden.release()
            # The stored record decides, since a commit that fails may have got as far as replacing it.
            held.cursor.raise_stop(root.record(log.name, log.id).stop)
            if held.bounds()[1] == marked.stop:
                metadata_writer.recover_metadata(root, log)
            with suppress(Error):
                task_files.remove_unpublished(root.directory, held)
    return True


def _hidden_cursor(root: BufferDirectory, record: TaskRecord) -> core.Cursor:
    """Return a cursor at the record's range that evicts nothing, and has no file that others can open."""
    root.directory.remove([_CURSOR_FILE])
    root.directory.allocate(_CURSOR_FILE, core.CURSOR_BYTES)
    cursor = core.Cursor(root.locks.file, _CURSOR_FILE, writable=True)
    root.directory.remove([_CURSOR_FILE])
    cursor.reset(record.start, record.stop, UNBOUNDED, record.largest_mass)
    cursor.known_revision = cursor.revision
    cursor.committed = (record.start, record.stop)
    return cursor
