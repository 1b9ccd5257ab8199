"""Choosing and reading the steps that are to be copied or exported.

Each step is checked against its checksum as it is read, so that damage never gets a new, valid checksum.
"""

import shlex
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.query.identities import identity_rows
from mmreplay._kernel import core
from mmreplay._sampling.steps import StepSet, step_set_blocks, steps_at_one_moment
from mmreplay._schema.conversion import PreEncoded, conform
from mmreplay._schema.fields import Field, have_same_encoding, is_stored_encoded
from mmreplay._schema.labels import NO_IDS
from mmreplay._util.arrays import Array, Ids, Mask, blocks, true_runs
from mmreplay._util.retries import StaleRead
from mmreplay._util.trees import Path
from mmreplay.errors import DamagedError

_T = TypeVar("_T")

_BLOCK_BYTES = 16 << 20
_LEAST_ROW_BYTES = 256  # The copier's own arrays take about so much for each row of a block.

LogAccess = Callable[..., Any]
"""Calls `function(log, *arguments)` with the source's log, and again if the source has changed meanwhile."""


def direct_access(log: TaskLog) -> LogAccess:
    """Return a `LogAccess` for a log that nobody changes, which therefore needs no retries."""
    return lambda function, *arguments: function(log, *arguments)


class StepsToCopy:
    """A fixed set of the source's steps.

    The set is chosen before the copy begins, so that a selection which changes meanwhile tears no episode.

    Attributes:
        start: Only the ids from here on count.
        stop: The source's `stop` when the steps were chosen.
        ids: The chosen steps.
        continued: The steps whose successors in their streams are chosen.
    """

    def __init__(self, start: int, stop: int, has_unreadable_gaps: bool = False) -> None:
        """With `has_unreadable_gaps`, no block spans a step that is not chosen."""
        self.start, self.stop = start, stop
        self.ids = core.IdSet(start)
        self.continued = core.IdSet(start)
        self._has_unreadable_gaps = has_unreadable_gaps

    @classmethod
    def of_step_set(cls, log: TaskLog, step_set: StepSet | None) -> "StepsToCopy":
        """Choose the steps of a selection, or with None all stored steps."""
        step_set, start, stop = steps_at_one_moment(log, step_set)
        steps = cls(start, stop)
        for first, last, mask in step_set_blocks(step_set, start, stop, row_bytes=64):
            steps._add(log, first, np.ones(last - first, bool) if mask is None else mask)
        return steps

    @classmethod
    def of_intact(cls, log: TaskLog, intact: Mask) -> "StepsToCopy":
        """Choose the rows of a damaged task that `intact` marks. No other row will be read."""
        steps = cls(*log.bounds(), has_unreadable_gaps=True)
        for run in true_runs(intact, steps.start):
            for first, last in blocks(*run, row_bytes=64):
                steps._add(log, first, np.ones(last - first, bool))
        return steps

    def _add(self, log: TaskLog, first_id: int, mask: Mask) -> None:
        self.ids.assign(first_id, mask.view(np.uint8))
        self.continued.add(log.link_rows(first_id, first_id + len(mask)).predecessors[mask])

    def __len__(self) -> int:
        return self.ids.count(self.start, self.stop)

    def keep_newest(self, count: int) -> None:
        """Leave out all but the newest `count` steps."""
        if count < len(self):
            self.start = self.ids.at(np.array([len(self) - count]), self.start, self.stop).item()

    def next_ids(self, log: TaskLog, position: int, most_rows: int) -> Ids:
        """Return the first chosen ids from `position` on that are still stored.

        They lie within a range of at most `most_rows` ids.
        """
        start = max(position, self.start, log.bounds()[0])
        first = self._first_unerased(log, start)
        if first is None:
            return NO_IDS
        mask = self.ids.contains(np.arange(first, min(first + most_rows, self.stop)))
        if log.erased:  # An erasure may have come since the choice.
            mask &= ~log.erased.mask(first, first + len(mask))
        if self._has_unreadable_gaps and not mask.all():
            mask = mask[: mask.argmin()]
        if log.values.variable_length:  # Long values make for fewer rows in a block.
            _, last = next(log.blocks(first, first + len(mask)))
            mask = mask[: last - first]
        return first + np.flatnonzero(mask)

    def _first_unerased(self, log: TaskLog, start: int) -> int | None:
        """Return the first chosen id from `start` on that is not erased, or None if there is none."""
        while self.ids.count(start, self.stop):
            first: int = self.ids.at(np.zeros(1, np.int64), start, self.stop).item()
            start = log.erased.next_other(first)
            if start == first:
                return first
        return None

    def scan(
        self, access: LogAccess, function: Callable[[TaskLog, Ids], _T], most_rows: int | None = None
    ) -> Iterator[tuple[Ids, _T]]:
        """Yield the ids of each block in turn, with `function(log, ids)`.

        Steps that are evicted before their turn are skipped. By default, a block has as many rows as fit into
        `_BLOCK_BYTES`.
        """

        def visit(log: TaskLog, position: int) -> tuple[Ids, _T] | None:
            ids = self.next_ids(log, position, most_rows or _block_rows(log))
            return (ids, function(log, ids)) if len(ids) else None

        position = 0
        while visited := access(visit, position):
            yield visited
            position = int(visited[0][-1]) + 1


