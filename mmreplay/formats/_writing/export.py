"""What a format's writer is given: a task's steps, episode by episode."""

import json
import math
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mmreplay._api import internal
from mmreplay._api.internal import EpisodeOrder
from mmreplay._api.selection import LocalSteps
from mmreplay._format.names import escape
from mmreplay._format.record import FIRST_SOURCE_ATTR, SOURCES_ATTR
from mmreplay._format.task_metadata import LABELS
from mmreplay._sampling.ambiguities import require_rewards
from mmreplay._schema.element_names import names_by_path
from mmreplay._schema.fields import Field, is_text
from mmreplay._schema.flags import END_FLAGS, ended, terminated
from mmreplay._schema.forms import object_array
from mmreplay._schema.labels import DISCARDED, move_labels
from mmreplay._util.arguments import Progress
from mmreplay._util.arrays import BLOCK_BYTES, Array, Ids, squeezed
from mmreplay._util.trees import Path, format_path
from mmreplay.errors import ArgumentError, EmptyError, IdError, StorageError
from mmreplay.formats._containers.scratch import RowSpool, ScratchFolder

_IMPORT_ATTRS = (FIRST_SOURCE_ATTR, SOURCES_ATTR)  # They are about this task alone, and are not exported.
_CHUNK_BYTES = 2 << 20


