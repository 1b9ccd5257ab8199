"""Where the copy of a chunk may have holes, so that erased steps take no disk there either.

A hole reads as zeros, and only pages of zeros become holes. So nothing here can change a copy's content.

Other pages of zeros are written out. Storing into a hole through a map kills the process if the disk is full,
and on tmpfs even reading one does.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Self

import numpy as np

from mmreplay._engine.durability.chunk_edits import PAGE_BYTES
from mmreplay._fields.registry import KINDS
from mmreplay._format.arrays import ArraySpec, chunk_numbers
from mmreplay._format.documents import MALFORMED
from mmreplay._format.layout import Layout
from mmreplay._format.manifest import MAX_FILE_BYTES, Files
from mmreplay._format.names import INDEX, ZARR_JSON
from mmreplay._format.record import TaskRecord
from mmreplay._kernel import core
from mmreplay._util.arrays import true_runs
from mmreplay._util.id_runs import NO_RUNS, IdRuns
from mmreplay.errors import Error


def erased_pages(layout: Layout | None, array: ArraySpec, chunk: int, erased: IdRuns) -> IdRuns:
    """Return the bytes of the whole pages of a chunk that may be holes.

    Only its index tells where a pack had the erased values. Nobody stores into a pack's values, so any of its
    pages after the index may be one.
    """
    first_id = chunk * array.chunk_rows
    rows = erased.within(first_id, first_id + array.chunk_rows)
    if layout is None or not rows or array not in layout.erasable_arrays:
        return NO_RUNS
    if array.lanes:
        runs = np.array([[array.chunk_bytes, MAX_FILE_BYTES]])
    else:
        runs = (rows.runs - first_id) * array.field.row_bytes
    return IdRuns((runs + np.array([PAGE_BYTES - 1, 0])) // PAGE_BYTES * PAGE_BYTES)


def parts_to_write(content: bytes, offset: int, holes: IdRuns) -> list[tuple[int, memoryview]]:
    """Return (offset, bytes) for the parts of the content that are not pages of zeros among the `holes`."""
    view, end = memoryview(content), offset + len(content)
    first, count = -(-offset // PAGE_BYTES), end // PAGE_BYTES + -offset // PAGE_BYTES
    if count <= 0 or not holes.count(offset, end):
        return [(offset, view)]
    pages = np.frombuffer(content, np.uint8, count * PAGE_BYTES, first * PAGE_BYTES - offset)
    is_hole = holes.contains((first + np.arange(count)) * PAGE_BYTES)
    is_hole &= pages.reshape(count, PAGE_BYTES).max(axis=1) == 0
    skipped = IdRuns(np.array(list(true_runs(is_hole, first)), np.int64) * PAGE_BYTES)
    parts = skipped.gaps(offset, end).runs.tolist()
    return [(start, view[start - offset : stop - offset]) for start, stop in parts]


class HoleFinder:
    """Tells `erased_pages` by a file's name, from the documents of the buffer that has the file."""

    def __init__(self, read: Callable[[str], bytes | None]) -> None:
        """`read` returns the content of a file. It may return None for a task that has erased nothing."""
        self._read = read
        self._tasks: dict[str, tuple[Layout | None, IdRuns]] = {}  # By the task's directory.

    @classmethod
    def in_directory(cls, directory: core.Directory) -> Self:
        return cls(lambda name: directory.read(name, MAX_FILE_BYTES))

    @classmethod
    def in_backup(cls, files: Files, fetch: Callable[[str], bytes | None]) -> Self:
        """`fetch` is asked only for the documents of the tasks that have a list of erased steps."""
        erasing = {name.partition("/")[0] for name in files if f"/{INDEX}/erased-" in name}
        return cls(lambda name: fetch(name) if name in files and name.partition("/")[0] in erasing else None)

    def of(self, name: str) -> IdRuns:
        directory, _, file = name.rpartition("/")
        for chunk in chunk_numbers([file]):
            layout, erased = self._task(name.partition("/")[0])
            for array in layout.arrays if layout else ():
                if array.directory == directory:
                    return erased_pages(layout, array, chunk, erased)
        return NO_RUNS

    def _task(self, directory: str) -> tuple[Layout | None, IdRuns]:
        """Return a task's layout and erased steps. A task that cannot be read is copied without holes."""
        if directory not in self._tasks:
            found: tuple[Layout | None, IdRuns] = None, NO_RUNS
            with suppress(Error, *MALFORMED):
                content = self._read(f"{directory}/{ZARR_JSON}")
                record = TaskRecord.decode(content, directory, KINDS) if content else None
                if record and record.layout and record.layout.erasure:
                    erasure = record.layout.erasure
                    steps = erasure.parse(self._read(record.erased_list_name) or b"", record.stop)
                    found = record.layout, steps.listed | IdRuns([(0, erasure.below)])
            self._tasks[directory] = found
        return self._tasks[directory]
