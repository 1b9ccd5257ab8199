"""Changing what a task stores. The caller holds the metadata lock.

Appends are held off, new arrays are made whole and durable, and the replacement of the record switches
to them. What a death leaves before or after that belongs to no field, and the next change removes it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from mmreplay._engine.durability.commit import commit
from mmreplay._engine.live import chunks
from mmreplay._engine.live import zarr_nodes as nodes
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.query.boundaries import describe_moved_boundary
from mmreplay._fields.base import NewSteps, checksummed_values
from mmreplay._fields.registry import KINDS
from mmreplay._format.arrays import ArraySpec
from mmreplay._format.layout import Layout
from mmreplay._format.names import INDEX, ZARR_JSON, cursor_name, escape
from mmreplay._format.record import TaskRecord
from mmreplay._kernel import core
from mmreplay._schema.encoded import default_rows
from mmreplay._schema.fields import Field, checked_fields
from mmreplay._schema.flags import END_FLAGS
from mmreplay._schema.meaning import Meaning
from mmreplay._schema.roles import Roles, fields_under, require_roles_fit, with_usual_flags
from mmreplay._util.arrays import Array
from mmreplay._util.trees import Path, format_path, nest, resolve_path
from mmreplay.errors import ArgumentError, StorageError


def define_fields(
    root: BufferDirectory, log: TaskLog, fields: Mapping[Path, Field], meaning: Meaning | None = None
) -> None:
    """Give a task its fields. Does nothing if it has some. Only a copy gives the `meaning`, to keep it."""
    if log.layout is None:
        layout = replace(Layout.plan(log.name, fields, log.capacity, KINDS), alpha=log.alpha)
        with quiesce(root, log) as (old, record):
            meaning = meaning or with_usual_flags(fields, old.meaning)
            _switch(root, old, record.with_layout(layout).with_semantics(meaning))


def add_fields(
    root: BufferDirectory,
    log: TaskLog,
    fields: Mapping[Path, Field],
    rows_for: Callable[[int, int], Mapping[Path, Array]],
) -> None:
    """`rows_for(start, stop)` gives the new fields' values for the stored steps, if the caller has any."""
    for path in fields:
        for other in log.fields:
            if path[: len(other)] == other[: len(path)]:
                raise ArgumentError(
                    f"task {log.name!r} has {format_path(other)} already; drop it, or use another name"
                )
    if log.layout is None:
        rows_for(0, 0)
        define_fields(root, log, fields)
        return
    checksummed_values = checked_fields(nest({**log.fields, **fields}.items()))
    fields = {path: checksummed_values[path] for path in fields}
    with quiesce(root, log) as (old, record):
        layout = old.defined.with_fields(fields, log.capacity, KINDS)
        given = rows_for(record.start, record.stop)
        for path, field in fields.items():
            if record.start == record.stop:
                continue
            if path not in given and field.default is None:
                raise ArgumentError(f"{format_path(path)} needs a default, or values for the stored steps")
        meaning = old.meaning
        if record.start == record.stop or (meaning.taken and any(path[0] in END_FLAGS for path in fields)):
            meaning = with_usual_flags(layout.fields, meaning)

        def require_same_episodes(new: TaskLog) -> None:
            # A default is a placeholder, which says nothing about jumps.
            if reason := describe_moved_boundary(new, old.roles, new.roles, checks_jumps=bool(given)):
                raise ArgumentError(
                    f"{format_path(next(iter(fields)))} cannot move the ends of episodes that are stored "
                    f"already: {reason}. Add it with a default of zero; or add it under another name, and "
                    "give that the role with `mmreplay repair --role`"
                )

        _switch(root, old, record.with_layout(layout).with_semantics(meaning), given, require_same_episodes)


def drop_fields(root: BufferDirectory, log: TaskLog, prefix: Path) -> None:
    paths = log.paths_under(prefix)
    if len(paths) == len(log.fields):
        raise ArgumentError(
            f"{format_path(prefix)} is all that task {log.name!r} stores; drop the task instead"
        )
    with quiesce(root, log) as (old, record):
        layout = old.defined.without_fields(paths)
        meaning = old.meaning.without(
            lambda own: not fields_under(layout.fields, resolve_path(layout.fields, own))
        )
        _switch(root, old, replace(record, meaning=meaning).with_layout(layout))


