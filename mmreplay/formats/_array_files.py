"""Small files of named arrays, read and written whole."""

import os
from collections.abc import Iterable, Mapping

from mmreplay._schema.fields import Field
from mmreplay._util.arrays import Array, as_array, cast_exactly, squeezed
from mmreplay._util.imports import importing
from mmreplay.errors import ArgumentError, FormatError
from mmreplay.formats._containers import pickles
from mmreplay.formats._containers.file_io import HEAD_BYTES, Location, is_hdf5, reading_as


def load_arrays(source: Location, names: Iterable[str]) -> dict[str, Array]:
    """Read whole arrays from HDF5, or from a dict in a pickle or `.npy`. No code from the file runs.

    Args:
        source: A local file, whose kind is told by its content.
        names: The arrays to read.

    Returns:
        The arrays by name. A name that the file lacks is left out.

    Raises:
        FormatError: The file is of another kind, or is cut short.
    """
    with reading_as(source, "a file"), open(os.path.expanduser(source), "rb") as file:
        head = file.read(HEAD_BYTES)
    names = list(names)
    if is_hdf5(head):
        with importing():
            from mmreplay.formats._containers import hdf5

        content = hdf5.load(source, names)
    else:
        content = pickles.load(source)
    if not isinstance(content, Mapping):
        raise FormatError(f"{source} holds a {type(content).__name__}, not a dict of arrays")
    return {name: as_array(f"{name} in {source}", content[name]) for name in names if name in content}


def save_arrays(arrays: Mapping[str, Array], dest: Location, *, format: str) -> None:
    """Write named arrays to a local file, which replaces any existing file in one step.

    Args:
        arrays: The arrays by name.
        dest: The file.
        format: "hdf5" (with lzf), "npy" or "pickle" (gzipped).
    """
    if format == "hdf5":
        with importing():
            from mmreplay.formats._containers import hdf5

        hdf5.save(dest, arrays)
    elif format in ("npy", "pickle"):
        pickles.save(dest, arrays, as_npy=format == "npy")
    else:
        raise ArgumentError(f'format must be "hdf5", "npy" or "pickle", not {format!r}')


def checked_rows(
    arrays: Mapping[str, Array], fields: Mapping[str, Field], source: Location
) -> dict[str, Array]:
    """Check arrays that were read from a file, and give each the shape and dtype of its field.

    Args:
        arrays, fields: Two dicts with the same names.
        source: The file, for messages.

    Returns:
        A (rows, *shape) array of the right dtype for each field.

    Raises:
        FormatError: An array is missing, or does not fit its field.
    """
    if missing := [name for name in fields if name not in arrays]:
        raise FormatError(f"{source} lacks {', '.join(missing)}; it must hold {', '.join(fields)}")
    rows: dict[str, Array] = {}
    for name, field in fields.items():
        where = f"{name} in {source}"
        array = as_array(where, arrays[name])
        if not array.ndim or squeezed(array.shape[1:]) != squeezed(field.shape):
            raise FormatError(f"{where} has shape {array.shape}, but must hold rows of shape {field.shape}")
        rows[name] = cast_exactly(where, array, field.dtype).reshape(len(array), *field.shape)
    if len(set(map(len, rows.values()))) > 1:
        lengths = ", ".join(f"{name} {len(array)}" for name, array in rows.items())
        raise FormatError(f"the arrays in {source} differ in length: {lengths}")
    return rows
