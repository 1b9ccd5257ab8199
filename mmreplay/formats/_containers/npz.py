"""Reading and writing `.npz` archives, and reading an array in a `.npy` file as a column."""

import math
import os
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack
from typing import IO, Any

import numpy as np

from mmreplay._util.arrays import BLOCK_BYTES, Array
from mmreplay._util.trees import nest
from mmreplay.formats._containers import pickles
from mmreplay.formats._containers.columns import DataColumn, LazyColumn, column_in_file
from mmreplay.formats._containers.scratch import ScratchFolder

_LONG_COMMENT = "mmreplay_export.json"  # This member holds a comment that is too long for zip's own.


class NpzTree(dict[str, Any]):
    """The arrays of an npz archive, and its `comment`. A "/" in a member's name nests the array."""

    comment = ""


def open_tree(archive: zipfile.ZipFile, closing: ExitStack, where: str, scratch: ScratchFolder) -> NpzTree:
    """Open each `.npy` member of the archive, until `closing` is closed."""
    arrays = []
    for info in archive.infolist():
        if info.filename.endswith(".npy"):
            path = tuple(info.filename.removesuffix(".npy").split("/"))
            member = closing.enter_context(archive.open(info))
            arrays.append((path, open_array(member, info.file_size, where, scratch)))
    tree = NpzTree(nest(arrays))
    comment = archive.read(_LONG_COMMENT) if _LONG_COMMENT in archive.namelist() else archive.comment
    tree.comment = comment.decode("latin-1")
    return tree


def open_array(file: IO[bytes], size_bytes: int, where: str, scratch: ScratchFolder) -> Any:
    """Return a `.npy` file's array as a column. Scalars, objects and several arrays are read whole."""
    shape, is_fortran, dtype = pickles.npy_header(file)
    bytes_left = size_bytes - file.tell() - math.prod(shape) * dtype.itemsize
    if dtype.hasobject or not shape or bytes_left > len(pickles.NPY_MAGIC):
        file.seek(0)
        value = pickles.read(file, where)
        return value[()] if isinstance(value, np.ndarray) else value
    if bytes_left < 0:
        raise EOFError("an array ends early")
    if is_fortran and math.prod(shape[1:]) > 1:
        return _split_structured(_fortran_column(scratch.copy_of(file), shape, dtype))
    return _split_structured(column_in_file(file, file.tell(), shape, dtype))


def _split_structured(column: DataColumn) -> Any:
    """Turn a column with a structured dtype into a tree of plain columns. Return any other as it is."""
    if not column.dtype.names:
        return column

    def member(name: str) -> DataColumn:
        dtype = column.dtype[name]
        return LazyColumn((*column.shape, *dtype.shape), dtype.base, lambda a, b: column[a:b][name])

    return {name: _split_structured(member(name)) for name in column.dtype.names}


def _fortran_column(path: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DataColumn:
    """Return a column over an array in Fortran order, where one element of all rows lies together."""
    size = dtype.itemsize

    def read(start: int, stop: int) -> Array:
        offsets = range(start, math.prod(shape), shape[0])
        with open(path, "rb") as file:
            content = b"".join(os.pread(file.fileno(), (stop - start) * size, at * size) for at in offsets)
        return np.frombuffer(content, dtype).reshape(*shape[:0:-1], stop - start).T

    return LazyColumn(shape, dtype, read)


def write_comment(archive: zipfile.ZipFile, comment: str) -> None:
    """Store ASCII text of any length, which `open_tree` gives back as the tree's `comment`."""
    if len(comment) < 1 << 16:
        archive.comment = comment.encode("ascii")
    else:
        archive.writestr(_LONG_COMMENT, comment)


def write_array(
    archive: zipfile.ZipFile, name: str, shape: tuple[int, ...], dtype: np.dtype[Any], blocks: Iterable[Array]
) -> None:
    """Add an array to the archive, from consecutive blocks of its rows."""
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(member, header)
        # A block of text grows when it is padded to the dtype, so it is converted in pieces.
        step = max(BLOCK_BYTES // (math.prod(shape[1:]) * dtype.itemsize), 1)
        for block in blocks:
            for first in range(0, len(block), step):
                member.write(block[first : first + step].astype(dtype, copy=False).tobytes())