def prioritize(root: BufferDirectory, log: TaskLog, alpha: float) -> None:
    """Does nothing if the task has priorities."""
    if log.alpha is None:
        with quiesce(root, log) as (old, record):
            layout = record.layout and replace(record.layout, alpha=alpha)
            _switch(root, old, replace(record, layout=layout, alpha=alpha))


def enable_identities(root: BufferDirectory, log: TaskLog) -> None:
    """Prepare a task that has its fields for copied steps. Does nothing if it is prepared."""
    if not log.defined.has_identities:
        with quiesce(root, log) as (old, record):
            _switch(root, old, record.with_layout(replace(old.defined, has_identities=True)))


def checksum_mutable_values(root: BufferDirectory, log: TaskLog) -> None:
    """Give a task from release 1 or 2 the checksums of its mutable values. Does nothing if it has them."""
    if log.values.mutable and log.defined.mutable_checksums is None:
        with quiesce(root, log) as (old, record):
            _switch(root, old, record.with_layout(old.defined.with_new_mutable_checksums()))


def prepare_updates(root: BufferDirectory, log: TaskLog) -> None:
    """Take the next step towards letting this process update the task."""
    if log.values.mutable and log.defined.mutable_checksums:
        log.values.mutable.prepare()
    else:
        checksum_mutable_values(root, log)


def set_meaning(root: BufferDirectory, log: TaskLog, wished: Meaning, only_checks: bool = False) -> None:
    """Add to what the task was told. It refuses to contradict that, or to move the stored episodes' ends."""
    with quiesce(root, log) as (old, record):
        meaning = old.meaning.updated(wished)
        if old.fields:
            require_roles_fit(old.fields, meaning, wished.given)
        if record.start == record.stop:
            meaning = with_usual_flags(old.fields, meaning)
        # A role that names no fit field was a mistake, which can be put right.
        unmet = [role for role, path in old.meaning.given.items() if path and role not in old.roles.names]
        reason = "; ".join(old.meaning.contradictions(wished, unmet if old.fields else ()))
        reason = reason or describe_moved_boundary(old, old.roles, Roles(old.fields, meaning)) or ""
        if reason:
            raise ArgumentError(
                f"task {log.name!r} exists and differs: {reason}. Leave the argument out to resume it, or "
                "use another name. This command makes a copy in which it applies to the stored steps: "
                + wished.repair_command(old.buffer_path, log.name)
            )
        if not only_checks:
            _switch(root, old, record.with_semantics(meaning))


def trim_unpublished(root: BufferDirectory, log: TaskLog) -> None:
    """Free the space that failed or killed appends have taken past `stop`."""
    with quiesce(root, log, committed=False) as (held, _):
        chunks.remove_unpublished(root.directory, held)


@contextmanager
def announce_change(cursor: core.Cursor) -> Iterator[None]:
    """Hold off the appends of all processes, and have every handle look at the task anew afterwards."""
    cursor.begin_change()
    try:
        yield
    finally:
        cursor.end_change()


@contextmanager
def quiesce(
    root: BufferDirectory, log: TaskLog, committed: bool = True
) -> Iterator[tuple[TaskLog, TaskRecord]]:
    """The task with no append running."""
    with announce_change(log.cursor):
        # On a cursor of its own, to which this change is no news.
        cursor = core.Cursor(root.locks.file, cursor_name(log.id), True)
        held = TaskLog(root.record(log.name, log.id), cursor, writable=False)
        if committed:
            commit(root, [held])
        try:
            yield held, root.record(log.name, log.id)
        finally:
            held.release()


