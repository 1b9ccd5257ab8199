"""Sets up the kernel's appender, which writes a task's new steps.

A small append stores through a memory map, into disk blocks that were allocated beforehand. They are
allocated up to a 2 MiB boundary, or further if pages are larger than 4 KiB, because a write fault claims a
whole large folio. A steady writer takes its page faults ahead of time, before it takes the append lock.
Large appends use `pwrite`, and so do appends to small tasks in a buffer that has many.

The appender also reads the flags that end episodes, and cuts episodes at jumps. If converting a value would
round it by a whole unit, the appender leaves it to the conversion in Python, which refuses it.
"""

from typing import Any

import numpy as np

from mmreplay._engine.live.jump_detector import JumpDetector
from mmreplay._fields.columns import ColumnSet
from mmreplay._format.arrays import ArraySpec
from mmreplay._format.layout import Layout
from mmreplay._format.retention import SCORES
from mmreplay._kernel import core
from mmreplay._schema.flags import pair_flags
from mmreplay._schema.spellings import is_measurement
from mmreplay._util.trees import Path, nest

# Appending through a map reserves up to 2 MiB for each field. That is nothing for a few tasks, but a buffer
# may have thousands that stay small. So only this many tasks use a map from their first step on. A later task
# that would reserve over 256 KiB appends by system calls, until it has filled a quarter of that space.
_TASKS_MAPPED_AT_ONCE = 16
# A writer that outruns the commits would make each commit longer than the last, until the disk is full. So it
# waits once the evicted rows that are still on the disk outweigh the stored ones, within these limits.
_LEAST_BACKLOG_BYTES = 64 << 20
_MOST_BACKLOG_BYTES = 2 << 30


def appender_for(
    layout: Layout, columns: ColumnSet, jumps: JumpDetector, task_id: int, timeline: int, is_encoded: bool
) -> core.Appender:
    """Build the kernel's appender for the task. Its arguments are described at `Appender` in the kernel."""
    roles = jumps.roles

    def input_field(path: Path, node: dict[str, Any] | ArraySpec) -> core.InputField:
        if isinstance(node, dict):
            children = tuple(input_field((*path, key), child) for key, child in node.items())
            return core.InputField(path[-1], children)
        field = node.field
        default = None if field.default is None else np.broadcast_to(field.default, field.shape)
        return core.InputField(path[-1], columns[node], default, is_measurement(path))

    arrays = {path: stored.array for path, stored in layout.stored.items()}
    flags = {flag: columns[arrays[path]] for flag, path in roles.flags.items()}
    flag_pairs = pair_flags(flags, roles.semantics.ends)
    # The fields whose chunks are packs do not come as arrays, but as finished writes to those packs.
    tree = nest((path, array) for path, array in arrays.items() if not array.lanes)
    if layout.scores:
        tree[SCORES[0]] = layout.scores
    reserved_bytes = sum(min(array.chunk_bytes, core.ALLOCATION_BYTES) for array in layout.arrays)
    starts_unmapped = task_id >= _TASKS_MAPPED_AT_ONCE and reserved_bytes > 256 << 10
    row_bytes = layout.row_bytes
    return core.Appender(
        inputs=tuple(input_field((key,), node) for key, node in tree.items()),
        links=columns[layout.links],
        forward=columns[layout.forward],
        amends=columns[layout.amends] if layout.amends else None,
        identities=columns[layout.identities] if layout.identities else None,
        priorities=columns[layout.priorities] if layout.priorities else None,
        mutable_checksums=columns[layout.mutable_checksums] if layout.mutable_checksums else None,
        flags=[(flags[one], flags[other], role) for one, other, role in flag_pairs],
        successions=[(columns[arrays[obs]], columns[arrays[next_obs]]) for obs, next_obs in jumps.plain],
        compared_parts=jumps.compared_parts,
        cuts_at_jumps=bool(roles.cutting_successions()),
        mapped_from=reserved_bytes // 4 // row_bytes if starts_unmapped else 0,
        pack_count=sum(array.lanes > 0 for array in layout.arrays),
        is_encoded=is_encoded,
        backlog_rows=(_LEAST_BACKLOG_BYTES // row_bytes + 1, _MOST_BACKLOG_BYTES // row_bytes + 1),
        timeline=timeline,
        has_scores=layout.has_scores,
    )
