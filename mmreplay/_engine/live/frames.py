"""Appending steps of any kind of field, for a writer that remembers its streams' last frames."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from mmreplay._base import system
from mmreplay._base.arguments import Array, Ids, Path, nest
from mmreplay._engine.live.log import Log
from mmreplay._fields.packing import Recent
from mmreplay._kernel import core


class FrameMemory:
    """Any stored frame within reach may be referred to, so what is forgotten costs only space.

    Safe between threads, and against Ctrl-C: it learns of frames only after they are published.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[int, str], dict[int, Recent]] = {}

    def append(
        self,
        log: Log,
        appender: core.Appender,
        streams: core.Streams,
        rows: Mapping[Path, Array],
        count: int,
        envs: Ids | None,
        jumps: NDArray[np.uint8] | None,
    ) -> int:
        """The first step's id, or -1 if the caller should look at the task again and retry."""
        if not log.packed:
            return appender.append(streams, nest(rows.items()), count, envs, jumps)
        layout, expected_id = log.defined, log.cursor.bounds()[1]
        owners = [0] * count if envs is None else envs.tolist()
        known = {array: self._known.get((system.lineage(), array.directory), {}) for array in layout.packs}
        packed = {array: log.pack(array, rows, owners, known[array], expected_id) for array in layout.packs}
        # The checksum covers the values as they will be read, whichever frames they come to share.
        digests = np.zeros(count, np.uint32)
        for path in log.packed:
            core.add_digests(digests, rows[path], layout.factors[path])
        plain = {path: array for path, array in rows.items() if path not in log.packed}
        for each in packed.values():
            plain |= each.references
        writes = tuple(each.write for each in packed.values())
        first = appender.append(streams, nest(plain.items()), count, envs, jumps, writes, digests)
        # After a failure it starts afresh, in case other writers had pushed a frame out of reach.
        self._known = {
            (system.lineage(), array.directory): known[array] | each.recent_after(first, array)
            for array, each in (packed.items() if first >= 0 else ())
        }
        return first
