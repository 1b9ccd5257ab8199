"""Which Zarr arrays a task consists of."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from mmreplay._format.arrays import ArraySpec
from mmreplay._format.chunking import Chunking, checked_chunk_rows
from mmreplay._format.features import IDENTITIES, WHOLE_UPDATES, features_of
from mmreplay._format.links import FORWARD, IDENTITY, LINKS, PRIORITY_BLOCK_ROWS
from mmreplay._format.names import INDEX, escape
from mmreplay._format.stored_field import Kinds, StoredField, decode_field
from mmreplay._schema.fields import Field, checked_fields, must_be_plain
from mmreplay._util.arguments import whole_number
from mmreplay._util.classes import lazy_property
from mmreplay._util.trees import Path, flatten, nest

AMENDS = Field((), "uint32")
MUTABLE_CHECKSUMS = Field((), "uint32", mutable=True)
PRIORITIES = Field((), "float32", mutable=True)


@dataclass(frozen=True)
class Layout:
    """A task's fields as they lie on disk."""

    directory: str
    stored_fields: tuple[StoredField, ...]
    index_chunk_rows: int
    next_number: int
    amends_number: int | None = None  # Set once a change of fields has altered what old checksums cover.
    alpha: float | None = None  # Set once the task has priorities.
    has_identities: bool = False  # Set before the first step is copied into the task.
    mutable_number: int | None = None  # That of the mutable values' checksums, which releases 1 and 2 lacked.

    @classmethod
    def plan(cls, task_name: str, fields: Mapping[Path, Field], capacity: int | None, kinds: Kinds) -> Self:
        chunking = Chunking(capacity, sum(field.row_bytes for field in fields.values()))
        empty = cls(escape(task_name), (), chunking.chunk_rows(FORWARD.row_bytes), 0)
        return empty.with_fields(fields, capacity, kinds)

    def with_fields(self, fields: Mapping[Path, Field], capacity: int | None, kinds: Kinds) -> Self:
        """This layout with more fields, each of the first kind that accepts it. The last is the plain one."""
        chunking = Chunking(capacity, sum(f.row_bytes for f in (*self.fields.values(), *fields.values())))
        numbers = {path: number for number, path in enumerate(fields, self.next_number)}
        by_kind: dict[type[StoredField], dict[Path, Field]] = {}
        for path, field in fields.items():
            able = kinds[-1:] if must_be_plain(path, field) else kinds
            by_kind.setdefault(next(kind for kind in able if kind.accepts(field)), {})[path] = field
        added = {
            stored.path: stored
            for kind, own in by_kind.items()
            for stored in kind.plan(self.directory, own, numbers, chunking)
        }
        by_path = self.stored | {path: added[path] for path in fields}
        # In the order of a walk through the nested fields.
        ordered = tuple(flatten(nest(by_path.items())).values())
        return self._with_stored(ordered, self.next_number + len(fields))

    def without_fields(self, paths: Collection[Path]) -> Self:
        kept = tuple(stored for stored in self.stored_fields if stored.path not in paths)
        return self._with_stored(kept, self.next_number)

    def _with_stored(self, stored_fields: tuple[StoredField, ...], next_number: int) -> Self:
        layout = replace(self, stored_fields=stored_fields, next_number=next_number)
        if layout.mutable_fields != self.mutable_fields:
            layout = layout.with_new_mutable_checksums()
        return layout.checked()

    def with_new_mutable_checksums(self) -> Self:
        """Return this layout with another array for them, or with none if no field is mutable."""
        if not self.mutable_fields:
            return replace(self, mutable_number=None)
        return replace(self, mutable_number=self.next_number, next_number=self.next_number + 1)

    def with_new_amends(self) -> Self:
        return replace(self, amends_number=self.next_number, next_number=self.next_number + 1)

    def encode(self) -> dict[str, Any]:
        return {
            "fields": [stored.document() for stored in self.stored_fields],
            "index_chunk_rows": self.index_chunk_rows,
            "next_number": self.next_number,
            "amends": self.amends_number,
        } | ({} if self.mutable_number is None else {"mutable_checksums": self.mutable_number})

    @classmethod
    def decode(
        cls,
        task_name: str,
        stored: dict[str, Any],
        alpha: float | None,
        features: Collection[str],
        kinds: Kinds,
    ) -> Self:
        amends, checksums = stored["amends"], stored.get("mutable_checksums")
        return cls(
            escape(task_name),
            tuple(decode_field(escape(task_name), field, kinds) for field in stored["fields"]),
            checked_chunk_rows(stored["index_chunk_rows"], LINKS.row_bytes),
            whole_number("next_number", stored["next_number"], 1, 2**30),
            None if amends is None else whole_number("amends", amends, 0, 2**30),
            alpha,
            IDENTITIES in features,
            None if checksums is None else whole_number("mutable_checksums", checksums, 0, 2**30),
        ).checked()

    def checked(self) -> Self:
        if list(checked_fields(nest(self.fields.items()))) != [stored.path for stored in self.stored_fields]:
            raise ValueError("its fields overlap")
        # This also refuses the names that cannot be stored.
        is_apart = len({array.directory for array in self.arrays}) == len(self.arrays)
        if not (is_apart and all(own[0].can_share(own) for own in self.sharers)):
            raise ValueError("fields that share an array differ")
        if self.mutable_number is not None and not self.mutable_fields:
            raise ValueError("it has checksums of mutable fields, but no such field")
        return self

    @lazy_property
    def stored(self) -> dict[Path, StoredField]:
        return {stored.path: stored for stored in self.stored_fields}

    @lazy_property
    def fields(self) -> dict[Path, Field]:
        return {stored.path: stored.field for stored in self.stored_fields}

    @lazy_property
    def mutable_fields(self) -> dict[Path, StoredField]:
        return {stored.path: stored for stored in self.stored_fields if stored.field.mutable}

    @lazy_property
    def sharers(self) -> list[list[StoredField]]:
        """The fields, in groups by the array that holds their values."""
        found: dict[str, list[StoredField]] = {}
        for stored in self.stored_fields:
            found.setdefault(stored.data.directory, []).append(stored)
        return list(found.values())

    @property
    def features(self) -> set[str]:
        of_kinds = {each.feature for each in self.stored_fields if each.feature}
        of_arrays = {IDENTITIES: self.identities, WHOLE_UPDATES: self.mutable_checksums}
        return features_of(self.fields) | of_kinds | {name for name, array in of_arrays.items() if array}

    @lazy_property
    def links(self) -> ArraySpec:
        # The oldest step's checksum is chained to that of the step before it.
        return ArraySpec(f"{self.directory}/{INDEX}/links", LINKS, self.index_chunk_rows, rows_kept_behind=1)

    @lazy_property
    def forward(self) -> ArraySpec:
        return ArraySpec(f"{self.directory}/{INDEX}/forward", FORWARD, self.index_chunk_rows)

    @lazy_property
    def amends(self) -> ArraySpec | None:
        if self.amends_number is None:
            return None
        return ArraySpec(
            f"{self.directory}/{INDEX}/amends-{self.amends_number}", AMENDS, self.index_chunk_rows
        )

    @lazy_property
    def identities(self) -> ArraySpec | None:
        if not self.has_identities:
            return None
        return ArraySpec(f"{self.directory}/{INDEX}/{IDENTITIES}", IDENTITY, self.index_chunk_rows)

    @lazy_property
    def mutable_checksums(self) -> ArraySpec | None:
        if self.mutable_number is None:
            return None
        directory = f"{self.directory}/{INDEX}/mutable-checksums-{self.mutable_number}"
        return ArraySpec(directory, MUTABLE_CHECKSUMS, self.index_chunk_rows)

    @lazy_property
    def mutable_arrays(self) -> tuple[ArraySpec, ...]:
        """The arrays that `update` writes to."""
        own = (stored.array for stored in self.mutable_fields.values())
        return tuple(filter(None, (*own, self.mutable_checksums)))

    def update_journal(self, task_id: int) -> str:
        """Return the file's name. It lies inside an array, where Zarr ignores it."""
        return f"{self.links.directory}/updates-{task_id}.journal"

    @lazy_property
    def priorities(self) -> ArraySpec | None:
        if self.alpha is None:
            return None
        rows = max(self.index_chunk_rows, PRIORITY_BLOCK_ROWS)
        return ArraySpec(f"{self.directory}/{INDEX}/priorities", PRIORITIES, rows)

    @lazy_property
    def arrays(self) -> tuple[ArraySpec, ...]:
        index = (
            self.links,
            self.forward,
            self.amends,
            self.identities,
            self.mutable_checksums,
            self.priorities,
        )
        own = (stored.array for stored in self.stored_fields)
        return tuple(dict.fromkeys([*own, *(s.data for s in self.stored_fields), *filter(None, index)]))

    @lazy_property
    def groups(self) -> list[str]:
        """The directories between the task's and its arrays', parents first."""
        paths = (array.directory.split("/") for array in self.arrays)
        return sorted({"/".join(parts[:depth]) for parts in paths for depth in range(2, len(parts))})

    @lazy_property
    def row_bytes(self) -> int:
        """Roughly what one step takes on the disk, before compression."""
        return sum(array.field.row_bytes for array in self.arrays)
