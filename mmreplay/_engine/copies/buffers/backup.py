"""Making a backup: send the pieces that are missing, then the manifest, then remove what is no longer needed.

A *piece* is a run of a file's bytes, and is named by its SHA-256 *digest*. The *manifest* lists the pieces of
each file.

Within limits, a piece's size is a sixteenth to a thirty-second of its offset in its array. So the pieces are
few, and the last one, which is sent again when it has grown, is a small share of the whole. The digests of
chunks that will not change are remembered in the buffer, so that the next backup need not read those chunks.

Backups of one buffer may overlap. They send their pieces side by side, and take turns to finish.

A backup may be a checkpoint. Plain backups and checkpoints share their pieces, but never displace each other.
A backup may also be a publication (`editing/publishing.py`), whose repository holds nothing else.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

from mmreplay._engine.copies.buffers.capture import CapturedBuffer, CapturedFile, capture
from mmreplay._engine.copies.buffers.chunk_files import wrong_size
from mmreplay._engine.copies.buffers.repository import OWNER, BackupRepository
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.live import locks
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._files import staging
from mmreplay._format.checkpoint import id_among
from mmreplay._format.documents import MALFORMED, seal, unseal
from mmreplay._format.manifest import LARGEST_PIECE_BYTES, PUBLISHED, Manifest, Piece, is_published
from mmreplay._format.names import RUNTIME, ZARR_JSON
from mmreplay._kernel import core
from mmreplay._remote.transfers import run_in_threads
from mmreplay._util.arguments import Progress, progress_counter
from mmreplay._util.classes import PicklesByPublicName
from mmreplay.errors import ArgumentError, DamagedError, NotFoundError, StorageError

_SMALLEST_PIECE_BYTES = 8 << 10
_DIGESTS = f"{RUNTIME}/digests"


@dataclass(frozen=True)
class Backup(metaclass=PicklesByPublicName):
    """What `Buffer.backup` and `Buffer.publish` report about the backup that they have made.

    Attributes:
        number: What `restore` takes to choose this backup, for as long as it is kept.
        total_bytes: The size of the backup.
        sent_bytes: How many bytes had to be sent, because earlier backups did not have them.
    """

    number: int
    total_bytes: int
    sent_bytes: int


class _PieceLocation(NamedTuple):
    """Where a piece lies among the files of a capture."""

    file_name: str
    offset: int
    size_bytes: int


def make_backup(
    store: BufferStore, repository: BackupRepository, rng_state: str, keep: int, progress: Progress
) -> Backup:
    """Back the buffer up, and remove all but the newest `keep` backups. `rng_state` goes into the catalog."""
    root = store.root
    store.check(writing=False)
    require_own_place(root, repository)
    newest_before = claim(repository, root.catalog().uid)
    with capture(store, rng_state, place_for_capture(root), lambda *_: None) as captured:
        return send_capture(root, captured, repository, keep, newest_before, progress)


def place_for_capture(root: BufferDirectory) -> str:
    """Return the directory in which a handle in mode "r" stages a capture that is only to be sent."""
    parent = os.path.dirname(root.location())
    return parent if os.access(parent, os.W_OK) else tempfile.gettempdir()


def require_own_place(root: BufferDirectory, repository: BackupRepository) -> None:
    """Refuse a local repository that lies inside the buffer, or is another Zarr store."""
    local = repository.local_path
    if local and staging.is_within(local, root.location()):
        staging.require_apart(root.location(), local)
    if local and os.path.lexists(os.path.join(local, ZARR_JSON)):
        raise ArgumentError(
            f"{repository.name} is a Zarr store or a snapshot; give backups a place of their own"
        )


def send_capture(
    root: BufferDirectory,
    captured: CapturedBuffer,
    repository: BackupRepository,
    keep: int,
    newest_before: int,
    progress: Progress,
    spared: str | None = None,
) -> Backup:
    """Make a capture the next backup, and keep the newest `keep` and the checkpoint `spared`.

    `newest_before` is what `claim` has returned.
    """
    sender = _CaptureSender(root, captured, repository)
    sender.send_missing(progress)
    results: list[Backup] = []
    # Finishing takes a lock, so it runs in another thread. Otherwise a signal handler that makes a backup
    # could wait forever for the lock that its own, interrupted thread holds.
    run_in_threads(
        partial(sender.finish, keep, spared), [newest_before], lambda _, result: results.append(result)
    )
    return results[0]


def claim(repository: BackupRepository, buffer_uid: str) -> int:
    """Make the repository this buffer's, and return the number of its newest backup, or 0.

    Refuse one that holds another buffer's backups, since removing old backups would destroy those. For a
    publication, `PUBLISHED` follows the uid.
    """
    numbers = repository.numbers()
    owner = repository.owner()
    last_uid = next((manifest.buffer_uid for manifest in _newest(repository, numbers, 1).values()), owner)
    if last_uid is not None:
        require_same_audience(repository, last_uid, buffer_uid)
    # Another buffer's backups are refused, and so are objects with no owner. An owner that has no manifest
    # never finished its first backup, so what it has left may be taken over.
    if last_uid != buffer_uid and (numbers or (owner is None and repository.objects())):
        raise ArgumentError(
            f"{repository.name} holds the backups of another buffer, or its publication, which this one "
            "would displace; restore from it, or use another URL"
        )
    if not numbers:
        repository.require_no_other_files()
    repository.make_folders()
    if owner != buffer_uid:
        repository.set_owner(buffer_uid)
    return max(numbers, default=0)


def require_same_audience(repository: BackupRepository, present: str, new: str) -> None:
    """Refuse to put a publication where backups are or were begun, and the other way round."""
    if is_published(new) and not is_published(present):
        raise ArgumentError(
            f"{repository.name} holds backups or checkpoints, which may have discarded steps and would be "
            "published along; publish to a URL of its own"
        )
    if is_published(present) and not is_published(new):
        raise ArgumentError(
            f"{repository.name} holds a publication, and a backup or checkpoint there would show strangers "
            "what that leaves out; use another URL, or call publish"
        )


def remove_backups(
    root: BufferDirectory, repository: BackupRepository, is_doomed: Callable[[Manifest], bool]
) -> None:
    """Remove the backups for which `is_doomed` is true, and the pieces that only they need."""
    with _take_turn(root, repository):
        numbers = repository.numbers()
        manifests = _newest(repository, numbers, len(numbers))
        doomed = {number: manifest for number, manifest in manifests.items() if is_doomed(manifest)}
        needed = {
            digest for number in manifests.keys() - doomed.keys() for digest, _ in manifests[number].pieces
        }
        repository.remove(doomed, {digest for each in doomed.values() for digest, _ in each.pieces} - needed)


def _take_turn(root: BufferDirectory, repository: BackupRepository) -> AbstractContextManager[None]:
    """Keep other backups from finishing. A local repository has its own lock; others use the buffer's."""
    if repository.local_path:
        return locks.backing_up(core.Directory(repository.local_path), OWNER)
    return locks.backing_up(root.directory, locks.LOCK_FILE if root.writable else None)


