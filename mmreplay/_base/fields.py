"""What a task stores for each step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mmreplay._base.arguments import Array, Path, as_array, cast, flag, flatten, label, squeezed, whole_number
from mmreplay._base.codecs.table import plainly
from mmreplay._base.flags import END_FLAGS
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
    """The shape and dtype of one value of a step. Each argument is an attribute.

    Args:
        shape: Of one value: a tuple, a length, or () for a scalar.
        dtype: bool, an integer, float16 to float64, complex64 or complex128.
        default: A scalar, or an array of the field's shape. A step may then leave the field out.
        mutable: Whether `Task.update` may change it. Such a field has no checksum.
        codec: Compresses each value: "zstd", "lz4", or a Zstd, Blosc or GZip of numcodecs.
        dedupe: A frame that its stream has just stored is not stored again. On `<name>`, that covers
            `next_<name>` too.
        stack, stack_axis: For `dedupe`: a value is that many frames, along that axis.

    Raises:
        ArgumentError: An argument is wrong, or two do not go together.

    Example:
        >>> mr.Field((4, 84, 84), "uint8", dedupe=True, stack=4, codec="zstd").row_bytes
        28224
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
        object.__setattr__(self, "codec", None if codec is None else plainly(codec))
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
        if self.mutable and not is_plain(self):
            raise ArgumentError(
                "a mutable field is overwritten in place, so it cannot have a codec or dedupe"
            )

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
            repr(self.codec),
            self.dedupe,
            self.stack,
            self.stack_axis,
        )

    def __eq__(self, other: object) -> bool:
        return self._identity() == other._identity() if isinstance(other, Field) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._identity())

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Field, **vars(self)), ()

    def __repr__(self) -> str:
        options = "" if self.default is None else f", default={self.default.tolist()!r:.60}"
        options += ", mutable=True" * self.mutable
        options += f", codec={self.codec!r}" * (self.codec is not None) + ", dedupe=True" * self.dedupe
        options += f", stack={self.stack}, stack_axis={self.stack_axis}" * (self.stack > 1)
        return f"Field({self.shape}, {self.dtype.name!r}{options})"


def is_plain(field: Field) -> bool:
    """Whether its values are stored as they are."""
    return not field.dedupe and field.codec is None


def must_be_plain(path: Path, field: Field) -> bool:
    """The kernel reads rewards and flags step by step, and overwrites mutable values in place."""
    return field.mutable or path[0] in ("rewards", *END_FLAGS)


def is_image(field: Field) -> bool:
    """Whether it is bytes along several axes, and large enough to be worth deduplicating."""
    return field.dtype == np.uint8 and len(field.shape) > 1 and field.row_bytes >= _SMALLEST_IMAGE_BYTES


def frame_shape(field: Field) -> tuple[int, ...]:
    return tuple(n // field.stack if axis == field.stack_axis else n for axis, n in enumerate(field.shape))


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
        if not is_plain(field) and must_be_plain(path, field):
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
        field.stack > 1 and frame_shape(field) != frame_shape(owner)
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
