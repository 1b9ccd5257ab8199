"""Gives stored steps other values, wholly or not at all. The caller holds the metadata lock.

1. With writers and updaters held off, the new file of each chunk that changes is *staged* beside the old one.
2. The record is replaced by one that says so. **This is the step.** From then on, a reader opens a chunk's
   staged file if it has one.
3. The staged files are renamed, and the record is replaced by a plain one. After a crash, the next writer
   that attaches does this.

A step's checksum stays as it is, since the next step's is chained to it. Its amends make up the difference.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from mmreplay._engine.durability import chunk_edits, edit_records, task_changes
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.writes import require_issued
from mmreplay._fields.base import NewRows
from mmreplay._fields.values import row_crcs
from mmreplay._format.arrays import ArraySpec
from mmreplay._format.names import STAGED_SUFFIX
from mmreplay._sampling.steps import WindowRule
from mmreplay._schema.conversion import conform, encode_images, unpad_ragged
from mmreplay._util.arrays import Array, Ids, blocks
from mmreplay._util.trees import Path, format_path
from mmreplay.errors import ArgumentError, StorageError

_HAS_SUCCESSOR_OR_IS_OVER = WindowRule(length=2, after=1)


def rewrite_steps(root: BufferDirectory, log: TaskLog, ids: Ids, leaves: Mapping[Path, Any]) -> int | None:
    """Store the values, and return how many steps have got them. Steps that are gone are skipped.

    Return None, with no value changed, if the task had to be prepared first and the caller must try again.
    """
    require_issued(log, ids)
    values = _checked_values(log, ids.shape, leaves)
    ids = ids.ravel()
    if not (ids >= log.bounds()[0]).any():
        return 0
    if log.known_layout.amends is None and not all(log.fields[path].mutable for path in values):
        task_changes.enable_amends(root, log)
        return None
    with task_changes.quiesce(root, log, awaits_updaters=True) as (held, record):
        # Of the rows for one step, the last counts.
        unique, from_end = np.unique(held.without_erased(ids)[::-1], return_index=True)
        is_stored = unique >= record.start
        is_stored[is_stored] = ~held.displaced(unique[is_stored])
        rows = len(ids) - 1 - from_end[is_stored]
        ids = unique[is_stored]
        if not len(ids):
            return 0
        values = {path: _rows_of(array, rows) for path, array in values.items()}
        staged = record.with_layout(replace(held.known_layout, has_staged_chunks=True))
        edit_records.remove_staged_chunks(root, held)
        try:
            _stage(root, held, held.values.replacements(ids, values) | _new_checksums(held, ids, values))
            _require_no_new_jumps(held, TaskLog(staged, held.cursor, writable=False), ids, values)
            edit_records.store_edited(root, staged)
        except Exception:
            with suppress(StorageError):  # The stored record decides, since a failure may come after it.
                if root.record(log.name, log.id) != staged:
                    edit_records.remove_staged_chunks(root, held)
            raise
        chunk_edits.wipe_update_journal(root, held)
    edit_records.rename_staged_chunks(root, held)
    return len(ids)


def _checked_values(log: TaskLog, shape: tuple[int, ...], leaves: Mapping[Path, Any]) -> dict[Path, Array]:
    """Return each field's values as they are stored: a row for each id, or a single one for all."""
    values: dict[Path, Array] = {}
    for path, value in unpad_ragged(leaves, log.fields).items():
        inside = log.paths_under(path)
        if inside != [path]:
            raise ArgumentError(
                f"{format_path(path)} of task {log.name!r} is a group; pass a dict with values for its "
                f"fields, such as {format_path(inside[0])}"
            )
        if path in log.roles.flags.values():
            raise ArgumentError(
                f"{format_path(path)} ends the episodes of task {log.name!r}, and their ends cannot move. "
                "Copy the task with extend_from(task, transform=...) to give it other flags"
            )
        field = {path: log.fields[path]}
        try:
            values |= conform({path: value}, shape, field, log.name)
        except ArgumentError as error:
            try:
                values |= conform({path: value}, (), field, log.name)
            except ArgumentError:
                raise error from None
    return encode_images(values, log.fields)


