"""Turning what a caller passes as steps into exact arrays, or saying what is wrong with it.

An array is *exact* if it has its field's dtype and shape. To *conform* values is to make such arrays of them.

Text, ragged values and image files become *encoded values*, which are the bytes that are stored. A field's
encoded values for some steps are an object array of `bytes`, in the shape (steps, frames). Only a stack of
images has more than one frame. A step's checksum covers these bytes.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mmreplay._codecs import ImageCodec
from mmreplay._schema.fields import Field, checked_fields, frame_shape, image_codec, split_frames
from mmreplay._schema.forms import object_array
from mmreplay._schema.roles import Roles
from mmreplay._schema.semantics import TaskSemantics
from mmreplay._schema.spellings import is_clock, is_measurement
from mmreplay._util.arguments import whole_number
from mmreplay._util.arrays import Array, Ids, Mask, as_array, as_ids, cast_exactly, copy_to_host, squeezed
from mmreplay._util.trees import Path, format_path, is_empty, nest
from mmreplay.errors import ArgumentError, ArgumentTypeError

MAX_ENVS = 1 << 24
_FILE_TYPES = (bytes, bytearray, memoryview)  # The types in which a user may give an image file.

Leading = tuple[int, ...]
"""The axes that come before a field's own: (), (steps,), (envs,) or (steps, envs)."""


class PreEncoded(NamedTuple):
    """Wraps values that were encoded for a field with the same encoding. `conform` lets them through."""

    values: Array


def first_leaf(value: Any) -> Any:
    """Return the first item inside nested lists, or inside an array of text or objects."""
    for _ in range(64):  # A list may contain itself.
        if isinstance(value, np.ndarray) and value.dtype.kind in "OUT" and value.size:
            value = value.item(0)
        elif isinstance(value, (list, tuple)) and value:
            value = value[0]
        else:
            break
    return value


