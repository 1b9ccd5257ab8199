"""What `torch.save` writes: a pickle, and beside it the tensors' values. PyTorch is not needed."""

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
from mmreplay.formats._containers.unpickling import Storage, unpickle

OLD_MAGIC = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"


def pickle_in(members: list[str]) -> str | None:
    return next((name for name in members if name.count("/") == 1 and name.endswith("/data.pkl")), None)


def read_zip(
    archive: zipfile.ZipFile, member: str, name: str, scratch: ScratchFolder, closing: ExitStack
) -> Any:
    folder = posixpath.dirname(member)
    order = archive.read(mark) if (mark := f"{folder}/byteorder") in archive.namelist() else b"little"

    @cache
    def storage(key: str, dtype: np.dtype[Any], count: int) -> Any:
        info, dtype = (
            archive.getinfo(f"{folder}/data/{key}"),
            dtype.newbyteorder(">" if order == b"big" else "<"),
        )
        if info.file_size < count * dtype.itemsize:
            raise EOFError("a tensor ends early")
        if info.file_size <= BLOCK_BYTES:
            return np.frombuffer(archive.read(info), dtype, count)
        with archive.open(info) as opened:
            return _large(scratch.copy_of(opened), dtype, count, closing)

    with archive.open(member) as opened:
        return unpickle(opened, name, storage)


def _large(path: str, dtype: np.dtype[Any], count: int, closing: ExitStack) -> Storage:
    mapped, size = np.memmap(path, dtype, "r", shape=count), dtype.itemsize

    def tensor(offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        view: Array = np.ndarray(
            shape, dtype, mapped, offset * size, tuple(stride * size for stride in strides)
        )
        if not view.flags.c_contiguous or math.prod(shape) * size <= BLOCK_BYTES:
            return view
        return column_in_file(closing.enter_context(open(path, "rb")), offset * size, shape, dtype)

    return Storage(tensor)


def read_old(file: IO[bytes], size_bytes: int, name: str) -> Any:
    """Before version 1.6: three pickles about the file, the object, a list of keys, and each one's values."""
    storages: dict[str, Array] = {}

    def storage(key: str, dtype: np.dtype[Any], count: int) -> Array:
        nonlocal size_bytes
        if key not in storages:
            if (size_bytes := size_bytes - count * dtype.itemsize) < 0:
                raise EOFError("a tensor ends early")
            storages[key] = np.zeros(count, dtype)
        return storages[key]

    *_, content, keys = (unpickle(file, name, storage) for _ in range(5))
    if set(keys) != storages.keys():
        raise ValueError("it has tensors of a dtype that NumPy lacks")
    for values in map(storages.__getitem__, keys):
        values[:] = np.frombuffer(file.read(8 + values.nbytes), values.dtype, len(values), 8)
    return content
