"""A task's log as one handle sees it: its live cursor and its columns."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmreplay._kernel import core
from mmreplay.arguments import Array, Ids, Path, nest
from mmreplay.fields import END_FLAGS, Field
from mmreplay.storage.layout import ArraySpec, Layout
from mmreplay.storage.record import UNBOUNDED, Record

# Appending through a map reserves up to 2 MiB a field. That is nothing for a few tasks, but a buffer may
# have thousands that stay small, so later ones append by system calls until they have grown.
_TASKS_MAPPED_AT_ONCE = 16
_BLOCK_BYTES = 8 << 20


class Log:
    """Valid while `cursor.stale` is false; the store then has a newer one. Safe between threads."""

    def __init__(self, record: Record, cursor: core.Cursor, writable: bool) -> None:
        self.name = record.name
        self.id = record.id
        self.attrs = record.attrs
        self.layout = record.layout
        self.cursor = cursor
        self.fields: dict[Path, Field] = record.layout.fields if record.layout else {}
        self.arrays = record.layout.arrays if record.layout else ()
        self.columns = {array.directory: _column(cursor, array) for array in self.arrays}
        self.appender = self._appender(record.layout) if writable and record.layout else None
        self.everything = self.select(tuple(self.fields))
        self.selections: dict[object, core.Selection] = {}
        # For a reader that could not trust the live cursor: what its file held at the time.
        self.distrusted: tuple[bytes | None] | None = None
        self.swept = False

    @property
    def defined(self) -> Layout:
        """The layout of a task that is known to have steps."""
        if self.layout is None:
            raise core.Moved
        return self.layout

    @property
    def capacity(self) -> int | None:
        capacity = self.cursor.capacity
        return None if capacity >= UNBOUNDED else capacity

    def column(self, array: ArraySpec) -> core.Column:
        return self.columns[array.directory]

    def field_column(self, path: Path) -> core.Column:
        return self.column(self.defined.field_arrays[path])

    def select(self, paths: tuple[Path, ...]) -> core.Selection:
        return core.Selection(self.cursor, paths, tuple(map(self.field_column, paths)))

    def take(self, array: ArraySpec, ids: Ids) -> Array:
        """Some rows of one array."""
        selection = core.Selection(self.cursor, (("rows",),), (self.column(array),))
        rows = selection.allocate(ids.shape)
        selection.gather(ids, rows)
        return rows[0]

    def blocks(self, start: int, stop: int, row_bytes: int | None = None) -> Iterator[tuple[int, int]]:
        """The range in pieces that take little memory."""
        rows = max(_BLOCK_BYTES // (row_bytes or self.defined.row_bytes), 1) if start < stop else 1
        for first in range(start, stop, rows):
            yield first, min(first + rows, stop)

    def check(self, start: int, stop: int) -> tuple[NDArray[np.bool_], NDArray[np.uint32]]:
        """Whether each row matches its checksum, and the rows' links."""
        before = min(start, 1)
        links = self.column(self.defined.links).read(start - before, stop)
        digests = np.zeros(stop - start, np.uint32)
        for array in self.arrays:
            if array.factor:
                core.add_digests(digests, self.column(array).read(start, stop), array.factor)
        previous = int(links[0, 0]) if before else 0
        return core.intact_rows(start, previous, links[before:], digests), links[before:]

    def release_evicted(self) -> None:
        """Unmap what lies behind the window; a deleted file takes up space until nobody maps it."""
        if start := self.cursor.window()[0]:
            self.release(start - 1)

    def release(self, below_id: int = core.MAX_ID) -> None:
        for column in self.columns.values():
            column.release(below_id)

    def _appender(self, layout: Layout) -> core.Appender:
        def entries(tree: Mapping[str, Any]) -> tuple[core.Entry, ...]:
            return tuple(
                core.Entry(key, entries(node))
                if isinstance(node, dict)
                else core.Entry(key, self.column(node), _default_row(node.field))
                for key, node in tree.items()
            )

        reserved_bytes = sum(min(array.chunk_bytes, core.RESERVATION_BYTES) for array in self.arrays)
        small = self.id >= _TASKS_MAPPED_AT_ONCE and reserved_bytes > 256 << 10
        return core.Appender(
            entries(nest(layout.field_arrays.items())),
            self.column(layout.links),
            self.column(layout.forward),
            END_FLAGS,
            reserved_bytes // 4 // layout.row_bytes if small else 0,
        )


def private_log(locks: core.LockFile, record: Record, start: int, stop: int) -> Log:
    """A log with a window of its own, which no writer moves."""
    cursor = core.Cursor(locks, None, False)
    cursor.reset(start, stop, record.capacity or UNBOUNDED)
    cursor.known_revision = cursor.revision
    return Log(record, cursor, writable=False)


def _column(cursor: core.Cursor, array: ArraySpec) -> core.Column:
    field = array.field
    return core.Column(
        cursor,
        array.directory,
        field.dtype,
        field.shape,
        array.chunk_rows,
        array.factor,
        array.mutable,
        array.rows_kept_behind,
    )


def _default_row(field: Field) -> Array | None:
    return None if field.default is None else np.broadcast_to(field.default, field.shape)
