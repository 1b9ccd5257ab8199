"""Encoded values: text, ragged values and image files as the bytes that are stored.

A field's encoded values for some steps are an object array of `bytes`, in the shape (steps, frames). Only a
stack of images has more than one frame. A step's checksum covers these bytes.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mmreplay._schema.fields import Field, frame_shape, image_codec
from mmreplay._schema.forms import object_array
from mmreplay._util.arrays import Array, as_array
from mmreplay._util.tensors import is_tensor
from mmreplay._util.trees import Path, format_path
from mmreplay.errors import ArgumentError, ArgumentTypeError

FILE_TYPES = (bytes, bytearray, memoryview)  # The types in which a user may give an image file.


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


def is_stored_encoded(field: Field) -> bool:
    """Whether a field stores encoded values: whether it is text or ragged, or has an image codec."""
    return not field.form.has_fixed_shape or image_codec(field) is not None


def have_same_encoding(one: Field, other: Field) -> bool:
    """Whether the encoded values of one field can be stored in the other as they are."""
    encodings = [(f.shape, f.dtype, f.stack, f.stack_axis, type(image_codec(f))) for f in (one, other)]
    return is_stored_encoded(one) and encodings[0] == encodings[1]


def split_steps(name: str, value: Any, leading: tuple[int, ...]) -> list[Any]:
    """Return each step's value from what a user gave for one field, which has the axes `leading`."""
    values = [value]
    for size in leading:
        values = [
            own for each in values for own in _checked_list(name, each, size, f"the leading axes {leading}")
        ]
    return values


def encode_values(name: str, values: list[Any], field: Field) -> Array:
    """Encode each step's text or ragged value. For an image field, check each step's files."""
    if not field.form.has_fixed_shape:
        return object_array([field.form.to_bytes(name, value) for value in values]).reshape(-1, 1)
    if field.stack > 1:
        expected = f"{field.stack} frames"
        values = [file for value in values for file in _checked_list(name, value, field.stack, expected)]
    return object_array([_checked_file(name, field, value) for value in values]).reshape(-1, field.stack)


def _checked_list(name: str, value: Any, size: int, expected: str) -> Any:
    """Return the items of a list, array or tensor that must have `size` of them."""
    is_array = not isinstance(value, FILE_TYPES) and getattr(value, "ndim", 0) > 0
    if not (is_array or isinstance(value, (list, tuple))):
        raise ArgumentError(f"{name} is {value!r:.60}, but must be a list with {expected}")
    items = value.unbind() if is_tensor(value) and value.is_nested else value
    if len(items) != size:
        raise ArgumentError(f"{name} has {len(items)} values, but must be a list with {expected}")
    return items


def _checked_file(name: str, field: Field, value: Any) -> bytes:
    codec = image_codec(field)
    if codec is None or not isinstance(value, FILE_TYPES):
        raise ArgumentTypeError(f"{name} mixes encoded images with {value!r:.60}")
    file = bytes(value)
    try:
        codec.check(file, frame_shape(field), field.dtype)
    except ValueError as error:
        raise ArgumentError(f"{name} is no whole {codec.name} image of the field's size: {error}") from None
    return file


def unpad_ragged(values: Mapping[Path, Any], fields: Mapping[Path, Field]) -> Mapping[Path, Any]:
    """Replace the `"values"` and `"lengths"` of each ragged field that is given as a batch has it.

    In their place comes an object array with each step's array, or for a single step that array itself.
    """
    for path in [path[:-1] for path in values if path[-1] == "lengths" and path[:-1] in fields]:
        if None in fields[path].shape and (*path, "values") in values:
            values = dict(values)
            values[path] = _unpad(
                format_path(path), values.pop((*path, "values")), values.pop((*path, "lengths"))
            )
    return values


def _unpad(name: str, padded: Any, lengths: Any) -> Any:
    padded, lengths = as_array(name, padded), as_array(name, lengths)
    axis = lengths.ndim  # The ragged axis follows the leading ones.
    do_fit = padded.ndim > axis and padded.shape[:axis] == lengths.shape and lengths.dtype.kind in "iu"
    if not do_fit or ((lengths < 0) | (lengths > padded.shape[axis])).any():
        raise ArgumentError(f"{name} needs a length for each step, within its values")
    rows = padded.reshape(lengths.size, *padded.shape[axis:])
    unpadded = object_array([row[:length] for row, length in zip(rows, lengths.flat, strict=True)])
    return unpadded.reshape(lengths.shape)[()]


def default_rows(field: Field, count: int) -> Array:
    """Return a field's default for `count` steps, as `conform` would."""
    if not field.form.has_fixed_shape:
        return object_array([field.form.to_bytes("default", field.default)] * count).reshape(-1, 1)
    return np.full((count, *field.shape), field.default, field.dtype)


def split_frames(field: Field, value: Array) -> list[Array]:
    """Return a view of each frame in one step's value."""
    return np.split(value, field.stack, field.stack_axis) if field.stack > 1 else [value]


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
    """Wrap the encoded values among rows from `conform`, so that they can be given to it again."""
    return [(path, PreEncoded(array) if array.dtype.kind == "O" else array) for path, array in rows.items()]
