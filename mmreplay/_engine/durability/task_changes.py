"""Changing what a task stores. The caller holds the metadata lock.

To change a task's fields, index arrays or roles, appends are held off, the new arrays are made whole and
durable, and then the replacement of the record switches to them. What a crash leaves before or after that
belongs to no field, and the next change removes it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from mmreplay._engine.durability import chunk_edits
from mmreplay._engine.durability.commit import commit
from mmreplay._engine.live import task_files
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog, announce_change
from mmreplay._engine.query.boundaries import describe_moved_boundary
from mmreplay._fields.base import NewSteps, checksummed_values
from mmreplay._fields.registry import KINDS
from mmreplay._format.arrays import ArraySpec
from mmreplay._format.layout import Layout
from mmreplay._format.names import INDEX, ZARR_JSON, cursor_name, escape
from mmreplay._format.record import TaskRecord
from mmreplay._kernel import core
from mmreplay._schema.fields import Field, checked_fields
from mmreplay._schema.flags import END_FLAGS
from mmreplay._schema.roles import Roles, fields_under, require_roles_fit, with_usual_flags
from mmreplay._schema.semantics import TaskSemantics
from mmreplay._util import system
from mmreplay._util.arrays import Array
from mmreplay._util.trees import Path, format_path, nest, resolve_path
from mmreplay.errors import ArgumentError, StorageError

_NEW_INDEX_BYTES = 24  # What a step's rows of `amends`, `identities` and `priorities` take together.


def define_fields(
    root: BufferDirectory, log: TaskLog, fields: Mapping[Path, Field], semantics: TaskSemantics | None = None
) -> None:
    """Give a task its first fields. Do nothing if it has some.

    A copy passes its source's `semantics`. Otherwise the task takes the flags that have their usual names.
    """
    if log.layout is None:
        layout = replace(Layout.plan(log.name, fields, log.most_steps, KINDS), alpha=log.alpha)
        with quiesce(root, log) as (old, record):
            semantics = semantics or with_usual_flags(fields, old.semantics)
            _switch_record(root, old, record.with_layout(layout).with_semantics(semantics))


def add_fields(
    root: BufferDirectory,
    log: TaskLog,
    fields: Mapping[Path, Field],
    rows_for: Callable[[int, int], Mapping[Path, Array]],
) -> None:
    """Add fields to a task, and fill them for its stored steps.

    `rows_for(start, stop)` returns the values that the user gave for those steps. A field without such values
    is filled with its default.
    """
    for path, other in product(fields, log.fields):
        if path[: len(other)] == other[: len(path)]:  # The paths are equal, or one lies inside the other.
            raise ArgumentError(
                f"task {log.name!r} has {format_path(other)} already; drop it, or use another name"
            )
    if log.layout is None:
        rows_for(0, 0)  # It refuses values, since there is no step for them.
        define_fields(root, log, fields)
        return
    all_fields = checked_fields(nest({**log.fields, **fields}.items()))
    fields = {path: all_fields[path] for path in fields}
    with quiesce(root, log) as (old, record):
        layout = old.known_layout.with_fields(fields, log.most_steps, KINDS)
        given = rows_for(record.start, record.stop)
        has_steps = record.start < record.stop
        for path, field in fields.items():
            if has_steps and path not in given and field.default is None:
                raise ArgumentError(f"{format_path(path)} needs a default, or values for the stored steps")
        semantics = old.semantics
        # `taken` has the end flags that the task chose by their usual names. With steps stored, they are
        # chosen anew only if there are some, and a new field has a flag's own name.
        if not has_steps or (semantics.taken and any(path[0] in END_FLAGS for path in fields)):
            semantics = with_usual_flags(layout.fields, semantics)

        def require_same_episodes(new: TaskLog) -> None:
            # Jumps are checked only in values that were given. A default is just a placeholder.
            if reason := describe_moved_boundary(new, old.roles, new.roles, checks_jumps=bool(given)):
                raise ArgumentError(
                    f"{format_path(next(iter(fields)))} cannot move the ends of episodes that are stored "
                    f"already: {reason}. Add it with a default of zero; or add it under another name, and "
                    "give that the role with `mmreplay repair --role`"
                )

        record = record.with_layout(layout).with_semantics(semantics)
        _switch_record(root, old, record, given, require_same_episodes)


def drop_fields(root: BufferDirectory, log: TaskLog, prefix: Path) -> None:
    """Drop a field, or all fields of a group, together with the roles that they had."""
    paths = log.paths_under(prefix)
    if len(paths) == len(log.fields):
        raise ArgumentError(
            f"{format_path(prefix)} is all that task {log.name!r} stores; drop the task instead"
        )
    with quiesce(root, log) as (old, record):
        layout = old.known_layout.without_fields(paths)
        kept = layout.fields
        semantics = old.semantics.without(lambda path: not fields_under(kept, resolve_path(kept, path)))
        _switch_record(root, old, replace(record, semantics=semantics).with_layout(layout))


def prioritize(root: BufferDirectory, log: TaskLog, alpha: float) -> None:
    """Give the task priorities with that exponent. Do nothing if it has some."""
    if log.alpha is None:
        with quiesce(root, log) as (old, record):
            layout = record.layout and replace(record.layout, alpha=alpha)
            _switch_record(root, old, replace(record, layout=layout, alpha=alpha))


def enable_identities(root: BufferDirectory, log: TaskLog) -> None:
    """Add the array `identities`, which copied steps need, unless it exists. The task must have fields."""
    if not log.known_layout.has_identities:
        with quiesce(root, log) as (old, record):
            _switch_record(root, old, record.with_layout(replace(old.known_layout, has_identities=True)))


def enable_amends(root: BufferDirectory, log: TaskLog) -> None:
    """Add the array `amends`, which a rewrite needs, to a task that has fields and lacks it."""
    with quiesce(root, log) as (old, record):
        _switch_record(root, old, record.with_layout(old.known_layout.with_new_amends()))


def prepare_updates(root: BufferDirectory, log: TaskLog) -> None:
    """Take the next step towards letting this process update the task. The caller then tries again.

    A task from release 1 or 2 first gets checksums for its mutable values. Then the update journal is opened.
    """
    if not log.values.mutable:
        return
    if log.known_layout.mutable_checksums:
        log.values.mutable.prepare()
    else:
        with quiesce(root, log) as (old, record):
            _switch_record(root, old, record.with_layout(old.known_layout.with_new_mutable_checksums()))


def set_semantics(
    root: BufferDirectory, log: TaskLog, requested: TaskSemantics, only_checks: bool = False
) -> None:
    """Add roles, `ends` or `jumps` to those that the task has. With `only_checks`, store nothing.

    Raise `ArgumentError` if they contradict the task's own, or would move the ends of the stored episodes.
    """
    with quiesce(root, log) as (old, record):
        semantics = old.semantics.updated(requested)
        unmet = []
        if old.fields:
            require_roles_fit(old.fields, semantics, requested.given)
            # A stored role that names no fitting field was a mistake, so the request may contradict it.
            given = old.semantics.given
            unmet = [role for role, path in given.items() if path and role not in old.roles.names]
        if record.start == record.stop:
            semantics = with_usual_flags(old.fields, semantics)
        contradictions = "; ".join(old.semantics.contradictions(requested, unmet))
        reason = contradictions or describe_moved_boundary(old, old.roles, Roles(old.fields, semantics))
        if reason:
            raise ArgumentError(
                f"task {log.name!r} exists and differs: {reason}. Leave the argument out to resume it, or "
                "use another name. This command makes a copy in which it applies to the stored steps: "
                + requested.repair_command(old.buffer_path, log.name)
            )
        if not only_checks:
            _switch_record(root, old, record.with_semantics(semantics))


def trim_unpublished(root: BufferDirectory, log: TaskLog) -> None:
    """Free the space that failed or killed appends have taken past `stop`."""
    with quiesce(root, log, commits=False) as (held, _):
        task_files.remove_unpublished(root.directory, held)


# How a task is changed


@contextmanager
def quiesce(
    root: BufferDirectory, log: TaskLog, commits: bool = True, awaits_updaters: bool = False
) -> Iterator[tuple[TaskLog, TaskRecord]]:
    """Hold off all appends and commit the task. Yield a log that can be read meanwhile, and the record.

    Without `commits`, appends are held off but nothing is committed. With `awaits_updaters`, an update
    that is running ends first; if it does not, this raises `StalledProcess`.
    """
    with announce_change(log.cursor):
        # `log` is stale from here on, since the revision is odd. A cursor that is opened now is not stale.
        cursor = core.Cursor(root.locks.file, cursor_name(log.id), writable=True)
        cursor.closed_stop = -1  # A copy that is taken from now on may have files from both sides.
        held = TaskLog(root.record(log.name, log.id), cursor, writable=False)
        if awaits_updaters and held.values.mutable:
            held.values.mutable.await_updaters()
        if commits:
            commit(root, [held])
        try:
            yield held, root.record(log.name, log.id)
        finally:
            held.release()


def _switch_record(
    root: BufferDirectory,
    old: TaskLog,
    record: TaskRecord,
    given: Mapping[Path, Array] | None = None,
    check: Callable[[TaskLog], None] | None = None,
) -> None:
    """Make the arrays that `record` has and `old` lacks, store the record, and remove those that it drops.

    `given` has values of the new fields for the stored steps. `check` sees the new arrays before the record
    is stored, and may raise an error to refuse them.
    """
    if record.layout and old.layout and record.start < record.stop:
        changed = set(record.layout.stored_fields) ^ set(old.layout.stored_fields)
        # A field's factor is its weight in a step's digest, and is 0 if it is mutable. The stored checksums
        # cannot change, so a new array of *amends* must make up for the change in each digest.
        if any(stored.factor for stored in changed):
            record = replace(record, layout=record.layout.with_new_amends())
    record.encode_new()  # This refuses a record that is too large.
    if old.values.mutable and record.mutable_arrays != old.known_layout.mutable_arrays:
        old.values.mutable.await_updaters()
    directory = escape(record.name)
    new = TaskLog(record, old.cursor, writable=False)
    try:
        task_files.prune(root, directory, old.layout)
        _create_nodes(root, old.layout, record)
        if record.stop:
            _fill_new_arrays(root, old, new, given or {})
        if check is not None:
            check(new)
        root.upgrade_format_for(record)
        # Dropping fields frees space, so it may spend the reserved space on a full disk.
        root.replace(record.documents(), urgent=len(new.fields) < len(old.fields))
    finally:
        # Keep what the stored record names: the new arrays after a success, and the old ones after a failure.
        with suppress(StorageError):
            task_files.prune(root, directory, root.record(record.name, record.id).layout)


def _create_nodes(root: BufferDirectory, old_layout: Layout | None, record: TaskRecord) -> None:
    """Create the empty arrays and groups that the record has and the old layout lacks."""
    existing = set(task_files.node_documents(old_layout))
    index = f"{escape(record.name)}/{INDEX}"
    if system.exists_in(root.directory, index):  # It may hold metadata before the task has any field.
        existing.add(f"{index}/{ZARR_JSON}")
    documents = task_files.node_documents(record.layout, record.stop)
    task_files.install(root, {name: document for name, document in documents.items() if name not in existing})


def _fill_new_arrays(root: BufferDirectory, old: TaskLog, new: TaskLog, given: Mapping[Path, Array]) -> None:
    """Write the stored steps' rows of the arrays that `old` lacks, and sync them.

    The steps' checksums stay as they are. The amends make up for the fields that are added or dropped.
    """
    start, stop = new.bounds()
    layout = new.known_layout
    arrays = [array for array in new.arrays if array.directory not in old.columns.by_directory]
    added = {path: field for path, field in new.fields.items() if path not in old.fields}
    dropped = {path: field for path, field in old.fields.items() if path not in new.fields}
    for array in arrays:
        task_files.create_blank_chunks(root.directory, new, array)
    if arrays == [layout.amends] and not (added or dropped or old.known_layout.amends):
        for chunk in arrays[0].chunks(start, stop):  # All its rows are zeros, so its chunks can be holes.
            new.columns.write_blank(arrays[0], chunk * arrays[0].chunk_rows)
        stop = start

    in_memory = added | dropped
    if layout.mutable_checksums in arrays:
        in_memory |= {path: old.fields[path] for path in old.mutable_paths}
    step_bytes = sum(field.row_bytes for field in in_memory.values()) + _NEW_INDEX_BYTES
    memory: dict[str, Any] = {}  # What the encoders keep from one block to the next, such as recent frames.
    for first, last in old.blocks(start, stop, step_bytes):
        count = last - first
        values = {path: array[first - start : last - start] for path, array in given.items()}
        for path in added.keys() - given.keys():
            values[path] = added[path].form.default_rows(added[path].default, count)
        encodings = new.values.encode(added, NewSteps(values, np.zeros(count, np.int64), first), memory)
        amends = old.amends(first, last)
        dropped_values = {path: old.values.read_as_stored(path, first, last) for path in dropped}
        old.values.add_digests(amends, dropped_values, dropped)
        new.values.add_digests(amends, checksummed_values(values, encodings.values()), added, sign=-1)
        rows: dict[ArraySpec, Array] = {}
        for name, encoded in encodings.items():
            if encoded.pack is not None:
                encoded.pack.write_at(first, continues=True)
            memory[name] = encoded.remember()
            rows |= {layout.stored[path].array: content for path, content in encoded.rows.items()}
        if layout.amends and layout.amends in arrays:
            rows[layout.amends] = amends
        if layout.identities and layout.identities in arrays:
            rows[layout.identities] = np.zeros((count, 2), np.int64)
        if layout.priorities and layout.priorities in arrays:
            rows[layout.priorities] = np.ones(count, np.float32)
        if layout.mutable_checksums and layout.mutable_checksums in arrays:
            rows[layout.mutable_checksums] = _mutable_checksums(old, new, values, first, last)
        for array, content in rows.items():
            new.columns[array].write(first, content, create=True)
    _erase_again(root, new, arrays)
    directories = [array.directory for array in arrays]
    files = [f"{directory}/{name}" for directory in directories for name in root.directory.names(directory)]
    root.directory.sync(files + directories)


def _erase_again(root: BufferDirectory, log: TaskLog, new_arrays: list[ArraySpec]) -> None:
    """Take the rows of the erased steps out of arrays that have just been filled."""
    erased = log.erased.within(*log.bounds())
    for array in new_arrays if erased else ():
        if array == log.known_layout.priorities:
            chunk_edits.zero_priorities(log, erased)
        elif array in log.known_layout.erasable_arrays:
            for chunk in chunk_edits.chunks_to_erase(log, array, erased):
                chunk_edits.erase_chunk(root, log, array, chunk, erased)
    log.release()


def _mutable_checksums(
    old: TaskLog, new: TaskLog, added: Mapping[Path, Array], first: int, last: int
) -> Array:
    """Return the new mutable checksums of a block of steps, given the values of the added fields.

    Damage is not hidden: if a step's values did not match their old checksum, they do not match the new one
    either, unless none of those values is kept.
    """
    assert new.values.mutable is not None
    if old.values.mutable is None or set(old.mutable_paths).isdisjoint(new.mutable_paths):
        return new.values.mutable.checksums(added, first, last)
    kept, differences = old.values.mutable.read_checked(first, last)
    return new.values.mutable.checksums({**kept, **added}, first, last) + differences
