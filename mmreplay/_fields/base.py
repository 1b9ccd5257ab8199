"""What a kind of field does: its arrays (see `StoredField`), and how values get into and out of them."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from mmreplay._fields.columns import Columns
from mmreplay._format.stored_field import StoredField
from mmreplay._kernel import core
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Path


@dataclass(frozen=True)
class NewSteps:
    values: Mapping[Path, Array]  # Contiguous, along axis 0, in the fields' shapes and dtypes; or entries.
    streams: Ids  # Each step's.
    first_id: int  # The id that the first step is expected to get. Another writer may come between.


@dataclass(frozen=True)
class EncodedSteps:
    """What some steps add to the arrays of fields that share their data."""

    rows: Mapping[Path, Array] = field(
        default_factory=dict
    )  # For each field's own array, if that is no pack.
    pack: core.PackWrite | None = None
    # Called once the steps are stored. It gives what the writer's next `encode` gets as its memory.
    remember: Callable[[], Any] = lambda: None
    entries: Mapping[Path, Array] = field(default_factory=dict)  # Of a kind that keeps them.


class FieldKind(StoredField):
    """Safe between threads. A step's checksum covers its values as `read` gives them, or else its entries."""

    is_raw: ClassVar[bool] = False  # Whether the rows are the values, which the kernel then handles alone.
    stores_encoded: ClassVar[bool] = False  # Whether it stores, and takes, what `_schema/encoded.py` makes.

    @classmethod
    @abstractmethod
    def encode(cls, sharers: Sequence[Self], columns: Columns, new: NewSteps, memory: Any) -> EncodedSteps:
        """Runs before the append takes its lock, and writes nothing. `memory` may be None at any time."""

    @classmethod
    @abstractmethod
    def gather(cls, sharers: Sequence[Self], columns: Columns, ids: Ids, outs: Sequence[Array]) -> None:
        """Fill an array for each field with the values of stored steps; with zeros for an id of -1.

        Text and ragged values are cells, here and in `read`.
        """

    @abstractmethod
    def read(self, columns: Columns, start: int, stop: int, out: Array) -> None:
        """Fill `out` with a run of rows, published or not. What cannot be decoded is a `DamagedError`."""

    def entries(self, columns: Columns, ids: Ids, stop: int = -1) -> Array:
        """If it keeps them. With `stop`, the ids are a run up to there, published or not."""
        raise NotImplementedError

    def batch(self, columns: Columns, ids: Ids) -> Any:
        """The finished values of stored steps, if they are text or ragged."""
        raise NotImplementedError

    def sizes(self, columns: Columns, ids: Ids) -> Ids:
        """The bytes of each of those steps' text or ragged value, roughly."""
        raise NotImplementedError

    def max_value_bytes(self, columns: Columns, start: int, stop: int) -> int:
        """The most memory that a step's value takes in that range, roughly."""
        return self.field.row_bytes

    def shared_frames(self, columns: Columns) -> Any:
        """If values are stacks of shared frames: what `Frames` in `_sampling/steps.py` asks for."""
        return None

    @property
    def max_streams(self) -> int | None:
        """How many environments may write in turn before the field takes more disk; None for any number."""
        return None


def checksummed_values(values: Mapping[Path, Array], encoded: Iterable[EncodedSteps]) -> dict[Path, Array]:
    """What the steps' checksums cover."""
    return {**values, **{path: entries for each in encoded for path, entries in each.entries.items()}}
