"""Creating and dropping tasks. The caller holds the metadata lock.

Each change takes effect with the replacement of one document. What a death leaves before or after that
belongs to no task, and the next change that needs its place removes it.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from errno import EEXIST
from typing import Any

from mmreplay._engine.durability.schema_changes import announce_change
from mmreplay._engine.live import zarr_nodes as nodes
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._fields.registry import KINDS
from mmreplay._files import staging
from mmreplay._format.catalog import MAX_TASKS, Catalog
from mmreplay._format.layout import Layout
from mmreplay._format.metadata_files import legacy_entries_prefix
from mmreplay._format.names import RUNTIME, ZARR_JSON, cursor_name, escape
from mmreplay._format.record import UNBOUNDED, TaskRecord, decode_owner, record_name
from mmreplay._kernel import core
from mmreplay._schema.fields import Field
from mmreplay._schema.meaning import Meaning
from mmreplay._schema.roles import with_usual_flags
from mmreplay._util import system
from mmreplay._util.trees import Path
from mmreplay.errors import ArgumentError, ExistsError, FormatError, StorageError


def create_task(
    root: BufferDirectory,
    name: str,
    capacity: int | None,
    fields: Mapping[Path, Field] | None,
    attrs: dict[str, Any],
    meaning: Meaning,
) -> None:
    """Does nothing if the task exists."""
    catalog = root.catalog()
    if name in catalog.task_ids:
        return
    _require_room(catalog)
    layout = None if fields is None else Layout.plan(name, fields, capacity, KINDS)
    record = TaskRecord(catalog.uid, name, catalog.next_task_id, capacity, attrs, None).with_layout(layout)
    record = record.with_semantics(with_usual_flags(fields or {}, Meaning().updated(meaning)))
    documents = {record.document_name: record.encode_new(), **nodes.node_documents(layout)}
    _remove_orphan(root, catalog, name)
    catalog = root.upgrade_format_for(record)
    nodes.install(root, documents, also_sync=[_new_cursor(root, record), RUNTIME])
    root.add_to_catalog(catalog, record)


def adopt_task(root: BufferDirectory, source_path: str, name: str) -> None:
    """Move a task in from a closed buffer on the same mount, which is of no use afterwards."""
    catalog, source = root.catalog(), BufferDirectory(source_path, "r")
    if name in catalog.task_ids:
        raise ExistsError(EEXIST, f"{root.path} has a task {name!r} already")
    _require_room(catalog)
    try:
        record = replace(
            source.record(name, source.task_id(name)), buffer_uid=catalog.uid, id=catalog.next_task_id
        )
        source.replace(record.documents())
    finally:
        source.close()
    _remove_orphan(root, catalog, name)
    catalog = root.upgrade_format_for(record)
    # The id is used up first, so that what a death leaves is known for an orphan.
    root.replace({ZARR_JSON: replace(catalog, next_task_id=record.id + 1).encode()})
    root.directory.rename([os.path.join(source_path, escape(name))], [escape(name)])
    root.directory.sync([_new_cursor(root, record), RUNTIME, "."])
    root.add_to_catalog(catalog, record)


def _require_room(catalog: Catalog) -> None:
    if len(catalog.task_ids) >= MAX_TASKS:
        raise ArgumentError(f"a buffer holds up to {MAX_TASKS} tasks; drop some, or use another buffer")


def _new_cursor(root: BufferDirectory, record: TaskRecord) -> str:
    root.directory.remove([file := cursor_name(record.id)])
    create_cursor(root, record).home = root.locks.home()
    return file


def create_cursor(root: BufferDirectory, record: TaskRecord) -> core.Cursor:
    """That of a task which stands as its record says, and which nobody has open."""
    root.directory.allocate(file := cursor_name(record.id), core.CURSOR_BYTES)
    cursor = core.Cursor(root.locks.file, file, True)
    cursor.reset(record.start, record.stop, record.capacity or UNBOUNDED, record.largest_mass)
    cursor.committed = (record.start, record.stop)
    cursor.closed_stop = record.stop
    return cursor


def drop_task(root: BufferDirectory, name: str) -> None:
    """Works on a damaged task too, so it reads nothing of it."""
    task_id = root.task_id(name)
    catalog = root.catalog()
    rest = replace(catalog, task_ids={n: i for n, i in catalog.task_ids.items() if n != name})
    file = cursor_name(task_id)
    cursor = core.Cursor(root.locks.file, file if root.directory.has(file, core.CURSOR_BYTES) else None, True)
    with announce_change(cursor):
        root.replace({ZARR_JSON: rest.encode()}, urgent=True)
    journals = [
        name for name in root.directory.names(RUNTIME) if name.startswith(legacy_entries_prefix(task_id))
    ]
    root.directory.remove([file, *(f"{RUNTIME}/{name}" for name in journals)])
    nodes.discard(root, escape(name))


def remove_leftovers(root: BufferDirectory) -> None:
    """Free the space that a drop or a snapshot which was cut short has left taken."""
    staging.sweep(os.path.join(root.path, RUNTIME))
    root.remove_tree(nodes.STAGE)
    catalog = root.catalog()
    for directory in set(root.directory.names(".")) - {RUNTIME, ZARR_JSON, *map(escape, catalog.task_ids)}:
        if _is_orphan(root, catalog, directory):
            nodes.discard(root, directory)


def _remove_orphan(root: BufferDirectory, catalog: Catalog, name: str) -> None:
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
    nodes.discard(root, directory)


def _is_orphan(root: BufferDirectory, catalog: Catalog, directory: str) -> bool:
    """Whether the directory is a task of this buffer that was dropped, or whose creation was cut short."""
    try:
        buffer_uid, name, task_id, stop = decode_owner(root.read(f"{directory}/{ZARR_JSON}"), directory)
    except StorageError:
        return False
    return (
        buffer_uid == catalog.uid
        and name not in catalog.task_ids
        and record_name(name) == f"{directory}/{ZARR_JSON}"
        # One with a later id and steps is newer than the catalog, as happens in a copy.
        and (task_id < catalog.next_task_id or stop == 0)
    )
