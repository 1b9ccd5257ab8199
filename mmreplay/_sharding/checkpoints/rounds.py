"""`CheckpointRounds`: a client's calls to the keepers of all shards, and what it concludes from them."""

import posixpath
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from errno import ENOENT
from typing import Any

from mmreplay._api.checkpoint import path_until_exit
from mmreplay._api.checkpoint_places import BackupLocation
from mmreplay._engine.copies.buffers.backup import require_same_audience
from mmreplay._engine.copies.buffers.repository import OWNER, BackupRepository
from mmreplay._engine.copies.checkpoints.remote import list_remote
from mmreplay._engine.editing.publishing import require_no_inner_backups
from mmreplay._format.checkpoint import CheckpointRecord, displaced, is_undo
from mmreplay._format.manifest import PUBLISHED
from mmreplay._remote.files import RemoteFiles
from mmreplay._sharding.checkpoints import transfer
from mmreplay._sharding.checkpoints.jobs import run_jobs
from mmreplay._sharding.cluster import SHARD_NAME, Call, Cluster, shard_name
from mmreplay._sharding.timeline import Timeline
from mmreplay._util.urls import Url, absolute_url, redact_url
from mmreplay.errors import ArgumentError, DamagedError, NotFoundError, StorageError


class ShardedBackup:
    """The arguments `backup` and `storage_options`, checked. Each shard has a folder at that URL."""

    def __init__(self, url: Url, storage_options: Mapping[str, Any] | None) -> None:
        self.url = shared_url("backup", url)
        self._storage_options = storage_options

    def of_shard(self, number: int, count: int) -> BackupLocation:
        return BackupLocation(f"{self.url}/{shard_name(number, count)}", self._storage_options)

    def names(self) -> list[str]:
        """Return the names of the files and folders at the URL."""
        with RemoteFiles(self.url, self._storage_options) as files, suppress(FileNotFoundError):
            return [posixpath.basename(entry["name"].rstrip("/")) for entry in files.listing(files.root)]
        return []

    def numbers_to_restore(self, count: int) -> list[int]:
        """Return the number of each shard's newest backup, leaving out the checkpoints that are not whole."""
        with ExitStack() as stack:
            repositories = [stack.enter_context(self.of_shard(shard, count).open()) for shard in range(count)]
            whole = whole_ids(map(list_remote, repositories))
            return [_newest_number(repository, whole) for repository in repositories]

    def require_private(self) -> None:
        """Refuse to send backups or checkpoints to a URL that holds a publication."""
        with BackupRepository(self.url, self._storage_options) as repository:
            require_same_audience(repository, repository.owner() or "", "")

    def claim_for_publication(self, count: int) -> None:
        """Mark the URL as that of a publication of so many shards, unless it holds anything else of ours."""
        with BackupRepository(self.url, self._storage_options) as repository:
            require_no_inner_backups(repository)
            owner = repository.owner()
            if owner is not None:
                require_same_audience(repository, owner, PUBLISHED)
            if owner != PUBLISHED or repository.inner_owners():
                self.require_fit(count)
            repository.require_no_other_files()
            repository.make_folders()
            repository.set_owner(PUBLISHED)

    def require_fit(self, count: int) -> None:
        """Refuse the backup of a buffer that has not that many shards. It would seem to be empty."""
        names = self.names()
        counts = {int(match[2]) for match in map(SHARD_NAME.fullmatch, names) if match}
        if counts and count not in counts:
            raise ArgumentError(
                f"the backup at {redact_url(self.url)} has {min(counts)} shards, and this buffer {count}; "
                f"open a new path with shards={min(counts)}, or use another URL"
            )
        if not counts and OWNER in names:
            raise ArgumentError(
                f"the backup at {redact_url(self.url)} is that of a buffer without shards; use another URL"
            )


def shared_url(name: str, url: Any) -> str:
    """Return the URL or path under which each shard has a folder, such that any node finds it."""
    return absolute_url(name, url).rstrip("/") or "/"


def _newest_number(repository: BackupRepository, whole: list[str]) -> int:
    for number in reversed(repository.numbers_to_read()):
        if repository.manifest(number).checkpoint_id in (None, *whole):
            return number
    raise NotFoundError(ENOENT, f"there is no backup at {repository.name}, and no checkpoint of all shards")


def whole_ids(ids_by_shard: Iterable[Collection[str]]) -> list[str]:
    """Return the checkpoints that every shard has, oldest first."""
    return sorted(set.intersection(*map(set, ids_by_shard)))


def default_id(ids: Iterable[str]) -> str | None:
    return max((each for each in ids if not is_undo(each)), default=None)


