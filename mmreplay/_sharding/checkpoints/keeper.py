"""`CheckpointKeeper`: one shard's parts of the checkpoints. It removes none unless a client says so."""

import os
import sys
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

from mmreplay._api.checkpoint_places import BackupLocation, CheckpointPlaces
from mmreplay._engine.copies.buffers.backup import remove_backups
from mmreplay._engine.copies.buffers.chunk_files import link_checkpoint
from mmreplay._engine.copies.checkpoints import folder, remote, taking
from mmreplay._engine.copies.checkpoints.rewinding import require_own
from mmreplay._engine.durability.store import BufferStore
from mmreplay._format.checkpoint import USER_FILES, CheckpointRecord, HandleState, UserFiles
from mmreplay._sharding.checkpoints import transfer
from mmreplay._sharding.checkpoints.jobs import JobOutcome, JobRunner
from mmreplay._sharding.checkpoints.rewinder import ShardRewinder
from mmreplay._sharding.timeline import Timeline
from mmreplay.errors import DamagedError, NotFoundError


class CheckpointKeeper:
    """Answers the calls about checkpoints. Each `backup` is the location of this shard's own folder there."""

    def __init__(self, store: BufferStore) -> None:
        self._store = store
        self.rewinder = ShardRewinder(store)
        self._jobs = JobRunner()
        # By checkpoint: the folder for the user's files that are arriving, and the stack that deletes it.
        self._arriving: dict[str, tuple[str, ExitStack]] = {}

    def close(self) -> None:
        """Delete all that is staged."""
        self.rewinder.discard_staged()
        for checkpoint_id in list(self._arriving):
            self._discard_files(checkpoint_id)

    def poll(self, key: str, method: str, *arguments: Any) -> JobOutcome | None:
        """Run one of the other methods as a job."""
        return self._jobs.poll(key, partial(attrgetter(method)(self), *arguments))

    # The user's files

    def receive_files(
        self, checkpoint_id: str, spans: list[transfer.FileSpan], contents: list[bytes]
    ) -> None:
        transfer.write_spans(self._files_path(checkpoint_id), spans, contents)

    def _files_path(self, checkpoint_id: str) -> str:
        if checkpoint_id not in self._arriving:
            stack = ExitStack()
            self._arriving[checkpoint_id] = stack.enter_context(folder.stage_in(self._store.root)), stack
        return self._arriving[checkpoint_id][0]

    def _discard_files(self, checkpoint_id: str) -> None:
        if arriving := self._arriving.pop(checkpoint_id, None):
            arriving[1].close()

    def read_files(self, checkpoint_id: str, spans: list[transfer.FileSpan]) -> list[bytes]:
        path = self._store.root.checkpoint_path(checkpoint_id)
        try:
            return transfer.read_spans(path, spans)
        finally:
            folder.require_present(path)

    # On this disk

    def take(
        self, timeline: Timeline, checkpoint_id: str, state: HandleState, keep: int, files: UserFiles
    ) -> CheckpointRecord | None:
        """Take this shard's part. Return None if some files are missing, as they are after a restart."""
        root = self._store.root
        try:
            if checkpoint_id in root.checkpoint_ids():
                return folder.read_record(root.checkpoint_path(checkpoint_id), checkpoint_id)
            sources = {}
            if files.names:
                path = self._files_path(checkpoint_id)
                if not transfer.finish_files(path, files):
                    return None
                sources = {name: os.path.join(path, USER_FILES, name) for name in files.names}
            with self.rewinder.staying_in(timeline):
                return taking.take_checkpoint(self._store, sources, lambda: state, keep, checkpoint_id)
        finally:
            self._discard_files(checkpoint_id)

    def ids(self, backup: BackupLocation | None) -> list[str]:
        """Return the ids of the parts that are here or at the backup."""
        with CheckpointPlaces(self._store, backup) as places:
            return places.ids

    def records(self, backup: BackupLocation | None) -> dict[str, CheckpointRecord | DamagedError]:
        """Return the record of each of those parts, or the error from reading it."""
        found: dict[str, CheckpointRecord | DamagedError] = {}
        with CheckpointPlaces(self._store, backup) as places:
            for checkpoint_id in places.ids:
                try:
                    with suppress(NotFoundError):  # It was pruned meanwhile.
                        found[checkpoint_id] = places.record(checkpoint_id)
                except DamagedError as error:
                    found[checkpoint_id] = error
        return found

    def require_own(self, checkpoint_id: str, buffer_uid: str) -> None:
        require_own(self._store, buffer_uid, f"checkpoint {checkpoint_id}")

    def remove(self, timeline: Timeline, ids: Collection[str]) -> None:
        """Remove those parts, and what dead clients have left staged before them."""
        with self.rewinder.staying_in(timeline):
            for checkpoint_id in [each for each in list(self._arriving) if each <= max(ids)]:
                self._discard_files(checkpoint_id)
            self.rewinder.discard_staged()  # If its client is alive, it is staged again for the swap.
            folder.remove(self._store, lambda present: [each for each in present if each in ids])

    # At the backup

    def ids_at(self, backup: BackupLocation) -> list[str]:
        with backup.open() as repository:
            return list(remote.list_remote(repository))

    def send(self, checkpoint_id: str, backup: BackupLocation) -> None:
        """Send a part. It displaces nothing there, since the other shards may fail to send theirs."""
        root = self._store.root
        with folder.stage_in(root) as outgoing, backup.open() as repository:
            link_checkpoint(root.checkpoint_path(checkpoint_id), outgoing)
            record = replace(folder.read_record(outgoing, checkpoint_id), keep=sys.maxsize)
            remote.send_checkpoint(root, outgoing, record, repository)

    def remove_at(self, backup: BackupLocation, ids: Collection[str]) -> None:
        with backup.open() as repository:
            remove_backups(self._store.root, repository, lambda manifest: manifest.checkpoint_id in ids)
