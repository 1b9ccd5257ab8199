"""`Field`, which declares one value of a step, and the rules that a task's fields must meet together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from mmreplay._codecs import ImageCodec, canonical_codec, parse_codec
from mmreplay._schema.element_names import checked_names, describe_conflict
from mmreplay._schema.flags import END_FLAGS
from mmreplay._schema.forms import MAX_ROW_BYTES, TEXT_DTYPE, TextForm, ValueForm, form_for
from mmreplay._util.arguments import checked_flag, whole_number
from mmreplay._util.arrays import Array
from mmreplay._util.classes import PicklesByPublicName
from mmreplay._util.trees import Path, flatten, format_path
from mmreplay.errors import ArgumentError, ArgumentTypeError

MAX_FIELDS = 1024
MAX_AXES = 16
MAX_STACK = 256

# Below this, a frame is hardly larger than the references and index entries that would stand for it.
_SMALLEST_IMAGE_BYTES = 1024

_DTYPE_CODES = ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16")
_DTYPES: dict[str, np.dtype[Any]] = {np.dtype(code).name: np.dtype(code) for code in _DTYPE_CODES}


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Field(metaclass=PicklesByPublicName):
    """The shape and dtype of one value of a step. Each argument is an attribute.

    **Text.** A `str` in a first write makes a text field. It holds any Unicode text, and `extend` takes a
    list or an array. A batch has an array of NumPy's `StringDType`, with `""` for padding. On a device, text
    stays an array on the host; in a TensorDict it is non-tensor data. You can select steps by their text, as
    in `select({"instruction": "stack the cups"})`.

    **Ragged values.** If the shape begins with `None`, the first axis may have any length, 0 too. You must
    declare such a field. A write takes one array for each step, so `extend` takes a list of arrays, or the
    dict that a batch has. That dict holds `"values"`, padded with zeros to the batch's longest, and
    `"lengths"`. A view's padding has the length 0. Functions for `where=` and `Hindsight` get such a dict
    too. `stats` covers all items of all steps, and has no quantiles.

    Text and ragged fields have these things in common:

    - A value that repeats its stream's last one takes only 16 bytes of index. It is stored again once in each
      file, which holds 64 to 2,048 steps.
    - They take neither a `codec` nor `dedupe`.
    - `out=` gets new arrays for them, and `OnDevice` does not mirror them.

    **Deduplication.** A step may refer to a frame up to `reach` steps back, so the frames of that many
    evicted steps stay on the disk. The reach is a fiftieth of the capacity, but at least 64 and at most 4,096
    times `stack + 1`. With more interleaved environments than `reach / stack`, frames are stored again, and
    `task.writer` warns.

    The options of a deduplicated `<name>` also apply to a `next_<name>` of the same shape and dtype, inside
    groups too. If `add_field` adds the `next_<name>` later, it gets those options, but frames of its own. If
    it is older than `<name>`, it keeps its own options. The Gymnasium fields switch `dedupe` on for images.
    Fields that are inferred from a first write are plain.

    **Names.** A vector may have a name for each element, such as a robot's joints. Imports fill them in, and
    exports and the report use them. A `next_<name>` of the same shape gets the names of `<name>`, unless it
    has its own. Fields that differ in their names are not equal.

    A field without names fits any names: you can resume a task with it, and tasks with and without names can
    share a batch. A task keeps the names that it was created with, or stays without. If both sides have
    names, they must be the same and in the same order, or you get an `ArgumentError`.

    Args:
        shape: The shape of one value: a tuple, a length, or () for a scalar. A first size of None makes the
            field ragged.
        dtype: bool, an integer, float16 to float64, complex64 or complex128; or str, with the shape ().
        default: A scalar, or an array of the field's shape. A step may then leave the field out.
        mutable: Whether `Task.update` may change the values.
        codec: Compresses each value: "zstd", "lz4", or a Zstd, Blosc or GZip of numcodecs. For images,
            "png", or the lossy "jpeg" or "jpeg:<quality>".
        dedupe: Whether to avoid storing a frame again that its stream has just stored. On `<name>`, that
            covers `next_<name>` too.
        stack, stack_axis: For `dedupe`: a value is that many frames, along that axis.
        names: For a vector of a fixed length, a list with a name for each element. There may be 4,096, of 1
            to 256 characters each, and a name may occur twice. The attribute is a tuple, or None.

    Raises:
        ArgumentError: An argument is wrong, or two do not go together.

    Examples:
        >>> mr.Field((4, 84, 84), "uint8", dedupe=True, stack=4, codec="zstd").row_bytes
        28224
        >>> mr.Field(3, "float32", names=["shoulder", "elbow", "wrist"]).names.index("elbow")
        1
    """

    shape: tuple[Any, ...]
    dtype: np.dtype[Any]
    default: Array | None
    mutable: bool
    codec: str | dict[str, Any] | None
    dedupe: bool
    stack: int
    stack_axis: int
    names: tuple[str, ...] | None

    if TYPE_CHECKING:
        # The package handles the values through this. It is not public, and so no field of the dataclass.
        form: ValueForm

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
        names: Sequence[str] | None = None,
    ) -> None:
        assign = partial(object.__setattr__, self)  # The class is frozen.
        assign("mutable", checked_flag("mutable", mutable))
        assign("shape", _checked_shape(shape))
        assign("dtype", _checked_dtype(dtype))
        assign("form", form_for(self.shape, self.dtype))
        if self.dtype == TEXT_DTYPE and self.shape:
            raise ArgumentError(f"a text field has the shape (), not {self.shape}; for several, use a group")
        if not self.form.has_fixed_shape and (mutable or codec is not None or dedupe):
            raise ArgumentError("a text or ragged field cannot be mutable, nor have a codec or dedupe")
        if self.row_bytes > MAX_ROW_BYTES:
            raise ArgumentError(
                f"a value of shape {self.shape} takes {self.row_bytes} bytes, over the limit of "
                f"{MAX_ROW_BYTES}; split it into several steps or fields"
            )
        assign("default", None if default is None else self.form.checked_default(default))
        if self.default is not None:
            self.default.flags.writeable = False
        assign("codec", None if codec is None else canonical_codec(codec))
        assign("dedupe", checked_flag("dedupe", dedupe))
        assign("stack", whole_number("stack", stack, 1, MAX_STACK))
        axes = max(len(self.shape), 1)
        axis = whole_number(f"stack_axis for shape {self.shape}", stack_axis, -axes, axes - 1) % axes
        assign("stack_axis", axis if self.stack > 1 else 0)
        assign("names", None if names is None else checked_names(names, self.shape))
        self._require_consistent_options()

    def _require_consistent_options(self) -> None:
        axis = self.stack_axis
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

    def _identity(self) -> tuple[object, ...]:
        """Return what is equal for equal fields."""
        default = None if self.default is None else self.default.tobytes()
        storage = self.mutable, repr(self.codec), self.dedupe, self.stack, self.stack_axis
        return self.shape, self.dtype.name, default, storage, self.names

    def __eq__(self, other: object) -> bool:
        return self._identity() == other._identity() if isinstance(other, Field) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._identity())

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = {name: value for name, value in vars(self).items() if name != "form"}
        if self.names is None:
            del arguments["names"]  # Releases that have no names can then load the pickle.
        return partial(Field, **arguments), ()

    def __repr__(self) -> str:
        options = "" if self.default is None else f", default={self.default.tolist()!r:.60}"
        for name in ("mutable", "codec", "dedupe"):
            if getattr(self, name):
                options += f", {name}={getattr(self, name)!r}"
        if self.stack > 1:
            options += f", stack={self.stack}, stack_axis={self.stack_axis}"
        if self.names:
            options += f", names={list(self.names)}"
        return f"Field({self.shape}, {self.dtype.name!r}{options})"


def is_plain(field: Field) -> bool:
    """Whether a field's values are stored as they are: with a fixed shape, no codec and no dedupe."""
    return not field.dedupe and field.codec is None and field.form.has_fixed_shape


