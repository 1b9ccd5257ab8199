"""A field as it lies on the disk. Each kind of field says here which arrays it has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from mmreplay._codecs.registry import parse_codec
from mmreplay._format.arrays import ArraySpec
from mmreplay._format.chunking import Chunking, checked_chunk_rows
from mmreplay._format.names import escape
from mmreplay._schema.fields import Field
from mmreplay._util.arguments import whole_number
from mmreplay._util.classes import lazy_property
from mmreplay._util.trees import Path


@dataclass(frozen=True)
class StoredField(ABC):
    """Commit, recovery, eviction, copying and verifying go by its arrays, and need to know no more."""

    directory: str  # The task's.
    path: Path
    field: Field
    number: int  # Never reused in a task.
    chunk_rows: int

    feature: ClassVar[str | None]  # The kind's name in records. None only for the kinds of format 1.

    @classmethod
    @abstractmethod
    def accepts(cls, field: Field) -> bool:
        """Whether such a field is of this kind."""

    @classmethod
    def row(cls, field: Field) -> Field:
        """A step's row in the array that bears the field's name."""
        return field

    @classmethod
    def plan(
        cls, directory: str, fields: Mapping[Path, Field], numbers: Mapping[Path, int], chunking: Chunking
    ) -> Sequence[Self]:
        """For the fields of this kind that are added together."""
        return [
            cls(directory, path, field, numbers[path], chunking.chunk_rows(cls.row(field).row_bytes))
            for path, field in fields.items()
        ]

    @lazy_property
    def array(self) -> ArraySpec:
        """The one that bears the field's name."""
        return self._array()

    def _array(self) -> ArraySpec:
        name = "/".join([self.directory, *map(escape, self.path)])
        return ArraySpec(name, self.row(self.field), self.chunk_rows)

    @property
    def data(self) -> ArraySpec:
        """The array that holds the values. Fields that share one are encoded and read together."""
        return self.array

    @classmethod
    def can_share(cls, sharers: Sequence[Self]) -> bool:
        """Whether these fields, which a record gives one `data`, can have it together."""
        return len(sharers) == 1

    @property
    def factor(self) -> int:
        """Of its CRC in a step's digest."""
        return 0 if self.field.mutable else 2 * self.number + 1

    def document(self) -> dict[str, Any]:
        """Its entry in the task's record."""
        field = self.field
        return {
            "path": self.path,
            "number": self.number,
            "shape": field.shape,
            "dtype": field.dtype.name,
            "default": None if field.default is None else field.form.to_bytes("default", field.default).hex(),
            "mutable": field.mutable,
            "codec": field.codec and parse_codec(field.codec).config,
            "stack": field.stack,
            "stack_axis": field.stack_axis,
            "frames": None,
            "chunk_rows": self.chunk_rows,
        } | ({"kind": self.feature} if self.feature else {})

    def with_details(self, document: dict[str, Any]) -> Self:
        """With whatever else the kind has put in its `document`, checked."""
        return self


Kinds = Sequence[type[StoredField]]


def decode_field(directory: str, document: dict[str, Any], kinds: Kinds) -> StoredField:
    field, default = Field(document["shape"], document["dtype"]), None
    if document["default"] is not None:
        default = field.form.from_bytes(bytes.fromhex(document["default"]))
    options = {key: document[key] for key in ("mutable", "codec", "stack", "stack_axis")}
    field = replace(field, default=default, dedupe=document["frames"] is not None, **options)
    for kind in kinds:
        if kind.feature == document.get("kind") and kind.accepts(field):
            number = whole_number("a field's number", document["number"], 0, 2**30)
            rows = checked_chunk_rows(document["chunk_rows"], kind.row(field).row_bytes)
            return kind(directory, tuple(document["path"]), field, number, rows).with_details(document)
    raise ValueError("a field is of no known kind")
