"""`Copying`: the calls `snapshot`, `backup` and `publish` of a local buffer."""

import json
import os
from collections.abc import Mapping
from typing import Any

from mmreplay._api.handles import (
    BufferHandle,
)
from mmreplay._engine.copies.buffers.backup import Backup, make_backup
from mmreplay._engine.copies.buffers.repository import BackupRepository
from mmreplay._engine.copies.buffers.snapshot import make_snapshot
from mmreplay._engine.copies.checkpoints.remote import send_missing_checkpoints
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.editing.publishing import make_publication
from mmreplay._sampling.random_state import save_state
from mmreplay._util.arguments import (
    Progress,
    checked_flag,
    checked_path,
    checked_progress,
    whole_number,
)
from mmreplay._util.urls import checked_url
from mmreplay.errors import ArgumentError


class Copying:
    """The part of `Buffer` that copies all of it."""

    _handle: BufferHandle

    def snapshot(
        self, dest: str | os.PathLike[str], *, checkpoints: bool = False, progress: Progress | None = None
    ) -> None:
        """Commit, and copy the buffer as it is now, with its random state. Writers can go on meanwhile.

        The copy is either complete or absent. It is mostly hard links, but neither side can change the other.

        Like a backup, it needs space on the buffer's disk for the mutable fields and each array's last chunk.
        All tasks are copied as they were at one moment. A buffer in mode "r" cannot commit or hold anyone
        off. So it copies each task at a moment of its own, and may fail beside a fast writer.

        Args:
            dest: A local directory that does not exist yet.
            checkpoints: Whether the copy also gets the buffer's checkpoints, which may hold evicted steps.
            progress: A function that is called with the bytes done so far and their total.

        Raises:
            ExistsError: `dest` exists.
            DamagedError: A file of the buffer is missing or short.

        Examples:
            >>> buffer.snapshot("checkpoint-1")
        """
        rng_state = json.dumps(save_state(self._handle.random))
        store = self._local_store("snapshot")
        with_checkpoints = checked_flag("checkpoints", checkpoints)
        make_snapshot(
            store, checked_path("dest", dest), rng_state, checked_progress(progress), with_checkpoints
        )

    def backup(
        self,
        url: str | os.PathLike[str],
        *,
        keep: int = 2,
        checkpoints: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
    ) -> Backup:
        """Send a snapshot to a directory or URL. Only the parts that are not there yet are sent.

        Writers can go on meanwhile. An interrupted backup harms no earlier one. A new backup holds nothing of
        evicted or cleared steps.

        - Each call makes its own SFTP or FTP connection, reconnects if it breaks, and closes it. SFTP
          waits for an answer to every 32 KiB, so it is slow over a long distance.
        - A failure that may pass is retried for about twelve seconds, and then raises `StorageError`. A
          wrong password raises it at once. `NotFoundError` means that the server answered and has no such
          thing.
        - An SFTP server must be among the user's known hosts, or in the file of the option `known_hosts`.
        - An SFTP or FTP server that is silent for 30 seconds counts as failed. The option `timeout` changes
          that limit. There is a second try, so the error comes after one or two minutes.
        - Messages leave out a URL's password. If a password has `/`, `?`, `#` or brackets, pass it as the
          option `password`.
        - A URL to write to may not go through one of fsspec's caches, nor have `*`, `?` or `[` in its path,
          which fsspec takes for a pattern.

        Args:
            url: A directory, or a URL that fsspec knows, such as "s3://bucket/run".
            keep: How many of the newest backups there to keep. Checkpoints at the URL do not count, and stay.
            checkpoints: Whether to send the buffer's checkpoints too, which may hold evicted steps. Undos
                are left out.
            storage_options: What fsspec needs to reach the URL, such as credentials.
            progress: A function that is called with the bytes done so far and their total.

        Returns:
            The backup's number and sizes.

        Raises:
            ArgumentError: The URL holds a publication, or the backups of another buffer.
            StorageError: The destination cannot be reached or written to.

        Examples:
            >>> buffer.backup("backups").number
            1
        """
        rng_state = json.dumps(save_state(self._handle.random))
        keep = whole_number("keep", keep, 1)
        store = self._local_store("backup")
        with BackupRepository(checked_url("url", url), storage_options) as repository:
            if checked_flag("checkpoints", checkpoints):
                send_missing_checkpoints(store, repository)
            return make_backup(store, repository, rng_state, keep, checked_progress(progress))

    def publish(
        self,
        url: str | os.PathLike[str],
        *,
        storage_options: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
    ) -> Backup:
        """Send a backup for strangers, which `open(url, "r")` opens and `restore` restores.

        It has no values or labels of steps that were discarded, displaced by a `keep`, evicted or cleared. It
        has no checkpoints, random state or consumers, no earlier values of labels and attrs, and not the
        attrs in which an import has noted its files. Your own attrs stay, and every step keeps its id.

        The buffer is not changed, and writers can go on meanwhile. The call needs space for a copy of each
        chunk that loses steps. That is on the buffer's disk, or for read-only media in the temporary folder.

        Publishing again sends only what has changed, and then removes all that only the earlier publication
        had. If it is interrupted, readers find the old publication or the new one. Call it again to finish.

        Args:
            url: A directory, or a URL that fsspec knows, as for `backup`. It must be one for this alone.
            storage_options: What fsspec needs to reach the URL, such as credentials.
            progress: A function that is called with the bytes done so far and their total.

        Returns:
            The publication's number and sizes.

        Raises:
            ArgumentError: The URL holds backups, checkpoints, or the publication of another buffer.
            StorageError: The destination cannot be reached or written to, or the local disk is full.

        Examples:
            >>> task.discard(15)
            >>> buffer.publish("public").number
            1
            >>> with mr.restore("public", "downloaded.zarr") as downloaded:
            ...     len(downloaded["demo"])
            90
        """
        store, show = self._local_store("publish"), checked_progress(progress)
        with BackupRepository(checked_url("url", url), storage_options) as repository:
            return make_publication(store, repository, show)

    def _local_store(self, purpose: str) -> BufferStore:
        """Return the store. If the buffer is open at a URL, raise an error that names the call `purpose`."""
        store = self._handle.store
        if store.root.directory.is_remote:
            raise ArgumentError(
                f"{self._handle.path} is open at a URL, and has no {purpose}; `restore` makes a local copy"
            )
        return store
