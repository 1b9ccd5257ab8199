"""`.npz` archives, and arrays in `.npy` files."""

import math
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack
from typing import IO, Any

import numpy as np

from mmreplay._base.arguments import Array, nest
from mmreplay.formats._containers import pickles
from mmreplay.formats._containers.columns import in_file


class Archive(dict[str, Any]):
    """A "/" in a member's name nests it."""

    comment = ""


def open_tree(archive: zipfile.ZipFile, closing: ExitStack, name: str) -> Archive:
    members = [info for info in archive.infolist() if info.filename.endswith(".npy")]
    tree = Archive(
        nest(
            (
                tuple(info.filename.removesuffix(".npy").split("/")),
                open_array(closing.enter_context(archive.open(info)), info.file_size, name),
            )
            for info in members
        )
    )
    tree.comment = archive.comment.decode("latin-1")
    return tree


def open_array(file: IO[bytes], size_bytes: int, name: str) -> Any:
    """A column; or, read at once, a scalar or whatever an object array holds."""
    shape, fortran, dtype = pickles.npy_header(file)
    if dtype.hasobject or fortran or not shape:
        file.seek(0)
        value = pickles.read(file, name)
        return value[()] if isinstance(value, np.ndarray) else value
    if file.tell() + math.prod(shape) * dtype.itemsize > size_bytes:
        raise EOFError("an array ends early")
    column = in_file(file, file.tell(), shape, dtype)
    if dtype.names is None:
        return column
    return {field: column[:][field] for field in dtype.names}


def write_array(
    archive: zipfile.ZipFile, name: str, shape: tuple[int, ...], dtype: np.dtype[Any], blocks: Iterable[Array]
) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(member, header)
        for block in blocks:
            member.write(block.tobytes())
