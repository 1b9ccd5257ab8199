"""A task's log as one handle sees it: its live cursor and its columns."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from mmreplay._base.arguments import Array, Ids, Path, label, nest
from mmreplay._base.conversion import rounding
from mmreplay._base.fields import Field
from mmreplay._base.flags import paired, terminated
from mmreplay._base.lazy import lazy
from mmreplay._base.notices import Notices
from mmreplay._base.retries import Moved
from mmreplay._fields.packing import Packed, Recent, pack_frames, pack_rows
from mmreplay._fields.unpacking import Gatherer, PackedColumn, PackedGatherer
from mmreplay._format.arrays import ArraySpec, chunk_number
from mmreplay._format.layout import INDEX_ROW_BYTES, Layout
from mmreplay._format.record import UNBOUNDED, Record
from mmreplay._kernel import core
from mmreplay.errors import ArgumentError, EmptyError

_T = TypeVar("_T")

# Appending through a map reserves up to 2 MiB a field. That is nothing for a few tasks, but a buffer may
# have thousands that stay small, so later ones append by system calls until they have grown.
_TASKS_MAPPED_AT_ONCE = 16
_BLOCK_BYTES = 8 << 20
# A writer that outruns the commits would make each longer than the last, until the disk is full. So it waits
# once the evicted rows on the disk outweigh the stored range, or these limits.
_LEAST_BACKLOG_BYTES = 64 << 20
_MOST_BACKLOG_BYTES = 2 << 30

DOUBTS = {
    core.DOUBT_SOME_AGENTS_GO_ON: (
        "only some elements of terminals or truncations are set, and that ends the episode for all. To end "
        "it when every agent is done, give the flags as a dict by agent, or as {'agents': array}."
    ),
    core.DOUBT_AGENT_REVIVED: (
        "an agent's terminals or truncations is no longer set. An episode ends only at a step in which every "
        "agent's is, so keep it set until then, or declare the agents' terminals with default=True."
    ),
}


class Log:
    """Valid while `cursor.stale` is false; the store then has a newer one. Safe between threads."""

    def __init__(
        self, record: Record, cursor: core.Cursor, writable: bool, notices: Notices | None = None
    ) -> None:
        self._record = record
        self.name = record.name
        self.id = record.id
        self.notices = notices or Notices(record.name)
        self.attrs = record.attrs
        self.layout = record.layout
        self.alpha = record.alpha
        self.buffer_uid = record.buffer_uid
        self.cursor = cursor
        self.fields: dict[Path, Field] = record.layout.fields if record.layout else {}
        self.arrays = record.layout.arrays if record.layout else ()
        self.columns = {array.directory: _column(cursor, array) for array in self.arrays}
        self.packed = (
            {
                path: PackedColumn(
                    cursor,
                    self.fields[path],
                    array,
                    self.column(array),
                    self.column(record.layout.field_arrays[path]) if self.fields[path].dedupe else None,
                )
                for array, paths in record.layout.packs.items()
                for path in paths
            }
            if record.layout
            else {}
        )
        self.appender = self._appender(record.layout) if writable and record.layout else None
        self.everything = self.select(tuple(self.fields))
        self.cache: dict[object, Any] = {}  # For whatever the samplers derive from this log.
        # For a reader that could not trust the live cursor: what its file held at the time.
        self.distrusted: tuple[bytes | None] | None = None
        self.swept = False

    @property
    def defined(self) -> Layout:
        """The layout of a task that is known to have steps."""
        if self.layout is None:
            raise Moved
        return self.layout

    @property
    def capacity(self) -> int | None:
        capacity = self.cursor.capacity
        return None if capacity >= UNBOUNDED else capacity

    @lazy
    def links(self) -> core.Links:
        return core.Links(self.column(self.defined.links), self.column(self.defined.forward))

    @lazy
    def priorities(self) -> core.Priorities:
        column = self._optional_column(self.defined.priorities)
        if column is None:
            raise Moved
        return core.Priorities(column, self.require_priorities())

    def require_priorities(self) -> float:
        """The task's alpha."""
        if self.alpha is None:
            raise ArgumentError(f"task {self.name!r} has no priorities; call task.prioritize() first")
        return self.alpha

    def stored_bounds(self) -> tuple[int, int]:
        """The stored range of a task that must have steps."""
        start, stop = self.cursor.bounds()
        if start == stop:
            raise EmptyError(
                f"task {self.name!r} is empty; add steps first, or wait for them with task.wait(n)", self.name
            )
        if self.layout is None:
            raise Moved
        return start, stop

    def with_frozen_bounds(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """`function(log, *arguments)` on the steps that are stored now, whatever is evicted meanwhile."""
        frozen = Log(self._record, self.cursor.freeze(), False, self.notices)
        try:
            for column in frozen.columns.values():
                column.map_bounds()
            return function(frozen, *arguments)
        finally:
            frozen.release()

    def _optional_column(self, array: ArraySpec | None) -> core.Column | None:
        return None if array is None else self.column(array)

    def paths_under(self, prefix: Path) -> list[Path]:
        """The field at that path, or those of the group there."""
        paths = [path for path in self.fields if path[: len(prefix)] == prefix]
        if not paths:
            known = ", ".join(map(label, self.fields)) or "not known yet"
            raise ArgumentError(f"task {self.name!r} has no field {label(prefix)}; its fields are {known}")
        return paths

    def column(self, array: ArraySpec) -> core.Column:
        return self.columns[array.directory]

    def field_column(self, path: Path) -> core.Column:
        """Of a field that is not packed."""
        return self.column(self.defined.field_arrays[path])

    def values(self, path: Path) -> core.Column | PackedColumn:
        """Of any field."""
        return self.packed.get(path) or self.field_column(path)

    def select(self, paths: tuple[Path, ...]) -> Gatherer:
        if self.packed.keys().isdisjoint(paths):
            return core.Gatherer(self.cursor, paths, tuple(map(self.field_column, paths)))
        return PackedGatherer(self.cursor, paths, tuple(map(self.values, paths)))

    def take_field(self, path: Path, ids: Ids) -> Array:
        selection = self.select((path,))
        selection.gather(ids, rows := selection.allocate(ids.shape))
        return rows[0]

    def terminated(self, ids: Ids) -> NDArray[np.bool_]:
        """Whether each of those steps is a terminal one."""
        paths = [path for path in self.fields if path[0] == "terminals"]
        return terminated({path: self.take_field(path, ids) for path in paths}, len(ids))

    def pack(
        self,
        array: ArraySpec,
        rows: Mapping[Path, Array],
        streams: Sequence[int],
        known: Mapping[int, Recent],
        first_id: int,
    ) -> Packed:
        """What these steps add to an array of packs."""
        paths = self.defined.packs[array]
        if not self.fields[paths[0]].dedupe:
            return pack_rows(self.column(array), array, rows[paths[0]])
        fields = {path: self.fields[path] for path in paths}
        return pack_frames(self.column(array), array, fields, rows, streams, known, first_id)

    def take(self, array: ArraySpec, ids: Ids) -> Array:
        """Some rows of one array."""
        selection = core.Gatherer(self.cursor, (("rows",),), (self.column(array),))
        rows = selection.allocate(ids.shape)
        selection.gather(ids, rows)
        return rows[0]

    def blocks(self, start: int, stop: int, row_bytes: int | None = None) -> Iterator[tuple[int, int]]:
        """The range in pieces that take little memory."""
        rows = (
            max(_BLOCK_BYTES // (row_bytes or self.everything.row_bytes + INDEX_ROW_BYTES), 1)
            if start < stop
            else 1
        )
        for first in range(start, stop, rows):
            yield first, min(first + rows, stop)

    def amends(self, start: int, stop: int) -> NDArray[np.uint32]:
        """What each row's digest lacks, or has too much, since fields were dropped or added."""
        column = self._optional_column(self.defined.amends)
        return np.zeros(stop - start, np.uint32) if column is None else column.read(start, stop)

    def check(self, start: int, stop: int) -> tuple[NDArray[np.bool_], NDArray[np.uint32]]:
        """Whether each row matches its checksum, and the rows' links."""
        before = min(start, 1)
        links = self.column(self.defined.links).read(start - before, stop)
        digests = self.amends(start, stop)
        readable = np.ones(stop - start, bool)
        for path, factor in self.defined.factors.items():
            if path in self.packed:
                core.add_digests(digests, self.packed[path].salvage(start, stop, readable), factor)
            elif factor:
                core.add_digests(digests, self.field_column(path).read(start, stop), factor)
        previous = int(links[0, 0]) if before else 0
        return core.intact_rows(start, previous, links[before:], digests) & readable, links[before:]

    def create_chunks_behind(self, directory: core.Directory, array: ArraySpec) -> None:
        """Make the missing chunks that hold no stored step but are expected: those kept behind `start`,
        and for an empty stored range the one that the next append continues."""
        start = self.cursor.bounds()[0]
        first, last = array.first_needed_row(start) // array.chunk_rows, (start - 1) // array.chunk_rows
        for chunk in range(first, last + 1):
            row = min((chunk + 1) * array.chunk_rows, start) - 1
            if array.has_chunk(directory, chunk):
                continue
            if array.lanes:
                nothing = np.full((1, array.lanes), -1), np.empty((0, 1, 1), np.int64)
                core.PackWrite(self.column(array), b"", *nothing).write_at(row, False)
            else:
                self.column(array).write(
                    row, np.zeros((1, *array.field.shape), array.field.dtype), create=True
                )

    def remove_unpublished(self, directory: core.Directory) -> None:
        """Free the space past `stop`. No append may run, and every writer must map its tails anew."""
        stop = self.cursor.bounds()[1]
        for array in self.arrays:
            chunks = (chunk_number(name) for name in directory.names(array.directory))
            directory.remove(
                [array.chunk_name(c) for c in chunks if c is not None and c * array.chunk_rows >= stop]
            )
            self.column(array).punch_from(stop)

    def release_evicted(self) -> None:
        """Unmap what lies behind the stored range; a deleted file takes up space until nobody maps it."""
        if start := self.cursor.bounds()[0]:
            for array in self.arrays:
                self.column(array).release(array.first_needed_row(start))

    def release(self) -> None:
        for column in self.columns.values():
            column.release(core.MAX_ID)

    def _appender(self, layout: Layout) -> core.Appender:
        def entry(path: Path, node: dict[str, Any] | ArraySpec) -> core.Entry:
            if isinstance(node, dict):
                return core.Entry(path[-1], tuple(entry((*path, key), child) for key, child in node.items()))
            may_round = partial(operator.contains, self.notices.told, rounding(path))
            return core.Entry(path[-1], self.column(node), _default_row(node.field), may_round)

        tree = nest((path, array) for path, array in layout.field_arrays.items() if not array.lanes)

        reserved_bytes = sum(min(array.chunk_bytes, core.RESERVATION_BYTES) for array in self.arrays)
        small = self.id >= _TASKS_MAPPED_AT_ONCE and reserved_bytes > 256 << 10
        return core.Appender(
            tuple(entry((key,), node) for key, node in tree.items()),
            self.column(layout.links),
            self.column(layout.forward),
            self._optional_column(layout.amends),
            self._optional_column(layout.priorities),
            [
                (self.field_column(a), self.field_column(b), is_agent)
                for a, b, is_agent in paired(self.fields)
            ],
            partial(_tell_doubt, self.notices),
            reserved_bytes // 4 // layout.row_bytes if small else 0,
            len(layout.packs),
            bool(layout.packs),
            (_LEAST_BACKLOG_BYTES // layout.row_bytes + 1, _MOST_BACKLOG_BYTES // layout.row_bytes + 1),
        )


def private_log(
    locks: core.LockFile, record: Record, start: int, stop: int, notices: Notices | None = None
) -> Log:
    """A log with a stored range of its own, which no writer moves."""
    cursor = core.Cursor(locks, None, False)
    cursor.reset(start, stop, record.capacity or UNBOUNDED, record.largest_mass)
    cursor.known_revision = cursor.revision
    return Log(record, cursor, False, notices)


def _column(cursor: core.Cursor, array: ArraySpec) -> core.Column:
    field = Field((array.lanes, 2), "uint64") if array.lanes else array.field
    return core.Column(
        cursor,
        array.directory,
        field.dtype,
        field.shape,
        array.chunk_rows,
        array.factor,
        array.mutable,
        array.rows_kept_behind,
        len(array.field.shape) if array.lanes else -1,
    )


def _tell_doubt(notices: Notices, doubt: int) -> None:
    notices.tell({doubt: DOUBTS[doubt]})


def _default_row(field: Field) -> Array | None:
    return None if field.default is None else np.broadcast_to(field.default, field.shape)
