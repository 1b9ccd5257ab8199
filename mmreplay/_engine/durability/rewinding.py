"""Putting other tasks in the place of all of a buffer's, in one step. The caller holds the metadata lock.

The new tasks have been staged as a whole buffer, with live cursors. Then:

1. Appends and updates are held off, and the old tasks are committed.
2. The catalog is replaced by one that lists the new tasks, and says that a rewind is under way. **This is the
   step.** Before it, a crash leaves the old buffer. From it on, readers read the checkpoint.
3. The old cursors are abandoned, the old directories are moved out, and the new ones are moved in.
4. The catalog is replaced by a plain one.

Stages 3 and 4 can be repeated, and whoever next takes the metadata lock does so after a crash. The old
directories become the undo as they are. So that costs no copying, and works even if they are damaged.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from errno import EXDEV

from mmreplay._engine.durability.commit import commit
from mmreplay._engine.durability.divergence import first_changed_id
from mmreplay._engine.durability.metadata_writer import legacy_entry_files
from mmreplay._engine.durability.task_creation import remove_orphan
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog
from mmreplay._format.catalog import Catalog, Rewinding
from mmreplay._format.names import CHECKPOINT, CHECKPOINTS, RUNTIME, TIMELINE, ZARR_JSON, cursor_name, escape
from mmreplay._kernel import core
from mmreplay._util import system
from mmreplay._util.retries import StalledProcess
from mmreplay.errors import DamagedError, StorageError

_STAGED = f"{CHECKPOINTS}/rewinding"
_NEW, _OLD = f"{_STAGED}/new", f"{_STAGED}/old"
_UPDATER_PATIENCE_S = 0.05  # An updater that keeps its lock for longer is taken to be stopped.

Bounds = dict[str, tuple[int, int]]
"""Each task's `start` and `stop`, by name."""


def swap_in(
    root: BufferDirectory,
    staged: str,
    catalog: Catalog,
    checkpoint_id: str,
    undo_id: str | None,
    describe_undo: Callable[[Bounds], dict[str, bytes]],
) -> None:
    """Replace the buffer's tasks by those of the synced buffer at `staged`, which has that catalog.

    That buffer is a copy of the checkpoint with that id. Without an `undo_id`, the old tasks are deleted.
    `describe_undo` gets the old tasks' last bounds, and returns the documents that make their directories a
    checkpoint. It may raise an error to refuse the rewind. All tasks that can be attached must have been.
    """
    old = root.catalog()
    for name in catalog.task_ids.keys() - old.task_ids.keys():
        remove_orphan(root, old, name)
    remove_staged(root)
    with closing(BufferDirectory(staged, "r")) as new:
        old_tasks = [(name, id, first_changed_id(root, new, name)) for name, id in old.task_ids.items()]
    rewinding = Rewinding(checkpoint_id, undo_id, root.timeline() + 1, old_tasks)
    with _holding_off_writers(root) as cursors:
        documents = describe_undo(_commit_old_tasks(root, cursors))
        folders = [_STAGED, _OLD, f"{_OLD}/{CHECKPOINT}"]
        for folder in folders:
            root.make_directory(folder)
        names = [f"{_OLD}/{name}" for name in documents]
        root.directory.write(names, list(documents.values()))
        root.directory.rename([staged], [_NEW])
        root.directory.sync([*names, *folders, CHECKPOINTS])
        root.replace({ZARR_JSON: replace(catalog, rewinding=rewinding).encode()}, urgent=True)
    finish(root)


@contextmanager
def _holding_off_writers(root: BufferDirectory) -> Iterator[dict[str, core.Cursor]]:
    """Hold off all appends and updates, and yield the live cursors by name.

    Unless the block has put a rewind into the catalog, the writers go on afterwards.
    """
    cursors: dict[str, core.Cursor] = {}
    try:
        for name, task_id in root.catalog().task_ids.items():
            if root.directory.has(cursor_name(task_id), core.CURSOR_BYTES):
                cursors[name] = cursor = core.Cursor(root.locks.file, cursor_name(task_id), writable=True)
                cursor.begin_change()
                cursor.known_revision = cursor.revision
                # No update can begin now. Taking the lock once waits for the one that is running.
                if not cursor.hold_updates(_UPDATER_PATIENCE_S):
                    raise StalledProcess
                cursor.release_updates()
        yield cursors
    finally:
        if root.catalog().rewinding is None:
            for cursor in cursors.values():
                cursor.end_change()
            with suppress(StorageError):
                remove_staged(root)