def is_text(field: Field) -> bool:
    """Whether a field holds text. Only code that writes another file format should need to ask."""
    return isinstance(field.form, TextForm)


def image_codec(field: Field) -> ImageCodec | None:
    """Return the field's codec if that is JPEG or PNG, and otherwise None."""
    codec = None if field.codec is None else parse_codec(field.codec)
    return codec if isinstance(codec, ImageCodec) else None


def is_stored_encoded(field: Field) -> bool:
    """Whether a field stores encoded values: whether it is text or ragged, or has an image codec."""
    return not field.form.has_fixed_shape or image_codec(field) is not None


def have_same_encoding(one: Field, other: Field) -> bool:
    """Whether the encoded values of one field can be stored in the other as they are."""
    encodings = [(f.shape, f.dtype, f.stack, f.stack_axis, type(image_codec(f))) for f in (one, other)]
    return is_stored_encoded(one) and encodings[0] == encodings[1]


def must_be_plain(path: Path, field: Field) -> bool:
    """Whether a field must be plain.

    The kernel reads rewards and flags step by step, and overwrites mutable values in place.
    """
    return field.mutable or path[0] in ("rewards", *END_FLAGS)


def is_image(field: Field) -> bool:
    """Whether a field holds bytes along several axes, and enough of them to be worth deduplicating."""
    is_large = field.row_bytes >= _SMALLEST_IMAGE_BYTES and field.form.has_fixed_shape
    return field.dtype == np.uint8 and len(field.shape) > 1 and is_large


