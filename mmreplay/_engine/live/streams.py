"""Appends the steps of one writer, after encoding the fields that are not plain."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmreplay._engine.live.log import TaskLog
from mmreplay._fields.base import NewSteps, checksummed_values
from mmreplay._fields.values import row_crcs
from mmreplay._format.links import Words
from mmreplay._kernel import core
from mmreplay._schema.jumps import CutAtJumps
from mmreplay._util import system
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Path, nest


class WriterStreams:
    """What one writer remembers of its streams: the last step of each, and the state of the encoders.

    It is safe between threads and against Ctrl-C, because the encoders remember steps only after those have
    been published.
    """

    def __init__(self, count: int, cuts: CutAtJumps = CutAtJumps.AS_THE_TASK) -> None:
        self.count = count
        self.tails = core.Streams(count, cuts)  # The last step of each stream, which the kernel keeps.
        # What the encoders remember, such as recent frames. Its key keeps a forked child from using it.
        self._memory: dict[int, dict[str, Any]] = {}

    def append(
        self,
        log: TaskLog,
        values: Mapping[Path, Array],
        count: int,
        envs: Ids | None,
        jumps: NDArray[np.uint8] | None,
        places: Words | None = None,
        identities: Ids | None = None,
    ) -> int:
        """Append `count` steps, and return the first one's id, or -1 if the caller must try again.

        `envs` has the stream of each step, and is None if all are of the first. `jumps` marks the steps that
        must begin an episode. Only a copy passes `places` and `identities`, which hold the steps' positions
        in their episodes and their identities in the task that they come from.
        """
        if log.appender is None:
            return -1
        paths = log.values.encoded
        if not paths:
            return log.appender.append(
                self.tails, nest(values.items()), count, envs, jumps, (), None, places, identities
            )
        new = NewSteps(values, np.zeros(count, np.int64) if envs is None else envs, log.bounds()[1])
        lineage = system.lineage()
        encoded = log.values.encode(paths, new, self._memory.get(lineage, {}))
        stored = checksummed_values(values, encoded.values())
        digests = np.zeros(count, np.uint32)
        crcs = {path: row_crcs(stored[path]) for path in paths}
        for path, crc in crcs.items():
            digests += crc * np.uint32(log.values.kinds[path].factor)
        fingerprints = log.jump_detector.fingerprints(values, stored, crcs)
        rows = {path: array for path, array in values.items() if log.values.kinds[path].is_raw}
        for each in encoded.values():
            rows |= each.rows
        packs = tuple(each.pack for each in encoded.values() if each.pack is not None)
        nested = nest(rows.items())
        first = log.appender.append(
            self.tails, nested, count, envs, jumps, packs, digests, places, identities, fingerprints
        )
        # After a failure the encoders start afresh, in case other writers have pushed a frame out of reach.
        self._memory = {lineage: {name: e.remember() for name, e in encoded.items()}} if first >= 0 else {}
        return first
