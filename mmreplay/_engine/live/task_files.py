"""Creates, lists and removes the files of a task: its Zarr nodes, and the chunks of its arrays.

A node is a group or an array: a directory with a `zarr.json` in it. Each is created or removed in one atomic
step, by a caller that holds the metadata lock.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from errno import EXDEV

from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog
from mmreplay._format.arrays import ArraySpec, chunk_numbers
from mmreplay._format.documents import MAX_DOCUMENT_BYTES, group_document, is_our_node
from mmreplay._format.layout import Layout
from mmreplay._format.names import INDEX, RUNTIME, ZARR_JSON
from mmreplay._format.record import TaskRecord
from mmreplay._kernel import core
from mmreplay._util import system
from mmreplay.errors import DamagedError, StorageError

STAGE = f"{RUNTIME}/stage"  # Nodes are built here, and are moved here to be deleted.


# Nodes


def node_documents(layout: Layout | None, rows: int = 0) -> dict[str, bytes]:
    """Return the documents of a task's groups and arrays by file name, for arrays of `rows` steps."""
    if layout is None:
        return {}
    groups = {f"{group}/{ZARR_JSON}": group_document() for group in layout.groups}
    if layout.erasure:
        groups |= layout.erasure.documents(layout.directory)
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
    except DamagedError:  # The kernel raises this for a missing file.
        return
    except StorageError as error:
        if error.errno != EXDEV:
            raise
        _delete_in_place(root, directory)
    root.remove_tree(STAGE)


def _delete_in_place(root: BufferDirectory, directory: str) -> None:
    """Delete a directory that cannot be moved, such as one in the lower layer of an overlay file system.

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


# Chunks


def list_chunks(directory: core.Directory, array: ArraySpec) -> list[int]:
    """Return the sorted numbers of the chunk files that the array has on the disk."""
    return chunk_numbers(directory.names(array.directory))


def has_chunk(directory: core.Directory, array: ArraySpec, chunk: int) -> bool:
    """Return whether a chunk's file exists and has the right size.

    The chunks of an array with `lanes` are packs, which vary in size. A pack must at least hold its index.
    """
    return directory.has(array.chunk_name(chunk), array.chunk_bytes, or_more=array.lanes > 0)


def create_blank_chunks(directory: core.Directory, log: TaskLog, array: ArraySpec) -> None:
    """Create the chunks that hold no stored step, but that readers and writers expect to exist.

    These are the chunks of the evicted rows that the array keeps (`rows_kept_behind`) and, if the task is
    empty, the chunk that the next append continues.
    """
    start = log.bounds()[0]
    first_chunk = array.first_needed_row(start) // array.chunk_rows
    for chunk in range(first_chunk, (start - 1) // array.chunk_rows + 1):
        if not has_chunk(directory, array, chunk):
            log.columns.write_blank(array, min((chunk + 1) * array.chunk_rows, start) - 1)


def remove_unpublished(directory: core.Directory, log: TaskLog) -> None:
    """Free the disk space of the rows from `stop` on, which no append has published.

    No append may run meanwhile, and afterwards every writer must map its last chunks anew.
    """
    stop = log.bounds()[1]
    for array in log.arrays:
        unpublished = [chunk for chunk in list_chunks(directory, array) if chunk * array.chunk_rows >= stop]
        directory.remove([array.chunk_name(chunk) for chunk in unpublished])
        log.columns[array].punch_from(stop)


def is_overlay(root: BufferDirectory) -> bool:
    """Return whether the buffer is on an overlay file system, as one in a container's image is."""
    return root.directory.file_system == system.OVERLAY_FILE_SYSTEM


def copy_up(root: BufferDirectory, record: TaskRecord, stop: int) -> None:
    """Copy the task's files that may change to the upper layer, if the buffer is on an overlay.

    These are the chunks of mutable arrays, the chunks that hold rows from `stop` on, and the update journal.

    Opening a file of a lower layer for writing copies it to the upper layer, but a map that was made before
    goes on showing the lower file. So a task's first writer copies up all these files, and the live cursor
    last. A reader for which no writer vouches watches the cursor's file, and maps everything anew once that
    has changed.
    """
    if record.layout is None or not is_overlay(root):
        return
    for array in record.layout.arrays:
        with suppress(DamagedError), root.system_calls():
            for chunk in list_chunks(root.directory, array):
                if array.mutable or chunk >= stop // array.chunk_rows:
                    _open_for_writing(root, array.chunk_name(chunk))
    with root.system_calls(), suppress(FileNotFoundError):
        _open_for_writing(root, record.layout.update_journal(record.id))


def _open_for_writing(root: BufferDirectory, name: str) -> None:
    os.close(system.open_in(root.directory, name, os.O_RDWR))
