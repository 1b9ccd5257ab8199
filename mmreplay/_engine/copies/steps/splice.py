"""Appending a whole log to a task, so that a death at any point leaves all of its steps there or none.

The steps are written past `stop`, through a cursor that no other handle knows, and synced. The record's
replacement commits them together with the attrs. The live cursor then follows the record, and if its
mover has died, the next writer moves it. The labels are durable before the steps, and are forgotten if those
do not come.
"""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from mmreplay._engine.copies.steps.copier import ExclusiveDestination, StepCopier, declare_labels
from mmreplay._engine.copies.steps.source import StepsToCopy, direct_access, read_blocks
from mmreplay._engine.durability import metadata_commit
from mmreplay._engine.durability.commit import commit_unpublished
from mmreplay._engine.durability.schema_changes import quiesce
from mmreplay._engine.live import chunks
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog
from mmreplay._format.names import RUNTIME
from mmreplay._format.record import SOURCES_ATTR, SPLICING_ATTR, UNBOUNDED, checked_attrs
from mmreplay._kernel import core
from mmreplay._schema.labels import require_compatible
from mmreplay.errors import Error, StorageError

_CURSOR = f"{RUNTIME}/splicing"

Attrs = dict[str, Any]


def splice(
    root: BufferDirectory, log: TaskLog, source: TaskLog, noted: Callable[[Attrs], Attrs | None]
) -> bool:
    """Needs the metadata lock. `noted` makes the record's attrs anew; if it gives None, nothing is done."""

    def change(function: Callable[..., None], *arguments: Any) -> None:
        function(root, log, *arguments)

    require_compatible(log.labels.now(), source.labels.now())
    declare_labels(ExclusiveDestination(lambda: log, change), source.labels.now())
    with quiesce(root, log) as (held, record):
        # A task that `extend_from` has filled has its list of sources among the updated attrs.
        inherited = {key: value for key, value in log.current_attrs().items() if key == SOURCES_ATTR}
        if (attrs := noted(inherited | held.attrs)) is None:
            return False
        if held.fields != source.fields:
            raise StorageError(f"the fields of task {log.name!r} have changed meanwhile; try again")
        marked = replace(record, attrs=checked_attrs(record.attrs | {SPLICING_ATTR: record.stop}))
        record = replace(record, attrs=checked_attrs(attrs))
        root.replace(marked.documents())  # For a recovery that has no live cursor to go by.
        root.directory.remove([_CURSOR])
        root.directory.allocate(_CURSOR, core.CURSOR_BYTES)
        cursor = core.Cursor(root.locks.file, _CURSOR, True)
        root.directory.remove([_CURSOR])
        cursor.reset(record.start, record.stop, UNBOUNDED, record.largest_mass)
        cursor.known_revision, cursor.committed = cursor.revision, (record.start, record.stop)
        ahead = TaskLog(record, cursor, writable=True)
        try:
            ahead.labels = log.labels
            with closing(
                StepCopier(ExclusiveDestination(lambda: ahead, change), keeps_identities=False)
            ) as copier:
                for block in read_blocks(
                    direct_access(source), StepsToCopy.of_members(source, None), ahead.fields
                ):
                    copier.store(block, source.labels.now())
            metadata_commit.commit_metadata(root, log)
            commit_unpublished(root, ahead, record)
        finally:
            ahead.release()
            # By the record, since a commit that fails may have got as far as that.
            held.cursor.follow(root.record(log.name, log.id).stop)
            if held.bounds()[1] == marked.stop:
                metadata_commit.recover_metadata(root, log)
            with suppress(Error):
                chunks.remove_unpublished(root.directory, held)
    return True
