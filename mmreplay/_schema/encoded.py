"""Text, ragged values and image files on their way in: *entries*, a (rows, frames) array of `bytes`.

These are the bytes that are stored, and that a step's checksum covers.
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

FILES = (bytes, bytearray, memoryview)


class PreEncoded(NamedTuple):
    """Entries that were made for a field of the same form, in the place of a caller's values."""

    entries: Array


def first_leaf(value: Any) -> Any:
    """What nested lists, or an array of text or objects, begin with."""
    for _ in range(64):
        if isinstance(value, np.ndarray) and value.dtype.kind in "OUT" and value.size:
            value = value.item(0)
        elif isinstance(value, (list, tuple)) and value:
            value = value[0]
        else:
            break
    return value


def is_stored_encoded(field: Field) -> bool:
    return not field.form.has_fixed_shape or image_codec(field) is not None


def have_same_encoding(one: Field, other: Field) -> bool:
    """Whether the entries of one field will do for the other."""
    forms = [(f.shape, f.dtype, f.stack, f.stack_axis, type(image_codec(f))) for f in (one, other)]
    return is_stored_encoded(one) and forms[0] == forms[1]


def items_of(path: Path, value: Any, leading: tuple[int, ...]) -> list[Any]:
    """Each row's."""
    items, name = [value], format_path(path)
    for size in leading:
        items = [item for each in items for item in _listed(name, each, size, f"the leading axes {leading}")]
    return items


def entries_of(path: Path, value: Any, leading: tuple[int, ...], field: Field) -> Array:
    name, items = format_path(path), items_of(path, value, leading)
    if not field.form.has_fixed_shape:
        return object_array([field.form.to_bytes(name, item) for item in items]).reshape(-1, 1)
    if field.stack > 1:
        items = [file for item in items for file in _listed(name, item, field.stack, f"{field.stack} frames")]
    return object_array([_file(name, field, item) for item in items]).reshape(-1, field.stack)


def _listed(name: str, value: Any, size: int, wanted: str) -> Any:
    is_listed = isinstance(value, (list, tuple)) or (
        not isinstance(value, FILES) and getattr(value, "ndim", 0) > 0
    )
    items = value.unbind() if is_tensor(value) and value.is_nested else value
    if not is_listed or len(items) != size:
        found = f"has {len(items)} values" if is_listed else f"is {value!r:.60}"
        raise ArgumentError(f"{name} {found}, but must be a list with {wanted}")
    return items


def _file(name: str, field: Field, value: Any) -> bytes:
    if not isinstance(value, FILES) or (codec := image_codec(field)) is None:
        raise ArgumentTypeError(f"{name} mixes encoded images with {value!r:.60}")
    try:
        codec.check(file := bytes(value), frame_shape(field), field.dtype)
    except ValueError as error:
        raise ArgumentError(f"{name} is no whole {codec.name} image of the field's size: {error}") from None
    return file


def unpad_ragged(values: Mapping[Path, Any], fields: Mapping[Path, Field]) -> Mapping[Path, Any]:
    """A ragged field may be given as a batch has it."""
    for path in [path[:-1] for path in values if path[-1] == "lengths" and path[:-1] in fields]:
        if None in fields[path].shape and (*path, "values") in values:
            values = dict(values)
            rows, lengths = (
                as_array(format_path(path), values.pop((*path, key))) for key in ("values", "lengths")
            )
            axis = lengths.ndim
            is_alike = rows.ndim > axis and rows.shape[:axis] == lengths.shape and lengths.dtype.kind in "iu"
            if not is_alike or ((lengths < 0) | (lengths > rows.shape[axis])).any():
                raise ArgumentError(f"{format_path(path)} needs a length for each step, within its values")
            rows = rows.reshape(lengths.size, *rows.shape[axis:])
            cells = object_array([row[:length] for row, length in zip(rows, lengths.flat, strict=True)])
            values[path] = cells.reshape(lengths.shape)[()]
    return values


def default_rows(field: Field, count: int) -> Array:
    if not field.form.has_fixed_shape:
        return object_array([field.form.to_bytes("default", field.default)] * count).reshape(-1, 1)
    return np.full((count, *field.shape), field.default, field.dtype)


def split_frames(field: Field, value: Array) -> list[Array]:
    """Views of one step's."""
    return np.split(value, field.stack, field.stack_axis) if field.stack > 1 else [value]


def encode_images(rows: Mapping[Path, Array], fields: Mapping[Path, Field]) -> dict[Path, Array]:
    """So that the rows of all calls are alike, whether those gave pixels or files."""
    encoded = dict(rows)
    for path, values in rows.items():
        if values.dtype.kind != "O" and (codec := image_codec(field := fields[path])):
            files = [codec.encode(frame) for value in values for frame in split_frames(field, value)]
            encoded[path] = object_array(files).reshape(-1, field.stack)
    return encoded


def size_in_bytes(rows: Array) -> int:
    """Return the size of one field's converted rows, which may be encoded values."""
    return sum(map(len, rows.flat)) if rows.dtype.hasobject else rows.nbytes


def mark_pre_encoded(rows: Mapping[Path, Array]) -> list[tuple[Path, Any]]:
    """Rows as `conform` gave them, to be given to it again."""
    return [(path, PreEncoded(array) if array.dtype.kind == "O" else array) for path, array in rows.items()]