class StepBlock(NamedTuple):
    """Some steps of the source, in the order of their ids. Each array has one row for each step.

    Attributes:
        ids: The steps' ids in the source.
        values: Their values by field, as `conform` takes them.
        predecessors: The id of the previous step in each one's stream, or -1.
        is_continued: Whether the next step in its stream is to be copied too.
        first_ids: The id of the first step of its episode.
        positions: Its position in its episode.
        ends: Whether its episode ends there, by a flag or by `end_episode`.
        identities: Its row for the destination's array `identities`.
        scores: Its score, if the source has a `keep`. Only a repair gives those to the destination.
    """

    ids: Ids
    values: dict[Path, Any]
    predecessors: Ids
    is_continued: Mask
    first_ids: Ids
    positions: Ids
    ends: Mask
    identities: Ids
    scores: Array | None = None


def read_blocks(access: LogAccess, steps: StepsToCopy, fields: Mapping[Path, Field]) -> Iterator[StepBlock]:
    """Yield the steps in blocks, unless they are evicted first. `fields` are the destination's."""
    for _, block in steps.scan(access, lambda log, ids: _read_block(log, ids, steps, fields)):
        yield block


def require_steps_fit(log: TaskLog, steps: StepsToCopy, dest: TaskLog) -> None:
    """Raise the error that appending the first of the steps to `dest` would raise."""
    ids = steps.next_ids(log, position=0, most_rows=1)
    if len(ids):
        conform(_read_block(log, ids, steps, dest.fields).values, (1,), dest.fields, dest.name)


def require_intact(access: LogAccess, ids: Ids) -> None:
    """Raise `DamagedError` if one of these steps is damaged, for a caller that reads one field at a time."""
    if len(ids):
        steps = StepsToCopy(int(ids.min()), int(ids.max()) + 1)
        steps.ids.add(np.ascontiguousarray(ids))
        for _ in steps.scan(access, _read_checked):
            pass


