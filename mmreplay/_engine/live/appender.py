"""Setting up the kernel's appender for a task.

Small appends go through a map, into blocks that were allocated beforehand, up to a 2 MiB boundary (more with
pages above 4 KiB) because a write fault claims a whole large folio. A steady writer takes the page faults
ahead of it before it takes the lock. Large appends, and those to small tasks in a buffer of many, use
`pwrite`.

The kernel also reads the flags, and cuts episodes at jumps. It hands a value that would be rounded by a whole
unit to the Python conversion, which refuses it.
"""

from typing import Any

import numpy as np

from mmreplay._engine.live.jump_detector import JumpDetector
from mmreplay._fields.columns import Columns
from mmreplay._format.arrays import ArraySpec
from mmreplay._format.layout import Layout
from mmreplay._kernel import core
from mmreplay._schema.flags import pair_flags
from mmreplay._schema.near_misses import is_measurement
from mmreplay._schema.roles import Roles
from mmreplay._util.trees import Path, nest

# Appending through a map reserves up to 2 MiB a field. That is nothing for a few tasks, but a buffer may
# have thousands that stay small, so later ones append by system calls until they have grown.
_TASKS_MAPPED_AT_ONCE = 16
# A writer that outruns the commits would make each longer than the last, until the disk is full. So it waits
# once the evicted rows on the disk outweigh the stored range, or these limits.
_LEAST_BACKLOG_BYTES = 64 << 20
_MOST_BACKLOG_BYTES = 2 << 30


def appender_for(
    task_id: int, layout: Layout, roles: Roles, successions: JumpDetector, columns: Columns, is_encoded: bool
) -> core.Appender:
    def entry(path: Path, node: dict[str, Any] | ArraySpec) -> core.InputField:
        if isinstance(node, dict):
            return core.InputField(path[-1], tuple(entry((*path, key), child) for key, child in node.items()))
        default = (
            None if node.field.default is None else np.broadcast_to(node.field.default, node.field.shape)
        )
        return core.InputField(path[-1], columns[node], default, is_measurement(path))

    own = {path: stored.array for path, stored in layout.stored.items()}
    flags = {flag: columns[own[path]] for flag, path in roles.flags.items()}
    tree = nest((path, array) for path, array in own.items() if not array.lanes)
    reserved_bytes = sum(min(array.chunk_bytes, core.RESERVATION_BYTES) for array in layout.arrays)
    is_small = task_id >= _TASKS_MAPPED_AT_ONCE and reserved_bytes > 256 << 10
    return core.Appender(
        tuple(entry((key,), node) for key, node in tree.items()),
        columns[layout.links],
        columns[layout.forward],
        columns[layout.amends] if layout.amends else None,
        columns[layout.identities] if layout.identities else None,
        columns[layout.priorities] if layout.priorities else None,
        [(flags[one], flags[other], role) for one, other, role in pair_flags(flags, roles.meaning.ends)],
        [(columns[own[obs]], columns[own[next_obs]]) for obs, next_obs in successions.plain],
        successions.compared_parts,
        bool(roles.cutting_successions()),
        reserved_bytes // 4 // layout.row_bytes if is_small else 0,
        sum(array.lanes > 0 for array in layout.arrays),
        is_encoded,
        (_LEAST_BACKLOG_BYTES // layout.row_bytes + 1, _MOST_BACKLOG_BYTES // layout.row_bytes + 1),
        columns[layout.mutable_checksums] if layout.mutable_checksums else None,
    )
