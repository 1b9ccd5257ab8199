"""Creating and dropping tasks. The caller holds the metadata lock.

Each change takes effect with the replacement of one document. What a death leaves before or after that
belongs to no task, and the next change that needs its place removes it.
"""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mmreplay._kernel import core
from mmreplay.arguments import Path
from mmreplay.errors import ArgumentError, FormatError, StorageError
from mmreplay.fields import Field
from mmreplay.storage import nodes, staging
from mmreplay.storage.catalog import MAX_TASKS, Catalog
from mmreplay.storage.layout import Layout
from mmreplay.storage.names import METADATA, RUNTIME, cursor_name, escape
from mmreplay.storage.record import UNBOUNDED, Record, record_name
from mmreplay.storage.root import Root
from mmreplay.storage.schema import changing


def create_task(
    root: Root, name: str, capacity: int | None, fields: Mapping[Path, Field] | None, attrs: dict[str, Any]
) -> None:
    """Does nothing if the task exists."""
    catalog = root.catalog()
    if name in catalog.task_ids:
        return
    if len(catalog.task_ids) >= MAX_TASKS:
        raise ArgumentError(f"a buffer holds up to {MAX_TASKS} tasks; drop some, or use another buffer")
    layout = None if fields is None else Layout.plan(name, fields, capacity)
    record = Record(catalog.uid, name, catalog.next_task_id, capacity, attrs, layout)
    documents = {record.document_name: record.encode_new(), **nodes.documents_of(layout)}
    _remove_orphan(root, catalog, name)

    file = cursor_name(record.id)
    root.directory.remove([file])
    root.directory.allocate(file, core.CURSOR_BYTES)
    cursor = core.Cursor(root.locks.file, file, True)
    cursor.reset(0, 0, capacity or UNBOUNDED)
    cursor.home = root.locks.home()
    nodes.install(root, documents, also_sync=[file, RUNTIME])

    catalog = replace(catalog, task_ids={**catalog.task_ids, name: record.id}, next_task_id=record.id + 1)
    root.replace({METADATA: catalog.encode()})


def drop_task(root: Root, name: str) -> None:
    """Works on a damaged task too, so it reads nothing of it."""
    task_id = root.task_id(name)
    catalog = root.catalog()
    rest = replace(catalog, task_ids={n: i for n, i in catalog.task_ids.items() if n != name})
    file = cursor_name(task_id)
    cursor = core.Cursor(root.locks.file, file if root.directory.has(file, core.CURSOR_BYTES) else None, True)
    with changing(cursor):
        root.replace({METADATA: rest.encode()}, urgent=True)
    root.directory.remove([file])
    nodes.discard(root, escape(name))


def clear_up(root: Root) -> None:
    """Free the space that a drop or a snapshot which was cut short has left taken."""
    staging.sweep(os.path.join(root.path, RUNTIME))
    root.remove_tree(nodes.STAGE)
    catalog = root.catalog()
    for directory in set(root.directory.names(".")) - {RUNTIME, METADATA, *map(escape, catalog.task_ids)}:
        if _is_orphan(root, catalog, directory):
            nodes.discard(root, directory)


def _remove_orphan(root: Root, catalog: Catalog, name: str) -> None:
    directory = escape(name)
    try:
        os.lstat(directory, dir_fd=root.directory.fd)
    except FileNotFoundError:
        return
    if not _is_orphan(root, catalog, directory):
        raise FormatError(
            f"{os.path.join(root.path, directory)} is in the way of task {name!r}, and is not this "
            "buffer's to delete; move it away, or choose another name"
        )
    nodes.discard(root, directory)


def _is_orphan(root: Root, catalog: Catalog, directory: str) -> bool:
    """Whether the directory is a task of this buffer that was dropped, or whose creation was cut short."""
    try:
        record = Record.decode(root.read(f"{directory}/{METADATA}"), directory)
    except StorageError:
        return False
    return (
        record.buffer_uid == catalog.uid
        and record_name(record.name) == f"{directory}/{METADATA}"
        and record.name not in catalog.task_ids
        # One with a later id and steps is newer than the catalog, as happens in a copy.
        and (record.id < catalog.next_task_id or record.stop == 0)
    )
