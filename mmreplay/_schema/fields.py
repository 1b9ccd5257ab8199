"""What a task stores for each step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mmreplay._codecs.image import ImageCodec
from mmreplay._codecs.registry import canonical_codec, parse_codec
from mmreplay._schema.flags import END_FLAGS
from mmreplay._schema.forms import MAX_ROW_BYTES, TEXT_DTYPE, TextForm, ValueForm, form_for
from mmreplay._util.arguments import checked_flag, whole_number
from mmreplay._util.arrays import Array
from mmreplay._util.classes import PicklesByPublicName, lazy_property
from mmreplay._util.trees import Path, flatten, format_path
from mmreplay.errors import ArgumentError, ArgumentTypeError

MAX_FIELDS = 1024
MAX_AXES = 16
MAX_STACK = 256

# Below this, a frame is hardly larger than the references and index entries that would stand for it.
_SMALLEST_IMAGE_BYTES = 1024

_DTYPES: dict[str, np.dtype[Any]] = {
    dtype.name: dtype
    for dtype in map(
        np.dtype, ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16")
    )
}


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Field(metaclass=PicklesByPublicName):
    """The shape and dtype of one value of a step. Each argument is an attribute.

    A `str` in a first write makes a text field. It holds any Unicode text, and `extend` takes a list or an
    array. A batch has an array of NumPy's `StringDType`, with `""` for padding.

    A value that is the same as its stream's last takes only 16 bytes of index, but for once in each file of
    64 to 2,048 steps. `select({"instruction": "stack the cups"})` chooses by it. On a device, text stays an
    array on the host; in a TensorDict it is non-tensor data.

    A shape that begins with `None` may have any length there, 0 too. Such a field must be declared. A write
    takes one array a step, so `extend` takes a list of them, or the form that a batch has.

    A batch has a dict under the field's name: `"values"`, padded with zeros to the batch's longest, and
    `"lengths"`. A view's padding has the length 0. Functions for `where=` and `Hindsight` get that form too.

    - Values that repeat are stored once, as text is. Neither kind takes a `codec` or `dedupe`.
    - `out=` gets new arrays for both kinds, and `OnDevice` mirrors neither.
    - `stats` is over all items of all steps, and has no quantiles.

    A step may refer to a frame up to `reach` steps back, and that many steps' frames are kept behind the
    oldest stored step. The reach is a fiftieth of the capacity, within 64 and 4,096 times `stack + 1`. With
    more interleaved environments than `reach / stack`, frames are stored again, and `task.writer` warns.

    The options of `<name>` cover a `next_<name>` of the same shape and dtype also inside groups. One that is
    added later by `add_field` gets the options, but frames of its own; one that is older than its `<name>`
    keeps its own options. The Gymnasium fields switch `dedupe` on for images; fields that are inferred from a
    first write are plain.

    Args:
        shape: Of one value: a tuple, a length, or () for a scalar. A first size of None makes it ragged.
        dtype: bool, an integer, float16 to float64, complex64 or complex128; or str, with the shape ().
        default: A scalar, or an array of the field's shape. A step may then leave the field out.
        mutable: Whether `Task.update` may change it.
        codec: Compresses each value: "zstd", "lz4", or a Zstd, Blosc or GZip of numcodecs. For images,
            "png", or the lossy "jpeg" or "jpeg:<quality>".
        dedupe: A frame that its stream has just stored is not stored again. On `<name>`, that covers
            `next_<name>` too.
        stack, stack_axis: For `dedupe`: a value is that many frames, along that axis.

    Raises:
        ArgumentError: An argument is wrong, or two do not go together.

    Examples:
        >>> mr.Field((4, 84, 84), "uint8", dedupe=True, stack=4, codec="zstd").row_bytes
        28224
    """

    shape: tuple[Any, ...]
    dtype: np.dtype[Any]
    default: Array | None
    mutable: bool
    codec: str | dict[str, Any] | None
    dedupe: bool
    stack: int
    stack_axis: int

    def __init__(
        self,
        shape: int | Sequence[int | None],
        dtype: DTypeLike,
        *,
        default: Any = None,
        mutable: bool = False,
        codec: Any = None,
        dedupe: bool = False,
        stack: int = 1,
        stack_axis: int = 0,
    ) -> None:
        object.__setattr__(self, "mutable", checked_flag("mutable", mutable))
        object.__setattr__(self, "shape", _checked_shape(shape))
        object.__setattr__(self, "dtype", _checked_dtype(dtype))
        if self.dtype == TEXT_DTYPE and self.shape:
            raise ArgumentError(f"a text field has the shape (), not {self.shape}; for several, use a group")
        if not self.form.has_fixed_shape and (mutable or codec is not None or dedupe):
            raise ArgumentError("a text or ragged field cannot be mutable, nor have a codec or dedupe")
        if self.row_bytes > MAX_ROW_BYTES:
            raise ArgumentError(
                f"a value of shape {self.shape} takes {self.row_bytes} bytes, over the limit of "
                f"{MAX_ROW_BYTES}; split it into several steps or fields"
            )
        object.__setattr__(self, "default", None if default is None else self.form.checked_default(default))
        if self.default is not None:
            self.default.flags.writeable = False
        object.__setattr__(self, "codec", None if codec is None else canonical_codec(codec))
        object.__setattr__(self, "dedupe", checked_flag("dedupe", dedupe))
        object.__setattr__(self, "stack", whole_number("stack", stack, 1, MAX_STACK))
        axes = max(len(self.shape), 1)
        axis = whole_number(f"stack_axis for shape {self.shape}", stack_axis, -axes, axes - 1) % axes
        object.__setattr__(self, "stack_axis", axis if self.stack > 1 else 0)
        if self.stack > 1 and not self.dedupe:
            raise ArgumentError("stack tells dedupe where the frames are; pass dedupe=True too")
        if self.stack > 1 and (self.shape or (1,))[axis] % self.stack:
            raise ArgumentError(
                f"axis {axis} of shape {self.shape} cannot be {self.stack} frames; check stack_axis"
            )
        if self.mutable and not is_plain(self):
            raise ArgumentError(
                "a mutable field is overwritten in place, so it cannot have a codec or dedupe"
            )
        if images := image_codec(self):
            images.require_fit(frame_shape(self), self.dtype)

    @property
    def row_bytes(self) -> int:
        """The size of one value. For text and ragged values it is only a guess."""
        return self.form.row_bytes

    # What the package does with the values. This is no part of the public interface.
    @lazy_property
    def form(self) -> ValueForm:
        return form_for(self.shape, self.dtype)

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
        arguments = {name: value for name, value in vars(self).items() if name != "form"}
        return partial(Field, **arguments), ()

    def __repr__(self) -> str:
        options = "" if self.default is None else f", default={self.default.tolist()!r:.60}"
        options += ", mutable=True" * self.mutable
        options += f", codec={self.codec!r}" * (self.codec is not None) + ", dedupe=True" * self.dedupe
        options += f", stack={self.stack}, stack_axis={self.stack_axis}" * (self.stack > 1)
        return f"Field({self.shape}, {self.dtype.name!r}{options})"


def is_plain(field: Field) -> bool:
    """Whether its values are stored as they are."""
    return not field.dedupe and field.codec is None and field.form.has_fixed_shape


def is_text(field: Field) -> bool:
    """Whether a field holds text. Only writers of formats that store text in a way of its own ask this."""
    return isinstance(field.form, TextForm)


def image_codec(field: Field) -> ImageCodec | None:
    codec = None if field.codec is None else parse_codec(field.codec)
    return codec if isinstance(codec, ImageCodec) else None


def must_be_plain(path: Path, field: Field) -> bool:
    """The kernel reads rewards and flags step by step, and overwrites mutable values in place."""
    return field.mutable or path[0] in ("rewards", *END_FLAGS)


def is_image(field: Field) -> bool:
    """Whether it is bytes along several axes, and large enough to be worth deduplicating."""
    is_large = field.row_bytes >= _SMALLEST_IMAGE_BYTES and field.form.has_fixed_shape
    return field.dtype == np.uint8 and len(field.shape) > 1 and is_large


def frame_shape(field: Field) -> tuple[int, ...]:
    return tuple(n // field.stack if axis == field.stack_axis else n for axis, n in enumerate(field.shape))


def _checked_shape(shape: Any) -> tuple[Any, ...]:
    sizes = tuple(shape) if isinstance(shape, (Sequence, np.ndarray)) else (shape,)
    if len(sizes) > MAX_AXES:
        raise ArgumentError(f"a field may have {MAX_AXES} axes, not {len(sizes)}; merge some")
    if any(size is None for size in sizes[1:]):
        raise ArgumentError(f"only the first axis can be ragged, not as in {sizes}; flatten the value")
    ragged = [None] if sizes and sizes[0] is None and shape is not None else []
    return (*ragged, *(whole_number(f"each size in shape {shape!r}", n, 1) for n in sizes[len(ragged) :]))


def _checked_dtype(dtype: Any) -> np.dtype[Any]:
    is_torch = type(dtype).__module__ == "torch"
    try:
        name = (
            None if dtype is None else np.dtype(str(dtype).removeprefix("torch.") if is_torch else dtype).name
        )
    except (TypeError, ValueError, SyntaxError):
        name = None
    if name is not None and (name == "str" or name.startswith("StringDType")):
        return TEXT_DTYPE
    if name is None or name not in _DTYPES:
        raise ArgumentTypeError(
            f"dtype {dtype!r} cannot be stored; use bool, an integer, float16 to float64, "
            "complex64, complex128 or str"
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
            raise ArgumentTypeError(f"{format_path(path)} must be a Field(shape, dtype), not {field!r:.60}")
        if path[0] == "ids":
            raise ArgumentError("'ids' is reserved for the ids in a batch; give the field another name")
        if field.mutable and len(path) == 1 and path[0] in END_FLAGS:
            raise ArgumentError(f"{path[0]} cannot be mutable, since it decides where episodes end")
        if not is_plain(field) and must_be_plain(path, field):
            raise ArgumentError(
                f"{format_path(path)} is read step by step by the views, so it must be plain numbers: "
                "no codec or dedupe, no text, and not ragged"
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
            f"{format_path(path)} shares its frames with its predecessor, and so must not differ in codec "
            "or stack"
        )
    return replace(
        field, codec=owner.codec, dedupe=owner.dedupe, stack=owner.stack, stack_axis=owner.stack_axis
    )


def describe_differences(declared: Mapping[str, Any], stored: Mapping[Path, Field]) -> list[str]:
    """One phrase for each field on which the nested fields that a user declares disagree with a task's."""
    given, as_written = checked_fields(declared), flatten(declared)
    # A `next_<name>` that is older than its `<name>` has kept its own options.
    return [
        f"{format_path(path)} is {given.get(path, 'absent')}, but stored as {stored.get(path, 'absent')}"
        for path in {**stored, **given}
        if stored.get(path) not in (given.get(path), as_written.get(path))
    ]
