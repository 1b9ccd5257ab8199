"""`.npz` archives, and arrays in `.npy` files."""

import math
import os
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack
from typing import IO, Any

import numpy as np

from mmreplay._util.arrays import Array
from mmreplay._util.trees import nest
from mmreplay.formats._containers import pickles
from mmreplay.formats._containers.columns import BLOCK_BYTES, DataColumn, LazyColumn, column_in_file
from mmreplay.formats._containers.scratch import ScratchFolder

_LONG_COMMENT = "mmreplay_export.json"  # The member that holds a comment for which zip has no room.


class NpzTree(dict[str, Any]):
    """A "/" in a member's name nests it."""

    comment = ""


def open_tree(archive: zipfile.ZipFile, closing: ExitStack, name: str, scratch: ScratchFolder) -> NpzTree:
    members = [info for info in archive.infolist() if info.filename.endswith(".npy")]
    tree = NpzTree(
        nest(
            (
                tuple(info.filename.removesuffix(".npy").split("/")),
                open_array(closing.enter_context(archive.open(info)), info.file_size, name, scratch),
            )
            for info in members
        )
    )
    comment = archive.read(_LONG_COMMENT) if _LONG_COMMENT in archive.namelist() else archive.comment
    tree.comment = comment.decode("latin-1")
    return tree


def write_comment(archive: zipfile.ZipFile, comment: str) -> None:
    if len(comment) < 1 << 16:
        archive.comment = comment.encode("ascii")
    else:
        archive.writestr(_LONG_COMMENT, comment)


def open_array(file: IO[bytes], size_bytes: int, name: str, scratch: ScratchFolder) -> Any:
    """A column; or, read at once, a scalar or whatever an object array holds."""
    shape, fortran, dtype = pickles.npy_header(file)
    if dtype.hasobject or not shape:
        file.seek(0)
        value = pickles.read(file, name)
        return value[()] if isinstance(value, np.ndarray) else value
    if file.tell() + math.prod(shape) * dtype.itemsize > size_bytes:
        raise EOFError("an array ends early")
    if fortran and math.prod(shape[1:]) > 1:
        return _by_fields(_in_fortran_order(scratch.copy_of(file), shape, dtype))
    return _by_fields(column_in_file(file, file.tell(), shape, dtype))


def _by_fields(column: DataColumn) -> Any:
    def field(name: str) -> DataColumn:
        own = column.dtype[name]
        return LazyColumn((*column.shape, *own.shape), own.base, lambda a, b: column[a:b][name])

    return {name: _by_fields(field(name)) for name in column.dtype.names} if column.dtype.names else column


def _in_fortran_order(path: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DataColumn:
    """There, each element's values of all rows lie together."""

    def read(start: int, stop: int) -> Array:
        size, offsets = dtype.itemsize, range(start, math.prod(shape), shape[0])
        with open(path, "rb") as file:
            content = b"".join(os.pread(file.fileno(), (stop - start) * size, at * size) for at in offsets)
        return np.frombuffer(content, dtype).reshape(*shape[:0:-1], stop - start).T

    return LazyColumn(shape, dtype, read)


def write_array(
    archive: zipfile.ZipFile, name: str, shape: tuple[int, ...], dtype: np.dtype[Any], blocks: Iterable[Array]
) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(member, header)
        step = max(BLOCK_BYTES // (math.prod(shape[1:]) * dtype.itemsize), 1)  # Text grows as it is padded.
        for block in blocks:
            for first in range(0, len(block), step):
                member.write(block[first : first + step].astype(dtype, copy=False).tobytes())
