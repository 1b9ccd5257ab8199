"""Reading what `torch.save` writes, without PyTorch.

Such a file has a pickle, and beside it the *storages*: flat arrays of which the tensors are views.
"""

import math
import posixpath
import zipfile
from contextlib import ExitStack
from functools import cache
from typing import IO, Any

import numpy as np

from mmreplay._util.arrays import Array
from mmreplay.formats._containers.columns import BLOCK_BYTES, column_in_file
from mmreplay.formats._containers.scratch import ScratchFolder
from mmreplay.formats._containers.unpickling import LargeTorchStorage, unpickle

OLD_MAGIC = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"


def find_pickle(members: list[str]) -> str | None:
    """Return the member of a zip archive that is PyTorch's pickle, or None if the archive has none."""
    return next((name for name in members if name.count("/") == 1 and name.endswith("/data.pkl")), None)


def read_zip(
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


def read_old(file: IO[bytes], size_bytes: int, where: str) -> Any:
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
