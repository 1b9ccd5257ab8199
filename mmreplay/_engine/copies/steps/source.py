"""Reading the steps that are to be copied or exported. Each is checked against its checksum as it is read."""

import shlex
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.query.identities import identity_rows
from mmreplay._engine.query.ordering import step_set_blocks
from mmreplay._kernel import core
from mmreplay._sampling.steps import StepSet, steps_at_one_moment
from mmreplay._schema.conversion import conform
from mmreplay._schema.encoded import PreEncoded, have_same_encoding, is_stored_encoded
from mmreplay._schema.fields import Field
from mmreplay._util.arrays import Array, Ids, Mask, blocks, true_runs
from mmreplay._util.retries import StaleRead
from mmreplay._util.trees import Path
from mmreplay.errors import DamagedError

_BLOCK_BYTES = 16 << 20
_LEAST_ROW_BYTES = 256  # What following the streams takes for each row of a block.

LogAccess = Callable[..., Any]
"""Calls `function(log, *arguments)` on the source, and again if the source has moved on meanwhile."""


def direct_access(log: TaskLog) -> LogAccess:
    """Return the way to read a log that nobody changes."""
    return lambda function, *arguments: function(log, *arguments)


class StepsToCopy:
    """The steps to copy. They are settled beforehand, so a selection that changes tears no episode."""

    def __init__(self, start: int, stop: int, has_unreadable_gaps: bool = False) -> None:
        self.start, self.stop = start, stop
        self.ids = core.IdSet(start)
        self.continued = core.IdSet(start)  # The steps whose successors in their streams are chosen.
        self._has_unreadable_gaps = has_unreadable_gaps

    @classmethod
    def of_members(cls, log: TaskLog, members: StepSet | None) -> "StepsToCopy":
        """Choose the steps of a selection, or with None all."""
        members, start, stop = steps_at_one_moment(log, members)
        chosen = cls(start, stop)
        for first, last, mask in step_set_blocks(members, start, stop, 64):
            chosen._add(log, first, np.ones(last - first, bool) if mask is None else mask)
        return chosen

    @classmethod
    def of_intact(cls, log: TaskLog, intact: Mask) -> "StepsToCopy":
        """Choose by a mask of all rows of a damaged task. No other row will be touched."""
        chosen = cls(*log.bounds(), has_unreadable_gaps=True)
        for run in true_runs(intact, chosen.start):
            for first, last in blocks(*run, 64):
                chosen._add(log, first, np.ones(last - first, bool))
        return chosen

    def _add(self, log: TaskLog, first: int, mask: Mask) -> None:
        self.ids.assign(first, mask.view(np.uint8))
        self.continued.add(log.link_rows(first, first + len(mask)).predecessors[mask])

    def __len__(self) -> int:
        return self.ids.count(self.start, self.stop)

    def keep_newest(self, count: int) -> None:
        if count < len(self):
            self.start = self.ids.at(np.array([len(self) - count]), self.start, self.stop).item()

    def following(self, log: TaskLog, position: int, most_rows: int) -> Ids:
        """Return the first that are still stored from that id on, out of at most that many ids in a row."""
        start = max(position, self.start, log.bounds()[0])
        if start >= self.stop or not self.ids.count(start, self.stop):
            return np.empty(0, np.int64)
        first = self.ids.at(np.zeros(1, np.int64), start, self.stop).item()
        mask = self.ids.contains(np.arange(first, min(first + most_rows, self.stop)))
        if self._has_unreadable_gaps and not mask.all():
            mask = mask[: mask.argmin()]
        if log.values.variable_length:
            mask = mask[: next(log.blocks(first, first + len(mask)))[1] - first]
        return first + np.flatnonzero(mask)


class StepBlock(NamedTuple):
    """Some steps of the source, in the order of their ids."""

    ids: Ids
    values: dict[Path, Any]  # As `conform` takes them.
    predecessors: Ids  # The id of the step before each in its stream, or -1.
    is_continued: Mask  # Whether the step after it in its stream is chosen too.
    first_ids: Ids
    positions: Ids
    ends: Mask  # Whether its episode ends there, by a flag or by `end_episode`.
    identities: Ids  # The rows for the array of that name.


def read_blocks(reading: LogAccess, chosen: StepsToCopy, fields: Mapping[Path, Field]) -> Iterator[StepBlock]:
    """Give the chosen steps, unless they are evicted first, for a destination with those fields."""

    def read(log: TaskLog, position: int) -> StepBlock | None:
        ids = chosen.following(log, position, _block_rows(log))
        return _read_block(log, ids, chosen, fields) if len(ids) else None

    block = reading(read, 0)
    while block is not None:
        yield block
        block = reading(read, int(block.ids[-1]) + 1)


