"""Putting Zarr nodes in place and taking them away, each in one step. The caller holds the metadata lock."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from errno import EXDEV

from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._format.documents import MAX_DOCUMENT_BYTES, group_document, is_our_node
from mmreplay._format.layout import Layout
from mmreplay._format.names import INDEX, RUNTIME, ZARR_JSON
from mmreplay._util import system
from mmreplay.errors import DamagedError, StorageError

STAGE = f"{RUNTIME}/stage"


def node_documents(layout: Layout | None, rows: int = 0) -> dict[str, bytes]:
    """The documents of a task's groups and arrays, by file name."""
    if layout is None:
        return {}
    groups = {f"{group}/{ZARR_JSON}": group_document() for group in layout.groups}
    return groups | {array.document_name: array.document(rows) for array in layout.arrays}


def missing_nodes(root: BufferDirectory, documents: Mapping[str, bytes]) -> dict[str, bytes]:
    """Those whose directories are not there."""
    return {
        name: content
        for name, content in documents.items()
        if not system.exists_in(root.directory, os.path.dirname(name))
    }


def install(root: BufferDirectory, documents: Mapping[str, bytes], also_sync: Sequence[str] = ()) -> None:
    """Build new nodes aside and move them in, so that no reader meets half of one."""
    staged: dict[str, str] = {}
    tops = []
    for directory in sorted(map(os.path.dirname, documents)):
        parent, name = os.path.split(directory)
        if parent not in staged:
            tops.append(directory)
        staged[directory] = f"{staged[parent]}/{name}" if parent in staged else f"{STAGE}/{len(tops)}"
    files = [f"{staged[os.path.dirname(name)]}/{ZARR_JSON}" for name in documents]
    root.remove_tree(STAGE)
    try:
        # An existing one is an error: two names that a file system takes for one must not share it.
        for directory in (STAGE, *staged.values()):
            with root.system_calls():
                system.mkdir_in(root.directory, directory)
        root.directory.write(files, list(documents.values()))
        root.directory.sync([*files, *staged.values(), *also_sync])
        root.directory.rename([staged[top] for top in tops], tops)
        root.directory.sync(sorted({os.path.dirname(top) or "." for top in tops}))
    finally:
        with suppress(StorageError):
            root.remove_tree(STAGE)


def discard(root: BufferDirectory, directory: str) -> None:
    """Move a directory out of sight, then delete it."""
    root.remove_tree(STAGE)
    try:
        root.directory.rename([directory], [STAGE])
    except DamagedError:
        return
    except StorageError as error:
        if error.errno != EXDEV:
            raise
        _delete_in_place(root, directory)
    root.remove_tree(STAGE)


def _delete_in_place(root: BufferDirectory, directory: str) -> None:
    """An overlay cannot move a lower directory. The document goes last, as it tells whose the remains are."""
    with root.system_calls():
        for name in sorted(root.directory.names(directory), key=lambda name: name == ZARR_JSON):
            try:
                system.unlink_in(root.directory, f"{directory}/{name}")
            except IsADirectoryError:
                root.remove_tree(f"{directory}/{name}")
    root.remove_tree(directory)


def prune(root: BufferDirectory, task_directory: str, layout: Layout | None) -> None:
    """Discard the nodes of ours that the layout has no use for. What somebody else put there stays."""
    wanted = set(map(os.path.dirname, node_documents(layout)))
    index = f"{task_directory}/{INDEX}"  # It stays, since it may hold notes before there is any field.
    wanted.add(index)
    groups = [
        task_directory,
        *(layout.groups if layout else [index] * (INDEX in root.directory.names(task_directory))),
    ]
    for directory in [f"{group}/{name}" for group in groups for name in root.directory.names(group)]:
        if directory not in wanted:
            document = root.directory.read(f"{directory}/{ZARR_JSON}", MAX_DOCUMENT_BYTES) or b""
            if is_our_node(document):
                discard(root, directory)
