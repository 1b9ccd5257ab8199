"""Reading and writing files that hold one Python object: pickles, `.npy`, and what `torch.save` writes.

A file of PyTorch has a pickle, and beside it the *storages*: flat arrays of which the tensors are views.
Neither PyTorch nor pandas is needed to read their objects.
"""

import bz2
import gzip
import lzma
import math
import os
import pickle
import posixpath
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from types import SimpleNamespace
from typing import IO, Any

import numpy as np

from mmreplay._util.arrays import BLOCK_BYTES, Array
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import DataTable, NotAColumn, column_in_file
from mmreplay.formats._containers.file_io import Location, read_up_to, reading_as, replacing_file
from mmreplay.formats._containers.scratch import ScratchFolder
from mmreplay.formats._containers.unpickling import LargeTorchStorage, PickledObject, unpickle

NPY_MAGIC = b"\x93NUMPY"
OLD_TORCH_MAGIC = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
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
    """Return the object in an open file, which may be a pickle or `.npy`, and may be compressed.

    If several were saved one after another, return a list of them.
    """
    file = decompressed(file)
    read_next = _read_npy if _peek(file).startswith(NPY_MAGIC) else unpickle
    objects = [read_next(file, where)]
    while True:
        start = file.tell()
        try:
            objects.append(read_next(file, where))
        except (EOFError, KeyError, ValueError):
            if file.tell() > start + 1:  # A single byte, such as a line end, begins no object.
                raise
            return objects if len(objects) > 1 else objects[0]


def _read_npy(file: IO[bytes], where: object) -> Any:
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
    """Return an array's shape, whether it is in Fortran order, and its dtype. Stop where the data begins."""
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
    if file.read(len(OLD_TORCH_MAGIC)) == OLD_TORCH_MAGIC:
        raise several_saves_error(where)
    return content


def several_saves_error(where: str) -> FormatError:
    """Return the error for a file to which `torch.save` or `np.savez` has written more than once."""
    return FormatError(f"{where} was saved to several times while it was open; give each save its own file")


# Pickled DataFrames of pandas


def is_dataframe(node: Any) -> bool:
    kind = node.kind if isinstance(node, PickledObject) else ""
    return kind.startswith("pandas.") and kind.endswith(".DataFrame")


def dataframe_as_table(frame: PickledObject, where: str) -> DataTable:
    """Return a DataFrame's columns by their headings.

    pandas keeps the columns in blocks, one for each dtype. Each block lists the positions of its columns.
    """
    manager = frame.attributes.get("_mgr") or frame.attributes["_data"]
    if manager.arguments:
        blocks = [block.arguments[:2] for block in manager.arguments[0]]
        axes = manager.arguments[1]
    else:  # Older versions of pandas pickled the blocks as the manager's state.
        state = manager.state[3]["0.14.1"]
        blocks = [(block["values"], block["mgr_locs"]) for block in state["blocks"]]
        axes = state["axes"]
    index = axes[0].arguments[1]
    headings: Sequence[Any]
    if "data" in index:
        headings = _read_strings(index["data"])
    elif "stop" in index:
        headings = range(index["start"], index["stop"], index["step"])
    else:
        raise FormatError(f"the DataFrame in {where} has several levels of headings; give it one")
    columns: dict[int, Any] = {}
    for values, listed in blocks:
        is_slice = isinstance(listed, PickledObject)
        positions = range(len(headings))[slice(*listed.arguments)] if is_slice else listed.tolist()
        columns |= zip(positions, _split_block(values, len(positions)), strict=True)
    table = DataTable({str(headings[position]): columns[position] for position in sorted(columns)})
    if len(table) < len(columns):
        raise FormatError(f"{where} has two columns of one name")
    return DataTable(_read_index(axes[1].arguments[1]) | table)


def _read_index(index: Mapping[str, Any]) -> dict[str, Any]:
    """Return the named levels of a DataFrame's index, which `set_index` makes of columns."""
    if "levels" not in index:
        is_named = index.get("name") is not None and "data" in index
        return {str(index["name"]): _split_block(index["data"], 1)[0]} if is_named else {}
    columns = {}
    for level, codes in zip(index["levels"], index["codes"], strict=True):
        for name, values in _read_index(level.arguments[1]).items():
            columns[name] = values if isinstance(values, NotAColumn) else np.asarray(values)[codes]
    return columns


def _split_block(values: Any, count: int) -> list[Any]:
    """Return the `count` columns of one block."""
    if isinstance(values, np.ndarray):
        return list(values.reshape(count, -1))
    parts = values.attributes if isinstance(values, PickledObject) else {}
    gaps = parts.get("_mask")
    if isinstance(gaps, np.ndarray):  # This is one column of numbers, some of which may be missing.
        return [np.where(gaps, None, parts["_data"]) if gaps.any() else parts["_data"]]
    if count == 1 and getattr(values, "kind", "").endswith("StringArray"):
        return [_read_strings(values)]
    return [NotAColumn("not numbers")] * count


def _read_strings(values: Any) -> list[Any]:
    """Return headings or text. They are in an array, in an object that wraps one, or in Arrow's arrays."""
    if isinstance(values, np.ndarray):
        return list(values)
    strings = values.attributes.get("_pa_array")
    if strings is None:
        return list(next(part for part in values.state if isinstance(part, np.ndarray)))
    chunks = strings.arguments[0] if strings.kind.endswith("chunked_array") else [strings]
    return [text for chunk in chunks for text in _read_arrow_strings(chunk)]


def _read_arrow_strings(array: PickledObject) -> list[str]:
    """Decode a pickled Arrow array of strings, which has a buffer of offsets and a buffer of bytes."""
    kind, count, _, first, buffers, *_ = array.arguments[0]
    edges: Array = np.frombuffer(buffers[1].arguments[0], "<i8" if "large" in kind.arguments[0] else "<i4")
    content = bytes(buffers[2].arguments[0])
    return [content[edges[i] : edges[i + 1]].decode() for i in range(first, first + count)]
