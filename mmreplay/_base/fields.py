"""What a task stores for each step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mmreplay._base.arguments import Array, Path, as_array, cast, flag, flatten, label, squeezed, whole_number
from mmreplay._base.codecs import Codec
from mmreplay._base.flags import END_FLAGS
from mmreplay._base.lazy import lazy
from mmreplay._base.public import Public
from mmreplay.errors import ArgumentError, ArgumentTypeError

MAX_FIELDS = 1024
MAX_AXES = 16
MAX_STACK = 256
MAX_ROW_BYTES = 1 << 30

# Below this, a frame is hardly larger than the references and index entries that would stand for it.
_SMALLEST_IMAGE_BYTES = 1024

_DTYPES: dict[str, np.dtype[Any]] = {
    dtype.name: dtype
    for dtype in map(
        np.dtype, ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16")
    )
}


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Field(metaclass=Public):
    """The shape and dtype of one value of a step.

    A step may leave out a field that has a `default`: a scalar, or an array of the field's shape.
    A `mutable` field can be changed by `Task.update`, and has no checksum.

    `codec` compresses each value: "zstd", "lz4", or a Zstd, Blosc or GZip of numcodecs. With `dedupe`, a
    value is `stack` frames along `stack_axis`, and a frame that its stream has just stored is not stored
    again. On `<name>`, that covers `next_<name>` too.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    default: Array | None
    mutable: bool
    codec: str | dict[str, Any] | None
    dedupe: bool
    stack: int
    stack_axis: int

    def __init__(
        self,
        shape: int | Sequence[int],
        dtype: DTypeLike,
        *,
        default: Any = None,
        mutable: bool = False,
        codec: Any = None,
        dedupe: bool = False,
        stack: int = 1,
        stack_axis: int = 0,
    ) -> None:
        object.__setattr__(self, "mutable", flag("mutable", mutable))
        object.__setattr__(self, "shape", _checked_shape(shape))
        object.__setattr__(self, "dtype", _checked_dtype(dtype))
        if self.row_bytes > MAX_ROW_BYTES:
            raise ArgumentError(
                f"a value of shape {self.shape} takes {self.row_bytes} bytes, over the limit of "
                f"{MAX_ROW_BYTES}; split it into several steps or fields"
            )
        object.__setattr__(self, "default", None if default is None else self._checked_default(default))
        object.__setattr__(self, "codec", None if codec is None else Codec.of(codec).argument)
        object.__setattr__(self, "dedupe", flag("dedupe", dedupe))
        object.__setattr__(self, "stack", whole_number("stack", stack, 1, MAX_STACK))
        axes = max(len(self.shape), 1)
        axis = whole_number(f"stack_axis for shape {self.shape}", stack_axis, -axes, axes - 1) % axes
        object.__setattr__(self, "stack_axis", axis if self.stack > 1 else 0)
        if self.stack > 1 and not self.dedupe:
            raise ArgumentError("stack tells dedupe where the frames are; pass dedupe=True too")
        if (self.shape or (1,))[axis] % self.stack:
            raise ArgumentError(
                f"axis {axis} of shape {self.shape} cannot be {self.stack} frames; check stack_axis"
            )
        if self.mutable and self._packed:
            raise ArgumentError(
                "a mutable field is overwritten in place, so it cannot have a codec or dedupe"
            )

    @lazy
    def _codec(self) -> Codec | None:
        return None if self.codec is None else Codec.of(self.codec)

    @property
    def _packed(self) -> bool:
        """Whether it is compressed or deduplicated."""
        return self.dedupe or self.codec is not None

    @property
    def _is_image(self) -> bool:
        """Whether it is bytes along several axes, and large enough to be worth deduplicating."""
        return self.dtype == np.uint8 and len(self.shape) > 1 and self.row_bytes >= _SMALLEST_IMAGE_BYTES

    @property
    def _frame_shape(self) -> tuple[int, ...]:
        return tuple(
            size // self.stack if axis == self.stack_axis else size for axis, size in enumerate(self.shape)
        )

    @property
    def _pieces(self) -> int:
        """In how many runs of bytes a frame lies in its stack."""
        return math.prod(self.shape[: self.stack_axis])

    @property
    def row_bytes(self) -> int:
        """The size of one value."""
        return math.prod(self.shape) * self.dtype.itemsize

    def _checked_default(self, default: Any) -> Array:
        array = cast("default", as_array("default", default), self.dtype)
        if array.size != 1 and squeezed(array.shape) != squeezed(self.shape):
            raise ArgumentError(f"default has shape {array.shape}; give a scalar or shape {self.shape}")
        # Kept as a scalar where one says it all, so that equal defaults are stored alike.
        elements = np.ascontiguousarray(array).reshape(-1, 1).view(np.uint8)
        array = np.array(array.flat[0] if (elements == elements[0]).all() else array.reshape(self.shape))
        array.flags.writeable = False
        return array

    def _identity(self) -> tuple[object, ...]:
        default = None if self.default is None else self.default.tobytes()
        return (
            self.shape,
            self.dtype.name,
            default,
            self.mutable,
            self._codec,
            self.dedupe,
            self.stack,
            self.stack_axis,
        )

    def __eq__(self, other: object) -> bool:
        return self._identity() == other._identity() if isinstance(other, Field) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._identity())

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Field, **{k: v for k, v in vars(self).items() if not k.startswith("_")}), ()

    def __repr__(self) -> str:
        options = "" if self.default is None else f", default={self.default.tolist()!r:.60}"
        options += ", mutable=True" * self.mutable
        options += f", codec={self.codec!r}" * (self.codec is not None) + ", dedupe=True" * self.dedupe
        options += f", stack={self.stack}, stack_axis={self.stack_axis}" * (self.stack > 1)
        return f"Field({self.shape}, {self.dtype.name!r}{options})"


