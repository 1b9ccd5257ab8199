"""Creates and removes Zarr nodes, each in one atomic step. The caller holds the metadata lock.

A node is a group or an array: a directory with a `zarr.json` in it.
"""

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
    """Return the documents of a task's groups and arrays by file name, for arrays of `rows` steps."""
    if layout is None:
        return {}
    groups = {f"{group}/{ZARR_JSON}": group_document() for group in layout.groups}
    return groups | {array.document_name: array.document(rows) for array in layout.arrays}


def missing_nodes(root: BufferDirectory, documents: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return those of the documents whose directories do not exist."""
    missing = [name for name in documents if not system.exists_in(root.directory, os.path.dirname(name))]
    return {name: documents[name] for name in missing}


def install(root: BufferDirectory, documents: Mapping[str, bytes], also_sync: Sequence[str] = ()) -> None:
    """Create the nodes of these documents, so that no reader can meet half of one.

    They are built and synced in a staging folder, and then the outermost ones are moved into place. The files
    in `also_sync` are synced before that move.
    """
    staged: dict[str, str] = {}  # Where each directory is built.
    outermost = []
    for directory in sorted(map(os.path.dirname, documents)):
        parent, name = os.path.split(directory)
        if parent not in staged:
            outermost.append(directory)
        staged[directory] = f"{staged[parent]}/{name}" if parent in staged else f"{STAGE}/{len(outermost)}"
    files = [f"{staged[os.path.dirname(name)]}/{ZARR_JSON}" for name in documents]
    root.remove_tree(STAGE)
    try:
        # `mkdir` fails if the directory exists. That catches two names that the file system takes for one.
        for directory in (STAGE, *staged.values()):
            with root.system_calls():
                system.mkdir_in(root.directory, directory)
        root.directory.write(files, list(documents.values()))
        root.directory.sync([*files, *staged.values(), *also_sync])
        root.directory.rename([staged[node] for node in outermost], outermost)
        root.directory.sync(sorted({os.path.dirname(node) or "." for node in outermost}))
    finally:
        with suppress(StorageError):
            root.remove_tree(STAGE)


def discard(root: BufferDirectory, directory: str) -> None:
    """Move a directory out of sight, and then delete it. Do nothing if it does not exist."""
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
    """Delete a directory that cannot be moved, as one in the lower layer of an overlay cannot.

    Its document goes last, because that marks whatever a crash leaves behind as ours to delete.
    """
    with root.system_calls():
        for name in sorted(root.directory.names(directory), key=lambda name: name == ZARR_JSON):
            try:
                system.unlink_in(root.directory, f"{directory}/{name}")
            except IsADirectoryError:
                root.remove_tree(f"{directory}/{name}")
    root.remove_tree(directory)


def prune(root: BufferDirectory, task_directory: str, layout: Layout | None) -> None:
    """Discard the task's nodes that the layout does not have. Nodes that other programs have made stay."""
    wanted = set(map(os.path.dirname, node_documents(layout)))
    index = f"{task_directory}/{INDEX}"
    wanted.add(index)  # It may hold metadata before the task has any field.
    groups = [task_directory]
    if layout:
        groups += layout.groups
    elif INDEX in root.directory.names(task_directory):
        groups.append(index)
    for directory in [f"{group}/{name}" for group in groups for name in root.directory.names(group)]:
        if directory not in wanted:
            document = root.directory.read(f"{directory}/{ZARR_JSON}", MAX_DOCUMENT_BYTES) or b""
            if is_our_node(document):
                discard(root, directory)
