"""What a kind of field does: its arrays (see `StoredField`), and how values get into and out of them."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from mmreplay._base.arguments import Array, Ids, Path
from mmreplay._fields.columns import Columns
from mmreplay._format.stored import StoredField
from mmreplay._kernel import core


@dataclass(frozen=True)
class NewSteps:
    values: Mapping[Path, Array]  # Contiguous, along axis 0, in the fields' shapes and dtypes.
    streams: Ids  # Each step's.
    first_id: int  # The id that the first step is expected to get. Another writer may come between.


@dataclass(frozen=True)
class Encoded:
    """What some steps add to the arrays of fields that share their data."""

    rows: Mapping[Path, Array] = field(
        default_factory=dict
    )  # For each field's own array, if that is no pack.
    pack: core.PackWrite | None = None
    # Called once the steps are stored. It gives what the writer's next `encode` gets as its memory.
    remember: Callable[[], Any] = lambda: None


class Kind(StoredField):
    """Safe between threads. A step's checksum covers its values as `read` gives them."""

    is_raw: ClassVar[bool] = False  # Whether the rows are the values, which the kernel then handles alone.

    @classmethod
    @abstractmethod
    def encode(cls, sharers: Sequence[Self], columns: Columns, new: NewSteps, memory: Any) -> Encoded:
        """Runs before the append takes its lock, and writes nothing. `memory` may be None at any time."""

    @classmethod
    @abstractmethod
    def gather(cls, sharers: Sequence[Self], columns: Columns, ids: Ids, outs: Sequence[Array]) -> None:
        """Fill an array for each field with the values of stored steps; with zeros for an id of -1."""

    @abstractmethod
    def read(self, columns: Columns, start: int, stop: int, out: Array) -> None:
        """Fill `out` with a run of rows, published or not. What cannot be decoded is a `DamagedError`."""

    def shared_frames(self, columns: Columns) -> Any:
        """If values are stacks of shared frames: what `Frames` in `_sampling/steps.py` asks for."""
        return None

    @property
    def most_streams(self) -> int | None:
        """How many environments may write in turn before the field takes more disk; None for any number."""
        return None
