"""`CheckpointPlaces`: finds a buffer's checkpoints in its own directory and at a backup, and fetches them."""

from collections.abc import Mapping
from contextlib import suppress
from errno import ENOENT
from functools import partial
from typing import Any

from mmreplay._api.checkpoint import Checkpoint, checked_checkpoint_id, path_until_exit, record_of
from mmreplay._api.upload import Upload
from mmreplay._engine.copies.buffers.repository import BackupRepository
from mmreplay._engine.copies.checkpoints import folder, remote
from mmreplay._engine.copies.checkpoints.integrity import require_files_intact, require_intact
from mmreplay._engine.copies.checkpoints.rewinding import require_own
from mmreplay._engine.durability.store import BufferStore
from mmreplay._format.checkpoint import CheckpointRecord, is_undo
from mmreplay._util.classes import Closing
from mmreplay._util.urls import Url, absolute_url
from mmreplay.errors import ArgumentError, DamagedError, NotFoundError, StorageError


class BackupLocation:
    """The arguments `backup` and `storage_options`, checked. A relative path is made absolute."""

    def __init__(self, url: Url, storage_options: Mapping[str, Any] | None) -> None:
        self._url = absolute_url("backup", url)
        self._storage_options = storage_options

    def open(self) -> BackupRepository:
        return BackupRepository(self._url, self._storage_options)

    def fetch_files(self, checkpoint_id: str) -> str:
        """Download a checkpoint's own files into a temporary folder, and return that."""
        with self.open() as repository:
            found = remote.list_remote(repository).get(checkpoint_id)
            if found is None:
                raise NotFoundError(
                    ENOENT, f"newer checkpoints have displaced {checkpoint_id} at {repository.name}"
                )
            path = path_until_exit()
            remote.fetch_user_files(repository, found, path)
        return path


def require_backup_for(storage_options: Mapping[str, Any] | None, backup: Url | None) -> None:
    """Refuse `storage_options` that would have no effect."""
    if backup is None and storage_options is not None:
        raise ArgumentError("storage_options are for a backup's URL; pass backup= too")


def describe(
    record: CheckpointRecord, path: str | None, backup: BackupLocation | None, upload: Upload | None = None
) -> Checkpoint:
    """Return a record's `Checkpoint`. Its files come from `path` if they are intact, or else the backup."""
    return Checkpoint(record, partial(_locate_files, record, path, backup), upload)


def _locate_files(record: CheckpointRecord, path: str | None, backup: BackupLocation | None) -> str:
    if path is not None:
        try:
            require_files_intact(path, record)
        except StorageError:
            if backup is None:
                raise
        else:
            return path
    assert backup is not None
    return backup.fetch_files(record.id)


class CheckpointPlaces(Closing):
    """The checkpoints that a buffer and a backup have when this object is made."""

    def __init__(self, store: BufferStore, backup: BackupLocation | None) -> None:
        """Raise `ArgumentError` if the backup has the checkpoints of another buffer."""
        store.check(writing=False)
        store.finish_rewind()
        self._store, self._backup = store, backup
        self._repository = backup.open() if backup else None
        self._local = store.root.checkpoint_ids()
        self._remote: dict[str, remote.RemoteCheckpoint] = {}
        if self._repository is not None:
            try:
                self._remote = remote.list_remote(self._repository)
                for uid in {each.manifest.buffer_uid for each in self._remote.values()}:
                    require_own(store, uid, f"the backup at {self._repository.name}")
            except BaseException:
                self.close()
                raise
        if not store.root.writable and any(not each.manifest.has_steps for each in self._remote.values()):
            self._local = []  # The backup has a reader's run. The data's own checkpoints are another run's.
        self.ids = sorted({*self._local, *self._remote})

    def close(self) -> None:
        if self._repository is not None:
            self._repository.close()

    def all(self) -> list[Checkpoint]:
        """Return them, oldest first. One with a damaged record is left out, unless it is the default."""
        found: list[Checkpoint] = []
        default = self.default_id()
        for checkpoint_id in self.ids:
            try:
                found.append(self.describe(self.record(checkpoint_id)))
            except NotFoundError:
                continue  # It was pruned meanwhile.
            except DamagedError:
                if checkpoint_id == default:
                    raise
        return found

    def default_id(self) -> str | None:
        """Return the newest that is no undo. A reader prefers its own kind, which has no steps."""
        is_reader = not self._store.root.writable
        # A reader's run lies at its backup. The data's own checkpoints are those of another run.
        saved = [id for id in (self._remote if is_reader and self._backup else self.ids) if not is_undo(id)]
        stepless = {id for id, each in self._remote.items() if not each.manifest.has_steps}
        preferred = [id for id in saved if (id in stepless) == is_reader]
        return max(preferred or saved, default=None)

    def choose(self, wanted: Checkpoint | str | None) -> CheckpointRecord | None:
        """Return the record for the argument `checkpoint` of `rewind`, or None if there is no default."""
        if isinstance(wanted, Checkpoint):
            require_own(self._store, record_of(wanted).buffer_uid, f"checkpoint {wanted.id}")
        wanted = self.default_id() if wanted is None else checked_checkpoint_id(wanted)
        if wanted is None:
            return None
        if wanted not in self.ids:
            places = self._store.root.path + (f" and {self._repository.name}" if self._repository else "")
            advice = "" if self._repository else " If it is at a backup, pass backup=."
            raise NotFoundError(
                ENOENT,
                f"there is no checkpoint {wanted!r:.60} in {places}: it was pruned, or belongs to another "
                f"buffer.{advice} The checkpoints are: {', '.join(self.ids[-10:]) or 'none'}",
            )
        return self.record(wanted)

    def record(self, checkpoint_id: str) -> CheckpointRecord:
        """Read a record. The backup's stands in for a local one that is damaged."""
        if checkpoint_id in self._local:
            with suppress(*((DamagedError, NotFoundError) if checkpoint_id in self._remote else ())):
                return folder.read_record(self._store.root.checkpoint_path(checkpoint_id), checkpoint_id)
        assert self._repository is not None
        return remote.read_remote_record(self._repository, self._remote[checkpoint_id])

    def describe(self, record: CheckpointRecord) -> Checkpoint:
        path = self._store.root.checkpoint_path(record.id) if record.id in self._local else None
        return describe(record, path, self._backup if record.id in self._remote else None)

    def make_local(self, record: CheckpointRecord) -> None:
        """Make sure that the buffer's directory has the checkpoint intact, by fetching it if need be."""
        path = self._store.root.checkpoint_path(record.id)
        if record.id in self._local:
            with suppress(*((StorageError,) if record.id in self._remote else ())):
                folder.read_record(path, record.id)
                require_intact(path, record)
                return
        assert self._repository is not None
        remote.fetch_checkpoint(
            self._store, self._repository, self._remote[record.id], replaces=record.id in self._local
        )
        self._local.append(record.id)
        require_intact(path, record)
