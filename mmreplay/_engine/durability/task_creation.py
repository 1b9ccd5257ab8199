"""Creating and dropping tasks. The caller holds the metadata lock.

A task is created or dropped by the replacement of the catalog. A crash before or after that may leave an
*orphan*: the directory of a task that the catalog does not list. The next change that needs its place removes
it, and so does the next writer that opens the buffer.
"""

import os
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace
from errno import EEXIST
from typing import Any

from mmreplay._engine.durability.metadata_writer import legacy_entry_files
from mmreplay._engine.live import task_files
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import announce_change
from mmreplay._fields.registry import KINDS
from mmreplay._files import staging
from mmreplay._format.catalog import MAX_TASKS, Catalog
from mmreplay._format.layout import Layout
from mmreplay._format.names import RUNTIME, ZARR_JSON, cursor_name, escape
from mmreplay._format.record import UNBOUNDED, TaskRecord, decode_owner, record_name
from mmreplay._format.retention import Retention
from mmreplay._kernel import core
from mmreplay._schema.fields import Field
from mmreplay._schema.roles import with_usual_flags
from mmreplay._schema.semantics import TaskSemantics
from mmreplay._util import system
from mmreplay._util.trees import Path
from mmreplay.errors import ArgumentError, ExistsError, FormatError, StorageError


def create_task(
    root: BufferDirectory,
    name: str,
    capacity: int | None,
    fields: Mapping[Path, Field] | None,
    attrs: dict[str, Any],
    semantics: TaskSemantics,
    retention: Retention | None = None,
) -> None:
    """Create an empty task, unless one of that name exists. Its fields can be left for later."""
    catalog = root.catalog()
    if name in catalog.task_ids:
        return
    _require_room(catalog)
    layout = None if fields is None else Layout.plan(name, fields, capacity, KINDS)
    semantics = with_usual_flags(fields or {}, TaskSemantics().updated(semantics))
    record = TaskRecord(catalog.uid, name, catalog.next_task_id, capacity, attrs, layout=None)
    record = record.with_retention(retention).with_layout(layout).with_semantics(semantics)
    documents = {record.document_name: record.encode_new(), **task_files.node_documents(record.layout)}
    remove_orphan(root, catalog, name)
    catalog = root.upgrade_format_for(record)
    cursor_file = _replace_cursor(root, record)
    task_files.install(root, documents, also_sync=[cursor_file, RUNTIME])
    root.add_to_catalog(catalog, record)


def adopt_task(root: BufferDirectory, source_path: str, name: str) -> None:
    """Move a task in from a closed buffer on the same mount. That buffer is of no use afterwards."""
    catalog = root.catalog()
    with closing(BufferDirectory(source_path, "r")) as source:
        if name in catalog.task_ids:
            raise ExistsError(EEXIST, f"{root.path} has a task {name!r} already")
        _require_room(catalog)
        record = source.record(name, source.task_id(name))
        record = replace(record, buffer_uid=catalog.uid, id=catalog.next_task_id)
        source.replace(record.documents())
    remove_orphan(root, catalog, name)
    catalog = root.upgrade_format_for(record)
    # The catalog uses up the id first. If a crash comes after the move, `_is_orphan` then recognises the
    # directory, although it has steps.
    root.replace({ZARR_JSON: replace(catalog, next_task_id=record.id + 1).encode()})
    root.directory.rename([os.path.join(source_path, escape(name))], [escape(name)])
    cursor_file = _replace_cursor(root, record)
    root.directory.sync([cursor_file, RUNTIME, "."])
    root.add_to_catalog(catalog, record)


def _require_room(catalog: Catalog) -> None:
    if len(catalog.task_ids) >= MAX_TASKS:
        raise ArgumentError(f"a buffer holds up to {MAX_TASKS} tasks; drop some, or use another buffer")


def _replace_cursor(root: BufferDirectory, record: TaskRecord) -> str:
    """Give a new task a live cursor, in place of any that a crash has left. Return the name of its file."""
    cursor_file = cursor_name(record.id)
    root.directory.remove([cursor_file])
    cursor = create_cursor(root, record)
    cursor.home = root.locks.home()  # This goes into the mapped file. It tells recovery that this is no copy.
    return cursor_file


def create_cursor(root: BufferDirectory, record: TaskRecord) -> core.Cursor:
    """Create the live cursor of a task that nobody has open, with the record's range and capacity."""
    root.directory.allocate(cursor_name(record.id), core.CURSOR_BYTES)
    cursor = core.Cursor(root.locks.file, cursor_name(record.id), writable=True)
    cursor.reset(record.start, record.stop, record.capacity or UNBOUNDED, record.largest_mass)
    cursor.committed = (record.start, record.stop)
    cursor.offers = record.offers
    cursor.closed_stop = record.stop  # The task counts as closed cleanly at this step. See `mark_at_rest`.
    return cursor


def drop_task(root: BufferDirectory, name: str) -> None:
    """Take a task out of the catalog and delete its files. None of them is read, so they may be damaged."""
    task_id = root.task_id(name)
    catalog = root.catalog()
    remaining = {other: id for other, id in catalog.task_ids.items() if other != name}
    cursor_file = cursor_name(task_id)
    has_cursor = root.directory.has(cursor_file, core.CURSOR_BYTES)
    with announce_change(core.Cursor(root.locks.file, cursor_file if has_cursor else None, writable=True)):
        # Dropping a task must work on a full disk, so it is `urgent`: it may spend the reserved space.
        root.replace({ZARR_JSON: replace(catalog, task_ids=remaining).encode()}, urgent=True)
    # The task's runtime files are its cursor, and release 2's entries for every kind of metadata.
    root.directory.remove([cursor_file, *legacy_entry_files(root, task_id, kind=None)])
    task_files.discard(root, escape(name))


def remove_leftovers(root: BufferDirectory) -> None:
    """Delete the orphans and staged files that interrupted changes and snapshots have left."""
    staging.sweep(os.path.join(root.path, RUNTIME))
    root.remove_tree(task_files.STAGE)
    catalog = root.catalog()
    for directory in set(root.directory.names(".")) - {RUNTIME, ZARR_JSON, *map(escape, catalog.task_ids)}:
        if _is_orphan(root, catalog, directory):
            task_files.discard(root, directory)


def remove_orphan(root: BufferDirectory, catalog: Catalog, name: str) -> None:
    """Clear the path for a new task. Raise `FormatError` if anything but an orphan is in the way."""
    directory = escape(name)
    with suppress(OSError):
        system.rmdir_in(root.directory, directory)  # An interrupted deletion may have left an empty one.
    try:
        system.stat_in(root.directory, directory, follow_symlinks=False)
    except FileNotFoundError:
        return
    if not _is_orphan(root, catalog, directory):
        raise FormatError(
            f"{os.path.join(root.path, directory)} is in the way of task {name!r}, and is not this "
            "buffer's to delete; move it away, or choose another name"
        )
    task_files.discard(root, directory)


def _is_orphan(root: BufferDirectory, catalog: Catalog, directory: str) -> bool:
    """Return whether the directory is a task of this buffer that was dropped, or was never fully created."""
    try:
        buffer_uid, name, task_id, stop = decode_owner(root.read(f"{directory}/{ZARR_JSON}"), directory)
    except StorageError:
        return False
    return (
        buffer_uid == catalog.uid
        and name not in catalog.task_ids
        and record_name(name) == f"{directory}/{ZARR_JSON}"
        # An orphan has an id that the catalog has given out, or has no steps. Any other task is newer than
        # the catalog, as can happen in a copy, and must be kept.
        and (task_id < catalog.next_task_id or stop == 0)
    )