def _newest(repository: BackupRepository, numbers: list[int], count: int) -> dict[int, Manifest]:
    """Return the newest `count` of those manifests that can be read, by number."""
    manifests: dict[int, Manifest] = {}
    for number in reversed(numbers):
        if len(manifests) < count:
            with suppress(DamagedError, NotFoundError):
                manifests[number] = repository.manifest(number)
    return manifests


def _kept_after(
    manifests: dict[int, Manifest], new: Manifest, keep: int, spared: str | None
) -> dict[int, Manifest]:
    """Return the newest `keep` manifests of the new one's kind, and all those of other kinds."""

    def kind(manifest: Manifest) -> tuple[bool, bool]:
        return manifest.checkpoint_id is None, manifest.has_steps

    alike = [
        (each.checkpoint_id or "", number) for number, each in manifests.items() if kind(each) == kind(new)
    ]
    displaced = {number for checkpoint_id, number in sorted(alike)[:-keep] if checkpoint_id != spared}
    return {number: manifest for number, manifest in manifests.items() if number not in displaced}


def _cut_into_pieces(file: CapturedFile) -> Iterator[_PieceLocation]:
    """Yield the pieces of a file. Their sizes are powers of two that grow with the offset in the array."""
    offset = 0
    while offset < file.used_bytes:
        share = min(max((file.earlier_bytes + offset) // 16, _SMALLEST_PIECE_BYTES), LARGEST_PIECE_BYTES)
        size_bytes = min(1 << (share.bit_length() - 1), file.used_bytes - offset)
        yield _PieceLocation(file.name, offset, size_bytes)
        offset += size_bytes


class _CaptureSender:
    """The sending of one capture to a repository."""

    def __init__(self, root: BufferDirectory, captured: CapturedBuffer, repository: BackupRepository) -> None:
        self._root = root
        self._captured = captured
        self._repository = repository
        suffix = PUBLISHED if captured.is_publication else ""
        self._owner, self._digests_file = captured.catalog.uid + suffix, _DIGESTS + suffix
        self._locations = {file.name: list(_cut_into_pieces(file)) for file in captured.files}
        self._total_bytes = sum(file.used_bytes for file in captured.files)
        self._sent: set[Piece] = set()
        self._digests: dict[_PieceLocation, str] = {}
        # A file that is hard-linked to the buffer's will not change. Its *stamp* is its name, inode, size and
        # time, and its digests stay valid for as long as the stamp is the same.
        self._stamps: dict[str, str] = {}
        remembered = self._load_digests()
        for name, locations in self._locations.items():
            status = os.stat(os.path.join(captured.path, name))
            if status.st_nlink > 1:
                self._stamps[name] = f"{name} {status.st_ino} {status.st_size} {status.st_mtime_ns}"
                digests = remembered.get(self._stamps[name], [])
                if len(digests) == len(locations):
                    self._digests.update(zip(locations, digests, strict=True))

    def _load_digests(self) -> dict[str, list[str]]:
        """Return the digests that the last backup has remembered, by the stamp of their file."""
        try:
            return dict(unseal(json.loads(self._root.read(self._digests_file)), ("files",))["files"])
        except (StorageError, *MALFORMED):
            return {}

    def _save_digests(self) -> None:
        files = {stamp: [digest for digest, _ in self._pieces(name)] for name, stamp in self._stamps.items()}
        with suppress(StorageError):
            self._root.directory.write([self._digests_file], [json.dumps(seal({"files": files})).encode()])

    def _pieces(self, file_name: str) -> list[Piece]:
        """Return the pieces of a file, once all have been sent."""
        return [(self._digests[location], location.size_bytes) for location in self._locations[file_name]]

    def send_missing(self, progress: Progress) -> set[Piece]:
        """Send the pieces that the repository lacks, and return those that it had before."""
        present = self._repository.objects()
        senders: dict[Piece, _PieceLocation] = {}  # Of equal pieces, only the first to get in here is sent.

        def send(location: _PieceLocation) -> None:
            with open(os.path.join(self._captured.path, location.file_name), "rb") as file:
                content = os.pread(file.fileno(), location.size_bytes, location.offset)
            if len(content) != location.size_bytes:
                raise wrong_size(location.file_name)
            digest = self._digests[location] = hashlib.sha256(content).hexdigest()
            piece = (digest, location.size_bytes)
            if piece not in present and senders.setdefault(piece, location) is location:
                self._repository.put(digest, content)

        locations = chain.from_iterable(self._locations.values())
        missing = [each for each in locations if (self._digests.get(each), each.size_bytes) not in present]
        advance = progress_counter(progress, self._total_bytes)
        advance(self._total_bytes - sum(location.size_bytes for location in missing))
        run_in_threads(send, missing, lambda each, _: advance(each.size_bytes), self._repository.threads)
        self._sent.update(senders)
        return present

    def finish(self, keep: int, spared: str | None, newest_before: int) -> Backup:
        """Publish the manifest, and remove old backups.

        `newest_before` is the number of the backup that was the newest when this one began.
        """
        repository = self._repository
        with _take_turn(self._root, repository):
            numbers = repository.numbers()
            earlier = _newest(repository, numbers, len(numbers))
            is_plain = id_among(self._locations) is None
            for number, other in earlier.items():
                require_same_audience(repository, other.buffer_uid, self._owner)
                is_later = number > newest_before and other.taken_ns > self._captured.taken_ns
                if is_later and is_plain and other.checkpoint_id is None:
                    # A backup of a later moment has finished first, so it stands in for this one.
                    if self._captured.is_publication:  # This one may have sent what was discarded since.
                        repository.remove([], {digest for digest, _ in repository.objects() - other.pieces})
                    return self._result(number, manifest_bytes=0)
            # Another backup may have removed some of the pieces meanwhile, since no manifest named them yet.
            present = self.send_missing(lambda *_: None)
            files = {file.name: (file.size_bytes, self._pieces(file.name)) for file in self._captured.files}
            manifest = Manifest(self._owner, self._captured.taken_ns, files)
            number = repository.publish(manifest)
            kept = _kept_after(earlier | {number: manifest}, manifest, keep, spared)
            # Where backups cannot take turns, others may have appeared by now. They are kept.
            later = [other for other in repository.numbers() if other not in (*numbers, number)]
            kept |= _newest(repository, later, len(later))
            needed = {digest for backup in kept.values() for digest, _ in backup.pieces}
            repository.remove({*numbers, number} - kept.keys(), {digest for digest, _ in present} - needed)
            if self._root.writable:
                self._save_digests()
        return self._result(number, len(manifest.encode()))

    def _result(self, number: int, manifest_bytes: int) -> Backup:
        return Backup(number, self._total_bytes, sum(size for _, size in self._sent) + manifest_bytes)
