"""Reading compressed and deduplicated fields."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mmreplay._base import compression
from mmreplay._base.arguments import Array, Batch, Ids, Path, put
from mmreplay._base.fields import Field
from mmreplay._fields import threads
from mmreplay._format.arrays import ArraySpec
from mmreplay._kernel import core
from mmreplay.errors import DamagedError

_BLOCK_BYTES = 32 << 20


class PackedColumn:
    """A field whose values are stacks of pack entries, read like a kernel column. Safe between threads."""

    def __init__(
        self,
        cursor: core.Cursor,
        field: Field,
        array: ArraySpec,
        packs: core.Column,
        references: core.Column | None,
    ) -> None:
        self.field = field
        self.shape, self.dtype, self.row_bytes = field.shape, field.dtype, field.row_bytes
        self.array = array
        self.packs = packs
        self._references = references
        self._selection = (
            None if references is None else core.Gatherer(cursor, (("references",),), (references,))
        )

    def entries(self, ids: Ids) -> Ids:
        """(steps, stack): the entries that make up each step's value; -1 for padding."""
        if self._selection is None:
            return ids[:, None]
        found = self._selection.allocate(ids.shape)
        self._selection.gather(ids, found)
        found[0][found[0] < 0] = core.MAX_ID  # Damage must not pass for padding.
        found[0][ids < 0] = -1
        return found[0]

    def read(self, start: int, stop: int, out: Array | None = None) -> Array:
        """Rows `start` to `stop`, published or not."""
        out = np.empty((stop - start, *self.shape), self.dtype) if out is None else out
        entries = steps = np.arange(start, stop)[:, None]
        if self._references is not None:
            entries = self._references.read(start, stop)
            # An altered reference must not pass for padding, nor for one to an evicted frame.
            oldest = np.maximum(steps - self.array.rows_kept_behind, 0)
            entries[entries < oldest * self.array.lanes] = core.MAX_ID
        unpack([(self, entries, out)], stop)
        return out

    def salvage(self, start: int, stop: int, readable: Array) -> Array:
        """Like `read`, but a row that cannot be read is only struck from `readable`."""
        try:
            return self.read(start, stop)
        except DamagedError:
            if stop - start == 1:
                readable[0] = False
                return np.zeros((1, *self.shape), self.dtype)
        half = (stop - start) // 2
        return np.concatenate(
            [
                self.salvage(start, start + half, readable[:half]),
                self.salvage(start + half, stop, readable[half:]),
            ]
        )


def unpack(jobs: Sequence[tuple[PackedColumn, Ids, Array]], stop: int = -1) -> None:
    """Fill each array with the values that its entries make up. All share one array of packs."""
    first = jobs[0][0]
    field, frame_bytes = first.field, first.array.field.row_bytes
    if field._codec is None and field._pieces == 1:
        for _, entries, out in jobs:
            core.copy_entries(first.packs, entries, out, frame_bytes, stop)
        return
    block_rows = max(min(core.MAX_ENTRIES, _BLOCK_BYTES // frame_bytes) // (field.stack * len(jobs)), 1)

    def work(start: int, end: int) -> None:
        for row in range(start, end, block_rows):
            rows = slice(row, min(row + block_rows, end))
            # Fields that share frames mostly share the same ones, and each is decoded once.
            wanted, stacks = core.distinct(np.concatenate([entries[rows] for _, entries, _ in jobs]))
            frames = _frames(first, wanted, stop)
            for (_, _, out), own in zip(jobs, stacks.reshape(len(jobs), -1, field.stack), strict=True):
                core.assemble(frames, own, out[rows], field._pieces)

    count = len(jobs[0][1])
    threads.share(work, count, count * len(jobs) * field.row_bytes if field._codec else 0)


def _frames(column: PackedColumn, entries: Ids, stop: int) -> list[Any]:
    """A buffer with the bytes of each of some sorted entries."""
    array, frame_bytes = column.array, column.array.field.row_bytes
    if array.field._codec is None:
        frames = np.empty((len(entries), frame_bytes), np.uint8)
        core.copy_entries(column.packs, entries, frames, frame_bytes, stop)
        return list(frames)
    padding = [bytes(frame_bytes)] if entries[0] == -1 else []
    data, edges = core.read_entries(column.packs, stored := entries[len(padding) :], stop)
    try:
        return padding + compression.decode(array.field._codec.config, data, edges, frame_bytes)
    except compression.Undecodable as error:
        step = int(stored[error.index]) // array.lanes
    name = array.chunk_name(step // array.chunk_rows)
    raise DamagedError(f"step {step} in {name} cannot be decoded; `mmreplay verify` lists all damage")


class PackedGatherer:
    """The kernel's Gatherer, for fields of which some are packed. Safe between threads."""

    def __init__(
        self, cursor: core.Cursor, paths: tuple[Path, ...], columns: tuple[core.Column | PackedColumn, ...]
    ) -> None:
        self.paths = paths
        self.columns = columns
        self.row_bytes = sum(column.row_bytes for column in columns)
        self._cursor = cursor
        plain = {i: column for i, column in enumerate(columns) if isinstance(column, core.Column)}
        self._plain_places = list(plain)
        self._plain = core.Gatherer(cursor, tuple(paths[i] for i in plain), tuple(plain.values()))
        self._groups: dict[str, list[tuple[int, PackedColumn]]] = {}
        for i, column in enumerate(columns):
            if isinstance(column, PackedColumn):
                self._groups.setdefault(column.array.directory, []).append((i, column))

    def sample(self, random: core.Random, count: int) -> Batch | None:
        start, stop = self._cursor.bounds()
        if start == stop or self._cursor.stale:
            return None
        batch: Batch = {}
        self.fill(batch, ids := random.integers(start, stop, count))
        batch["ids"] = ids
        return batch

    def fill(self, batch: Batch, ids: Ids) -> None:
        arrays = self.allocate(ids.shape)
        self.gather(ids, arrays)
        self.nest(arrays, batch)

    def allocate(self, leading: tuple[int, ...]) -> list[Array]:
        return [np.empty(leading + column.shape, column.dtype) for column in self.columns]

    def nest(self, arrays: list[Array], batch: Batch) -> Batch:
        for path, array in zip(self.paths, arrays, strict=True):
            put(batch, path, array)
        return batch

    def gather(self, ids: Ids, arrays: list[Array], offset: int = 0, places: Ids | None = None) -> None:
        # This also checks the ids, even if no field is plain.
        self._plain.gather(ids, [arrays[i] for i in self._plain_places], offset, places)
        ids = ids.ravel()
        for group in self._groups.values():
            wholes = [arrays[i].reshape(-1, *column.shape) for i, column in group]
            outs = [
                whole[offset : offset + len(ids)] if places is None else np.empty_like(whole[: len(ids)])
                for whole in wholes
            ]
            unpack([(column, column.entries(ids), out) for (_, column), out in zip(group, outs, strict=True)])
            if places is not None:
                for whole, out in zip(wholes, outs, strict=True):
                    whole[places.ravel()] = out


Gatherer = core.Gatherer | PackedGatherer