def _rows_of(array: Array, rows: Ids) -> Array:
    return np.broadcast_to(array, (len(rows), *array.shape[1:])) if len(array) == 1 else array[rows]


def _new_checksums(log: TaskLog, ids: Ids, values: Mapping[Path, Array]) -> dict[ArraySpec, NewRows]:
    """Return the steps' new amends and mutable checksums.

    Each changes by the difference between the old and the new values, so it goes on showing any damage.
    """
    layout = log.known_layout
    changes: dict[ArraySpec, NewRows] = {}
    for path, new in values.items():
        stored = layout.stored[path]
        array = layout.mutable_checksums if stored.field.mutable else layout.amends
        if array is None:
            continue
        if array not in changes:
            changes[array] = NewRows(ids, log.columns.take(array, ids))
        # The amends take away what the new values add to a digest. A mutable checksum follows the values.
        factor = np.uint32((2 * stored.number + 1) * (1 if stored.field.mutable else -1) % 2**32)
        for first, last in blocks(0, len(ids), stored.field.row_bytes):
            old_crcs = row_crcs(log.take_as_stored(path, ids[first:last]))
            changes[array].values[first:last] += (
                row_crcs(np.ascontiguousarray(new[first:last])) - old_crcs
            ) * factor
    return changes


def _stage(root: BufferDirectory, log: TaskLog, changes: Mapping[ArraySpec, NewRows]) -> None:
    """Write and sync the staged file of each chunk that changes."""
    names = []
    for array, (numbers, values) in changes.items():
        chunks, firsts = np.unique(numbers // array.length(array.chunk_rows), return_index=True)
        for chunk, first, last in zip(chunks.tolist(), firsts, [*firsts[1:], len(numbers)], strict=False):
            edit = chunk_edits.ChunkEdit(log, array, chunk)
            names.append(edit.name + STAGED_SUFFIX)
            edit.write(root, names[-1], NewRows(numbers[first:last], values[first:last]))
    root.directory.sync([*names, *(array.directory for array in changes)])


def _require_no_new_jumps(old: TaskLog, new: TaskLog, ids: Ids, values: Mapping[Path, Array]) -> None:
    """Refuse observations that would part from those of the steps next to them, as windows join those."""
    pairs = old.roles.cutting_successions()
    if values.keys().isdisjoint([*pairs, *pairs.values()]):
        return
    obs, next_obs = (format_path(old.roles.names[role]) for role in ("obs", "next_obs"))
    remedy = f'If they need not be equal, call buffer.task({old.name!r}, jumps="allow") first'
    if not values.keys().isdisjoint(pairs.values()):
        is_settled = old.which_valid(_HAS_SUCCESSOR_OR_IS_OVER, ids, *old.bounds())
        if is_settled is not None:
            raise ArgumentError(
                f"step {ids[is_settled.argmin()]} of task {old.name!r} is the last of an open episode, whose "
                f"next {obs} must equal its {next_obs}; end the episode first. {remedy}"
            )
    later = np.union1d(ids, old.links.after(ids, 2, cross=False)[0][:, 1])
    later = later[later >= 0]
    before = old.without_erased(old.links.before(later, 1)[:, 0])
    later, before = later[before >= 0], before[before >= 0]
    for first, last in blocks(0, len(later), sum(field.row_bytes for field in old.fields.values())):
        block = before[first:last], later[first:last]
        were, are = (log.jump_detector.stored_jumps(log.take_as_stored, *block) for log in (old, new))
        if (are & ~were).any():
            row = int((are & ~were).argmax())
            raise ArgumentError(
                f"{obs} of step {block[1][row]} of task {old.name!r} would not be the {next_obs} of step "
                f"{block[0][row]}, so nothing was changed; correct both in one call. {remedy}"
            )
