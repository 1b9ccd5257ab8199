"""One writer's streams, and appending their steps whatever the kinds of their fields."""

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
    """Safe between threads, and against Ctrl-C: the kinds remember steps only after they are published."""

    def __init__(self, count: int, cuts: CutAtJumps = CutAtJumps.AS_THE_TASK) -> None:
        self.count = count
        self.tails = core.Streams(count, cuts)  # For the log's appender.
        self._memory: dict[int, dict[str, Any]] = {}  # Of this process alone.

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
        """The first step's id, or -1 if the caller should look at the task again and retry.

        Only a copy gives `places` and `identities`, which say what the steps were in their source.
        """
        if log.appender is None:
            return -1
        if not (paths := log.values.encoded):
            return log.appender.append(
                self.tails, nest(values.items()), count, envs, jumps, (), None, places, identities
            )
        new = NewSteps(values, np.zeros(count, np.int64) if envs is None else envs, log.bounds()[1])
        encoded = log.values.encode(paths, new, self._memory.get(lineage := system.lineage(), {}))
        stored, digests = checksummed_values(values, encoded.values()), np.zeros(count, np.uint32)
        crcs = {path: row_crcs(stored[path]) for path in paths}
        for path, own in crcs.items():
            digests += own * np.uint32(log.values.kinds[path].factor)
        fingerprints = log.successions.fingerprints(values, stored, crcs)
        rows = {path: array for path, array in values.items() if log.values.kinds[path].is_raw}
        for each in encoded.values():
            rows |= each.rows
        packs = tuple(each.pack for each in encoded.values() if each.pack is not None)
        first = log.appender.append(
            self.tails,
            nest(rows.items()),
            count,
            envs,
            jumps,
            packs,
            digests,
            places,
            identities,
            fingerprints,
        )
        # After a failure it starts afresh, in case other writers had pushed a frame out of reach.
        self._memory = {lineage: {name: e.remember() for name, e in encoded.items()}} if first >= 0 else {}
        return first
