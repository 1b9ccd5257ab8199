"""Reading and writing files that hold one Python object: pickles, compressed or not, and `.npy`."""

import bz2
import gzip
import lzma
import math
import os
import pickle
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import IO, Any

import numpy as np

from mmreplay._util.arrays import Array
from mmreplay.formats._containers.file_io import Location, read_up_to, reading_as, replacing_file
from mmreplay.formats._containers.unpickling import unpickle

NPY_MAGIC = b"\x93NUMPY"
COMPRESSED: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}


def load(location: Location) -> Any:
    """Return the object in a local file, whatever its name ends in. No code from the file runs."""
    with reading_as(location, "a pickle or .npy"), open(os.path.expanduser(location), "rb") as file:
        return read(file, location)


def read(file: IO[bytes], where: object) -> Any:
    """Return the object in an open file, which may be a pickle or `.npy`, and may be compressed."""
    file = decompressed(file)
    if not _peek(file).startswith(NPY_MAGIC):
        return unpickle(file, where)
    shape, is_fortran, dtype = npy_header(file)
    if dtype.hasobject:
        array = unpickle(file, where)
        return array.item() if isinstance(array, np.ndarray) and array.shape == () else array
    data = read_up_to(file, math.prod(shape) * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C")


def decompressed(file: IO[bytes]) -> IO[bytes]:
    """Return a file that gives the decompressed content, or the same file if it is not compressed."""
    head = _peek(file)
    return next((opener(file) for magic, opener in COMPRESSED.items() if head.startswith(magic)), file)


def npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return an array's shape, whether it is in Fortran order, and its dtype. The data is read next."""
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(SimpleNamespace(read=partial(read_up_to, file)))


def _peek(file: IO[bytes]) -> bytes:
    """Return the first bytes of a file that is at its beginning, and rewind it."""
    head = file.read(8)
    file.seek(0)
    return head


def save(location: Location, arrays: Mapping[str, Array], as_npy: bool) -> None:
    """Replace a file with a dict of arrays, as `.npy` or else as a gzipped pickle."""
    with replacing_file(location) as staged, open(staged, "wb") as file:
        if as_npy:
            np.save(file, np.array(dict(arrays), object))
        else:
            with gzip.GzipFile("", "wb", compresslevel=1, fileobj=file) as compressed:
                pickle.dump(dict(arrays), compressed, protocol=4)
