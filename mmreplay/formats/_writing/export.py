"""What a format's writer is given: a task's steps, episode by episode."""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mmreplay._api import internal
from mmreplay._api.internal import EpisodeOrder
from mmreplay._format.names import escape
from mmreplay._format.record import FIRST_SOURCE_ATTR, SOURCES_ATTR
from mmreplay._format.task_metadata import LABELS
from mmreplay._sampling.ambiguities import require_rewards
from mmreplay._schema.fields import Field, is_text
from mmreplay._schema.flags import END_FLAGS, ended, terminated
from mmreplay._schema.forms import object_array
from mmreplay._schema.labels import DISCARDED, move_labels
from mmreplay._util.arguments import Progress
from mmreplay._util.arrays import Array, Ids, Mask, squeezed
from mmreplay._util.trees import Path, format_path
from mmreplay.errors import ArgumentError, EmptyError, IdError, StorageError
from mmreplay.formats._containers.columns import BLOCK_BYTES
from mmreplay.formats._containers.scratch import RowSpool, ScratchFolder

IMPORT_ATTRS = (FIRST_SOURCE_ATTR, SOURCES_ATTR)
_CHUNK_BYTES = 2 << 20


class ExportedArray(NamedTuple):
    """One array of a file. The dtype of text is as wide as its longest."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    blocks: Iterable[Array]
    items_of: str | None = None  # The ragged field that it has the items of, in the place of steps.

    row_bytes: int = 0  # On average, if its dtype does not tell.

    @property
    def chunks(self) -> tuple[int, ...]:
        """A power of two of rows, so that blocks hold whole chunks."""
        rows = _rows_within(_CHUNK_BYTES, self.row_bytes or math.prod(self.shape[1:]) * self.dtype.itemsize)
        return (min(rows, max(self.shape[0], 1)), *self.shape[1:])

    def write_to(self, array: Any) -> None:
        first = 0
        for block in self.blocks:
            array[first : first + len(block)] = block
            first += len(block)


class Export:
    """It always has both flags, as bools. An episode that ended without one, or was cut, is truncated.

    Flags by agent give one flag a step too, and are kept under other names.
    """

    def __init__(
        self, task: Any, dest: str, progress: Progress, scratch: ScratchFolder, only_whole: bool = False
    ) -> None:
        """With `only_whole`, the episodes that lack their beginning or their end are left out."""
        self.task, self.dest, self.name, self._progress = task, dest, os.path.basename(dest), progress
        self.notes: list[str] = []
        order = internal.order_episodes(task)
        if only_whole and not order.is_whole.all():
            order = self._whole_episodes(order)
        internal.require_no_jumps(task, order)
        self.ids, self.episode_stops, self.is_finished = order.ids, order.stops, order.is_finished
        if not (order.is_whole if self.is_finished else order.is_whole[:-1]).all():
            self.notes.append(
                f"{np.count_nonzero(~order.is_whole)} of the {len(self.episode_stops)} episodes lack their "
                "beginning or their end; one that was cut is marked as truncated"
            )
        # By each episode's first row in the export.
        labels = move_labels(internal.labels_of(task), order.first_ids, np.append(0, self.episode_stops)[:-1])
        self._labels = {name: own for name, own in labels.items() if len(own.first_ids) and name != DISCARDED}
        self.step_count = len(self.ids)
        if not self.step_count:
            raise EmptyError(
                f"task {task.name!r} is empty, or all of it is left out, so there is nothing to export",
                task.name,
            )
        self._roles = internal.steps_of(task).roles
        self._stored = dict(self._roles.fields)
        self._paths = {path: self._exported_path(path) for path in self._stored}
        self.fields: dict[Path, Field] = {self._paths[path]: field for path, field in self._stored.items()}
        self.fields |= {(flag,): Field((), "bool") for flag in END_FLAGS}
        for flag in END_FLAGS:
            if names := {self._paths[path][0] for path in self._roles.parts(flag).values()} - {flag}:
                self.notes.append(
                    f"{flag} is one flag for the whole episode; the agents' are in {min(names)}"
                )
        self._utf8: set[Path] = set()
        self._done_bytes = 0
        self._total_bytes = self.step_count * sum(field.row_bytes for field in self.fields.values())
        self._mutable = self._spooled_mutable_values(scratch)

    def _spooled_mutable_values(self, scratch: ScratchFolder) -> dict[Path, RowSpool]:
        """Most formats are written field by field, and would get half of an update that came in between."""
        fields = {path: field for path, field in self._stored.items() if field.mutable}
        if len(fields) < 2:
            return {}
        step = _rows_within(BLOCK_BYTES, sum(field.row_bytes for field in fields.values()))
        spools = {path: RowSpool(scratch.path(), field.shape, field.dtype) for path, field in fields.items()}
        for _, ids in self._runs(0, self.step_count, step, []):
            block = self._read([*fields], ids)
            for path, spool in spools.items():
                spool.append(block[path])
        return spools

    def _read(self, paths: list[Path], ids: Ids) -> dict[Path, Array]:
        try:
            return internal.read_values(self.task, paths, ids)
        except IdError:
            raise StorageError(
                f"steps of task {self.task.name!r} were evicted during the export; export a snapshot"
            ) from None

    def _whole_episodes(self, order: EpisodeOrder) -> EpisodeOrder:
        lengths = np.diff(order.stops, prepend=0)
        kept = order.is_whole
        if not kept.any():
            raise ArgumentError(
                f"this format holds only whole episodes, and none of the {len(order.ids)} steps from task "
                f"{self.task.name!r} is in one: each episode lacks its beginning, its end or steps in "
                "between. Select whole episodes, end open ones with a flag or end_episode(), or export as "
                "hdf5, npz, parquet or zarr, which hold any steps"
            )
        self.notes.append(
            f"left out, since this format holds only whole episodes: {lengths[~kept].sum()} steps of "
            f"{len(np.unique(order.first_ids[~kept]))} episodes that are cut, unfinished or partly selected"
        )
        ids = order.ids[np.repeat(kept, lengths)]
        return EpisodeOrder(ids, np.cumsum(lengths[kept]), order.first_ids[kept], True, kept[kept])

    def _exported_path(self, path: Path) -> Path:
        """Return a field's name in the export, in which every role has its standard name."""
        role, rest = self._roles.locate(path)
        if role is None and path[0] not in {*self._roles.names, *self._roles.meaning.given, *END_FLAGS}:
            return path
        if role is None:
            name, rest = f"{path[0]}_", path[1:]
        elif role in END_FLAGS and (rest or squeezed(self._stored[path].shape)):
            name = f"agent_{role}"
        else:
            return (role, *rest)
        while any(other[0] == name for other in self._stored):
            name += "_"
        return (name, *rest)

    def episode_bounds(self) -> Iterator[tuple[int, int]]:
        """Yield each episode's first row in the export, and the row after its last."""
        return pairwise([0, *self.episode_stops.tolist()])

    def require_known_rewards(self) -> None:
        """For a format with a place for the rewards, refuse a task in which they are in doubt."""
        internal.run_on_steps(self.task, lambda steps, _: require_rewards(steps))

    def leave_out(self, is_left_out: Callable[[Path, Field], object], reason: str) -> None:
        if paths := [path for path, field in self.fields.items() if is_left_out(path, field)]:
            self.notes.append(f"left out, since {reason}: {', '.join(map(format_path, paths))}")
            self._total_bytes -= self.step_count * sum(self.fields.pop(path).row_bytes for path in paths)

    def require_no_nul(self, where: str) -> None:
        """For a format whose text ends at one."""

        def has_one(path: Path, field: Field) -> bool:
            blocks = self.blocks([path], is_counted=False) if is_text(field) else ()
            return any("\0" in text for _, block in blocks for text in block[path])

        self.leave_out(has_one, f"text in {where} cannot hold a NUL")

    def arrays(self, keys: Mapping[Path, str], separator: str) -> Iterator[ExportedArray]:
        """An array for each field. A ragged one has two: "values", its items end to end, and "lengths"."""
        for path, key in keys.items():
            field = self.fields[path]
            if field.form.has_fixed_shape:
                yield ExportedArray(key, (self.step_count, *field.shape), field.dtype, self._rows(path))
                continue
            lengths = self.lengths(path)
            if is_text(field):
                dtype = np.dtype(f"U{max(lengths.max(), 1)}")
                yield ExportedArray(
                    key, (self.step_count,), dtype, self._rows(path), None, int(lengths.mean()) + 16
                )
            else:
                yield ExportedArray(f"{key}{separator}lengths", lengths.shape, lengths.dtype, [lengths])
                items = (np.concatenate(cells.tolist()) for cells in self._rows(path))
                yield ExportedArray(
                    f"{key}{separator}values", (int(lengths.sum()), *field.shape[1:]), field.dtype, items, key
                )

    def lengths(self, path: Path) -> Ids:
        """The number of characters or items that each step has in a text or ragged field."""
        return np.concatenate([np.fromiter(map(len, cells), np.int64) for cells in self._rows(path, False)])

    def store_as_utf8(self, path: Path) -> None:
        """From now on, a text field is given as ragged bytes."""
        self._utf8.add(path)
        self.fields[path] = Field((None,), "uint8")

    def _rows(self, path: Path, is_counted: bool = True) -> Iterator[Array]:
        for _, block in self.blocks([path], is_counted=is_counted):
            if path in self._utf8:
                yield object_array([np.frombuffer(text.encode(), np.uint8) for text in block[path]])
            else:
                yield block[path]

    def array_names(self, renamed: Mapping[str, str], separator: str) -> dict[Path, str]:
        """The name of each field in the file."""
        keys = {
            path: separator.join(map(escape, (renamed.get(path[0], path[0]), *path[1:])))
            for path in self.fields
        }
        if len(set(keys.values())) < len(keys):
            raise ArgumentError(f"two fields of task {self.task.name!r} would get one name in this format")
        return keys

    def describe(self, keys: Mapping[Path, str]) -> str:
        attrs = {key: value for key, value in self.attrs.items() if key not in IMPORT_ATTRS}
        content: dict[str, Any] = {"fields": {key: path for path, key in keys.items()}, "attrs": attrs}
        if vectors := [key for p, key in keys.items() if self.fields[p].shape == (1,)]:
            content["vectors"] = vectors
        if ragged := [key for path, key in keys.items() if self.fields[path].shape[:1] == (None,)]:
            content["ragged"] = ragged
        meaning = self._roles.meaning
        if meaning.jumps == "allow":
            content["jumps"] = meaning.jumps
        if absent := [role for role, path in meaning.given.items() if path is None and role not in END_FLAGS]:
            content["absent_roles"] = absent
        if self._utf8:
            content["utf8"] = [key for path, key in keys.items() if path in self._utf8]
        if self._labels:
            content["labels"] = LABELS.to_entry(self._labels)
        return json.dumps(content)

    def blocks(
        self, paths: Sequence[Path], start: int = 0, stop: int | None = None, is_counted: bool = True
    ) -> Iterator[tuple[int, dict[Path, Array]]]:
        """(first row, arrays). Text and ragged values are cells."""
        stop = self.step_count if stop is None else stop
        flags = self._roles.flags.values()
        wanted = [path for path in self._stored if self._paths[path] in paths or path in flags]
        row_bytes = sum(self.fields[path].row_bytes for path in paths)
        step = _rows_within(2 * BLOCK_BYTES, row_bytes + 8)
        varied = [path for path in wanted if not self._stored[path].form.has_fixed_shape]
        for first, ids in self._runs(start, stop, step, varied):
            block = self._read([path for path in wanted if path not in self._mutable], ids)
            for path in self._mutable.keys() & wanted:
                block[path] = self._mutable[path].take(np.arange(first, first + len(ids)))
            terminals, truncations = self._flags(block, ids)
            block = {self._paths[path]: block[path] for path in wanted}
            ends = self.episode_stops if self.is_finished else self.episode_stops[:-1]
            last = (
                ends[ends.searchsorted(first, "right") : ends.searchsorted(first + len(ids), "right")]
                - 1
                - first
            )
            truncations[last] |= ~terminals[last]
            yield first, block | {("terminals",): terminals, ("truncations",): truncations}
            self._done_bytes += len(ids) * row_bytes * is_counted
            self._progress(self._done_bytes, self._total_bytes)

    def _flags(self, block: Mapping[Path, Array], ids: Ids) -> tuple[Mask, Mask]:
        """Return whether each step is a terminal one, and whether it is truncated."""
        rows = self._roles.read_flags(lambda path, _: block[path], ids)
        rule = len(ids), self._roles.meaning.ends
        terminals = terminated(rows, *rule)
        truncations = ended({flag: own for flag, own in rows.items() if flag[0] == "truncations"}, *rule)
        return terminals, truncations | (ended(rows, *rule) & ~terminals)

    def _runs(self, start: int, stop: int, step: int, varied: list[Path]) -> Iterator[tuple[int, Ids]]:
        """(first row, ids) of up to that many rows, and of fewer where their values are large."""
        for first in range(start, stop, step):
            ids = self.ids[first : min(first + step, stop)]
            sizes = internal.stored_bytes(self.task, varied, ids)
            cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // (2 * BLOCK_BYTES))) + 1
            yield from zip([first, *(first + cuts).tolist()], np.split(ids, cuts), strict=True)

    @property
    def attrs(self) -> dict[str, Any]:
        return internal.attrs_of(self.task)


def _rows_within(size_bytes: int, row_bytes: int) -> int:
    return 1 << (max(size_bytes // row_bytes, 1).bit_length() - 1)