def merge_keywords(step: Mapping[str, Any] | None, keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the values that a call gave as a mapping, as keywords, or as both."""
    if step is None:
        return keywords
    if not isinstance(step, Mapping):
        raise ArgumentTypeError(f"a step is a mapping or keywords, such as obs=..., not {step!r:.60}")
    for key in keywords:
        if key in step:
            raise ArgumentError(f"{key} is given twice, in the mapping and as a keyword")
    return {**step, **keywords}


def count_steps(values: Mapping[str, Any]) -> int:
    """Return the length of the first value's first axis. `conform` later checks the others against it."""
    path: list[str] = []
    value: Any = values
    while isinstance(value, Mapping) and not is_empty(value) and len(path) < 100:  # It may contain itself.
        key, value = next(iter(value.items()))
        path.append(str(key))
    if not path:
        raise ArgumentError("no values were given; pass an array for each field")
    if isinstance(value, (list, tuple)):
        return len(value)
    if getattr(value, "is_nested", False):  # PyTorch's nested tensors hold rows of different lengths.
        return len(value.unbind())
    if not isinstance(value, (np.ndarray, str, *_FILE_TYPES)):
        value = as_array(format_path(tuple(path)), value)
    shape = getattr(value, "shape", ())
    if not shape:
        name = format_path(tuple(path))
        raise ArgumentError(f"{name} is a scalar, but extend takes steps along axis 0; use add for one step")
    return int(shape[0])


def infer_fields(values: Mapping[Path, Any], leading: Leading, semantics: TaskSemantics) -> dict[Path, Field]:
    """Return the fields that a task's first write implies."""
    fields, arrays = {}, {}
    for path, value in values.items():
        first = first_leaf(value)
        if isinstance(first, str):
            fields[path] = Field((), str)
            continue
        arrays[path] = array = _as_numbers(path, value, first)
        _require_leading(path, array, leading)
        try:
            fields[path] = Field(array.shape[len(leading) :], _inferred_dtype(path, first, array))
        except ArgumentError as error:
            raise type(error)(f"{format_path(path)}: {error}") from None
    for path in Roles(fields, semantics).rewards:
        if fields[path].dtype.kind in "biu":  # A first reward of 0 does not mean that all are whole numbers.
            fields[path] = replace(fields[path], dtype=float_dtype_for(arrays[path]))
    return checked_fields(nest(fields.items()))


def _as_numbers(path: Path, value: Any, first: Any) -> Array:
    """Convert a value to an array of numbers, with advice if that fails. `first` is its `first_leaf`."""
    # A bytearray by itself is a buffer of numbers, but a list of them is taken for files.
    if isinstance(first, bytes) or (isinstance(first, bytearray) and first is not value):
        raise ArgumentTypeError(
            f'{format_path(path)} is bytes; for encoded images, declare the field with codec="jpeg" or "png"'
        )
    try:
        return as_array(format_path(path), value)
    except ArgumentError as error:
        if "inhomogeneous" in str(error):
            error.args = (f"{error} If its length varies, declare it as Field((None, ...), dtype).",)
        raise


def _inferred_dtype(path: Path, first: Any, array: Array) -> np.dtype[Any]:
    """Return the array's dtype, unless it was made of Python floats, which usually need only float32.

    `first` is the `first_leaf` of the value from which the array was made.
    """
    if type(first) in (bool, int, float, complex) and array.dtype.kind in "fc":
        if is_clock(path):
            return np.result_type(array.dtype, np.float64)
        # A field with another name may be a clock all the same. From 2^16 seconds on, float32 is too coarse
        # for the times of a camera's frames.
        return float_dtype_for(array, 2**24 if is_measurement(path) else 2**16)
    return array.dtype


def float_dtype_for(array: Array, limit: float = 2**24) -> np.dtype[Any]:
    """Return single precision, unless a number reaches `limit`. From 2^24 on, float32 skips integers."""
    is_complex = array.dtype.kind == "c"
    sizes = np.abs(array.astype(complex if is_complex else float))
    is_large = ((sizes >= limit) & np.isfinite(sizes)).any()
    single, double = ("complex64", "complex128") if is_complex else ("float32", "float64")
    return np.dtype(double if is_large else single)


def conform(
    values: Mapping[Path, Any], leading: Leading, fields: Mapping[Path, Field], task_name: str
) -> dict[Path, Array]:
    """Check and convert some steps, and return an array for every field, with defaults where needed.

    Each array has the shape (rows, *field.shape), where rows is the product of `leading`. For text, ragged
    values and images that are given as files, it holds encoded values instead.
    """
    if not values.keys() <= fields.keys():
        values = unpad_ragged(values, fields)
    for path in values:
        if path not in fields:
            raise ArgumentError(
                f"task {task_name!r} has no field {format_path(path)}; its fields are "
                f"{', '.join(map(format_path, fields))}"
            )
    arrays = {}
    for path, field in fields.items():
        if path in values:
            arrays[path] = _conform_field(path, values[path], leading, field, task_name)
        elif field.default is not None:
            arrays[path] = field.form.default_rows(field.default, math.prod(leading))
        else:
            raise ArgumentError(
                f"{format_path(path)} is missing, and task {task_name!r} has no default for it; pass it, "
                "or declare the field with a default"
            )
    return arrays


def _conform_field(path: Path, value: Any, leading: Leading, field: Field, task_name: str) -> Array:
    """Return one field's array for `conform`."""
    if type(value) is PreEncoded:
        return value.values
    is_bytes = field.codec and isinstance(first_leaf(value), _FILE_TYPES)
    if not field.form.has_fixed_shape or (is_bytes and image_codec(field)):
        return _encoded_rows(path, value, leading, field)
    return conform_value(path, value, leading, field, task_name).reshape(math.prod(leading), *field.shape)


def _encoded_rows(path: Path, value: Any, leading: Leading, field: Field) -> Array:
    """Check text, ragged values or image files, and return them as encoded values.

    Ragged floats are refused if they would lose whole units, as floats of a fixed shape are.
    """
    name, codec = format_path(path), image_codec(field)
    values = [value]
    for size in leading:
        values = _split_lists(name, values, size, f"the leading axes {leading}")
    if field.stack > 1:
        values = _split_lists(name, values, field.stack, f"{field.stack} frames")
    if codec is None:
        contents = [field.form.to_bytes(name, item) for item in values]
    else:
        contents = [_checked_file(name, item, field, codec) for item in values]
    if field.dtype.kind in "fc" and not is_measurement(path):
        for item, content in zip(values, contents, strict=True):
            given = as_array(name, item)
            if given.dtype != field.dtype:
                _refuse_rounding(path, given.ravel(), np.frombuffer(content, field.dtype))
    return object_array(contents).reshape(-1, field.stack)


def _split_lists(name: str, values: list[Any], size: int, expected: str) -> list[Any]:
    """Return the items of all these lists, arrays or tensors, each of which must have `size` of them."""
    all_items: list[Any] = []
    for value in values:
        is_array = not isinstance(value, _FILE_TYPES) and getattr(value, "ndim", 0) > 0
        if not (is_array or isinstance(value, (list, tuple))):
            raise ArgumentError(f"{name} is {value!r:.60}, but must be a list with {expected}")
        items = value.unbind() if getattr(value, "is_nested", False) else value
        if len(items) != size:
            raise ArgumentError(f"{name} has {len(items)} values, but must be a list with {expected}")
        all_items.extend(items)
    return all_items


def _checked_file(name: str, value: Any, field: Field, codec: ImageCodec) -> bytes:
    """Return an image file as bytes. Refuse it unless it decodes to one frame of the field."""
    if not isinstance(value, _FILE_TYPES):
        raise ArgumentTypeError(f"{name} mixes encoded images with {value!r:.60}")
    file = bytes(value)
    try:
        codec.check(file, frame_shape(field), field.dtype)
    except ValueError as error:
        raise ArgumentError(f"{name} is no whole {codec.name} image of the field's size: {error}") from None
    return file


def unpad_ragged(values: Mapping[Path, Any], fields: Mapping[Path, Field]) -> Mapping[Path, Any]:
    """Remove the padding from each ragged field that is given as `"values"` and `"lengths"`, as in a batch.

    The two are replaced by an object array with each step's array, or for a single step by that array itself.
    """
    for path in [path[:-1] for path in values if path[-1] == "lengths" and path[:-1] in fields]:
        if None in fields[path].shape and (*path, "values") in values:
            values = dict(values)
            padded, lengths = values.pop((*path, "values")), values.pop((*path, "lengths"))
            values[path] = _unpad(format_path(path), padded, lengths)
    return values


def _unpad(name: str, padded: Any, lengths: Any) -> Any:
    """Cut each step's row to its length. Refuse lengths that do not fit the rows."""
    padded, lengths = as_array(name, padded), as_array(name, lengths)
    axis = lengths.ndim  # The ragged axis follows the leading ones.
    do_fit = padded.ndim > axis and padded.shape[:axis] == lengths.shape and lengths.dtype.kind in "iu"
    if not do_fit or ((lengths < 0) | (lengths > padded.shape[axis])).any():
        raise ArgumentError(f"{name} needs a length for each step, within its values")
    rows = padded.reshape(lengths.size, *padded.shape[axis:])
    unpadded = object_array([row[:length] for row, length in zip(rows, lengths.flat, strict=True)])
    return unpadded.reshape(lengths.shape)[()]


def conform_each_or_all(
    values: Mapping[Path, Any], leading: Leading, fields: Mapping[Path, Field], task_name: str
) -> dict[Path, Array]:
    """Convert only the given fields. Each may have a value for each step, or a single row for all."""
    rows: dict[Path, Array] = {}
    for path, value in values.items():
        named = {path: fields[path]} if path in fields else fields  # `conform` refuses an unknown field.
        try:
            rows |= conform({path: value}, leading, named, task_name)
        except ArgumentError as error:
            try:
                rows |= conform({path: value}, (), named, task_name)
            except ArgumentError:
                raise error from None
    return rows


def conform_priorities(ids: Any, priorities: Any) -> tuple[Ids, Array]:
    """Return new arrays of ids and of float64 priorities, in one shape.

    If there is one priority for each window of ids, it goes to the window's first step.
    """
    if type(ids) is not np.ndarray or type(priorities) is not np.ndarray:
        ids, priorities = copy_to_host(ids, priorities)
    elif ids.dtype == np.int64 and priorities.dtype.char in "fd" and ids.shape == priorities.shape:
        return ids.copy(), priorities.astype(np.float64, order="C")  # This is how a learner passes them.
    steps, values = as_ids(ids), as_array("priorities", priorities)
    if values.dtype.kind == "c":
        raise ArgumentTypeError("priorities must be real numbers")
    if values.shape != steps.shape:
        if values.ndim == 0 or values.size == steps.size == 0:
            values = np.resize(values, steps.shape)
        elif squeezed(values.shape) != squeezed(steps.shape):
            if not steps.size or squeezed(values.shape) != squeezed(steps.shape[:-1]):
                raise ArgumentError(
                    f"priorities have shape {values.shape} and ids {steps.shape}; give one for each id, "
                    "or one for each window"
                )
            first_unpadded = (steps != -1).argmax(axis=-1, keepdims=True)
            steps = np.take_along_axis(steps, first_unpadded, axis=-1)[..., 0].copy()
    return steps, values.astype(np.float64, order="C").reshape(steps.shape)


def conform_value(path: Path, value: Any, leading: Leading, field: Field, task_name: str) -> Array:
    """Check the values for a field of a fixed shape, and return a contiguous array in its dtype."""
    is_exact = type(value) is np.ndarray and value.dtype == field.dtype
    array = value if is_exact else _as_numbers(path, value, first_leaf(value))
    _require_leading(path, array, leading)
    value_shape = array.shape[len(leading) :]
    if squeezed(value_shape) != squeezed(field.shape) and 0 not in leading:
        per_step = " for each step" if leading else ""
        may_be_file = len(value_shape) < 2 and image_codec(field) is not None
        hint = ". Give an encoded image as bytes" if may_be_file else ""
        raise ArgumentError(
            f"{format_path(path)} has shape {value_shape}{per_step}, but task {task_name!r} stores "
            f"{field.shape}; use a new task for another shape, or for a ragged one{hint}"
        )
    stored = cast_exactly(format_path(path), array, field.dtype)
    if field.dtype.kind in "fc" and field.dtype != array.dtype and not is_measurement(path):
        _refuse_rounding(path, array, stored)
    return np.require(stored, requirements=("C", "A"))


def _refuse_rounding(path: Path, given: Array, stored: Array) -> None:
    """Refuse a value that loses whole units, as a time stamp, a seed or a count does in `float32`."""
    with np.errstate(all="ignore"):
        # Integers are cast back and compared. Subtracting would round a large one first, and hide the loss.
        is_whole = given.dtype.kind in "biu"
        lost = stored.real.astype(given.dtype) != given if is_whole else np.abs(stored - given) >= 1
    if lost.any():
        wider = "int64" if is_whole else np.result_type(stored.dtype, np.float64).name
        raise ArgumentError(
            f"{format_path(path)} is {stored.dtype}, so {given[lost].flat[0]} would be stored as "
            f"{stored[lost].flat[0].item()}. Declare the field as {wider} in a new task; if the rounding "
            f"does no harm, cast the value to {stored.dtype} yourself"
        )


def _require_leading(path: Path, array: Array, leading: Leading) -> None:
    if array.shape[: len(leading)] != leading:
        raise ArgumentError(
            f"{format_path(path)} has shape {array.shape}, but every value of this call must have the "
            f"leading axes {leading}"
        )


def checked_mask(where: ArrayLike | None, num_envs: int | None) -> Mask | None:
    """Return the mask of the environments that `where=` chooses, or None if it chooses all."""
    if where is None:
        return None
    if num_envs is None:
        raise ArgumentError("where= needs a writer for several environments: task.writer(num_envs)")
    mask = as_array("where", where)
    if mask.shape != (num_envs,):
        raise ArgumentError(f"where has shape {mask.shape}, but must be a mask of shape ({num_envs},)")
    mask = np.ascontiguousarray(cast_exactly("where", mask, np.dtype(bool)))
    return None if mask.all() else mask


def checked_num_envs(num_envs: Any) -> int | None:
    return None if num_envs is None else whole_number("num_envs", num_envs, 1, MAX_ENVS)


# Rows from `conform` that are sent to a shard


def encode_images(rows: Mapping[Path, Array], fields: Mapping[Path, Field]) -> dict[Path, Array]:
    """Encode the pixels of image fields, so that rows are alike whether a user gave pixels or files."""
    encoded = dict(rows)
    for path, values in rows.items():
        field = fields[path]
        codec = None if values.dtype.kind == "O" else image_codec(field)
        if codec is not None:
            files = [codec.encode(frame) for value in values for frame in split_frames(field, value)]
            encoded[path] = object_array(files).reshape(-1, field.stack)
    return encoded


def size_in_bytes(rows: Array) -> int:
    """Return the size of one field's rows from `conform`, which may be encoded values."""
    return sum(map(len, rows.flat)) if rows.dtype.hasobject else rows.nbytes


def mark_pre_encoded(rows: Mapping[Path, Array]) -> list[tuple[Path, Any]]:
    """Wrap the encoded values among rows from `conform`, so that `conform` accepts them again."""
    return [(path, PreEncoded(array) if array.dtype.kind == "O" else array) for path, array in rows.items()]
