"""Reading and writing HDF5 files, with h5py."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import IO, Any

import numpy as np
from numpy import generic

from mmreplay._util.arrays import Array
from mmreplay._util.imports import needing
from mmreplay.formats._containers.columns import NotAColumn
from mmreplay.formats._containers.file_io import Location, reading_as, replacing_file

with needing("h5py", "HDF5"):
    import h5py

# Soft links may form a loop, so a lookup gives up after this many parts of a path, those of links included.
_MAX_PATH_PARTS = 200


class Hdf5Group(Mapping[str, Any]):
    """An HDF5 group as a tree. It never follows a reference into another file."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self.attrs = group.attrs

    def __iter__(self) -> Iterator[str]:
        yield from self._group

    def __len__(self) -> int:
        return len(self._group)

    def __getitem__(self, name: str) -> Any:
        if self._group.get(name, getlink=True) is None:
            raise KeyError(name)
        node = _resolve_within_file(self._group, name)
        if isinstance(node, h5py.Group):
            return Hdf5Group(node)
        if not isinstance(node, h5py.Dataset) or node.external or node.is_virtual:
            return NotAColumn("it lies in another file, or its link leads nowhere")
        return node if node.shape else node[()]  # A scalar is read now, and an array only when it is sliced.


def _resolve_within_file(node: Any, name: str) -> Any:
    """Return the node at a path, or None if the path leads nowhere, in a loop, or out of the file.

    The links are followed one at a time, since a soft link may lead through an external one.
    """
    names = name.split("/")
    for _ in range(_MAX_PATH_PARTS):
        if not names:
            return node
        name = names.pop(0)
        if name in ("", "."):
            continue
        link = node.get(name, getlink=True) if isinstance(node, h5py.Group) else None
        if isinstance(link, h5py.SoftLink):
            node = node.file if link.path.startswith("/") else node
            names = link.path.split("/") + names
        elif isinstance(link, h5py.HardLink):
            node = node[name]
        else:
            break
    return None


def open_tree(file: str | IO[bytes], closing: ExitStack) -> Hdf5Group:
    """Open a path or a file object for reading, until `closing` is closed."""
    # Each open array has its own cache of chunks. Depending on the HDF5 library that h5py was built with, the
    # default is as much as 8 MB, which adds up over many arrays.
    return Hdf5Group(closing.enter_context(h5py.File(file, "r", rdcc_nbytes=1 << 20)))


def create(path: str) -> Any:
    """Return a new `h5py.File` to write to."""
    return h5py.File(path, "w")


def create_array(group: Any, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """Create an array in a group. Text becomes HDF5's strings of variable length."""
    return group.create_dataset(name, shape, h5py.string_dtype() if dtype.kind == "U" else dtype)


def load(location: Location, names: Iterable[str]) -> dict[str, Array]:
    """Read the named arrays whole. A name that the file lacks is left out."""
    with reading_as(location, "HDF5"), ExitStack() as closing:
        tree = open_tree(os.path.expanduser(location), closing)
        return {name: tree[name][()] for name in names if isinstance(tree.get(name), (h5py.Dataset, generic))}


def save(location: Location, arrays: Mapping[str, Array]) -> None:
    """Replace a file with one that holds the arrays."""
    with replacing_file(location) as staged, create(staged) as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, compression="lzf")