def require_steps_fit(log: TaskLog, chosen: StepsToCopy, dest: TaskLog) -> None:
    """Raise what the destination would say to the first of the chosen steps."""
    ids = chosen.following(log, 0, 1)
    if len(ids):
        conform(_read_block(log, ids, chosen, dest.fields).values, (1,), dest.fields, dest.name)


def require_intact(reading: LogAccess, ids: Ids) -> None:
    """Check steps, in any order, for a caller that goes on to read them one field at a time."""
    if not len(ids):
        return
    chosen = StepsToCopy(int(ids.min()), int(ids.max()) + 1)
    chosen.ids.add(np.ascontiguousarray(ids))

    def check(log: TaskLog, position: int) -> int:
        own = chosen.following(log, position, _block_rows(log))
        if not len(own):
            return chosen.stop
        read_checked(log, own)
        return int(own[-1]) + 1

    position = chosen.start
    while position < chosen.stop:
        position = reading(check, position)


def _block_rows(log: TaskLog) -> int:
    step_bytes = sum(field.row_bytes for field in log.fields.values())
    return max(_BLOCK_BYTES // max(step_bytes, _LEAST_ROW_BYTES), 1)


def _read_block(log: TaskLog, ids: Ids, chosen: StepsToCopy, fields: Mapping[Path, Field]) -> StepBlock:
    values: dict[Path, Any] = read_checked(log, ids)
    for path, field in log.fields.items():
        # Only where it must be, since an image that is encoded again loses quality again.
        if is_stored_encoded(field) and not (path in fields and have_same_encoding(field, fields[path])):
            values[path] = log.take(path, ids)
        elif is_stored_encoded(field):
            values[path] = PreEncoded(values[path])
    first, last = int(ids[0]), int(ids[-1]) + 1
    links, rows = log.link_rows(first, last), ids - first
    return StepBlock(
        ids,
        values,
        links.predecessors[rows],
        chosen.continued.contains(ids),
        links.first_ids[rows],
        links.positions[rows],
        links.ends(log.forward_words(first, last))[rows],
        identity_rows(log, ids),
    )


def read_checked(log: TaskLog, ids: Ids) -> dict[Path, Array]:
    """Return the values of some steps in ascending order, as they are stored, or name a damaged step."""
    first, last = int(ids[0]), int(ids[-1]) + 1
    paths = [path for path in log.fields if path not in log.mutable_paths]
    try:
        if len(ids) == last - first:
            values = {path: log.values.read_as_stored(path, first, last) for path in paths}
        else:
            values = {path: log.take_as_stored(path, ids) for path in paths}
    except DamagedError:
        _require_all(log, ids, log.check(first, last))  # It tells which step cannot be decoded.
        raise
    own, digests = np.zeros(len(ids), np.uint32), np.zeros(last - first, np.uint32)
    log.values.add_digests(own, values, paths)
    digests[ids - first] = own
    _require_all(log, ids, log.matches(first, digests))
    if log.values.mutable:
        mutable, differences = log.values.mutable.read_checked(first, last)
        _require_all(log, ids, log.values.mutable.are_intact(differences), is_mutable=True)
        values |= {path: rows[ids - first] for path, rows in mutable.items()}
    return {path: values[path] for path in log.fields}


def _require_all(log: TaskLog, ids: Ids, intact: Mask, is_mutable: bool = False) -> None:
    """`intact` is for all rows from the first of the ids on."""
    damaged = ids[~intact[ids - ids[0]]]
    if not len(damaged):
        return
    if damaged[0] < log.bounds()[0]:
        raise StaleRead
    if log.cursor.locks.directory.is_remote:
        remedy = "restore that backup with `mmreplay restore`, and run `mmreplay repair` on the result"
    else:
        path = shlex.quote(log.cursor.locks.directory.path)
        remedy = f"run `mmreplay repair {path} NEW`, and use the buffer NEW"
    if is_mutable:
        raise DamagedError(
            f"the mutable values of step {damaged[0]} of task {log.name!r} do not match their checksum, as "
            f"can happen after a power cut. Give that step all of them anew in one `update`, or {remedy}"
        )
    raise DamagedError(
        f"step {damaged[0]} of task {log.name!r} is damaged: it does not match its checksum. To go on "
        f"without it, {remedy}"
    )