def displaced_ids(ids_by_shard: list[list[str]], keep: int, spared: str | None) -> set[str]:
    """Return the checkpoints that have `keep` later whole ones, except `spared`.

    One that is not whole stays for as long as a whole one would, since another client may be taking it.
    """
    whole = whole_ids(ids_by_shard)
    return {
        each
        for each in set().union(*ids_by_shard)
        if each != spared and each in displaced({*whole, each}, keep)
    }


def join_records(records: list[CheckpointRecord]) -> CheckpointRecord:
    """Return shard 0's record, with each task's bounds summed over all shards."""
    bounds: dict[str, tuple[int, int]] = {}
    for record in records:
        for name, (start, stop) in record.bounds.items():
            starts, stops = bounds.get(name, (0, 0))
            bounds[name] = starts + start, stops + stop
    return replace(records[0], bounds=bounds)


class CheckpointRounds:
    """Calls methods of `CheckpointKeeper`. A shard answers these even if it is behind with a rewind."""

    def __init__(self, cluster: Cluster, backup: ShardedBackup | None) -> None:
        self._cluster, self.backup = cluster, backup
        self.shards = range(cluster.count)

    def location(self, shard: int) -> BackupLocation | None:
        return None if self.backup is None else self.backup.of_shard(shard, self._cluster.count)

    def ask(self, calls: Mapping[int, Call]) -> dict[int, Any]:
        """Make quick calls. Every shard that gets one must answer."""
        calls = {shard: ("on_checkpoints", *call) for shard, call in calls.items()}
        return self._cluster.ask(calls, of_all=True, patient=True, in_any_timeline=True)

    def run(self, calls: Mapping[int, Call]) -> list[Any]:
        """Run slow calls as jobs, and return the results in order. An error is raised once all have ended."""
        return run_jobs(self.ask, "poll", calls)

    def run_with_backup(self, method: str, *arguments: Any) -> list[Any]:
        """Run a job on every shard. Its last argument is the location of the shard's backup, or None."""
        return self.run({shard: (method, *arguments, self.location(shard)) for shard in self.shards})

    def local_ids(self) -> list[list[str]]:
        """Return the ids of each shard's parts on its own disk."""
        return self.run(dict.fromkeys(self.shards, ("ids", None)))

    def whole_records(self) -> list[CheckpointRecord]:
        """Return the whole checkpoints. One with a damaged record is left out, unless it is the default."""
        by_shard, found = self.run_with_backup("records"), []
        ids = whole_ids(by_shard)
        for checkpoint_id in ids:
            records = [of_shard[checkpoint_id] for of_shard in by_shard]
            damage = next((each for each in records if isinstance(each, DamagedError)), None)
            if damage is None:
                found.append(join_records(records))
            elif checkpoint_id == default_id(ids):
                raise damage
        return found

    def remove(self, timeline: Timeline, ids: Collection[str]) -> None:
        """Remove checkpoints from the shards that are present. A failure is left for a later call to mend.

        Shard 0 goes first. Either it has decided a rewind and refuses, or it can no longer decide on one of
        these. So no shard loses the part that it needs to finish a rewind.
        """
        if ids:
            with suppress(StorageError):
                self.run({0: ("remove", timeline, ids)})
                self.run({shard: ("remove", timeline, ids) for shard in self._cluster.present() if shard})

    def remove_from_all(self, timeline: Timeline, ids: Collection[str]) -> None:
        """Do as `remove` does, but raise an error unless every shard has removed its parts."""
        if ids:
            self.run({0: ("remove", timeline, ids)})
            self.run({shard: ("remove", timeline, ids) for shard in self.shards if shard})

    def send(self, record: CheckpointRecord) -> None:
        """Send a whole checkpoint to the backup, and then remove those that it displaces there."""
        assert self.backup is not None
        self.backup.require_private()
        self.backup.require_fit(self._cluster.count)
        self.run_with_backup("send", record.id)
        if doomed := displaced_ids(self.run_with_backup("ids_at"), record.keep, record.spared):
            self.run({shard: ("remove_at", self.location(shard), doomed) for shard in self.shards})

    def fetch_files(self, record: CheckpointRecord) -> str:
        """Copy the user's files into a temporary folder, from shard 0 or else the backup, and return that."""
        path = path_until_exit()
        try:
            for spans in transfer.spans_by_call(record.files):
                transfer.write_spans(path, spans, self.ask({0: ("read_files", record.id, spans)})[0])
            if not transfer.finish_files(path, record.files):
                raise DamagedError(
                    f"the files of checkpoint {record.id} in {self._cluster.directory(0)} are altered; use "
                    "another checkpoint"
                )
        except StorageError:
            location = self.location(0)
            if location is None:
                raise
            return location.fetch_files(record.id)
        return path
