"""`restore` and `repair`: making a buffer from a snapshot, a backup, or what is left of a damaged one."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from mmreplay._api.buffer import Buffer, open, store_of
from mmreplay._engine.copies.buffers.repository import BackupRepository
from mmreplay._engine.copies.buffers.restore import restore_backup, restore_snapshot
from mmreplay._engine.repair.rebuild import rebuild
from mmreplay._engine.repair.verify import Damage
from mmreplay._files import staging
from mmreplay._format.documents import parsing
from mmreplay._format.names import RUNTIME, ZARR_JSON
from mmreplay._schema.flags import Ends
from mmreplay._schema.semantics import Jumps, TaskSemantics, checked_semantics
from mmreplay._util.arguments import (
    Progress,
    checked_flag,
    checked_path,
    checked_progress,
    checked_sync_every,
    whole_number,
)
from mmreplay._util.urls import checked_url
from mmreplay.errors import ArgumentError


def restore(
    source: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    replace: bool = False,
    number: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    sync_every: float | None = 5.0,
    progress: Progress | None = None,
) -> Buffer:
    """Make the buffer at `path` what it was in a snapshot or backup.

    A crash during the call leaves either what was there before, or the whole restored buffer.

    `replace=True` is refused while any process has the buffer open, including this one. It is also refused
    for a directory that holds something else. It needs a file system that can swap two directories (ext4, XFS
    or tmpfs, but not NFS), and a `path` that is not itself a mount point.

    Args:
        source: The snapshot's directory, or the directory or URL of the backups.
        path: The directory of the restored buffer. It must not exist, unless you pass `replace`.
        replace: Whether to replace the buffer at `path`, which must be closed in every process.
        number: Which backup to restore. By default it is the newest.
        storage_options: What fsspec needs to reach the URL, such as credentials.
        sync_every: The seconds between commits to the disk, as for `open`.
        progress: A function that is called with the bytes done so far and their total.

    Returns:
        The open buffer, with the random state that it had when the copy was made.

    Raises:
        NotFoundError: There is no such snapshot or backup.
        ExistsError: `path` exists.
        DamagedError: The snapshot or backup is damaged or incomplete.

    Examples:
        >>> buffer.snapshot("checkpoint")
        >>> with mr.restore("checkpoint", "again.zarr") as again:
        ...     len(again["demo"])
        100
    """
    path = checked_path("path", path)
    replace = checked_flag("replace", replace)
    show = checked_progress(progress)
    number = None if number is None else whole_number("number", number, 1)
    sync_every = checked_sync_every(sync_every)
    repository = BackupRepository(checked_url("source", source), storage_options)
    local_dir = repository.local_path
    # A directory that has a buffer's own files is a snapshot. Anything else is taken to hold backups.
    if local_dir and any(os.path.lexists(os.path.join(local_dir, name)) for name in (ZARR_JSON, RUNTIME)):
        staging.require_apart(local_dir, path)
        if number is not None:
            raise ArgumentError(f"{local_dir} is a snapshot, and only backups have a number")
        restore_snapshot(local_dir, path, replace, show)
    else:
        if local_dir and staging.is_within(local_dir, path):
            staging.require_apart(local_dir, path)
        with repository:
            restore_backup(repository, number, path, replace, show)
    buffer = open(path, "r+", sync_every=sync_every)
    adopt_saved_rng_state(buffer)
    return buffer


def adopt_saved_rng_state(buffer: Buffer) -> None:
    """If the buffer is a snapshot or was restored, give it the random state that was saved with it."""
    rng_state = store_of(buffer).root.catalog().rng_state
    if rng_state is not None:
        with parsing(os.path.join(buffer.path, ZARR_JSON)):
            buffer.rng_state = json.loads(rng_state)


def repair(
    path: str | os.PathLike[str],
    dest: str | os.PathLike[str],
    *,
    task: str | Sequence[str] | None = None,
    roles: Mapping[str, Any] | None = None,
    ends: Ends | None = None,
    jumps: Jumps | None = None,
    progress: Progress | None = None,
) -> list[Damage]:
    """Copy every intact step of a damaged buffer into a new one. The original is left alone.

    - The steps keep their order, streams, priorities and labels, and get new ids from 0. Consumers go on at
      the same step, and tasks keep their ids. The result is a new buffer, so back it up to a new URL.
    - An episode is cut at each gap. The steps that follow a gap, or whose episode's beginning was evicted,
      can be sampled, but `episodes()` does not list them. Episodes keep their sides of a split.
    - With `task`, that task's episodes are formed again from its stored steps, under `roles`, `ends` and
      `jumps`. A label goes to the new episode that begins with the first step of its old one.
    - A step whose only damage is in its mutable values is kept, and those values become their fields'
      defaults or zero. Steps whose priorities were in a lost file get the largest priority. The result names
      these steps.
    - Labels, updated attrs and consumer offsets are lost if their own file is damaged, and the result says
      so. Without the labels, discarded steps are back.
    - A damaged catalog or task record loses nothing, since it is rebuilt from the other metadata.
    - If a step's checksum was altered, the next step is lost too.

    Args:
        path: The directory of the damaged buffer.
        dest: The directory of the new buffer. It must not exist yet.
        task: The name of a task whose episodes are to be formed again, or several names.
        roles: The roles of that task's fields, as for `Buffer.task`.
        ends: Which agents' flags end that task's episodes, as for `Buffer.task`.
        jumps: Whether a jump cuts that task's episodes, as for `Buffer.task`.
        progress: A function that is called with the steps done so far and their total.

    Returns:
        A list of what was lost. It is empty if nothing was.

    Raises:
        FormatError: Nothing at `path` can be repaired, or a task needs a newer mmreplay.
        ExistsError: `dest` exists.
    """
    semantics = checked_semantics(roles, ends, jumps)
    names = [task] if isinstance(task, str) else task or ()
    by_task = dict.fromkeys(names, semantics)
    if not by_task and semantics != TaskSemantics():
        raise ArgumentError("roles, ends and jumps apply to a task; name it too")
    path = checked_path("path", path)
    return rebuild(path, checked_path("dest", dest), checked_progress(progress), by_task)
