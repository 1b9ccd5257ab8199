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
from mmreplay._engine.editing.corrections import converted_values, corrections_of
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog
from mmreplay._fields.base import NewRows
from mmreplay._fields.values import row_crcs
from mmreplay._format.arrays import ArraySpec
from mmreplay._format.names import STAGED_SUFFIX
from mmreplay._util.arrays import Array, Ids, blocks
from mmreplay._util.trees import Path
from mmreplay.errors import StorageError


def rewrite_steps(root: BufferDirectory, log: TaskLog, ids: Ids, leaves: Mapping[Path, Any]) -> int | None:
    """Store the values, and return how many steps have got them. Steps that are gone are skipped.

    Return None, with no value changed, if the task had to be prepared first and the caller must try again.
    """
    values = converted_values(log, ids, leaves)
    ids = ids.ravel()
    if not (ids >= log.bounds()[0]).any():
        return 0
    if log.known_layout.amends is None and not all(log.fields[path].mutable for path in values):
        task_changes.enable_amends(root, log)
        return None
    with task_changes.quiesce(root, log, awaits_updaters=True) as (held, record):
        ids, values = corrections_of(held, ids, values)
        if not len(ids):
            return 0
        staged = record.with_layout(replace(held.known_layout, has_staged_chunks=True))
        edit_records.remove_staged_chunks(root, held)
        try:
            _stage(root, held, held.values.replacements(ids, values) | _new_checksums(held, ids, values))
            edit_records.store_edited(root, staged)
        except Exception:
            with suppress(StorageError):  # The stored record decides, since a failure may come after it.
                if root.record(log.name, log.id) != staged:
                    edit_records.remove_staged_chunks(root, held)
            raise
        chunk_edits.wipe_update_journal(root, held)
    edit_records.rename_staged_chunks(root, held)
    return len(ids)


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