class ExportedArray(NamedTuple):
    """One array to write to a file, with its values in `blocks`. Text has a dtype that holds its longest."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    blocks: Iterable[Array]
    items_of: str | None = None  # A ragged field's name, if the rows are its items and not steps.
    row_bytes: int = 0  # The average size of a row, if the dtype does not tell it.

    @property
    def chunks(self) -> tuple[int, ...]:
        """A shape for chunks. Its number of rows is a power of two, so that blocks hold whole chunks."""
        rows = _rows_within(_CHUNK_BYTES, self.row_bytes or math.prod(self.shape[1:]) * self.dtype.itemsize)
        return (min(rows, max(self.shape[0], 1)), *self.shape[1:])

    def write_to(self, array: Any) -> None:
        """Copy the values into an array of h5py or zarr."""
        first = 0
        for block in self.blocks:
            array[first : first + len(block)] = block
            first += len(block)


class Export:
    """The steps of a task or selection, as rows that go episode by episode. Every step is checked first.

    Fields that have a role appear under its standard name. There are always both flags, as one bool a step,
    and an episode that ended without a flag, or was cut, is truncated. If a flag has a value for each
    agent, those values are kept under another name, such as `agent_terminals`.

    Attributes:
        dest: The path or URL that is written.
        fields: The fields that have not been left out, by their paths in the export.
        step_count: The number of rows.
        episode_stops: The row after each episode's last.
        is_finished: Whether the last episode is over. If it is not, its last row gets no flag.
        notes: The messages for the user. A writer may add some.
    """

    def __init__(
        self, task: LocalSteps, dest: str, progress: Progress, scratch: ScratchFolder, *, only_whole: bool
    ) -> None:
        """With `only_whole`, the episodes that lack their beginning or their end are left out."""
        self.task, self.dest = task, dest
        self.notes: list[str] = []
        order = self._order_steps(only_whole)
        self._ids, self.episode_stops, self.is_finished = order.ids, order.stops, order.is_finished
        self.step_count = len(order.ids)
        first_rows = np.append(0, order.stops)[:-1]
        labels = move_labels(internal.labels_of(task), order.first_ids, first_rows)
        self._labels = {name: own for name, own in labels.items() if len(own.first_ids) and name != DISCARDED}

        self._roles = internal.steps_of(task).roles
        self._stored = self._roles.fields
        self._exported_paths = {path: self._exported_path(path) for path in self._stored}
        self.fields = {self._exported_paths[path]: field for path, field in self._stored.items()}
        for flag in END_FLAGS:
            self.fields[flag,] = Field((), "bool")
            kept_as = {self._exported_paths[path][0] for path in self._roles.parts(flag).values()} - {flag}
            if kept_as:
                self.notes.append(
                    f"{flag} is one flag for the whole episode; the agents' are in {min(kept_as)}"
                )
        self._utf8_paths: set[Path] = set()

        self._progress = progress
        self._done_bytes = 0
        self._total_bytes = self.step_count * sum(field.row_bytes for field in self.fields.values())
        self._mutable_copies = self._copy_mutable_values(scratch)

    def _order_steps(self, only_whole: bool) -> EpisodeOrder:
        """Return the steps to export, episode by episode. Raise an error if there are none."""
        order = internal.order_episodes(self.task)
        if only_whole and not order.is_whole.all():
            order = self._keep_whole_episodes(order)
        internal.require_no_jumps(self.task, order)
        name = self.task.name
        if not len(order.ids):
            raise EmptyError(
                f"task {name!r} is empty, or all of it is left out, so there is nothing to export", name
            )
        if not (order.is_whole if order.is_finished else order.is_whole[:-1]).all():
            self.notes.append(
                f"{np.count_nonzero(~order.is_whole)} of the {len(order.stops)} episodes lack their "
                "beginning or their end; one that was cut is marked as truncated"
            )
        return order

    def _keep_whole_episodes(self, order: EpisodeOrder) -> EpisodeOrder:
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
        ids, stops = order.ids[np.repeat(kept, lengths)], np.cumsum(lengths[kept])
        return EpisodeOrder(ids, stops, order.first_ids[kept], is_finished=True, is_whole=kept[kept])

    def _exported_path(self, path: Path) -> Path:
        """Return a field's name in the export, in which every role has its standard name."""
        role, rest = self._roles.locate(path)
        if role is None:
            if path[0] not in {*self._roles.names, *self._roles.semantics.given, *END_FLAGS}:
                return path
            name, rest = f"{path[0]}_", path[1:]  # It has a role's name without having that role.
        elif role in END_FLAGS and (rest or squeezed(self._stored[path].shape)):
            name = f"agent_{role}"
        else:
            return (role, *rest)
        return (unused_name(name, {other[0] for other in self._stored}), *rest)

    def _copy_mutable_values(self, scratch: ScratchFolder) -> dict[Path, RowSpool]:
        """Copy the mutable fields aside together, if there are several.

        Most formats are written field by field, and would get half of an update that came in between.
        """
        fields = {path: field for path, field in self._stored.items() if field.mutable}
        if len(fields) < 2:
            return {}
        most_rows = _rows_within(BLOCK_BYTES, sum(field.row_bytes for field in fields.values()))
        spools = {path: RowSpool(scratch.path(), field.shape, field.dtype) for path, field in fields.items()}
        for start in range(0, self.step_count, most_rows):
            block = self._read([*fields], self._ids[start : start + most_rows])
            for path, spool in spools.items():
                spool.append(block[path])
        return spools

    # What a writer settles before it writes

    @property
    def text_paths(self) -> list[Path]:
        """The paths of those of `fields` that hold text."""
        return [path for path, field in self.fields.items() if is_text(field)]

    @property
    def ragged_paths(self) -> list[Path]:
        """The paths of those of `fields` whose first axis has any length."""
        return [path for path, field in self.fields.items() if None in field.shape]

    def require_known_rewards(self) -> None:
        """Raise `AmbiguityError` if it is in doubt which field holds the rewards."""
        internal.run_on_steps(self.task, lambda steps, _: require_rewards(steps))

    def leave_out(self, unwanted: Iterable[Path], reason: str) -> None:
        """Remove those paths from `fields`, and tell the user why. The note keeps the fields' order."""
        if paths := sorted(set(unwanted), key=list(self.fields).index):
            self.notes.append(f"left out, since {reason}: {', '.join(map(format_path, paths))}")
            for path in paths:
                self._total_bytes -= self.step_count * self.fields.pop(path).row_bytes

    def leave_out_text_with_nul(self, container: str) -> None:
        """For a `container` whose text ends at a NUL, leave out each text field that has one."""

        def has_nul(path: Path) -> bool:
            blocks = self._field_blocks(path, counts_as_progress=False)
            return any("\0" in text for block in blocks for text in block)

        self.leave_out(filter(has_nul, self.text_paths), f"text in {container} cannot hold a NUL")

    def store_as_utf8(self, path: Path) -> None:
        """Have `arrays` give a text field as ragged bytes."""
        self._utf8_paths.add(path)
        self.fields[path] = Field((None,), "uint8")

    def array_names(self, renamed: Mapping[str, str], separator: str) -> dict[Path, str]:
        """Return each field's name in the file. `renamed` has the format's own names for top-level fields."""
        names = {}
        for path in self.fields:
            names[path] = separator.join(map(escape, (renamed.get(path[0], path[0]), *path[1:])))
        if len(set(names.values())) < len(names):
            raise ArgumentError(f"two fields of task {self.task.name!r} would get one name in this format")
        return names

    # What a writer writes

    @property
    def attrs(self) -> dict[str, Any]:
        return internal.attrs_of(self.task)

    def describe(self, names: Mapping[Path, str]) -> str:
        """Return JSON from which an import restores the fields of those arrays, the attrs and the labels."""
        semantics = self._roles.semantics
        content = {
            "fields": {name: path for path, name in names.items()},  # An import expects this key first.
            "attrs": {key: value for key, value in self.attrs.items() if key not in _IMPORT_ATTRS},
        }
        absent = (role for role, path in semantics.given.items() if path is None)
        named = names_by_path(self.fields)
        optional = {
            "vectors": [name for path, name in names.items() if self.fields[path].shape == (1,)],
            "ragged": [names[path] for path in self.ragged_paths if path in names],
            "element_names": {name: named[path] for path, name in names.items() if path in named},
            "jumps": "allow" if semantics.jumps == "allow" else None,
            "absent_roles": [role for role in absent if role not in END_FLAGS],
            "utf8": [name for path, name in names.items() if path in self._utf8_paths],
            "labels": LABELS.to_entry(self._labels) if self._labels else None,
        }
        return json.dumps(content | {key: value for key, value in optional.items() if value})

    def episode_bounds(self) -> Iterator[tuple[int, int]]:
        """Yield each episode's first row in the export, and the row after its last."""
        return pairwise([0, *self.episode_stops.tolist()])

    def arrays(self, names: Mapping[Path, str], separator: str) -> Iterator[ExportedArray]:
        """Yield an array for each field. A ragged one has two: "lengths", and its items as "values"."""
        for path, name in names.items():
            field, blocks = self.fields[path], self._field_blocks(path)
            if field.form.has_fixed_shape:
                yield ExportedArray(name, (self.step_count, *field.shape), field.dtype, blocks)
                continue
            lengths = self.lengths(path)
            if is_text(field):
                dtype = np.dtype(f"U{max(lengths.max(), 1)}")
                yield ExportedArray(name, lengths.shape, dtype, blocks, row_bytes=int(lengths.mean()) + 16)
            else:
                yield ExportedArray(f"{name}{separator}lengths", lengths.shape, lengths.dtype, [lengths])
                shape = (int(lengths.sum()), *field.shape[1:])
                items = (np.concatenate(block.tolist()) for block in blocks)
                yield ExportedArray(f"{name}{separator}values", shape, field.dtype, items, items_of=name)

    def lengths(self, path: Path) -> Ids:
        """Return the number of characters or items that each step has in a text or ragged field."""
        blocks = self._field_blocks(path, counts_as_progress=False)
        return np.concatenate([np.fromiter(map(len, block), np.int64) for block in blocks])

    def _field_blocks(self, path: Path, *, counts_as_progress: bool = True) -> Iterator[Array]:
        for _, block in self.blocks([path], counts_as_progress=counts_as_progress):
            if path in self._utf8_paths:
                yield object_array([np.frombuffer(text.encode(), np.uint8) for text in block[path]])
            else:
                yield block[path]

    def blocks(
        self, paths: list[Path], start: int = 0, stop: int | None = None, *, counts_as_progress: bool = True
    ) -> Iterator[tuple[int, dict[Path, Array]]]:
        """Yield the rows from `start` to `stop` in blocks: each block's first index, and its arrays.

        A block has the fields at `paths` and both flags. Variable-length values are not padded.
        """
        flags = self._roles.flags.values()
        needed = [path for path in self._stored if self._exported_paths[path] in paths or path in flags]
        row_bytes = sum(self.fields[path].row_bytes for path in paths)
        stop = self.step_count if stop is None else stop
        for first, ids in self._split_rows(start, stop, row_bytes, needed):
            stored = self._read([path for path in needed if path not in self._mutable_copies], ids)
            for path in self._mutable_copies.keys() & needed:
                stored[path] = self._mutable_copies[path].take(np.arange(first, first + len(ids)))
            block = {self._exported_paths[path]: stored[path] for path in needed}
            yield first, block | self._end_flags(stored, first, ids)
            if counts_as_progress:
                self._done_bytes += len(ids) * row_bytes
            self._progress(self._done_bytes, self._total_bytes)

    def _split_rows(
        self, start: int, stop: int, row_bytes: int, paths: list[Path]
    ) -> Iterator[tuple[int, Ids]]:
        """Yield each block's first index and its ids. Large variable-length values make blocks shorter."""
        most_rows = _rows_within(2 * BLOCK_BYTES, row_bytes + 8)
        variable = [path for path in paths if not self._stored[path].form.has_fixed_shape]
        for first in range(start, stop, most_rows):
            ids = self._ids[first : min(first + most_rows, stop)]
            sizes = internal.stored_bytes(self.task, variable, ids)
            cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // (2 * BLOCK_BYTES))) + 1
            yield from zip([first, *(first + cuts).tolist()], np.split(ids, cuts), strict=True)

    def _read(self, paths: list[Path], ids: Ids) -> dict[Path, Array]:
        try:
            return internal.read_values(self.task, paths, ids)
        except IdError:
            raise StorageError(
                f"steps of task {self.task.name!r} were evicted during the export; export a snapshot"
            ) from None

    def _end_flags(self, stored: Mapping[Path, Array], first: int, ids: Ids) -> dict[Path, Array]:
        """Return the two flags of the block that begins at the row `first`, from its stored values."""
        flags = self._roles.read_flags(lambda path, _: stored[path], ids)
        count, rule = len(ids), self._roles.semantics.ends
        terminals = terminated(flags, count, rule)
        timeouts = {path: rows for path, rows in flags.items() if path[0] == "truncations"}
        truncations = ended(timeouts, count, rule) | (ended(flags, count, rule) & ~terminals)
        stops = self.episode_stops if self.is_finished else self.episode_stops[:-1]
        low, high = stops.searchsorted([first, first + count], "right")
        last_rows = stops[low:high] - 1 - first
        truncations[last_rows] |= ~terminals[last_rows]
        return {("terminals",): terminals, ("truncations",): truncations}


def unused_name(name: str, taken: Container[str]) -> str:
    """Return the name, with as many "_" after it as it takes to differ from those that are taken."""
    while name in taken:
        name += "_"
    return name


def _rows_within(size_bytes: int, row_bytes: int) -> int:
    """Return the largest power of two of rows that fits in that size, and at least 1."""
    return 1 << (max(size_bytes // row_bytes, 1).bit_length() - 1)
