"""What a format's reader is given, and what it gives back."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mmreplay._base.arguments import Path
from mmreplay._base.labels import Label
from mmreplay.errors import FormatError
from mmreplay.formats._containers import images
from mmreplay.formats._containers.columns import (
    Columns,
    Unreadable,
    as_ragged,
    as_text,
    field_of,
    is_numeric,
    leaves,
)
from mmreplay.formats._containers.source import Source
from mmreplay.formats._containers.unpickling import Record
from mmreplay.formats._conversion import names


@dataclass
class Part:
    """Consecutive steps of one environment, under the standard names."""

    columns: Columns
    where: str  # For messages.
    ends_episode: bool = False  # Its last step does, whatever its flags say.
    is_one_episode: bool = False  # No flag before its last step ends it.
    continues: bool = False  # The part before it.
    may_hide_resets: bool = False  # Its writer may not have been told of each.


@dataclass
class Reading:
    """One import: its source and options, and what has been understood so far."""

    source: Source
    chosen_names: Mapping[str, str]
    key: str | None
    rows: int | None
    second_axis: str | None
    codec: Any = None
    mapping: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    seen: set[str] = field(default_factory=set)
    attrs: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, Label] = field(default_factory=dict)  # By the first row of their episodes.
    tuple_order: list[str] = field(default_factory=list)
    loses_rows: bool = False  # Whether its options leave out steps in the middle.
    takes_text: bool = False
    ragged: list[str] = field(default_factory=list)  # The groups of values and lengths in an export.
    vectors: list[str] = field(default_factory=list)  # The arrays of an export whose rows have one value.
    lossy: set[Path] = field(default_factory=set)  # The fields whose source is video.
    is_export: bool = False  # Of our own: then only the two flags say anything of episodes.

    def note(self, text: str) -> None:
        self.source.note(text)

    def skip(self, path: Path, reason: str) -> None:
        """By its new name, if it has one."""
        name = "/".join(path)
        theirs = next((theirs for theirs, ours in self.mapping.items() if ours == name), name)
        self.skipped.setdefault(theirs, reason)

    def content(self, file: str) -> Any:
        """A file's tree, or the part of it that `key` names. An object counts as its attributes."""
        node = self.source.tree(file)
        for name in self.key.split("/") if self.key else ():
            inner = attributes(node)
            if name not in inner:
                raise FormatError(f"{self.source.shown(file)} has no {self.key!r}, but {list(inner)[:20]}")
            node = inner[name]
        return node

    def contents(self) -> Iterator[tuple[str, Any]]:
        """(where, content) of each file."""
        for file in self.source.data_files():
            yield self.source.shown(file), self.content(file)

    def first(self) -> Any:
        return self.content(self.source.data_files()[0])

    def named(self, tree: Mapping[Any, Any], fixed: Mapping[Path, Path] | None = None) -> Columns:
        """A tree's arrays under their new names. `fixed` has those that the format decides."""
        found = leaves(tree)
        for name in self.ragged:
            group, glue = tuple(name.split("/")), "/" if (*name.split("/"), "values") in found else "."
            found[group] = as_ragged(
                *(found.pop(tuple(f"{name}{glue}{key}".split("/"))) for key in ("values", "lengths"))
            )
        self.seen |= {
            glue.join(path[:size]) for path in found for size in range(len(path) + 1) for glue in "/."
        }
        arrays = {path: value for path, value in found.items() if not _is_single(value)}
        for path in found.keys() - arrays.keys():
            self.skipped.setdefault("/".join(path), "a single value")
        columns: Columns = {}
        for path, ours in names.renamed(arrays, self.chosen_names, fixed or {}).items():
            value, theirs = arrays[path], "/".join(path)
            if self.takes_text:
                text = value.text if isinstance(value, Unreadable) else as_text(value)
                value = value if text is None else text
            if ours and not field_of(value) and images.is_encoded(value):
                value = images.as_field(value, self.codec)
            if ours in columns:
                raise FormatError(f"{theirs} and another array would both be {'/'.join(ours)}; see --map")
            if ours and (field_of(value) or (is_numeric(value) and all(value.shape[1:]))):
                columns[ours] = value
                self.mapping[theirs] = "/".join(ours)
                continue
            reason = value.reason if isinstance(value, Unreadable) else "not numbers"
            if len(ours) == 1 and ours[0] in names.CORE:
                raise FormatError(f"{theirs} cannot be stored: {reason}. To leave it out: --map {theirs}=")
            self.skipped.setdefault(theirs, reason if ours else "left out")
        return columns


def _is_single(value: Any) -> bool:
    return not isinstance(value, Unreadable) and not getattr(value, "shape", None)


def attributes(node: Any) -> Mapping[Any, Any]:
    return node.attributes if isinstance(node, Record) else node if isinstance(node, Mapping) else {}


def keys_by_role(node: Any) -> dict[str, str]:
    """For each standard name that a tree's top level has, a key that spells it."""
    keys = [key for key in attributes(node) if isinstance(key, str)]
    return {role: key for key in keys for role in names.standard([key]).values()}


def roles(node: Any) -> set[str]:
    return set(keys_by_role(node))
