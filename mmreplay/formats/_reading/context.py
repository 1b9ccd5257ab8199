"""What a format's reader is given, which is an `ImportContext`, and what it yields, which is segments."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from mmreplay._format.task_metadata import LABELS
from mmreplay._schema.element_names import KnownNames, checked_names
from mmreplay._schema.labels import Label
from mmreplay._schema.semantics import RATE, ROLES, TaskSemantics, require_same_rate
from mmreplay._util.arrays import Array, Mask
from mmreplay._util.classes import lazy_property
from mmreplay._util.trees import Path
from mmreplay.errors import ArgumentError, FormatError
from mmreplay.formats._containers import columns as kinds
from mmreplay.formats._containers.image_files import as_images
from mmreplay.formats._containers.source import ImportSource
from mmreplay.formats._containers.values import flatten_tree
from mmreplay.formats._reading import names
from mmreplay.formats._reading.layout import SourceLayout
from mmreplay.formats._reading.segment_columns import SegmentColumns
from mmreplay.formats._reading.selecting import as_mapping, children, find_nodes
from mmreplay.formats._refusals import IdleOptionError, RefusalError, Remedy, leaving_out

_TRIED_ROWS, _TRIED_BYTES = 20_000, 64 << 20  # Advice is tried on at most this much of a source.
_T = TypeVar("_T")

DESCRIPTION_KEY = "mmreplay_export"
"""Under this key, an export says which field each array is, so that importing it involves no guess."""


def names_of_import() -> KnownNames:
    """Return a new `KnownNames`, for the names that an import's files, sources and task give to elements."""
    return KnownNames("import them as separate tasks, or correct the source's names if they mean the same")


@dataclass
class Segment:
    """Some of a source's rows, under the standard names.

    Attributes:
        where: The file or group that they come from, for messages.
        ends_episode: The last step ends its episode, whatever its flags say.
        is_one_episode: No earlier step ends an episode, whatever its flags say.
        continues: The first step follows the last step of the segment before.
        may_hide_resets: The format promises neither that the rows are in order nor a mark at each reset.
        labels: The labels of the first episode.
        layout: For a home-made source, the user's layout with what its reader has proposed.
        holds: For such a source, "file" if the rows are a whole file's, or else "group".
        theirs: What the source calls each column.
        numbers: The single whole numbers that lie beside the arrays, by their names.
        flag_names: The names of the columns that say where episodes end.
        cuts: Once the segment is finished, the steps that do not follow the unfinished episode before them.
    """

    columns: SegmentColumns
    where: str
    ends_episode: bool = False
    is_one_episode: bool = False
    continues: bool = False
    may_hide_resets: bool = False
    labels: dict[str, Any] = field(default_factory=dict)
    layout: SourceLayout | None = None
    holds: str = ""
    theirs: Mapping[Path, str] = field(default_factory=dict)
    numbers: dict[str, int] = field(default_factory=dict)
    flag_names: tuple[str, ...] = names.FLAGS
    cuts: Mask | None = None

    def their_name(self, path: Path) -> str:
        """Return what the source calls a column, or a group of columns."""
        inner = next((p for p in self.theirs if p[: len(path)] == path), None)
        return "/".join(path) if inner is None else self.theirs[inner].rsplit("/", len(inner) - len(path))[0]

    def path_of(self, theirs: str) -> Path:
        """Return the path of the column that the source calls so."""
        return next((path for path, name in self.theirs.items() if name == theirs), tuple(theirs.split("/")))

    def stated_number(self, given: int | str) -> int:
        """Return a number that an option gives, or that it names."""
        if isinstance(given, str) and given not in self.numbers:
            raise RefusalError(f"{self.where} has no whole number {given!r} beside its arrays")
        return self.numbers[given] if isinstance(given, str) else given

    def length_error(self) -> RefusalError:
        """Return the error for arrays with standard names whose lengths do not fit together."""
        lengths = {self.their_name(p): c.shape[0] for p, c in self.columns.select(*names.CORE).items()}
        listed = ", ".join(f"{name} {length}" for name, length in lengths.items())
        count, least = self.columns.count_steps(self.where), min(lengths.values())
        remedies = [leaving_out(*(name for name, length in lengths.items() if length != count))]
        if self.holds == "file" and 2 * least > count:
            remedies.insert(0, Remedy("If the arrays begin together, and the rest is no steps", rows=least))
        return RefusalError(f"the arrays in {self.where} differ in length ({listed})", *remedies)


