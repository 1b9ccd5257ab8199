"""Checking the arrays of a file against the fields that they are to fill."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from mmreplay._base.arguments import Array, as_array, cast, squeezed
from mmreplay._base.fields import Field
from mmreplay.errors import FormatError
from mmreplay.formats._containers.files import Location


def row_sizes(content: Any, names: Iterable[str], location: Location) -> dict[str, int]:
    """The number of elements in a row of each of those entries that the file has."""
    return {
        name: math.prod(as_array(f"{name} in {location}", content[name]).shape[1:])
        for name in names
        if isinstance(content, Mapping) and name in content
    }


def checked_rows(content: Any, fields: Mapping[str, Field], location: Location) -> dict[str, Array]:
    """A (rows, *shape) array of the right dtype for each field, from the entries of the same names."""
    if not isinstance(content, Mapping):
        raise FormatError(f"{location} holds a {type(content).__name__}, not a dict of arrays")
    if missing := [name for name in fields if name not in content]:
        raise FormatError(f"{location} lacks {', '.join(missing)}; it must hold {', '.join(fields)}")
    rows: dict[str, Array] = {}
    for name, field in fields.items():
        array = as_array(where := f"{name} in {location}", content[name])
        if not array.ndim or squeezed(array.shape[1:]) != squeezed(field.shape):
            raise FormatError(f"{where} has shape {array.shape}, but must hold rows of shape {field.shape}")
        rows[name] = cast(where, array, field.dtype).reshape(len(array), *field.shape)
    if len(set(map(len, rows.values()))) > 1:
        lengths = ", ".join(f"{name} {len(array)}" for name, array in rows.items())
        raise FormatError(f"the arrays in {location} differ in length: {lengths}")
    return rows
