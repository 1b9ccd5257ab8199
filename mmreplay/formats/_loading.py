"""`load`, which gives any source to Python as a tree."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from mmreplay._schema.forms import object_array
from mmreplay._util.arrays import Array
from mmreplay._util.urls import checked_url
from mmreplay.formats._containers.columns import NotAColumn, as_text
from mmreplay.formats._containers.file_io import Location, reading_as
from mmreplay.formats._containers.source import ImportSource, natural_sort_key
from mmreplay.formats._containers.values import as_plain
from mmreplay.formats._outline import outline
from mmreplay.formats._refusals import RefusalError


class _Keeper:
    """Keeps files open for as long as anything refers to it. `parent` keeps open what those depend on."""

    def __init__(self, parent: "_Keeper | None" = None) -> None:
        self.closing = closing = ExitStack()
        weakref.finalize(self, lambda _: closing.close(), parent)


class LazyArray:
    """An array that is read when it is indexed, or given to `np.asarray`.

    `shape` and `dtype` go by the first row. Rows of a table that differ in length, or are empty, come as an
    array of Python's objects.
    """

    def __init__(self, column: Any, where: str, keeper: _Keeper | None) -> None:
        self._column, self._where, self._keeper = column, where, keeper
        self.shape, self.dtype = column.shape, column.dtype

    def __len__(self) -> int:
        return int(self.shape[0])

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(self[:], dtype)

    def __iter__(self) -> Iterator[Any]:
        return (row for start in range(0, len(self), 128) for row in self[start : start + 128])

    def __getitem__(self, index: Any) -> Any:
        rows, *rest = index if isinstance(index, tuple) and index else (index,)
        if isinstance(rows, (int, np.integer)):
            row = range(len(self))[rows]
            return self[row : row + 1][0, *rest]
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            return self[:][index]
        start, stop, _ = rows.indices(len(self))
        with reading_as(self._where, "an array"):
            try:
                values = np.array(self._column[start:stop])
            except RefusalError:
                values = object_array(list(self._column.cells(start, stop)))
        return values[:, *rest]

    def __repr__(self) -> str:
        return f"<lazy array {self.shape} {self.dtype}>"


class LazyGroup(Mapping[str, Any]):
    """A read-only dict whose values are opened when they are asked for. `attrs` has an HDF5 group's own."""

    def __init__(self, names: Mapping[str, Any], get: Callable[[str], Any]) -> None:
        self._names, self._get, self.attrs = names, get, dict(getattr(names, "attrs", {}))

    def __getitem__(self, name: str) -> Any:
        return self._get(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        is_table = hasattr(self._names, "row")  # Only a table's columns have an order of their own.
        return iter(self._names if is_table else sorted(self._names, key=natural_sort_key))

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return "\n".join(outline(self, 40))


def load(source: Location, *, storage_options: Mapping[str, Any] | None = None) -> Any:
    """Return what a file holds, as `mmreplay inspect` shows it. No code from the file runs.

    Groups, tables and pickled objects are mappings, and lists and tuples stay as they are. A folder is a
    mapping by its files' names. Pickles and JSON documents are read whole. All other arrays are lazy: they
    have `shape` and `dtype`, and are read when they are indexed or given to `np.asarray` or `task.extend`.
    The files stay open until the last of those is gone.

    Args:
        source: A file, folder or URL of any kind that `import_data` reads.
        storage_options: Options for fsspec, such as credentials.

    Raises:
        FormatError: The source cannot be read.
        NotFoundError: There is no such source.

    Examples:
        >>> from mmreplay.formats import load
        >>> np.savez("run.npz", x=np.eye(3), filled=2)
        >>> tree = load("run.npz")
        >>> tree["x"][: tree["filled"]].shape
        (2, 3)
    """
    keeper = _Keeper()
    opened = keeper.closing.enter_context(ImportSource(checked_url("source", source), storage_options))
    return load_source(opened, keeper)


def load_source(source: ImportSource, parent: _Keeper | None = None) -> Any:
    """Do as `load` does, for a source that is open already."""

    def open_file(file: str) -> Any:
        keeper, where = _Keeper(parent), source.name_of(file)

        def wrap(node: Any) -> Any:
            if isinstance(node, Mapping):
                return LazyGroup(node, lambda name: as_plain(node[name], where, wrap))
            if isinstance(node, NotAColumn):
                return f"<{node.reason}>" if node.cells is None else LazyArray(node.cells, where, keeper)
            is_lazy = getattr(node, "shape", None) and not isinstance(node, np.ndarray)
            return LazyArray(as_text(node), where, keeper) if is_lazy else node

        with reading_as(where, "a data set"):
            return as_plain(source.open_own_tree(file, keeper.closing), where, wrap)

    files = {file.removeprefix(source.root).strip("/"): file for file in source.data_files}
    return open_file(files[""]) if "" in files else LazyGroup(files, lambda name: open_file(files[name]))