def read_checked(log: TaskLog, ids: Ids) -> dict[Path, Array]:
    """Return new arrays with the values of steps as they are stored, or raise `DamagedError`.

    The ids must be ascending, and may lie far apart: the rows between them are checked a block at a time.
    """
    starts = np.flatnonzero(np.diff((ids - ids[0]) // _block_rows(log))) + 1
    parts = [_read_checked(log, block) for block in np.split(ids, starts)]
    return {path: np.concatenate([part[path] for part in parts]) for path in log.fields}


def for_fields(
    log: TaskLog, ids: Ids, as_stored: Mapping[Path, Array], dest_fields: Mapping[Path, Field]
) -> dict[Path, Any]:
    """Return the stored values of these steps in the form that the destination's fields take."""
    values: dict[Path, Any] = dict(as_stored)
    for path, field in log.fields.items():
        if is_stored_encoded(field):
            # A value is decoded only where it must be, since encoding an image again loses quality.
            can_stay_encoded = path in dest_fields and have_same_encoding(field, dest_fields[path])
            values[path] = PreEncoded(values[path]) if can_stay_encoded else log.take(path, ids)
    return values


def _block_rows(log: TaskLog) -> int:
    step_bytes = sum(field.row_bytes for field in log.fields.values())
    return max(_BLOCK_BYTES // max(step_bytes, _LEAST_ROW_BYTES), 1)


def _read_block(log: TaskLog, ids: Ids, steps: StepsToCopy, dest_fields: Mapping[Path, Field]) -> StepBlock:
    """Read and check these steps, with their values in the form that the destination's fields take."""
    values = for_fields(log, ids, _read_checked(log, ids), dest_fields)
    first, last = int(ids[0]), int(ids[-1]) + 1
    links = log.link_rows(first, last)
    rows = ids - first
    return StepBlock(
        ids=ids,
        values=values,
        predecessors=links.predecessors[rows],
        is_continued=steps.continued.contains(ids),
        first_ids=links.first_ids[rows],
        positions=links.positions[rows],
        ends=links.ends(log.forward_words(first, last))[rows],
        identities=identity_rows(log, ids),
        scores=log.scores(first, last)[rows] if log.retention else None,
    )


def _read_checked(log: TaskLog, ids: Ids) -> dict[Path, Array]:
    """Return the values of steps as they are stored, or raise `DamagedError`. The ids must be ascending."""
    first, last = int(ids[0]), int(ids[-1]) + 1
    paths = [path for path in log.fields if path not in log.mutable_paths]
    try:
        if len(ids) == last - first:
            values = {path: log.values.read_as_stored(path, first, last) for path in paths}
        else:
            values = {path: log.take_as_stored(path, ids) for path in paths}
    except DamagedError:
        _require_all_intact(log, ids, log.check(first, last))  # This tells which step cannot be decoded.
        raise
    digests = np.zeros(len(ids), np.uint32)
    log.values.add_digests(digests, values, paths)
    # Checksums are matched for a whole run of rows. The result for the rows between the ids is ignored.
    run_digests = np.zeros(last - first, np.uint32)
    run_digests[ids - first] = digests
    _require_all_intact(log, ids, log.matches(first, run_digests))
    if log.values.mutable:
        mutable, differences = log.values.mutable.read_checked(first, last)
        _require_all_intact(log, ids, log.values.mutable.are_intact(differences), is_mutable=True)
        values |= {path: rows[ids - first] for path, rows in mutable.items()}
    return {path: values[path] for path in log.fields}


def _require_all_intact(log: TaskLog, ids: Ids, intact: Mask, is_mutable: bool = False) -> None:
    """Raise an error that names the first damaged step. `intact` covers all rows from the first id on."""
    damaged = ids[~intact[ids - ids[0]]]
    if not len(damaged):
        return
    if damaged[0] < log.bounds()[0]:  # It was evicted while it was read.
        raise StaleRead
    if log.cursor.locks.directory.is_remote:
        remedy = "restore that backup with `mmreplay restore`, and run `mmreplay repair` on the result"
    else:
        remedy = f"run `mmreplay repair {shlex.quote(log.buffer_path)} NEW`, and use the buffer NEW"
    if is_mutable:
        raise DamagedError(
            f"the mutable values of step {damaged[0]} of task {log.name!r} do not match their checksum, as "
            f"can happen after a power cut. Give that step all of them anew in one `update`, or {remedy}"
        )
    raise DamagedError(
        f"step {damaged[0]} of task {log.name!r} is damaged: it does not match its checksum. To go on "
        f"without it, {remedy}"
    )