@dataclass
class ImportContext:
    """The import of one source: its options, and what has been found out about it so far.

    A reader runs twice with the same context: once to check the source, and once to store its steps.
    """

    layout: SourceLayout  # What the user has said.
    source: ImportSource
    has_several_sources: bool
    task_names: set[str]  # The top-level fields of the task, if it has any already.
    is_trial: bool  # Whether advice is being tried, for which the source's beginning is enough.
    format: str = ""  # The name of the source's format, once that is known.
    is_first_pass: bool = True
    is_cut_short: bool = False  # Whether a trial has left some of the source unread.

    mapping: dict[str, str] = field(default_factory=dict)  # Our name for each array that is stored.
    skipped: dict[str, str] = field(default_factory=dict)  # The reason for each array that is left out.
    seen_names: set[str] = field(default_factory=set)  # Every array or group that `--map` could name.
    used: set[str] = field(default_factory=set)  # The options that have had an effect.
    layouts: list[tuple[SourceLayout, str]] = field(
        default_factory=list
    )  # Each that was used, and where first.
    unchecked: dict[str, None] = field(default_factory=dict)  # The keys say what the data could not confirm.
    attrs: dict[str, Any] = field(default_factory=dict)
    video_fields: set[Path] = field(default_factory=set)  # The fields that were decoded from video.
    # What the current file calls the elements of its vectors, by its own names for those. It is unchecked.
    stated_names: Mapping[str, Any] = field(default_factory=dict)
    element_names: KnownNames = field(default_factory=names_of_import)  # Those that fit, by our paths.
    allows_jumps: bool = False  # Whether the steps are in order although their observations jump.
    # These count, over all segments, the steps that end no episode, and how many of those jump.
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

    @lazy_property
    def has_several_files(self) -> bool:
        """Whether the whole import has more than one file of steps."""
        return self.has_several_sources or len(self.source.data_files) > 1

    def note(self, text: str) -> None:
        """Record a message for the user. A message that is repeated is shown once."""
        self.source.note(text)

    def doubt(self, text: str) -> None:
        """Record something that the data could not confirm."""
        self.unchecked[text] = None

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

    def most_rows(self, columns: SegmentColumns) -> float:
        """Return how many rows of such columns to read."""
        size = sum(map(kinds.row_bytes, columns.values()))
        return min(_TRIED_ROWS, _TRIED_BYTES // max(size, 1) + 2) if self.is_trial else np.inf

    def their_name(self, name: str) -> str:
        """Return what the source calls the array that has that name here."""
        return next((theirs for theirs, ours in self.mapping.items() if ours == name), name)

    @property
    def semantics(self) -> TaskSemantics:
        """The roles and jumps to give the task. Shuffled rows are stored unlinked, so they may jump."""
        allows_jumps = self.allows_jumps or self.layout.shuffled
        return TaskSemantics(dict.fromkeys(self.absent_roles), jumps="allow" if allows_jumps else None)

    def content(self, file: str) -> Any:
        """Return a file's tree, or the part of it that `key` names."""
        self.used.add("--key")
        return self.find_key(self.source.open_tree(file), self.layout.key, self.source.name_of(file))[0][1]

    def find_key(self, tree: Any, key: str | None, where: str) -> list[tuple[tuple[str, ...], Any]]:
        """Return what `find_nodes` yields, and refuse a key that names nothing."""
        found = list(find_nodes(tree, key, where))
        if not found:
            cause = f"{where} has no {key!r}, but {list(children(tree))[:20]}"
            raise RefusalError(cause, Remedy("To look for the steps", key=None))
        return found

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
        self.is_export = True
        self.allows_jumps |= content.get("jumps") == "allow"
        self.absent_roles = [role for role in ROLES if role in content.get("absent_roles", ())]
        self.ragged_groups = content.get("ragged", [])
        self.utf8_groups = content.get("utf8", [])
        self.vector_arrays = content.get("vectors", [])
        self.stated_names = content.get("element_names", {})
        self.labels = LABELS.apply_entries({}, [content.get("labels", [])])
        return {tuple(key.split("/")): tuple(path) for key, path in content["fields"].items()}

    def name_columns(
        self, tree: Mapping[Any, Any], renames: Mapping[Path, Path] | None = None
    ) -> SegmentColumns:
        """Return the arrays of a tree that can be stored, under their new names, and record the others.

        `renames` holds the new paths that the format prescribes. The empty path leaves an array out.
        """
        return self.name_leaves(flatten_tree(tree), self.layout, renames or {})[0]

    def name_leaves(
        self, leaves: dict[Path, Any], layout: SourceLayout, renames: Mapping[Path, Path]
    ) -> tuple[SegmentColumns, dict[Path, str]]:
        """Do as `name_columns` does, and also return what the source calls each column."""
        arrays = self._find_arrays(leaves)
        columns, their_names = SegmentColumns(), dict[Path, str]()
        for path, ours in names.rename_paths(arrays, layout.map, renames).items():
            theirs = "/".join(path)
            if not ours:
                self.skipped.setdefault(theirs, "left out")
                continue
            value = self._as_column(arrays[path], theirs, ours, layout)
            if ours in columns:
                cause = f"{their_names[ours]} and {theirs} would both be {'/'.join(ours)}"
                raise RefusalError(cause, leaving_out(theirs), leaving_out(their_names[ours]))
            reason = value.reason if isinstance(value, kinds.NotAColumn) else "not numbers"
            if kinds.field_of(value) or (kinds.is_numeric(value) and all(value.shape[1:])):
                columns[ours], their_names[ours], self.mapping[theirs] = value, theirs, "/".join(ours)
                self._add_element_names(theirs, ours, value.shape[1:], layout)
            elif len(ours) == 1 and (ours[0] in names.CORE or self.layout.map.get(theirs)):
                raise RefusalError(f"{theirs} cannot be stored: {reason}", leaving_out(theirs))
            else:
                self.skipped.setdefault(theirs, reason)
        _require_alike_observations(columns, their_names, layout)
        return columns, their_names

    def _add_element_names(
        self, theirs: str, ours: Path, shape: tuple[int, ...], layout: SourceLayout
    ) -> None:
        """Keep the names that the file states for a vector's elements, or say why they do not fit."""
        if theirs not in self.stated_names or not shape:
            return
        try:
            stated = checked_names(self.stated_names[theirs], shape)
        except ArgumentError as error:
            self.note(f"the names of the elements of {theirs} are not kept: {error}")
            return
        is_reversed = shape == (3,) and _bgr_options(theirs, layout)
        self.element_names.add(
            {ours: stated[::-1] if is_reversed else stated}, f"a file of {self.source.name}"
        )

    def _find_arrays(self, leaves: dict[Path, Any]) -> dict[Path, Any]:
        """Return the leaves except single values. A single `fps` is added to the attrs."""
        for name in self.ragged_groups:
            if (name,) not in leaves:
                self._join_ragged_group(leaves, name)
        arrays = {}
        for path, value in leaves.items():
            self.seen_names |= {joint.join(path[:size]) for size in range(len(path) + 1) for joint in "/."}
            if isinstance(value, kinds.NotAColumn) or getattr(value, "shape", None):
                arrays[path] = value
            elif path == (RATE,) and isinstance(value, Real) and 0 < float(value) < np.inf:
                self.add_attrs({RATE: np.asarray(value).item()})
            elif self.layout.map.get(name := "/".join(path)):
                raise IdleOptionError(
                    f"{name} in {self.source.name} is a single value, so --map {name}=... has no effect",
                    Remedy("Without that", map={name: None}),
                    Remedy("If it is the number of rows that are written", map={name: None}, rows=name),
                    Remedy("If it is the oldest row of a full ring", map={name: None}, oldest=name),
                )
            else:
                self.skipped.setdefault(name, "a single value")
        return arrays

    def _join_ragged_group(self, leaves: dict[Path, Any], name: str) -> None:
        """Replace an export's arrays `name/values` and `name/lengths`, or those with a dot, by one column."""
        group = tuple(name.split("/"))
        joint = "/" if (*group, "values") in leaves else "."
        values = leaves.pop(tuple(f"{name}{joint}values".split("/")))
        lengths = leaves.pop(tuple(f"{name}{joint}lengths".split("/")))
        leaves[group] = kinds.as_ragged(values, lengths, is_utf8=name in self.utf8_groups)

    def _as_column(self, value: Any, theirs: str, ours: Path, layout: SourceLayout) -> Any:
        """Turn text or image files into a column that can be stored. Return anything else as it is."""
        is_named = theirs in self.layout.map
        if isinstance(value, kinds.IncompleteColumn) and not (self.layout.rows or is_named):
            raise RefusalError(
                f"{theirs} in {self.source.name} {value.what_is_missing}; is the copy incomplete?",
                Remedy("If those are its values", map={theirs: "/".join(ours)}),
            )
        is_wanted = is_named or ours[0] in names.CORE or theirs in layout.text + layout.ragged
        if isinstance(value, kinds.NotAColumn) and value.nullable and is_wanted:
            value = value.nullable
        is_bgr = _bgr_options(theirs, layout)
        value = kinds.as_text(as_images(value, None if is_bgr else layout.codec))
        if is_bgr and kinds.is_numeric(value) and value.shape[-1:] == (3,):
            self.used |= {f"--bgr {name}" for name in is_bgr}
            return kinds.LazyColumn(
                value.shape, value.dtype, lambda start, stop: value[start:stop][..., ::-1]
            )
        return value


def _bgr_options(theirs: str, layout: SourceLayout) -> list[str]:
    """Return the values of `--bgr` that name an array, or a group that it lies in."""
    return [name for name in layout.bgr if f"{theirs}/".startswith(f"{name}/")]


def _require_alike_observations(
    columns: SegmentColumns, their_names: Mapping[Path, str], layout: SourceLayout
) -> None:
    """Refuse an option that would change only one of `obs` and `next_obs`."""
    for option in ("text", "ragged", "bgr"):
        starts = tuple(f"{name}/" for name in getattr(layout, option))
        for path in their_names if starts else ():
            pair = [their_names[each] for each in (path, names.next_path(path)) if each in their_names]
            lacking = [name for name in pair if not f"{name}/".startswith(starts)]
            applies = option != "text" or kinds.is_text(columns[path])
            if path[0] == "obs" and applies and 0 < len(lacking) < len(pair):
                cause = f"--{option} would change only one of {' and '.join(pair)}"
                raise RefusalError(cause, Remedy("To change both", **{option: tuple(lacking)}))


def keys_by_role(node: Any) -> dict[str, str]:
    """Map standard names to the top-level keys of a tree that spell them, as in `{"actions": "acts"}`."""
    return {role: key for key in as_mapping(node) if isinstance(key, str) and (role := names.role_of(key))}


def roles_in(node: Any) -> set[str]:
    """Return the standard names that the top level of a tree has, in any spelling."""
    return set(keys_by_role(node))
