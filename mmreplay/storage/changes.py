"""Creating, defining and dropping tasks. The caller holds the metadata lock.

Each change takes effect with the replacement of one document. What a death leaves before or after that
belongs to no task or field, and the next change that needs its place removes it.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from mmreplay._kernel import core
from mmreplay.arguments import Path
from mmreplay.errors import ArgumentError, DamagedError, FormatError, StorageError
from mmreplay.fields import Field
from mmreplay.storage.catalog import MAX_TASKS, Catalog
from mmreplay.storage.documents import MAX_DOCUMENT_BYTES, group_document
from mmreplay.storage.layout import ArraySpec, Layout
from mmreplay.storage.log import Log
from mmreplay.storage.names import METADATA, RUNTIME, cursor_name, escape
from mmreplay.storage.record import UNBOUNDED, Record, record_name
from mmreplay.storage.root import Root

_STAGE = f"{RUNTIME}/stage"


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
    documents = {record.document_name: _sized(record), **(_documents(layout) if layout else {})}
    _remove_orphan(root, catalog, name)

    file = cursor_name(record.id)
    root.directory.remove([file])
    root.directory.allocate(file, core.CURSOR_BYTES)
    cursor = core.Cursor(root.locks.file, file, True)
    cursor.reset(0, 0, capacity or UNBOUNDED)
    cursor.home = root.locks.home()
    _install(root, "", documents, also_sync=[file, RUNTIME])

    catalog = Catalog(catalog.uid, {**catalog.task_ids, name: record.id}, record.id + 1)
    root.replace({METADATA: catalog.encode()})


def define_fields(root: Root, log: Log, fields: Mapping[Path, Field]) -> None:
    """Give a task its fields. Does nothing if it has some."""
    record = root.record(log.name, log.id)
    if record.layout is not None:
        return
    layout = Layout.plan(log.name, fields, log.capacity)
    content = _sized(replace(record, layout=layout))
    for leftover in set(root.directory.names(layout.directory)) - {METADATA}:
        _discard(root, f"{layout.directory}/{leftover}")
    _install(root, layout.directory, _documents(layout))
    with _changing(log.cursor):
        root.replace({record.document_name: content})


def drop_task(root: Root, name: str) -> None:
    """Works on a damaged task too, so it reads nothing of it."""
    task_id = root.task_id(name)
    catalog = root.catalog()
    rest = replace(catalog, task_ids={n: i for n, i in catalog.task_ids.items() if n != name})
    file = cursor_name(task_id)
    cursor = core.Cursor(root.locks.file, file if root.directory.has(file, core.CURSOR_BYTES) else None, True)
    with _changing(cursor):
        root.replace({METADATA: rest.encode()}, urgent=True)
    root.directory.remove([file])
    _discard(root, escape(name))


def clear_up(root: Root) -> None:
    """Free the space that a drop which was cut short has left taken."""
    root.remove_tree(_STAGE)
    catalog = root.catalog()
    for directory in set(root.directory.names(".")) - {RUNTIME, METADATA, *map(escape, catalog.task_ids)}:
        if _is_orphan(root, catalog, directory):
            _discard(root, directory)


@contextmanager
def _changing(cursor: core.Cursor) -> Iterator[None]:
    cursor.begin_change()
    try:
        yield
    finally:
        cursor.end_change()


def _sized(record: Record) -> bytes:
    content = record.encode()
    if len(content) > MAX_DOCUMENT_BYTES // 4:
        raise ArgumentError(
            f"the description of task {record.name!r} takes {len(content)} bytes, over the limit of "
            f"{MAX_DOCUMENT_BYTES // 4}; use scalar defaults"
        )
    return content


def _documents(layout: Layout, arrays: tuple[ArraySpec, ...] | None = None) -> dict[str, bytes]:
    groups = {f"{group}/{METADATA}": group_document() for group in layout.groups}
    return groups | {array.document_name: array.document(0) for array in arrays or layout.arrays}


def _install(
    root: Root, parent: str, documents: dict[str, bytes], also_sync: list[str] | None = None
) -> None:
    """Build new Zarr nodes aside and move them into `parent`, so that no reader meets half of one."""
    staged = {
        f"{_STAGE}/{os.path.relpath(name, parent or '.')}": content for name, content in documents.items()
    }
    directories = sorted(os.path.dirname(name) for name in staged)
    root.remove_tree(_STAGE)
    try:
        root.make_directory(_STAGE)
        for directory in directories:
            # Not make_directory: two names that a file system takes for one must not share a directory.
            with root.system_calls():
                os.mkdir(directory, dir_fd=root.directory.fd)
        root.directory.write(list(staged), list(staged.values()))
        root.directory.sync([*staged, *directories, *(also_sync or [])])
        tops = root.directory.names(_STAGE)
        root.directory.rename(
            [f"{_STAGE}/{top}" for top in tops], [os.path.join(parent, top) for top in tops]
        )
        root.directory.sync([parent or "."])
    finally:
        with suppress(StorageError):
            root.remove_tree(_STAGE)


def _discard(root: Root, directory: str) -> None:
    """Move a directory out of sight in one step, then delete it."""
    root.remove_tree(_STAGE)
    with suppress(DamagedError):
        root.directory.rename([directory], [_STAGE])
    root.remove_tree(_STAGE)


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
    _discard(root, directory)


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
