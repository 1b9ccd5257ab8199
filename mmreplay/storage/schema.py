"""Changing what a task stores. The caller holds the metadata lock.

Appends are held off, new arrays are made whole and durable, and the replacement of the record switches
to them. What a death leaves before or after that belongs to no field, and the next change removes it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np

from mmreplay._kernel import core
from mmreplay.arguments import Array, Path, label
from mmreplay.errors import ArgumentError, StorageError
from mmreplay.fields import END_FLAGS, Field
from mmreplay.storage import nodes
from mmreplay.storage.commit import commit
from mmreplay.storage.layout import ArraySpec, Layout
from mmreplay.storage.log import Log
from mmreplay.storage.names import cursor_name, escape
from mmreplay.storage.record import Record
from mmreplay.storage.root import Root

_Filler = Callable[[ArraySpec, int, int], Array]
"""Gives rows `start` to `stop` of a new array."""


def define_fields(root: Root, log: Log, fields: Mapping[Path, Field]) -> None:
    """Give a task its fields. Does nothing if it has some."""
    if log.layout is None:
        layout = replace(Layout.plan(log.name, fields, log.capacity), alpha=log.alpha)
        with _still(root, log) as (old, record):
            _switch(root, old, replace(record, layout=layout), _defaults)


def add_fields(
    root: Root, log: Log, fields: Mapping[Path, Field], rows_for: Callable[[int], Mapping[Path, Array]]
) -> None:
    """`rows_for(count)` gives the new fields' values for the stored steps, where the caller has some."""
    for path in fields:
        for other in log.fields:
            if path[: len(other)] == other[: len(path)]:
                raise ArgumentError(
                    f"task {log.name!r} has {label(other)} already; drop it, or use another name"
                )
    if log.layout is None:
        rows_for(0)
        define_fields(root, log, fields)
        return
    with _still(root, log) as (old, record):
        layout = old.defined.with_fields(fields, log.capacity)
        given = rows_for(record.stop - record.start)
        for path, field in fields.items():
            if record.start == record.stop:
                continue
            if path not in given and field.default is None:
                raise ArgumentError(f"{label(path)} needs a default, or values for the stored steps")
            if len(path) == 1 and path[0] in END_FLAGS and np.any(given.get(path, field.default)):
                raise ArgumentError(
                    f"{path[0]} cannot end episodes that are stored already; add it with zeros"
                )
        paths = {layout.field_arrays[path].directory: path for path in fields}

        def fill(array: ArraySpec, start: int, stop: int) -> Array:
            values = given.get(paths[array.directory])
            if values is None:
                return _defaults(array, start, stop)
            return values[start - record.start : stop - record.start]

        _switch(root, old, replace(record, layout=layout), fill)


def drop_fields(root: Root, log: Log, prefix: Path) -> None:
    paths = log.paths_under(prefix)
    if len(paths) == len(log.fields):
        raise ArgumentError(f"{label(prefix)} is all that task {log.name!r} stores; drop the task instead")
    with _still(root, log) as (old, record):
        _switch(root, old, replace(record, layout=old.defined.without_fields(paths)), _defaults)


def prioritize(root: Root, log: Log, alpha: float) -> None:
    """Does nothing if the task has priorities."""
    if log.alpha is None:
        with _still(root, log) as (old, record):
            layout = record.layout and replace(record.layout, alpha=alpha)
            new = replace(record, layout=layout, alpha=alpha)
            _switch(root, old, new, lambda _, start, stop: np.ones(stop - start, np.float32))


def trim(root: Root, log: Log) -> None:
    """Free the space that failed or killed appends have taken past `stop`."""
    with _still(root, log, committed=False) as (still, _):
        still.remove_unpublished(root.directory)


@contextmanager
def changing(cursor: core.Cursor) -> Iterator[None]:
    """Hold off the appends of all processes, and have every handle look at the task anew afterwards."""
    cursor.begin_change()
    try:
        yield
    finally:
        cursor.end_change()


@contextmanager
def _still(root: Root, log: Log, committed: bool = True) -> Iterator[tuple[Log, Record]]:
    """The task with no append running."""
    with changing(log.cursor):
        # On a cursor of its own, to which this change is no news.
        cursor = core.Cursor(root.locks.file, cursor_name(log.id), True)
        still = Log(root.record(log.name, log.id), cursor, writable=False)
        if committed:
            commit(root, [still])
        try:
            yield still, root.record(log.name, log.id)
        finally:
            still.release()


def _defaults(array: ArraySpec, start: int, stop: int) -> Array:
    return np.full((stop - start, *array.field.shape), array.field.default, array.field.dtype)


def _switch(root: Root, old: Log, record: Record, fill: _Filler) -> None:
    """Make the arrays that `record` has and `old` lacks, commit it, and remove the arrays that it drops."""
    before = {array.directory: array for array in old.arrays}
    after = {array.directory: array for array in (record.layout.arrays if record.layout else ())}
    dropped = [array for directory, array in before.items() if array.factor and directory not in after]
    added = [array for directory, array in after.items() if directory not in before]
    if record.layout and record.start < record.stop and any(array.factor for array in (*dropped, *added)):
        record = replace(record, layout=record.layout.with_new_amends())
    content = record.encode_new()
    directory, new = escape(record.name), Log(record, old.cursor, writable=False)
    existing = nodes.documents_of(old.layout)
    try:
        nodes.prune(root, directory, old.layout)
        documents = nodes.documents_of(record.layout, record.stop)
        nodes.install(root, {name: document for name, document in documents.items() if name not in existing})
        _fill(root, old, new, dropped, added, fill)
        root.replace({record.document_name: content}, urgent=bool(dropped))
    finally:
        with suppress(StorageError):
            nodes.prune(root, directory, root.record(record.name, record.id).layout)


def _fill(
    root: Root, old: Log, new: Log, dropped: list[ArraySpec], added: list[ArraySpec], fill: _Filler
) -> None:
    """Write the new arrays. The checksums stay as they are: the amends make up for the change."""
    start, stop = new.cursor.window()
    amends = (
        new.layout.amends if new.layout and old.layout and new.layout.amends != old.layout.amends else None
    )
    written = [*added, amends] if amends else added
    for first, last in new.blocks(start, stop, sum(a.field.row_bytes for a in (*written, *dropped)) or 1):
        digests = old.amends(first, last)
        for array in dropped:
            core.add_digests(digests, old.column(array).read(first, last), array.factor)
        for array in added:
            rows = fill(array, first, last)
            new.column(array).write(first, rows, create=True)
            core.add_digests(digests, rows, -array.factor % 2**32)
        if amends:
            new.column(amends).write(first, digests, create=True)
    for array in written if start == stop else ():
        new.create_last_chunk(array)
    files = [
        f"{array.directory}/{name}" for array in written for name in root.directory.names(array.directory)
    ]
    root.directory.sync([*files, *(array.directory for array in written)] if stop else [])
