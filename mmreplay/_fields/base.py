"""The interface of a kind of field. `StoredField` describes its arrays, and `FieldKind` writes and reads."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

from mmreplay._fields.columns import ColumnSet
from mmreplay._format.arrays import ArraySpec
from mmreplay._format.stored_field import StoredField
from mmreplay._kernel import core
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Path


@dataclass(frozen=True)
class NewSteps:
    """Steps that are about to be appended.

    Attributes:
        values: Each field's values along axis 0, as `conform` returns them: a contiguous array in the field's
            shape and dtype, or encoded values (see `_schema/conversion.py`).
        streams: The stream of each step.
        first_id: The id that the first step is expected to get. Another writer may append before it.
    """

    values: Mapping[Path, Array]
    streams: Ids
    first_id: int


@dataclass(frozen=True)
class EncodedSteps:
    """What new steps add to the arrays of one field, or of the fields that share a `data` array.

    Attributes:
        rows: The rows for each field's own array, if that array does not consist of packs.
        pack: What is to be written to the packs, if the fields have any.
        remember: A function that the writer calls once the steps are stored. The writer's next `encode` gets
            the result as `memory`.
        encoded_values: Each field's encoded values, if the kind has `stores_encoded`.
    """

    rows: Mapping[Path, Array] = field(default_factory=dict)
    pack: core.PackWrite | None = None
    remember: Callable[[], Any] = lambda: None
    encoded_values: Mapping[Path, Array] = field(default_factory=dict)


class NewRows(NamedTuple):
    """What takes the place of some rows of an array, or of some entries if it consists of packs."""

    numbers: Ids  # The rows or the entries, in ascending order.
    values: Array  # For packs, each is `bytes`, or None for an entry that becomes absent.


class FieldKind(StoredField):
    """One stored field, which can encode and read its values. It is safe to use from several threads.

    The class methods take `sharers`: the fields that have the same `data` array, and so are encoded and
    gathered together. That is one field, except for a deduplicated `<name>` and its `next_<name>`.
    """

    # Whether the array's rows are the values themselves. The kernel then appends and gathers them alone.
    is_plain: ClassVar[bool] = False
    # Whether the kind takes and stores encoded values (see `_schema/conversion.py`). A step's checksum then
    # covers those. Otherwise it covers the values that `read` gives, which must be exactly those written.
    stores_encoded: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def encode(cls, sharers: Sequence[Self], columns: ColumnSet, new: NewSteps, memory: Any) -> EncodedSteps:
        """Prepare what the steps add to the arrays. This runs before the append locks, and writes nothing.

        `memory` is what the kind keeps between one writer's appends, such as each stream's last frames, so
        that it need not store them again. It comes from that writer's last `EncodedSteps.remember`, but may
        be None at any time.
        """

    @classmethod
    @abstractmethod
    def gather(cls, sharers: Sequence[Self], columns: ColumnSet, ids: Ids, outs: Sequence[Array]) -> None:
        """Fill an array for each field with the unpadded values of stored steps. An id of -1 gives zeros."""

    @abstractmethod
    def read(self, columns: ColumnSet, start: int, stop: int, out: Array) -> None:
        """Fill `out` with the unpadded values of a run of steps, which need not be published yet.

        The values of erased steps mean nothing. Raise a `DamagedError` if another cannot be decoded.
        """

    @classmethod
    @abstractmethod
    def replacements(
        cls, sharers: Sequence[Self], columns: ColumnSet, ids: Ids, values: Mapping[Path, Array]
    ) -> dict[ArraySpec, NewRows]:
        """Return what must change in the arrays for some stored steps to have other values. Write nothing.

        The ids ascend. `values` has at least one of the fields, encoded if the kind has `stores_encoded`.
        """

    def take_encoded(self, columns: ColumnSet, ids: Ids, stop: int = -1) -> Array:
        """Return the encoded values of stored steps. Only a kind that has `stores_encoded` needs this.

        If `stop` is given, the ids are a run that ends there, and need not be published yet.
        """
        raise NotImplementedError

    def take_batch(self, columns: ColumnSet, ids: Ids) -> Any:
        """Return stored steps' values as a batch has them. Only values of variable length need this."""
        raise NotImplementedError

    def sizes(self, columns: ColumnSet, ids: Ids) -> Ids:
        """Return roughly how many bytes each step's value has. Only values of variable length need this."""
        raise NotImplementedError

    def max_value_bytes(self, columns: ColumnSet, start: int, stop: int) -> int:
        """Return roughly how much memory the largest value in a run of steps takes."""
        return self.field.row_bytes

    def shared_frames(self, columns: ColumnSet) -> Any:
        """Return the field's frames if its values are stacks of shared frames, and otherwise None.

        A device then gets each frame only once. `_sampling/steps.py` has the protocol of the result.
        """
        return None

    @property
    def max_streams(self) -> int | None:
        """How many environments can write in turn before the field takes more disk. None means any number."""
        return None


def checksummed_values(values: Mapping[Path, Array], encoded: Iterable[EncodedSteps]) -> dict[Path, Array]:
    """Return what new steps' checksums cover: their values, but the encoded ones where `stores_encoded`."""
    return {**values, **{path: rows for steps in encoded for path, rows in steps.encoded_values.items()}}