def _checked_shape(shape: Any) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, (Sequence, np.ndarray)) else (shape,)
    if len(sizes) > MAX_AXES:
        raise ArgumentError(f"a field may have {MAX_AXES} axes, not {len(sizes)}; merge some")
    return tuple(whole_number(f"each size in shape {shape!r}", size, 1) for size in sizes)


def _checked_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        name = None if dtype is None else np.dtype(dtype).name
    except (TypeError, ValueError, SyntaxError):
        name = None
    if name is None or name not in _DTYPES:
        raise ArgumentTypeError(
            f"dtype {dtype!r} cannot be stored; use bool, an integer, float16 to float64, "
            "complex64 or complex128"
        )
    return _DTYPES[name]


def checked_fields(fields: Any) -> dict[Path, Field]:
    """A task's fields by path, from the nested mapping that users write."""
    if not isinstance(fields, Mapping):
        raise ArgumentTypeError(f"fields must be a dict of Field objects, not {fields!r:.60}")
    leaves = flatten(fields)
    if not 0 < len(leaves) <= MAX_FIELDS:
        raise ArgumentError(f"a task has from 1 to {MAX_FIELDS} fields, not {len(leaves)}")
    for path, field in leaves.items():
        if not isinstance(field, Field):
            raise ArgumentTypeError(f"{label(path)} must be a Field(shape, dtype), not {field!r:.60}")
        if path[0] == "ids":
            raise ArgumentError("'ids' is reserved for the ids in a batch; give the field another name")
        if field.mutable and len(path) == 1 and path[0] in END_FLAGS:
            raise ArgumentError(f"{path[0]} cannot be mutable, since it decides where episodes end")
        if field._packed and path[0] in ("rewards", *END_FLAGS):
            raise ArgumentError(
                f"{label(path)} is read step by step by the views, so it cannot have a codec or dedupe"
            )
    return {path: _covered(path, leaves) for path in leaves}


def frame_owner(path: Path, fields: Mapping[Path, Field]) -> Path:
    """The field whose frames this one shares: `<name>` for a `next_<name>` like it, else itself."""
    owner = (path[0].removeprefix("next_"), *path[1:])
    field, other = fields[path], fields.get(owner)
    if (
        owner == path
        or other is None
        or not other.dedupe
        or field.mutable
        or frame_owner(owner, fields) != owner
    ):
        return path
    return owner if (other.shape, other.dtype) == (field.shape, field.dtype) else path


def _covered(path: Path, fields: Mapping[Path, Field]) -> Field:
    field, owner = fields[path], fields[frame_owner(path, fields)]
    if field.codec not in (None, owner.codec) or (
        field.stack > 1 and field._frame_shape != owner._frame_shape
    ):
        raise ArgumentError(
            f"{label(path)} shares its frames with its predecessor, and so must not differ in codec or stack"
        )
    return replace(
        field, codec=owner.codec, dedupe=owner.dedupe, stack=owner.stack, stack_axis=owner.stack_axis
    )


def differences(declared: Mapping[str, Any], stored: Mapping[Path, Field]) -> list[str]:
    """One phrase for each field on which the nested fields that a user declares disagree with a task's."""
    given, as_written = checked_fields(declared), flatten(declared)
    # A `next_<name>` that is older than its `<name>` has kept its own options.
    return [
        f"{label(path)} is {given.get(path, 'absent')}, but stored as {stored.get(path, 'absent')}"
        for path in {**stored, **given}
        if stored.get(path) not in (given.get(path), as_written.get(path))
    ]
