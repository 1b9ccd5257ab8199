"""What a format's reader is given, and what it gives back."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from mmreplay._schema.attrs import RATE, require_same_rate
from mmreplay._schema.labels import Label
from mmreplay._schema.meaning import Meaning
from mmreplay._util.arrays import Array, Mask
from mmreplay._util.trees import Path
from mmreplay.errors import FormatError
from mmreplay.formats._containers import dataframes as frames
from mmreplay.formats._containers import images
from mmreplay.formats._containers.columns import (
    DataColumns,
    DataTable,
    IncompleteColumn,
    NotAColumn,
    as_ragged,
    as_text,
    decode_utf8,
    field_of,
    flatten_tree,
    is_numeric,
)
from mmreplay.formats._containers.source import ImportSource
from mmreplay.formats._containers.unpickling import PickledObject
from mmreplay.formats._reading import names, numbered_columns

_T = TypeVar("_T")

DESCRIPTION_KEY = "mmreplay_export"
"""Under it, an export says which field each array is, so that importing it involves no guess."""


@dataclass
class Segment:
    """Consecutive steps of one environment, under the standard names."""

    columns: DataColumns
    where: str  # For messages.
    ends_episode: bool = False  # Its last step does, whatever its flags say.
    is_one_episode: bool = False  # No flag before its last step ends it.
    continues: bool = False  # The part before it.
    may_hide_resets: bool = False  # Its format says nothing of its rows' order, nor has a mark at each reset.
    resets: Mask | None = None  # The steps after which the check has found one.
    labels: dict[str, Any] = field(default_factory=dict)  # Of its first episode.


@dataclass
class ImportContext:
    """One import: its source and options, and what has been understood so far."""

    source: ImportSource
    chosen_names: Mapping[str, str]
    key: str | None
    rows: int | None
    second_axis: str | None
    codec: Any = None
    envs: int | None = None
    is_shuffled: bool = False
    is_one_of_several: bool = False
    memory: dict[Any, Any] = field(default_factory=dict)  # What it has cost a pass over the data to find.
    figures: dict[str, Array] | None = field(default_factory=dict)  # By their notes. None once they are said.
    mapping: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    seen: set[str] = field(default_factory=set)
    attrs: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, Label] = field(default_factory=dict)  # By the first row of their episodes.
    tuple_order: list[str] = field(default_factory=list)
    derive_next_obs: bool = False  # Whether its options leave out steps in the middle.
    takes_text: bool = False
    ragged_groups: list[str] = field(default_factory=list)  # The groups of values and lengths in an export.
    utf8_groups: list[str] = field(default_factory=list)  # Those of them that hold text.
    vector_arrays: list[str] = field(
        default_factory=list
    )  # The arrays of an export whose rows have one value.
    video_fields: set[Path] = field(default_factory=set)  # The fields whose source is video.
    allows_jumps: bool = False  # Whether its steps are in order although their observations jump.
    absent_roles: list[str] = field(default_factory=list)  # Those that an exported task said no field has.
    is_export: bool = False  # Of our own: then only the two flags say anything of episodes.

    def note(self, text: str) -> None:
        self.source.note(text)

    def add_counted_note(self, text: str, *numbers: float) -> None:
        """A note with a {} for each number. They add up over all parts; with a first of 0 it is not said."""
        if self.figures is not None and numbers[0]:
            self.figures[text] = self.figures.get(text, 0) + np.array(numbers, float)

    def say_figures(self) -> None:
        for text, numbers in (self.figures or {}).items():
            self.note(text.format(*(f"{number:.12g}" for number in numbers)))
        self.figures = None

    def add_attrs(self, attrs: Mapping[str, Any]) -> None:
        """Take those of one of the source's files, which must all have one rate."""
        require_same_rate(self.attrs, attrs, f"one file of {self.source.name}", "another")
        self.attrs |= attrs

    def memoize(self, key: Any, find: Callable[[], _T]) -> _T:
        if key not in self.memory:
            self.memory[key] = find()
        found: _T = self.memory[key]
        return found

    def has_chosen(self, name: str) -> bool:
        """Whether the user has said which array is that one."""
        return name in self.chosen_names.values()

    def their_name(self, name: str) -> str:
        return next((theirs for theirs, ours in self.mapping.items() if ours == name), name)

    @property
    def meaning(self) -> Meaning:
        """What its task is told. Shuffled rows are kept apart one by one, so their jumps are no surprise."""
        allows_jumps = self.allows_jumps or self.is_shuffled
        return Meaning(dict.fromkeys(self.absent_roles), jumps="allow" if allows_jumps else None)

    @property
    def has_several_files(self) -> bool:
        return self.is_one_of_several or len(self.source.data_files()) > 1

    def skip(self, path: Path, reason: str) -> None:
        """By its new name, if it has one."""
        self.skipped.setdefault(self.their_name("/".join(path)), reason)

    def content(self, file: str) -> Any:
        """A file's tree, or the part of it that `key` names. An object counts as its attributes."""
        node = self.source.open_tree(file)
        for name in self.key.split("/") if self.key else ():
            inner = as_mapping(node)
            if name not in inner:
                raise FormatError(f"{self.source.name_of(file)} has no {self.key!r}, but {list(inner)[:20]}")
            node = inner[name]
        node = frames.as_table(node, self.source.name_of(file)) if frames.is_dataframe(node) else node
        if isinstance(node, DataTable) and DESCRIPTION_KEY not in node.attrs:
            numbered_columns.gather(node, self.chosen_names, self.source.name_of(file))
        return node

    def contents(self) -> Iterator[tuple[str, Any]]:
        """(where, content) of each file."""
        for file in self.source.data_files():
            yield self.source.name_of(file), self.content(file)

    def first_content(self) -> Any:
        return self.content(self.source.data_files()[0])

    def name_columns(self, tree: Mapping[Any, Any], fixed: Mapping[Path, Path] | None = None) -> DataColumns:
        """A tree's arrays under their new names. `fixed` has those that the format decides."""
        found = flatten_tree(tree)
        for name in (name for name in self.ragged_groups if (name,) not in found):
            group, glue = tuple(name.split("/")), "/" if (*name.split("/"), "values") in found else "."
            found[group] = as_ragged(
                *(found.pop(tuple(f"{name}{glue}{key}".split("/"))) for key in ("values", "lengths"))
            )
            if name in self.utf8_groups:
                found[group] = decode_utf8(found[group])
        self.seen |= {
            glue.join(path[:size]) for path in found for size in range(len(path) + 1) for glue in "/."
        }
        arrays = {path: value for path, value in found.items() if not _is_single(value)}
        for path in found.keys() - arrays.keys():
            if path == (RATE,) and isinstance(found[path], Real) and 0 < found[path] < np.inf:
                self.add_attrs({RATE: np.asarray(found[path]).item()})
            else:
                self.skipped.setdefault("/".join(path), "a single value")
        columns: DataColumns = {}
        for path, ours in names.rename_paths(arrays, self.chosen_names, fixed or {}).items():
            value, theirs = arrays[path], "/".join(path)
            if (
                ours
                and isinstance(value, IncompleteColumn)
                and not (self.rows or theirs in self.chosen_names)
            ):
                raise FormatError(
                    f"{theirs} in {self.source.name} {value.lack}. If the copy is incomplete, fetch it "
                    f"again. If those are its values, pass --map {theirs}={'/'.join(ours)}; and if only the "
                    "first rows were written, --rows"
                )
            if self.takes_text:
                text = value.text if isinstance(value, NotAColumn) else as_text(value)
                value = value if text is None else text
            if ours and not field_of(value) and images.holds_image_files(value):
                value = images.as_image_column(value, self.codec)
            if ours in columns:
                raise FormatError(f"{theirs} and another array would both be {'/'.join(ours)}; see --map")
            if ours and (field_of(value) or (is_numeric(value) and all(value.shape[1:]))):
                columns[ours] = value
                self.mapping |= {theirs: "/".join(ours)} if theirs != names.LACKS_SUCCESSOR else {}
                continue
            reason = value.reason if isinstance(value, NotAColumn) else "not numbers"
            if len(ours) == 1 and ours[0] in names.CORE:
                reason = value.explain() if isinstance(value, NotAColumn) else reason
                raise FormatError(f"{theirs} cannot be stored: {reason}. To leave it out: --map {theirs}=")
            self.skipped.setdefault(theirs, reason if ours else "left out")
        return columns


def _is_single(value: Any) -> bool:
    return not isinstance(value, NotAColumn) and not getattr(value, "shape", None)


def as_mapping(node: Any) -> Mapping[Any, Any]:
    return node.attributes if isinstance(node, PickledObject) else node if isinstance(node, Mapping) else {}


def keys_by_role(node: Any) -> dict[str, str]:
    """For each standard name that a tree's top level has, a key that spells it."""
    keys = [key for key in as_mapping(node) if isinstance(key, str)]
    return {role: key for key in keys for role in names.standard_names([key]).values()}


def roles_in(node: Any) -> set[str]:
    return set(keys_by_role(node))
