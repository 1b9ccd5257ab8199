"""The data that criteria are tested on: the columns of a run of steps, or of a table of episodes."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mmreplay._conditions.filters import ColumnName
from mmreplay._sampling.steps import Steps
from mmreplay._schema.labels import NO_IDS, Label, LabelColumn, merge_labels, move_labels
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Path, field_path, format_path, resolve_path
from mmreplay.errors import ArgumentError

_IDS = ("ids",)  # The path of the column that holds the steps' ids.
# The column with each step's position in its episode. A field of that name comes first.
POSITIONS = "episode_positions"


class StepColumns(Mapping[str, Any]):
    """The steps from `start` to before `stop`, nested like a batch. A `where=` function receives this object.

    Erased steps are left out. A field is read only when it is asked for. Mutable fields are refused, since a
    step is tested only once. `id_offset` is added to a shard's ids to give those of its cluster. With
    `prefix`, the object stands for that group of fields.

    The column `episode_positions` is there when it is asked for. It is not listed, since no batch has it.
    """

    def __init__(self, steps: Steps, start: int, stop: int, id_offset: int, prefix: Path = ()) -> None:
        self._steps = steps
        self._range = start, stop
        self._id_offset = id_offset
        self._prefix = prefix
        self.ids = steps.erased.gaps(start, stop).members() if steps.erased else np.arange(start, stop)
        self.size = len(self.ids)
        self._read_for_filters: dict[Path, Array] = {}

    def __iter__(self) -> Iterator[str]:
        depth = len(self._prefix)
        paths = [path for path, field in self._steps.fields.items() if not field.mutable] + [_IDS]
        return iter(dict.fromkeys(path[depth] for path in paths if path[:depth] == self._prefix))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __contains__(self, key: object) -> bool:
        return key in list(iter(self))

    def __getitem__(self, key: str | Path) -> Any:
        steps = self._steps
        path = resolve_path(steps.fields, self._prefix + field_path(key))
        if self._is_computed(path):
            return self._read(path)
        if steps.paths_under(path) != [path]:
            return StepColumns(steps, *self._range, self._id_offset, path)
        return steps.fields[path].form.to_batch(self._read(path))

    def _is_computed(self, path: Path) -> bool:
        """Whether a column comes from the index, and not from a field."""
        if path == (POSITIONS,):
            return all(field[0] != POSITIONS for field in self._steps.fields)
        return path == _IDS

    def for_filter(self, name: ColumnName) -> LabelColumn:
        """Return one value for each step. A field is read once, however often a filter names it."""
        path = self._resolve_name(name)
        if path not in self._read_for_filters:
            self._read_for_filters[path] = self._read(path)
        return LabelColumn(_scalar_per_row(name, self._read_for_filters[path]), np.ones(self.size, bool))

    def _resolve_name(self, name: ColumnName) -> Path:
        """Return the path of the field that a filter means. Raise if a filter cannot test it."""
        fields = self._steps.fields
        path = resolve_path(fields, name.path)
        if path not in fields:
            paths = {"/".join(each): each for each in (*fields, _IDS)}
            path = paths.get(_match_name("/".join(path), paths) or "", path)
        if self._is_computed(path):
            return path
        try:
            is_group = self._steps.paths_under(path) != [path]
        except ArgumentError as error:
            raise ArgumentError(
                f"{error}, and there is {POSITIONS} too. For a label or a column of episodes(), pass "
                "episodes= (in the shell, --where)"
            ) from None
        if is_group or not fields[path].form.is_filterable:
            raise group_or_ragged_error(path)
        return path

    def _read(self, path: Path) -> Array:
        if path == _IDS:
            return self.ids + self._id_offset
        if self._is_computed(path):
            return self._steps.links.positions(self.ids)
        if self._steps.fields[path].mutable:
            raise ArgumentError(
                f"where= cannot follow {format_path(path)}, which is mutable; label the episodes instead"
            )
        start, stop = self._range
        return (
            self._steps.read(path, start, stop)
            if self.size == stop - start
            else self._steps.take(path, self.ids)
        )


def group_or_ragged_error(path: Path) -> ArgumentError:
    return ArgumentError(
        f"{format_path(path)} is a group or ragged; give where= a function, or a field in it"
    )


class EpisodeColumns(NamedTuple):
    """A table with one row for each episode. A label's values are looked up when they are asked for."""

    builtin: Mapping[str, Array]  # The columns that every episode has, such as `first_ids` and `returns`.
    labels: Mapping[str, Label]  # They may hold values of other episodes too.
    identities: Ids = NO_IDS  # The numbers that a split hashes. See `_engine/query/identities.py`.
    id_offset: int = 0  # It is added to a shard's ids to give those of its cluster.

    @property
    def size(self) -> int:
        return len(self.builtin["first_ids"])

    @property
    def names(self) -> list[str]:
        return [*self.builtin, *self.labels]

    def column(self, name: str) -> LabelColumn:
        """Return the column in new arrays. If there is none of that name, all its values are missing."""
        if name in self.labels:
            return self.labels[name].column(self.builtin["first_ids"])
        if name not in self.builtin:
            return LabelColumn.missing(self.size)
        values = self.builtin[name] + self.id_offset if name == "first_ids" else self.builtin[name].copy()
        return LabelColumn(values, np.ones(self.size, bool))

    def shown(self) -> dict[str, Array]:
        """Return the table as users get it, in new arrays."""
        return {name: self.column(name).shown() for name in self.names}

    def for_cluster(self) -> "EpisodeColumns":
        """Return the table as a shard sends it: with the cluster's ids, and no other episode's labels."""
        first_ids = self.column("first_ids").values
        labels = move_labels(self.labels, self.builtin["first_ids"], first_ids)
        builtin = {**self.builtin, "first_ids": first_ids}
        return EpisodeColumns(builtin, labels, self.identities + self.id_offset)

    @classmethod
    def concatenate(cls, parts: Sequence["EpisodeColumns"]) -> "EpisodeColumns":
        """Concatenate the tables that several shards have sent. Each has only its own episodes' labels."""
        filled = [part for part in parts if part.size] or parts[:1]
        builtin = {name: np.concatenate([part.builtin[name] for part in filled]) for name in parts[0].builtin}
        names = dict.fromkeys(name for part in parts for name in part.labels)
        labels = {name: [part.labels[name] for part in parts if name in part.labels] for name in names}
        merged = {name: merge_labels(values) for name, values in labels.items()}
        return cls(builtin, merged, np.concatenate([part.identities for part in filled]))

    def resolve_name(self, name: ColumnName) -> str | None:
        """Return the name of the column that a filter means, or None if there is no such column."""
        return _match_name("/".join(name.path), self.names)

    def for_filter(self, name: ColumnName) -> LabelColumn:
        """Return one value for each episode. Several agents' returns are summed, unless one is named."""
        resolved = self.resolve_name(name)
        if resolved is None:
            return LabelColumn.missing(self.size)
        values, is_set = self.column(resolved)
        if resolved == "returns":
            values = values.real if name.element else values.real.sum(axis=tuple(range(1, values.ndim)))
        return LabelColumn(_scalar_per_row(name, values), is_set)


def _match_name(name: str, names: Iterable[str]) -> str | None:
    """Return which of `names` the user means, or None.

    Letter case matters only if two of the names differ by it alone.
    """
    alike = [each for each in names if each.lower() == name.lower()]
    if name in alike:
        return name
    return alike[0] if len(alike) == 1 else None


def _scalar_per_row(name: ColumnName, values: Array) -> Array:
    """Return the element of each row that the name stands for. Raise unless that is one real value."""
    shape = values.shape[1:]
    if name.element:
        sizes = zip(name.element, shape, strict=False)
        if len(name.element) > len(shape) or not all(-size <= index < size for index, size in sizes):
            raise ArgumentError(f"there is no {name}, since {ColumnName(name.path)} has the shape {shape}")
        index: Any = (slice(None), *name.element)
        values = values[index]
    if math.prod(values.shape[1:]) != 1:
        example = ColumnName(name.path, name.element + (0,) * (values.ndim - 1))
        raise ArgumentError(
            f"{name} has the shape {values.shape[1:]}; name one element, such as {example}, "
            "or pass a function"
        )
    if values.dtype.kind == "c":
        raise ArgumentError(f"{name} is complex, and a filter compares real numbers; pass a function")
    return values.reshape(len(values))