def frame_shape(field: Field) -> tuple[int, ...]:
    """Return the shape of one frame. That is the field's own shape, unless its values are stacks."""
    return tuple(n // field.stack if axis == field.stack_axis else n for axis, n in enumerate(field.shape))


def split_frames(field: Field, value: Array) -> list[Array]:
    """Return a view of each frame in one step's value."""
    return np.split(value, field.stack, field.stack_axis) if field.stack > 1 else [value]


def _checked_shape(shape: Any) -> tuple[Any, ...]:
    """Check a user's shape, and return it as a tuple of ints, of which the first may be None."""
    sizes = tuple(shape) if isinstance(shape, (Sequence, np.ndarray)) else (shape,)
    if len(sizes) > MAX_AXES:
        raise ArgumentError(f"a field may have {MAX_AXES} axes, not {len(sizes)}; merge some")
    if any(size is None for size in sizes[1:]):
        raise ArgumentError(f"only the first axis can be ragged, not as in {sizes}; flatten the value")
    ragged_axis = (None,) if shape is not None and sizes and sizes[0] is None else ()
    fixed_sizes = sizes[len(ragged_axis) :]
    return (*ragged_axis, *(whole_number(f"each size in shape {shape!r}", size, 1) for size in fixed_sizes))


def _checked_dtype(dtype: Any) -> np.dtype[Any]:
    """Check a dtype of NumPy or PyTorch, and return NumPy's, in the native byte order."""
    for_numpy = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
    try:
        name = "" if dtype is None else np.dtype(for_numpy).name  # NumPy would take None for float64.
    except (TypeError, ValueError, SyntaxError):
        name = ""
    if name == "str" or name.startswith("StringDType"):
        return TEXT_DTYPE
    if name not in _DTYPES:
        raise ArgumentTypeError(
            f"dtype {dtype!r} cannot be stored; use bool, an integer, float16 to float64, "
            "complex64, complex128 or str"
        )
    return _DTYPES[name]


def checked_fields(fields: Any) -> dict[Path, Field]:
    """Check the nested mapping of fields that a user declares, and return the task's fields by path."""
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
    return with_inherited_names({path: _with_owners_options(path, leaves) for path in leaves})


def with_inherited_names(fields: Mapping[Path, Field]) -> dict[Path, Field]:
    """Give each `next_<name>` that has no names those of its `<name>`, if the two have one shape."""
    named = dict(fields)
    for path in sorted(fields, key=lambda path: len(path[0])):  # Thus `<name>` has got its own by then.
        field, earlier = named[path], named.get((path[0].removeprefix("next_"), *path[1:]))
        if earlier and earlier.names and not field.names and earlier.shape == field.shape:
            named[path] = replace(field, names=earlier.names)
    return named


def frame_owner(path: Path, fields: Mapping[Path, Field]) -> Path:
    """Return the field whose frames this one uses.

    That is `<name>` for a `next_<name>` with the shape and dtype of a deduplicated `<name>`. Any other field
    owns its frames.
    """
    owner = (path[0].removeprefix("next_"), *path[1:])
    field, other = fields[path], fields.get(owner)
    if owner == path or other is None or not other.dedupe or field.mutable:
        return path
    is_alike = (other.shape, other.dtype) == (field.shape, field.dtype)
    # At most two fields share frames, so `next_next_obs` does not join `obs` and `next_obs`.
    return owner if is_alike and frame_owner(owner, fields) == owner else path


def _with_owners_options(path: Path, fields: Mapping[Path, Field]) -> Field:
    """Return a field with the codec and the deduplication of its `frame_owner`. Refuse a conflict."""
    field, owner = fields[path], fields[frame_owner(path, fields)]
    has_other_stack = field.stack > 1 and frame_shape(field) != frame_shape(owner)
    if has_other_stack or field.codec not in (None, owner.codec):
        raise ArgumentError(
            f"{format_path(path)} shares its frames with its predecessor, and so must not differ in codec "
            "or stack"
        )
    return replace(
        field, codec=owner.codec, dedupe=owner.dedupe, stack=owner.stack, stack_axis=owner.stack_axis
    )


def describe_differences(declared: Mapping[str, Any], stored: Mapping[Path, Field]) -> list[str]:
    """Return a phrase for each field on which a user's nested declaration disagrees with a task's fields.

    The names of a field's elements count only if both sides have some.
    """
    given, as_written = checked_fields(declared), flatten(declared)
    differences = []
    for path in {**stored, **given}:
        found, wanted, written = (_without_names(each.get(path)) for each in (stored, given, as_written))
        # A field may be stored as written: a `next_<name>` older than its `<name>` has kept its own options.
        if found not in (wanted, written):
            differences.append(
                f"{format_path(path)} is {wanted or 'absent'}, but stored as {found or 'absent'}"
            )
            continue
        names, stored_names = as_written[path].names, stored[path].names
        if names and stored_names and names != stored_names:
            differences.append(describe_conflict(path, names, stored_names, "fields=", "the task"))
    return differences


def _without_names(field: Field | None) -> Field | None:
    return replace(field, names=None) if field and field.names else field
