"""One field of a task as it lies on the disk, and what the task's record says about it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from mmreplay._codecs import parse_codec
from mmreplay._format.arrays import ArraySpec
from mmreplay._format.chunking import Chunking, checked_chunk_rows
from mmreplay._format.features import ELEMENT_NAMES
from mmreplay._format.names import escape
from mmreplay._schema.fields import Field
from mmreplay._util.arguments import whole_number
from mmreplay._util.classes import lazy_property
from mmreplay._util.trees import Path


@dataclass(frozen=True)
class StoredField(ABC):
    """One field of a task as it lies on the disk. Each kind of field is a subclass.

    Commits, recovery, eviction, copying and verifying go by the field's arrays, and need to know no more.

    Attributes:
        directory: The directory of the task, from the buffer's root.
        path: The names of the field's groups, and then its own.
        field: The field as the user declared it.
        number: The field's number in its task, which is never used again.
        chunk_rows: The rows of a chunk of `array`.
        feature: The name of the kind in task records. It is None only for the kinds that format 1 has.
    """

    directory: str
    path: Path
    field: Field
    number: int
    chunk_rows: int

    feature: ClassVar[str | None]

    @classmethod
    @abstractmethod
    def accepts(cls, field: Field) -> bool:
        """Return whether this kind can store such a field."""

    @classmethod
    def row(cls, field: Field) -> Field:
        """Return the shape and dtype of one step's row in `array`."""
        return field

    @classmethod
    def plan_chunk_rows(cls, field: Field, chunking: Chunking) -> int:
        """Choose `chunk_rows` for a new field."""
        return chunking.chunk_rows(cls.row(field).row_bytes)

    @classmethod
    def plan(
        cls, directory: str, fields: Mapping[Path, Field], numbers: Mapping[Path, int], chunking: Chunking
    ) -> Sequence[Self]:
        """Lay out the fields of this kind that are added to a task together. `numbers` has their numbers."""
        return [
            cls(directory, path, field, numbers[path], cls.plan_chunk_rows(field, chunking))
            for path, field in fields.items()
        ]

    @lazy_property
    def array(self) -> ArraySpec:
        """The array that bears the field's name. It holds the values, or references into `data`."""
        array = self._array()
        if self.field.names:
            return replace(array, attributes=(*array.attributes, ("element_names", self.field.names)))
        return array

    def _array(self) -> ArraySpec:
        """Build `array`. A kind overrides this to change it."""
        name = "/".join([self.directory, *map(escape, self.path)])
        return ArraySpec(name, self.row(self.field), self.chunk_rows)

    @property
    def data(self) -> ArraySpec:
        """The array that holds the values. Fields that share one are encoded and read together."""
        return self.array

    @classmethod
    def can_share(cls, sharers: Sequence[Self]) -> bool:
        """Return whether these fields, to which a record gives the same `data`, can share that array."""
        return len(sharers) == 1

    @property
    def factor(self) -> int:
        """What the CRC of a value is multiplied by in its step's digest, which the step's checksum covers.

        It is odd, so that multiplying loses no bit. It is 0 for a mutable field, which the digest leaves out.
        """
        return 0 if self.field.mutable else 2 * self.number + 1

    @property
    def features(self) -> set[str]:
        """The features that a record with this field must list."""
        features = {self.feature} if self.feature else set()
        if self.field.names:
            features.add(ELEMENT_NAMES)
        return features

    def document(self) -> dict[str, Any]:
        """Return what the task's record says about the field."""
        field = self.field
        document = {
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
        }
        if self.feature:
            document["kind"] = self.feature
        if field.names:
            document["names"] = field.names
        return document

    def with_details(self, document: dict[str, Any]) -> Self:
        """Return the field with the settings that only its kind stores in `document`. Check them first."""
        return self


Kinds = Sequence[type[StoredField]]
"""The kinds of field, in the order in which a new field is offered to them. The plain kind is the last."""


def decode_field(directory: str, document: dict[str, Any], kinds: Kinds) -> StoredField:
    """Parse what `StoredField.document` returned, for the task in `directory`. Raise if it is damaged."""
    field = Field(document["shape"], document["dtype"], names=document.get("names"))
    default = None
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
