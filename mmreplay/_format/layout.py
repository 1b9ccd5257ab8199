"""The layout of a task: which Zarr arrays it consists of, and what its record says about them.

Each field has an array under its own name. The group `_index` holds the arrays that mmreplay adds.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from mmreplay._format.arrays import ArraySpec
from mmreplay._format.chunking import Chunking, checked_chunk_rows
from mmreplay._format.erasure import ErasedSteps, Erasure
from mmreplay._format.features import AGENT_FLAGS, ERASED, IDENTITIES, KEEP, REWRITES, WHOLE_UPDATES
from mmreplay._format.links import FORWARD, IDENTITY, LINKS, PRIORITY_BLOCK_ROWS
from mmreplay._format.names import INDEX, escape
from mmreplay._format.stored_field import Kinds, StoredField, decode_field
from mmreplay._schema.fields import Field, checked_fields, must_be_plain
from mmreplay._schema.flags import flag_paths
from mmreplay._util.arguments import whole_number
from mmreplay._util.classes import lazy_property
from mmreplay._util.trees import Path, flatten, nest

MUTABLE_CHECKSUM = Field((), "uint32", mutable=True)
PRIORITY = Field((), "float32", mutable=True)
_SCORE_FACTOR = 2**32 - 1  # The weight of a score in its step's digest. No field has it.


@dataclass(frozen=True)
class Layout:
    """A task's fields and index as they lie on the disk.

    Fields, and index arrays that can be replaced, each get a number that is never used again in the task.

    Attributes:
        directory: The task's directory, from the buffer's root.
        stored_fields: The fields, in the order of a walk through their groups.
        index_chunk_rows: The rows of a chunk of the index arrays.
        next_number: The number that the next field or index array gets.
        amends_number: The number of the array `amends`. It exists once fields were added or dropped in a way
            that would have changed the checksums of stored steps.
        alpha: The exponent of the priorities, if the task has any.
        has_identities: Whether `identities` exists. It is made before the first step is copied into the task.
        mutable_number: The number of `mutable_checksums`. Releases 1 and 2 stored no such array.
        has_scores: Whether `scores` exists, as it does in a task with a `keep`.
        erasure: The last erasure, if there has been one.
        has_staged_chunks: Whether a rewrite is committed, but may not have renamed all its chunks yet.
    """

    directory: str
    stored_fields: tuple[StoredField, ...]
    index_chunk_rows: int
    next_number: int
    amends_number: int | None = None
    alpha: float | None = None
    has_identities: bool = False
    mutable_number: int | None = None
    has_scores: bool = False
    erasure: Erasure | None = None
    has_staged_chunks: bool = False

    # Making and changing a layout

    @classmethod
    def plan(cls, task_name: str, fields: Mapping[Path, Field], capacity: int | None, kinds: Kinds) -> Self:
        """Return the layout of a new task with these fields."""
        chunking = Chunking(capacity, sum(field.row_bytes for field in fields.values()))
        empty = cls(escape(task_name), (), chunking.chunk_rows(FORWARD.row_bytes), next_number=0)
        return empty.with_fields(fields, capacity, kinds)

    def with_fields(self, fields: Mapping[Path, Field], capacity: int | None, kinds: Kinds) -> Self:
        """Return this layout with more fields. Each is of the first of the `kinds` that accepts it."""
        chunking = Chunking(capacity, sum(f.row_bytes for f in (*self.fields.values(), *fields.values())))
        numbers = {path: number for number, path in enumerate(fields, self.next_number)}
        by_kind: dict[type[StoredField], dict[Path, Field]] = {}
        for path, field in fields.items():
            candidates = kinds[-1:] if must_be_plain(path, field) else kinds
            kind = next(kind for kind in candidates if kind.accepts(field))
            by_kind.setdefault(kind, {})[path] = field
        added: dict[Path, StoredField] = {}
        for kind, of_kind in by_kind.items():
            added |= {stored.path: stored for stored in kind.plan(self.directory, of_kind, numbers, chunking)}
        by_path = self.stored | {path: added[path] for path in fields}
        # Nesting and flattening brings the fields of each group together.
        ordered = tuple(flatten(nest(by_path.items())).values())
        return self._with_stored(ordered, self.next_number + len(fields))

    def without_fields(self, paths: Collection[Path]) -> Self:
        kept = tuple(stored for stored in self.stored_fields if stored.path not in paths)
        return self._with_stored(kept, self.next_number)

    def _with_stored(self, stored_fields: tuple[StoredField, ...], next_number: int) -> Self:
        """Return this layout with other fields, and with new mutable checksums if the mutable ones differ."""
        layout = replace(self, stored_fields=stored_fields, next_number=next_number)
        if layout.mutable_fields != self.mutable_fields:
            layout = layout.with_new_mutable_checksums()
        return layout.checked()

    def with_new_mutable_checksums(self) -> Self:
        """Return this layout with a new array of mutable checksums, or with none if no field is mutable."""
        if not self.mutable_fields:
            return replace(self, mutable_number=None)
        return replace(self, mutable_number=self.next_number, next_number=self.next_number + 1)

    def with_new_amends(self) -> Self:
        """Return this layout with a new array of amends."""
        return replace(self, amends_number=self.next_number, next_number=self.next_number + 1)

    def with_erasure(self, steps: ErasedSteps, below: int) -> Self:
        """Return this layout with a new list of erased steps. See `Erasure` for `below`."""
        return replace(
            self, erasure=Erasure.of(steps, self.next_number, below), next_number=self.next_number + 1
        )

    def checked(self) -> Self:
        """Return this layout. Raise `ValueError` if it cannot be stored."""
        if list(checked_fields(nest(self.fields.items()))) != [stored.path for stored in self.stored_fields]:
            raise ValueError("its fields overlap")
        # Naming the arrays also refuses the names that no directory can have.
        are_apart = len({array.directory for array in self.arrays}) == len(self.arrays)
        if not (are_apart and all(fields[0].can_share(fields) for fields in self.sharers)):
            raise ValueError("fields that share an array differ")
        if self.mutable_number is not None and not self.mutable_fields:
            raise ValueError("it has checksums of mutable fields, but no such field")
        return self

    # In the task's record

    def encode(self) -> dict[str, Any]:
        """Return the value of the record's key `layout`."""
        document: dict[str, Any] = {
            "fields": [stored.document() for stored in self.stored_fields],
            "index_chunk_rows": self.index_chunk_rows,
            "next_number": self.next_number,
            "amends": self.amends_number,
        }
        if self.mutable_number is not None:
            document["mutable_checksums"] = self.mutable_number
        if self.erasure:
            document["erased"] = self.erasure.encode()
        if self.has_staged_chunks:
            document["staged"] = True
        return document

    @classmethod
    def decode(
        cls, task_name: str, document: Any, alpha: float | None, features: Collection[str], kinds: Kinds
    ) -> Self:
        """Parse what `encode` returned. The record holds `alpha` and `features` under other keys."""
        return cls(
            directory=escape(task_name),
            stored_fields=tuple(decode_field(escape(task_name), item, kinds) for item in document["fields"]),
            index_chunk_rows=checked_chunk_rows(document["index_chunk_rows"], LINKS.row_bytes),
            next_number=whole_number("next_number", document["next_number"], 1, 2**30),
            amends_number=_optional_number("amends", document["amends"]),
            alpha=alpha,
            has_identities=IDENTITIES in features,
            mutable_number=_optional_number("mutable_checksums", document.get("mutable_checksums")),
            has_scores=KEEP in features,
            erasure=Erasure.decode(document["erased"]) if "erased" in document else None,
            has_staged_chunks="staged" in document,
        ).checked()

    @property
    def features(self) -> set[str]:
        """The features that a record with this layout must list."""
        features = {feature for stored in self.stored_fields for feature in stored.features}
        if any(len(path) > 1 for path in flag_paths(self.fields)):
            features.add(AGENT_FLAGS)
        if self.identities:
            features.add(IDENTITIES)
        if self.mutable_checksums:
            features.add(WHOLE_UPDATES)
        if self.erasure:
            features.add(ERASED)
        if self.has_staged_chunks:
            features.add(REWRITES)
        return features

    # The fields

    @lazy_property
    def stored(self) -> dict[Path, StoredField]:
        """The stored fields by their paths."""
        return {stored.path: stored for stored in self.stored_fields}

    @lazy_property
    def fields(self) -> dict[Path, Field]:
        return {stored.path: stored.field for stored in self.stored_fields}

    @lazy_property
    def mutable_fields(self) -> dict[Path, StoredField]:
        return {stored.path: stored for stored in self.stored_fields if stored.field.mutable}

    @lazy_property
    def sharers(self) -> list[list[StoredField]]:
        """The fields, in one list for each array that holds values. Most lists have a single field."""
        by_array: dict[str, list[StoredField]] = {}
        for stored in self.stored_fields:
            by_array.setdefault(stored.data.directory, []).append(stored)
        return list(by_array.values())

    # The index

    def _index_array(self, name: str, row: Field) -> ArraySpec:
        return ArraySpec(f"{self.directory}/{INDEX}/{name}", row, self.index_chunk_rows)

    @lazy_property
    def links(self) -> ArraySpec:
        """Each step's checksum, and its place in its stream and its episode."""
        # The oldest step's checksum is chained to that of the step before it.
        return replace(self._index_array("links", LINKS), rows_kept_behind=1)

    @lazy_property
    def forward(self) -> ArraySpec:
        """Each step's link to the next one in its stream."""
        return self._index_array("forward", FORWARD)

    @lazy_property
    def amends(self) -> ArraySpec | None:
        """What is added to each step's digest so that it stays the same when fields are added or dropped."""
        if self.amends_number is None:
            return None
        return self._index_array(f"amends-{self.amends_number}", Field((), "uint32"))

    @lazy_property
    def identities(self) -> ArraySpec | None:
        """For each copied step, what identifies it and its episode in the task that first recorded them."""
        return self._index_array(IDENTITIES, IDENTITY) if self.has_identities else None

    @lazy_property
    def mutable_checksums(self) -> ArraySpec | None:
        """The checksum of each step's mutable values."""
        if self.mutable_number is None:
            return None
        return self._index_array(f"mutable-checksums-{self.mutable_number}", MUTABLE_CHECKSUM)

    @lazy_property
    def priorities(self) -> ArraySpec | None:
        """Each step's priority, raised to the power of `alpha`."""
        if self.alpha is None:
            return None
        rows = max(self.index_chunk_rows, PRIORITY_BLOCK_ROWS)
        return replace(self._index_array("priorities", PRIORITY), chunk_rows=rows)

    @lazy_property
    def scores(self) -> ArraySpec | None:
        """The score of the offer that each step belongs to."""
        if not self.has_scores:
            return None
        return replace(self._index_array("scores", Field((), "float64")), factor=_SCORE_FACTOR)

    def update_journal(self, task_id: int) -> str:
        """Return the name of the update journal's file. It lies inside an array, where Zarr ignores it."""
        return f"{self.links.directory}/updates-{task_id}.journal"

    # Fields and index together

    @lazy_property
    def arrays(self) -> tuple[ArraySpec, ...]:
        """All of the task's arrays, each once."""
        arrays: list[ArraySpec | None] = [stored.array for stored in self.stored_fields]
        arrays += [stored.data for stored in self.stored_fields]
        arrays += [self.links, self.forward, self.amends, self.identities]
        arrays += [self.mutable_checksums, self.priorities, self.scores]
        return tuple(dict.fromkeys(filter(None, arrays)))

    @lazy_property
    def mutable_arrays(self) -> tuple[ArraySpec, ...]:
        """The arrays that `update` writes to: those of the mutable fields, and their checksums."""
        of_fields = (stored.array for stored in self.mutable_fields.values())
        return tuple(filter(None, (*of_fields, self.mutable_checksums)))

    @lazy_property
    def erasable_arrays(self) -> tuple[ArraySpec, ...]:
        """The arrays whose rows an erasure takes away. The rest of the index keeps its rows."""
        kept = (self.links, self.forward, self.amends, self.identities, self.priorities)
        return tuple(array for array in self.arrays if array not in kept)

    @lazy_property
    def groups(self) -> list[str]:
        """The directories between the task's own and those of its arrays, with parents before children."""
        paths = (array.directory.split("/") for array in self.arrays)
        return sorted({"/".join(parts[:depth]) for parts in paths for depth in range(2, len(parts))})

    @lazy_property
    def row_bytes(self) -> int:
        """Roughly what one step takes on the disk, before compression."""
        return sum(array.field.row_bytes for array in self.arrays)


def _optional_number(key: str, number: Any) -> int | None:
    return None if number is None else whole_number(key, number, 0, 2**30)