def _switch(
    root: BufferDirectory,
    old: TaskLog,
    record: TaskRecord,
    given: Mapping[Path, Array] | None = None,
    check: Callable[[TaskLog], None] | None = None,
) -> None:
    """Make the arrays that `record` has and `old` lacks, commit it, and remove the arrays that it drops.

    `check` sees the new arrays before the commit, and may refuse them.
    """
    if record.layout and old.layout and record.start < record.stop:
        changed = set(record.layout.stored_fields) ^ set(old.layout.stored_fields)
        if any(stored.factor for stored in changed):
            record = replace(record, layout=record.layout.with_new_amends())
    record.encode_new()  # Refuses one that is too large.
    if old.values.mutable and record.layout and record.layout.mutable_arrays != old.defined.mutable_arrays:
        old.values.mutable.await_updaters()
    directory, new = escape(record.name), TaskLog(record, old.cursor, writable=False)
    existing = nodes.node_documents(old.layout)
    try:
        nodes.prune(root, directory, old.layout)
        documents = nodes.node_documents(record.layout, record.stop)
        index = (
            {name: documents.pop(name)} if (name := f"{directory}/{INDEX}/{ZARR_JSON}") in documents else {}
        )
        documents = nodes.missing_nodes(root, index) | documents
        nodes.install(root, {name: document for name, document in documents.items() if name not in existing})
        if record.stop:
            _fill(root, old, new, given or {})
        if check is not None:
            check(new)
        root.upgrade_format_for(record)
        root.replace(record.documents(), urgent=len(new.fields) < len(old.fields))
    finally:
        with suppress(StorageError):
            nodes.prune(root, directory, root.record(record.name, record.id).layout)


def _fill(root: BufferDirectory, old: TaskLog, new: TaskLog, given: Mapping[Path, Array]) -> None:
    """Write the new arrays. The checksums stay as they are: the amends make up for the change."""
    start, stop = new.bounds()
    layout = new.defined
    arrays = [array for array in new.arrays if array.directory not in old.columns.by_directory]
    added = {path: field for path, field in new.fields.items() if path not in old.fields}
    dropped = {path: field for path, field in old.fields.items() if path not in new.fields}
    memory: dict[str, Any] = {}
    for array in arrays:
        chunks.create_blank_chunks(root.directory, new, array)
    touched = added | dropped
    if layout.mutable_checksums in arrays:
        touched |= {path: old.fields[path] for path in old.mutable_paths}
    for first, last in old.blocks(start, stop, sum(f.row_bytes for f in touched.values()) + 24):
        values = {
            path: given[path][first - start : last - start]
            if path in given
            else default_rows(field, last - first)
            for path, field in added.items()
        }
        encodings = new.values.encode(
            added, NewSteps(values, np.zeros(last - first, np.int64), first), memory
        )
        digests = old.amends(first, last)
        old.values.add_digests(
            digests, {p: old.values.read_as_stored(p, first, last) for p in dropped}, dropped
        )
        new.values.add_digests(digests, checksummed_values(values, encodings.values()), added, -1)
        rows: dict[ArraySpec, Array] = {}
        for name, encoded in encodings.items():
            if encoded.pack is not None:
                encoded.pack.write_at(first, True)
            memory[name] = encoded.remember()
            rows |= {layout.stored[path].array: own for path, own in encoded.rows.items()}
        for index, content in (
            (layout.amends, digests),
            (layout.identities, np.zeros((last - first, 2), np.int64)),
            (layout.priorities, np.ones(last - first, np.float32)),
        ):
            if index is not None and index in arrays:
                rows[index] = content
        if layout.mutable_checksums is not None and layout.mutable_checksums in arrays:
            rows[layout.mutable_checksums] = _mutable_checksums(old, new, values, first, last)
        for array, content in rows.items():
            new.columns[array].write(first, content, create=True)
    files = [
        f"{array.directory}/{name}" for array in arrays for name in root.directory.names(array.directory)
    ]
    root.directory.sync([*files, *(array.directory for array in arrays)])


def _mutable_checksums(
    old: TaskLog, new: TaskLog, added: Mapping[Path, Array], first: int, last: int
) -> Array:
    """A step whose values did not match their checksum does not match the new one either.

    That is unless none of those values is kept.
    """
    assert new.values.mutable is not None
    if old.values.mutable is None or set(old.mutable_paths).isdisjoint(new.mutable_paths):
        return new.values.mutable.checksums(added, first, last)
    kept, differences = old.values.mutable.read_checked(first, last)
    return new.values.mutable.checksums({**kept, **added}, first, last) + differences
