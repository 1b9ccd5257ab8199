"""What a format's reader is given, which is an `ImportContext`, and what it yields, which is segments."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from mmreplay._format.task_metadata import LABELS
from mmreplay._schema.labels import Label
from mmreplay._schema.semantics import RATE, ROLES, TaskSemantics, require_same_rate
from mmreplay._util.arrays import Array, Mask
from mmreplay._util.trees import Path
from mmreplay.errors import FormatError
from mmreplay.formats._containers import pickles
from mmreplay.formats._containers.columns import (
    DataTable,
    IncompleteColumn,
    NotAColumn,
    as_images,
    as_ragged,
    as_text,
    field_of,
    flatten_tree,
    is_numeric,
)
from mmreplay.formats._containers.source import ImportSource
from mmreplay.formats._containers.unpickling import PickledObject
from mmreplay.formats._reading import names
from mmreplay.formats._reading.numbered_columns import join_numbered_columns
from mmreplay.formats._reading.segment_columns import SegmentColumns

_T = TypeVar("_T")

DESCRIPTION_KEY = "mmreplay_export"
"""Under this key, an export says which field each array is, so that importing it involves no guess."""


@dataclass
class Segment:
    """Consecutive steps of one environment, under the standard names.

    Attributes:
        where: The file or group that they come from, for messages.
        ends_episode: The last step ends its episode, whatever its flags say.
        is_one_episode: No earlier step ends an episode, whatever its flags say.
        continues: The first step follows the last step of the segment before.
        may_hide_resets: The format promises neither that the rows are in order nor a mark at each reset.
        resets: The steps after which the check of the order has found a reset that had no mark.
        labels: The labels of the first episode.
    """

    columns: SegmentColumns
    where: str
    ends_episode: bool = False
    is_one_episode: bool = False
    continues: bool = False
    may_hide_resets: bool = False
    resets: Mask | None = None
    labels: dict[str, Any] = field(default_factory=dict)


@dataclass
class ImportOptions:
    """The arguments of `import_data` that say how to read a source. `chosen_names` is its `map`."""

    chosen_names: Mapping[str, str]
    key: str | None
    rows: int | None
    second_axis: str | None
    codec: Any
    envs: int | None
    is_shuffled: bool
    derive_next_obs: bool


@dataclass
class ImportContext(ImportOptions):
    """The import of one source: its options, and what has been found out about it so far.

    A reader runs twice with the same context: once to check the source, and once to store its steps.
    """

    source: ImportSource
    source_count: int  # The number of sources in the whole import.
    format: str = ""  # The name of the source's format, once that is known.
    is_first_pass: bool = True

    mapping: dict[str, str] = field(default_factory=dict)  # Our name for each array that is stored.
    skipped: dict[str, str] = field(default_factory=dict)  # The reason for each array that is left out.
    seen_names: set[str] = field(default_factory=set)  # Every array or group that `--map` could name.
    attrs: dict[str, Any] = field(default_factory=dict)
    takes_text: bool = False  # Whether columns of text are stored. Otherwise they are left out.
    video_fields: set[Path] = field(default_factory=set)  # The fields that were decoded from video.
    tuple_order: list[str] = field(default_factory=list)  # The standard names, if steps are tuples.
    allows_jumps: bool = False  # Whether the steps are in order although their observations jump.
    # These count, over the segments whose order the format fixes, the steps that end no episode, and how many
    # of those steps jump.
    inner_steps: int = 0
    inner_jumps: int = 0

    # What one of our own exports says about itself. There, only the two flags say where episodes end.
    is_export: bool = False
    labels: dict[str, Label] = field(default_factory=dict)  # By the episodes' first rows in the current file.
    ragged_groups: list[str] = field(default_factory=list)  # The groups that hold `values` and `lengths`.
    utf8_groups: list[str] = field(default_factory=list)  # Those of them that hold text.
    vector_arrays: list[str] = field(default_factory=list)  # The arrays whose rows have the shape (1,).
    absent_roles: list[str] = field(default_factory=list)  # The roles that the task said no field has.

    _memoized: dict[Any, Any] = field(default_factory=dict)
    _counted_notes: dict[str, Array] = field(default_factory=dict)

    def note(self, text: str) -> None:
        """Record a message for the user. A message that is repeated is shown once."""
        self.source.note(text)

    def add_counted_note(self, text: str, *numbers: float) -> None:
        """Record a message with a {} for each number. The numbers of one text add up over the first pass.

        A call whose first number is 0 does nothing.
        """
        if self.is_first_pass and numbers[0]:
            self._counted_notes[text] = self._counted_notes.get(text, 0) + np.array(numbers, float)

    def end_first_pass(self) -> None:
        """Turn the counted notes, whose totals are known now, into messages."""
        for text, numbers in self._counted_notes.items():
            self.note(text.format(*(f"{number:.12g}" for number in numbers)))
        self.is_first_pass = False

    def skip(self, path: Path, reason: str) -> None:
        """Record that a column is left out. `path` is its new name, but the user is shown the source's."""
        self.skipped.setdefault(self.their_name("/".join(path)), reason)

    def add_attrs(self, attrs: Mapping[str, Any]) -> None:
        """Add the attrs of one of the source's files. All the files must have the same frame rate."""
        require_same_rate(self.attrs, attrs, f"one file of {self.source.name}", "another")
        self.attrs |= attrs

    def memoize(self, key: Any, find: Callable[[], _T]) -> _T:
        """Return `find()`, and keep the result under `key`, so that the second pass need not find it anew."""
        if key not in self._memoized:
            self._memoized[key] = find()
        found: _T = self._memoized[key]
        return found

    def has_chosen(self, name: str) -> bool:
        """Return whether the user has said which array gets that standard name."""
        return name in self.chosen_names.values()

    def their_name(self, name: str) -> str:
        """Return what the source calls the array that has that name here."""
        return next((theirs for theirs, ours in self.mapping.items() if ours == name), name)

    @property
    def semantics(self) -> TaskSemantics:
        """The roles and jumps to give the task. Shuffled rows are stored unlinked, so they may jump."""
        allows_jumps = self.allows_jumps or self.is_shuffled
        return TaskSemantics(dict.fromkeys(self.absent_roles), jumps="allow" if allows_jumps else None)

    @property
    def has_several_files(self) -> bool:
        """Whether the whole import, over all its sources, has more than one file of data."""
        return self.source_count > 1 or len(self.source.data_files) > 1

    def content(self, file: str) -> Any:
        """Return a file's tree, or the part of it that `key` names. A pickled DataFrame becomes a table."""
        where = self.source.name_of(file)
        node = self.source.open_tree(file)
        for name in self.key.split("/") if self.key else ():
            children = as_mapping(node)
            if name not in children:
                raise FormatError(f"{where} has no {self.key!r}, but {list(children)[:20]}")
            node = children[name]
        if pickles.is_dataframe(node):
            node = pickles.dataframe_as_table(node, where)
        if isinstance(node, DataTable) and DESCRIPTION_KEY not in node.attrs:
            join_numbered_columns(node, self.chosen_names, where)
        return node

    def contents(self) -> Iterator[tuple[str, Any]]:
        """Yield the name for messages and the content of each file of data."""
        for file in self.source.data_files:
            yield self.source.name_of(file), self.content(file)

    def first_content(self) -> Any:
        """Return the content of the first file of data, by which a format is recognised."""
        return self.content(self.source.data_files[0])

    def read_description_of(self, tree: Any) -> dict[Path, Path] | None:
        """Call `read_description` on what a file's tree has in its attrs, or in the comment of its npz."""
        description = getattr(tree, "attrs", {}).get(DESCRIPTION_KEY) or getattr(tree, "comment", None)
        return self.read_description(description)

    def read_description(self, description: Any) -> dict[Path, Path] | None:
        """Map each array of an export to its field's path. Return None if we did not write the description.

        The rest of the description, which `Export.describe` has written, goes into this context.
        """
        if description == "unfinished":
            raise FormatError(f"{self.source.name} is an export that did not finish")
        if not isinstance(description, str) or not description.startswith('{"fields": '):
            return None
        content = json.loads(description)
        self.add_attrs(content["attrs"])
        self.is_export = self.takes_text = True
        self.allows_jumps |= content.get("jumps") == "allow"
        self.absent_roles = [role for role in ROLES if role in content.get("absent_roles", ())]
        self.ragged_groups = content.get("ragged", [])
        self.utf8_groups = content.get("utf8", [])
        self.vector_arrays = content.get("vectors", [])
        self.labels = LABELS.apply_entries({}, [content.get("labels", [])])
        return {tuple(key.split("/")): tuple(path) for key, path in content["fields"].items()}

    def name_columns(
        self, tree: Mapping[Any, Any], renames: Mapping[Path, Path] | None = None
    ) -> SegmentColumns:
        """Return the arrays of a tree that can be stored, under their new names, and record the others.

        `renames` holds the new paths that the format prescribes. The empty path leaves an array out. Raise
        `FormatError` if two arrays would get one name, or if one with a standard name cannot be stored.
        """
        arrays = self._find_arrays(tree)
        columns = SegmentColumns()
        for path, ours in names.rename_paths(arrays, self.chosen_names, renames or {}).items():
            theirs = "/".join(path)
            if not ours:
                self.skipped.setdefault(theirs, "left out")
                continue
            value = self._as_column(arrays[path], theirs, ours)
            if ours in columns:
                raise FormatError(f"{theirs} and another array would both be {'/'.join(ours)}; see --map")
            if field_of(value) or (is_numeric(value) and all(value.shape[1:])):
                columns[ours] = value
                if theirs != names.LACKS_SUCCESSOR:
                    self.mapping[theirs] = "/".join(ours)
            elif len(ours) == 1 and ours[0] in names.CORE:
                reason = value.explain() if isinstance(value, NotAColumn) else "not numbers"
                raise FormatError(f"{theirs} cannot be stored: {reason}. To leave it out: --map {theirs}=")
            else:
                reason = value.reason if isinstance(value, NotAColumn) else "not numbers"
                self.skipped.setdefault(theirs, reason)
        return columns

    def _find_arrays(self, tree: Mapping[Any, Any]) -> dict[Path, Any]:
        """Return the leaves of a tree except single values. A single `fps` is added to the attrs."""
        leaves = flatten_tree(tree)
        for name in self.ragged_groups:
            if (name,) not in leaves:
                self._join_ragged_group(leaves, name)
        arrays = {}
        for path, value in leaves.items():
            self.seen_names |= {joint.join(path[:size]) for size in range(len(path) + 1) for joint in "/."}
            if isinstance(value, NotAColumn) or getattr(value, "shape", None):
                arrays[path] = value
            elif path == (RATE,) and isinstance(value, Real) and 0 < float(value) < np.inf:
                self.add_attrs({RATE: np.asarray(value).item()})
            else:
                self.skipped.setdefault("/".join(path), "a single value")
        return arrays

    def _join_ragged_group(self, leaves: dict[Path, Any], name: str) -> None:
        """Replace an export's arrays `name/values` and `name/lengths`, or those with a dot, by one column."""
        group = tuple(name.split("/"))
        joint = "/" if (*group, "values") in leaves else "."
        values = leaves.pop(tuple(f"{name}{joint}values".split("/")))
        lengths = leaves.pop(tuple(f"{name}{joint}lengths".split("/")))
        leaves[group] = as_ragged(values, lengths, is_utf8=name in self.utf8_groups)

    def _as_column(self, value: Any, theirs: str, ours: Path) -> Any:
        """Turn text or image files into a column that can be stored. Return anything else as it is.

        Raise `FormatError` for an array that lacks chunks, unless the user has named it or has given `rows`.
        """
        if isinstance(value, IncompleteColumn) and not (self.rows or theirs in self.chosen_names):
            raise FormatError(
                f"{theirs} in {self.source.name} {value.what_is_missing}. If the copy is incomplete, fetch "
                f"it again. If those are its values, pass --map {theirs}={'/'.join(ours)}; and if only the "
                "first rows were written, --rows"
            )
        if self.takes_text:
            text = value.text if isinstance(value, NotAColumn) else as_text(value)
            value = value if text is None else text
        return as_images(value, self.codec)


def as_mapping(node: Any) -> Mapping[Any, Any]:
    """Return a node's children: a mapping's items, or a pickled object's attributes. A leaf has none."""
    if isinstance(node, PickledObject):
        return node.attributes
    return node if isinstance(node, Mapping) else {}


def keys_by_role(node: Any) -> dict[str, str]:
    """Map standard names to the top-level keys of a tree that spell them, as in `{"actions": "acts"}`."""
    keys = [key for key in as_mapping(node) if isinstance(key, str)]
    return {role: key for key in keys for role in names.standard_names([key]).values()}


def roles_in(node: Any) -> set[str]:
    """Return the standard names that the top level of a tree has, in any spelling."""
    return set(keys_by_role(node))