def _commit_old_tasks(root: BufferDirectory, cursors: dict[str, core.Cursor]) -> Bounds:
    """Commit the tasks that are not damaged, and return their bounds."""
    task_ids = root.catalog().task_ids
    logs = []
    for name, cursor in cursors.items():
        with suppress(DamagedError):
            logs.append(TaskLog(root.record(name, task_ids[name]), cursor, writable=False))
    try:
        commit(root, logs)
    except DamagedError:
        for log in logs:
            with suppress(DamagedError):
                commit(root, [log])
    return {log.name: log.cursor.committed for log in logs}


def finish(root: BufferDirectory) -> None:
    """Finish the rewind that the catalog names, if it names one."""
    if not system.exists_in(root.directory, CHECKPOINTS):
        return
    catalog = root.catalog()
    rewinding = catalog.rewinding
    if rewinding is None:
        return
    new_directories = [escape(name) for name in catalog.task_ids]
    new_cursors = [cursor_name(task_id) for task_id in catalog.task_ids.values()]
    # An earlier attempt may have put some of the new files in place. All others at these names are old.
    waiting = {name for name in new_directories + new_cursors if _exists(root, f"{_NEW}/{name}")}
    in_place = {*new_directories, *new_cursors} - waiting

    old_cursors = []
    for _, task_id, stop in rewinding.old_tasks:
        file = cursor_name(task_id)
        if file not in in_place:
            if root.directory.has(file, core.CURSOR_BYTES):
                core.Cursor(root.locks.file, file, writable=True).abandon(stop)
            old_cursors.append(file)
    root.replace({TIMELINE: str(rewinding.timeline).encode()}, urgent=True)

    for name, _, _ in rewinding.old_tasks:
        if escape(name) not in in_place and _exists(root, escape(name)):
            _move_tree(root, escape(name), f"{_OLD}/{escape(name)}")
    root.directory.remove(old_cursors + legacy_entry_files(root, task_id=None, kind=None))
    root.directory.sync([name for name in (_OLD, ".") if _exists(root, name)])
    root.directory.rename([f"{_NEW}/{name}" for name in sorted(waiting)], sorted(waiting))
    if rewinding.undo and _exists(root, _OLD):
        root.directory.rename([_OLD], [f"{CHECKPOINTS}/{rewinding.undo}"])
    changed = (".", RUNTIME, CHECKPOINTS, _STAGED, _NEW, f"{_NEW}/{RUNTIME}")
    root.directory.sync([name for name in changed if _exists(root, name)])
    root.replace({ZARR_JSON: replace(catalog, rewinding=None).encode()}, urgent=True)
    with suppress(StorageError):
        remove_staged(root)


def remove_staged(root: BufferDirectory) -> None:
    """Delete what a rewind has staged. The catalog must name no rewind."""
    root.remove_tree(_STAGED)


def _exists(root: BufferDirectory, name: str) -> bool:
    """Return whether a name exists. Raise an error if the system cannot tell."""
    with root.system_calls():
        try:
            system.stat_in(root.directory, name, follow_symlinks=False)
        except FileNotFoundError:
            return False
    return True


def _move_tree(root: BufferDirectory, source: str, target: str) -> None:
    """Move a directory. One from the lower layer of an overlay file system has to go file by file."""
    try:
        root.directory.rename([source], [target])
    except StorageError as error:
        if error.errno != EXDEV:
            raise
        root.make_directory(target)
        for name in root.directory.names(source):
            _move_tree(root, os.path.join(source, name), os.path.join(target, name))
        root.directory.sync([target])
        root.remove_tree(source)
