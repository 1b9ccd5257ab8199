"""Making a buffer from another: from a snapshot, from a backup, or from what is left of a damaged one."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from mmreplay._api.buffer import Buffer, open, store_of
from mmreplay._engine.copies.buffers import snapshot
from mmreplay._engine.copies.buffers.capture import capture
from mmreplay._engine.copies.buffers.repository import BackupRepository
from mmreplay._engine.copies.buffers.restore import fetch, find
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.repair.rebuild import rebuild
from mmreplay._engine.repair.verify import Damage
from mmreplay._files import staging
from mmreplay._format.documents import parsing
from mmreplay._format.names import RUNTIME, ZARR_JSON
from mmreplay._schema.flags import Ends
from mmreplay._schema.meaning import Jumps, Meaning, checked_semantics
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
    """Make the buffer at `path` what it was in a snapshot or backup. A crash leaves the old or the new.

    - `replace=True` is refused while any process, this one too, has the buffer open, and for a directory that
      holds something else. It needs a file system that can swap
      two directories (ext4, XFS, tmpfs; not NFS), and a `path` that is not itself a mount point.

    Args:
        source: The snapshot's directory, or the directory or URL of the backups.
        path: Where the buffer is to be. It must not exist, unless `replace`.
        replace: Put it in the place of the buffer there, which must be closed in every process.
        number: Which backup to take. By default the newest.
        storage_options: For fsspec, such as credentials.
        sync_every: As for `open`.
        progress: A function that is called with the bytes done so far and their total.

    Returns:
        The buffer, open, with the random state that it had.

    Raises:
        NotFoundError: There is no such snapshot or backup.
        ExistsError: `path` exists.
        DamagedError: The source is not whole.

    Examples:
        >>> buffer.snapshot("checkpoint")
        >>> with mr.restore("checkpoint", "again.zarr") as again:
        ...     len(again["demo"])
        100
    """
    path, replace, show = (
        checked_path("path", path),
        checked_flag("replace", replace),
        checked_progress(progress),
    )
    number = None if number is None else whole_number("number", number, 1)
    sync_every = checked_sync_every(sync_every)
    remote = BackupRepository(checked_url("source", source), storage_options)
    local, parent = remote.local_path, os.path.dirname(path)
    is_snapshot = local and any(os.path.lexists(os.path.join(local, name)) for name in (ZARR_JSON, RUNTIME))
    if local and (is_snapshot or staging.is_within(local, path)):
        staging.require_apart(local, path)
    if local and is_snapshot:
        if number is not None:
            raise ArgumentError(f"{local} is a snapshot, and only backups have a number")
        store = BufferStore(local, "r", None)
        try:
            snapshot.check_target(path, replace)
            snapshot.check_source(store)
            with capture(store, store.root.catalog().rng_state, parent, show) as captured:
                snapshot.install(captured.path, path, replace)
        finally:
            store.close()
    else:
        with remote:
            number, manifest = find(remote, number)
            snapshot.check_target(path, replace)
            with staging.stage(parent) as staged:
                fetch(remote, number, manifest, staged, show)
                snapshot.install(staged, path, replace)

    buffer = open(path, "r+", sync_every=sync_every)
    adopt_saved_rng_state(buffer)
    return buffer


def adopt_saved_rng_state(buffer: Buffer) -> None:
    """That of whoever made this snapshot, if it is one."""
    if (rng_state := store_of(buffer).root.catalog().rng_state) is not None:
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

    - Steps keep their order, streams, priorities and labels, and get new ids from 0. Consumers go on at the
      same step. Tasks keep their ids. It is a new buffer, so back it up to a new URL.
    - An episode is cut at each gap. The steps that follow a gap, or whose episode's beginning was evicted,
      can be sampled, but `episodes()` does not list them. Episodes keep their sides of a split.
    - With `task`, that task's episodes are formed anew from its stored steps, under `roles`, `ends` and
      `jumps`. A label goes to the episode that begins with its own episode's first step.
    - A step whose only damage is in its mutable values is kept, and they become their fields' defaults or
      zero. Priorities in a lost file become the largest. It says which steps.
    - Labels, updated attrs or consumers whose own file is damaged are lost, and it says so. Discarded steps
      are then back.
    - A lost catalog or task record costs nothing, as the other metadata says enough. A step whose checksum
      was altered takes the next one with it.

    Args:
        path: The damaged buffer.
        dest: A directory that does not exist yet.
        task: The name of a task whose episodes are formed anew, or several names.
        roles: For that task, as in `buffer.task`.
        ends: For that task, as in `buffer.task`.
        jumps: For that task, as in `buffer.task`.
        progress: A function that is called with the steps done so far and their total.

    Returns:
        What was lost.

    Raises:
        FormatError: Nothing at `path` can be repaired, or a task needs a newer mmreplay.
        ExistsError: `dest` exists.
    """
    meaning = checked_semantics(roles, ends, jumps)
    wishes = dict.fromkeys([task] if isinstance(task, str) else task or (), meaning)
    if not wishes and meaning != Meaning():
        raise ArgumentError("roles, ends and jumps apply to a task; name it too")
    return rebuild(checked_path("path", path), checked_path("dest", dest), checked_progress(progress), wishes)
