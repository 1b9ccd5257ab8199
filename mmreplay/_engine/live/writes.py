"""Writes into an open task: appends new steps, and overwrites the mutable fields and priorities of old ones.

An append first encodes the fields that are not plain. The invariants of mutable fields are in
`_fields/mutable.py`.

All processes share the priorities, but each has its own sum tree over them. An updater records the blocks
that it changes in a ring in the live cursor. Before a sampler draws, it recomputes those blocks and their
ancestors, or the whole tree if it has fallen behind the ring. So drawing takes no lock, it works the same in
mode `"r"`, and no process that dies can leave a tree wrong.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmreplay._engine.live.log import TaskLog
from mmreplay._fields.base import NewSteps, checksummed_values
from mmreplay._fields.values import row_crcs
from mmreplay._format.links import Words, position_words
from mmreplay._format.retention import SCORES
from mmreplay._kernel import core
from mmreplay._schema.conversion import conform
from mmreplay._schema.fields import is_plain
from mmreplay._schema.jumps import CutAtJumps
from mmreplay._util import system
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Path, format_path, nest
from mmreplay.errors import ArgumentError, IdError


class WriterStreams:
    """What one writer remembers of its streams: the last step of each, and the state of the encoders.

    It is safe between threads and against Ctrl-C, because the encoders remember steps only after those have
    been published.
    """

    def __init__(self, count: int, cuts: CutAtJumps = CutAtJumps.AS_THE_TASK) -> None:
        self.count = count
        self.tails = core.Streams(count, cuts)  # The last step of each stream, which the kernel keeps.
        # What the encoders keep between appends, such as recent frames. The key is `system.lineage()`, the
        # timeline and the edition, so that nothing is used after a fork, a rewind, an erasure or a rewrite.
        self._memory: dict[tuple[int, int, int], dict[str, Any]] = {}

    def append(
        self,
        log: TaskLog,
        values: Mapping[Path, Array],
        count: int,
        envs: Ids | None,
        jumps: NDArray[np.uint8] | None,
        positions: Words | None = None,
        identities: Ids | None = None,
        scores: Array | None = None,
    ) -> int:
        """Append `count` steps, and return the first one's id, or -1 if the caller must try again.

        `envs` has the stream of each step, and is None if all are in stream 0. `jumps` marks the steps that
        must begin an episode. Only a copy passes `positions` and `identities`, which hold the steps'
        positions in their episodes and their identities in the task that they come from. A task with a
        `keep` needs `scores`.
        """
        if log.appender is None:
            return -1
        paths = log.values.not_plain
        extra = [] if scores is None else [(SCORES, scores)]
        if not paths:
            return log.appender.append(
                self.tails,
                nest([*values.items(), *extra]),
                count,
                envs,
                jumps,
                (),
                None,
                positions,
                identities,
            )
        new = NewSteps(values, np.zeros(count, np.int64) if envs is None else envs, log.bounds()[1])
        key = system.lineage(), log.timeline, log.edition
        encoded = log.values.encode(paths, new, self._memory.get(key, {}))
        stored = checksummed_values(values, encoded.values())
        digests = np.zeros(count, np.uint32)
        crcs = {path: row_crcs(stored[path]) for path in paths}
        for path, crc in crcs.items():  # A field's factor is its weight. The kernel adds the plain fields.
            digests += crc * np.uint32(log.values.kinds[path].factor)
        fingerprints = log.jump_detector.fingerprints(values, stored, crcs)
        rows = {path: array for path, array in values.items() if log.values.kinds[path].is_plain}
        for encoding in encoded.values():
            rows |= encoding.rows
        packs = tuple(encoding.pack for encoding in encoded.values() if encoding.pack is not None)
        nested = nest([*rows.items(), *extra])
        first = log.appender.append(
            self.tails, nested, count, envs, jumps, packs, digests, positions, identities, fingerprints
        )
        # After a failure the encoders start afresh. Other writers may have appended so much that a remembered
        # frame now lies further back than a step may refer to.
        self._memory = {key: {name: e.remember() for name, e in encoded.items()}} if first >= 0 else {}
        return first


def append_offers(
    log: TaskLog,
    values: Mapping[Path, Array],
    scores: Array,
    lengths: Ids,
    cuts_at_jumps: bool,
    identities: Ids | None = None,
) -> int:
    """Append offers to a task with a `keep`, and return the first id, or -1 if the caller must try again.

    Each offer is a stream of its own, so no window leads from one to the next. An episode ends with its last
    step. A single step is stored as if its episode's beginning were missing, so that it is no whole episode.
    """
    count = int(lengths.sum())
    is_last = np.zeros(count, bool)
    is_last[np.cumsum(lengths) - 1] = log.has_windows
    positions = position_words(np.full(count, 0 if log.has_windows else 1), is_last)
    streams = WriterStreams(len(lengths), CutAtJumps.ALWAYS if cuts_at_jumps else CutAtJumps.NEVER)
    envs = np.arange(len(lengths)).repeat(lengths)
    first = streams.append(log, values, count, envs, None, positions, identities, scores.repeat(lengths))
    if first >= 0 and log.appender is not None:
        log.appender.end(streams.tails, None, True)
    return first


def update_fields(log: TaskLog, ids: Ids, leaves: Mapping[Path, Any]) -> bool:
    """Write new values into mutable fields, and return True. Evicted and erased steps are skipped.

    Return False, with nothing written, if the caller must run `prepare_updates` first and then try again.
    """
    for path in leaves:
        if path in log.roles.flags.values():
            raise ArgumentError(
                f"{format_path(path)} ends the episodes of task {log.name!r}, and their ends cannot move. "
                "Keep what you change in a mutable field of another name"
            )
        if path not in log.mutable_paths:
            raise ArgumentError(_why_immutable(log, path))
    rows = conform(leaves, ids.shape, {path: log.fields[path] for path in leaves}, log.name)
    require_issued(log, ids)
    if log.values.mutable is None or not rows or not ids.size:
        return True
    if not log.values.mutable.is_prepared:
        return False
    log.values.mutable.update(log.without_erased(ids), rows)
    return True


def _why_immutable(log: TaskLog, path: Path) -> str:
    """Return the error message for an attempt to update something that is not a mutable field."""
    what = f"{format_path(path)} of task {log.name!r}"
    inside = log.paths_under(path)
    if inside != [path]:
        return f"{what} is a group; pass a dict with values for its fields, such as {format_path(inside[0])}"
    field = log.fields[path]
    if not field.form.has_fixed_shape:
        return (
            f"{what} is {field.form.name}, and such values cannot be updated. Correct them with "
            "task.rewrite, or keep what changes often in the episodes' labels"
        )
    plain = "" if is_plain(field) else " and no codec or dedupe"
    return (
        f"{what} is not mutable. Declare it with mutable=True{plain} when you create the task, or correct "
        "stored values with task.rewrite"
    )


def update_priorities(log: TaskLog, ids: Ids, priorities: NDArray[np.float64], write: bool = True) -> None:
    """Set the priorities of the steps that are not evicted. Without `write`, only check the arguments."""
    log.require_priorities()
    require_issued(log, ids)
    refused = log.priorities.update(log.without_erased(ids), priorities, write) if log.layout else -1
    if refused >= 0:
        raise ArgumentError(
            f"the priority of step {ids.flat[refused]} is {priorities.flat[refused]}, but priorities must be "
            "finite, at least 0, and fit float32 when raised to alpha; pass abs(error) plus a small constant"
        )


def resume_streams(log: TaskLog, tails: core.Streams, ids: Ids, checks_encoded: bool = True) -> int:
    """Have each free stream go on from its step. Return the index of the first that cannot, or -1.

    An erased step is continued too, so that the rest of its episode stays discarded.
    """
    if log.appender is None:
        return -1
    is_erased = log.erased.contains(ids)
    is_readable = (ids >= log.bounds()[0]) & ~is_erased & checks_encoded
    fingerprints = log.jump_detector.stored_fingerprints(log.take_as_stored, ids, is_readable)
    return log.appender.resume(tails, ids, fingerprints, is_erased.view(np.uint8))


def require_issued(log: TaskLog, ids: Ids) -> None:
    """Raise if an id has never been given to a step. An evicted id passes, and so does -1."""
    stop = log.bounds()[1]
    id = core.first_outside(ids, -1, stop)
    if id is not None:
        raise IdError(f"step {id} does not exist; task {log.name!r} has issued the ids below {stop}")


def first_ids_of(log: TaskLog, ids: Ids) -> Ids:
    """Return the first id of each step's episode. Evicted steps are left out."""
    require_issued(log, ids)
    stored = ids[ids >= log.bounds()[0]]
    return log.links.first_ids(stored) if len(stored) else stored
