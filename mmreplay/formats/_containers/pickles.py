"""Reading and writing files that hold one Python object: pickles, `.npy`, and what `torch.save` writes.

A file of PyTorch has a pickle, and beside it the *storages*: flat arrays of which the tensors are views.
It is read without PyTorch.
"""

import bz2
import gzip
import lzma
import math
import os
import pickle
import posixpath
import zipfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache, partial
from types import SimpleNamespace
from typing import IO, Any

import numpy as np

from mmreplay._util.arrays import Array
from mmreplay.formats._containers.columns import BLOCK_BYTES, column_in_file
from mmreplay.formats._containers.file_io import Location, read_up_to, reading_as, replacing_file
from mmreplay.formats._containers.scratch import ScratchFolder
from mmreplay.formats._containers.unpickling import LargeTorchStorage, unpickle

NPY_MAGIC = b"\x93NUMPY"
COMPRESSED: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
OLD_TORCH_MAGIC = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"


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


# PyTorch's files


def read_torch_zip(
    archive: zipfile.ZipFile, member: str, where: str, scratch: ScratchFolder, closing: ExitStack
) -> Any:
    """Return the object in the pickle `member`. Large storages are read from copies in `scratch`."""
    folder = posixpath.dirname(member)
    marker = f"{folder}/byteorder"
    is_big_endian = marker in archive.namelist() and archive.read(marker) == b"big"

    @cache
    def load_storage(key: str, dtype: np.dtype[Any], count: int) -> Any:
        info = archive.getinfo(f"{folder}/data/{key}")
        dtype = dtype.newbyteorder(">" if is_big_endian else "<")
        if info.file_size < count * dtype.itemsize:
            raise EOFError("a tensor ends early")
        if info.file_size <= BLOCK_BYTES:
            return np.frombuffer(archive.read(info), dtype, count)
        with archive.open(info) as opened:
            return _map_storage(scratch.copy_of(opened), dtype, count, closing)

    with archive.open(member) as opened:
        return unpickle(opened, where, load_storage)


def _map_storage(path: str, dtype: np.dtype[Any], count: int, closing: ExitStack) -> LargeTorchStorage:
    """Map a storage's file. A large contiguous tensor is read from the file instead, to bound memory."""
    mapped = np.memmap(path, dtype, "r", shape=count)
    size = dtype.itemsize

    def make_tensor(offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        byte_strides = tuple(stride * size for stride in strides)
        view: Array = np.ndarray(shape, dtype, mapped, offset * size, byte_strides)
        if not view.flags.c_contiguous or math.prod(shape) * size <= BLOCK_BYTES:
            return view
        return column_in_file(closing.enter_context(open(path, "rb")), offset * size, shape, dtype)

    return LargeTorchStorage(make_tensor)


def read_old_torch(file: IO[bytes], size_bytes: int, where: str) -> Any:
    """Return the object in a file in the format that PyTorch had before version 1.6.

    The file has five pickles: three about the file, the object, and the keys of the storages. Then each
    storage follows, as 8 bytes for its length and then its values.
    """
    storages: dict[str, Array] = {}
    bytes_left = size_bytes

    def allocate_storage(key: str, dtype: np.dtype[Any], count: int) -> Array:
        nonlocal bytes_left
        if key not in storages:
            bytes_left -= count * dtype.itemsize
            if bytes_left < 0:
                raise EOFError("a tensor ends early")
            storages[key] = np.zeros(count, dtype)
        return storages[key]

    *_, content, keys = (unpickle(file, where, allocate_storage) for _ in range(5))
    if set(keys) != storages.keys():
        raise ValueError("it has tensors of a dtype that NumPy lacks")
    for key in keys:
        values = storages[key]
        values[:] = np.frombuffer(file.read(8 + values.nbytes), values.dtype, len(values), offset=8)
    return content
