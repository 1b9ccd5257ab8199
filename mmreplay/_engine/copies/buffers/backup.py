"""Making a backup: send what is missing, then the manifest, then remove what is no longer needed."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from errno import EIO

from mmreplay._engine.copies.buffers.capture import CapturedBuffer, CapturedFile, capture
from mmreplay._engine.copies.buffers.repository import OWNER, BackupRepository
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.live import locks
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._files import staging
from mmreplay._format.documents import seal, unseal
from mmreplay._format.manifest import LARGEST_PIECE_BYTES, Manifest, Piece
from mmreplay._format.names import RUNTIME, ZARR_JSON
from mmreplay._kernel import core
from mmreplay._remote.transfers import run_in_threads
from mmreplay._util.arguments import Progress
from mmreplay._util.classes import PicklesByPublicName
from mmreplay.errors import ArgumentError, DamagedError, NotFoundError, StorageError

_SMALLEST_PIECE_BYTES = 8 << 10
_DIGESTS = f"{RUNTIME}/digests"

_Span = tuple[str, int, int]
"""A file's name, and the offset and size of one of its pieces."""


@dataclass(frozen=True)
class Backup(metaclass=PicklesByPublicName):
    """Made by `Buffer.backup`.

    Attributes:
        number: What `restore` takes to choose this backup, for as long as it is kept.
        total_bytes: Its size.
        sent_bytes: How much of that was not there yet.
    """

    number: int
    total_bytes: int
    sent_bytes: int


def send(
    store: BufferStore, remote: BackupRepository, rng_state: str, keep: int, progress: Progress
) -> Backup:
    root = store.root
    store.check(writing=False)
    path = root.location()
    if remote.local_path and staging.is_within(remote.local_path, path):
        staging.require_apart(path, remote.local_path)
    if remote.local_path and os.path.lexists(os.path.join(remote.local_path, ZARR_JSON)):
        raise ArgumentError(f"{remote.name} is a Zarr store or a snapshot; give backups a place of their own")
    newest_before = _claim(remote, root.catalog().uid)
    parent = os.path.dirname(path)
    beside = parent if os.access(parent, os.W_OK) else tempfile.gettempdir()
    with capture(store, rng_state, beside, lambda *_: None) as captured:
        upload = _Upload(root, captured, remote)
        upload.send_missing(progress)
        results: list[Backup] = []
        # In a thread, so that a signal handler which backs up never waits for a lock that it interrupted.
        run_in_threads(
            lambda keep: upload.finish(keep, newest_before), [keep], lambda _, result: results.append(result)
        )
        return results[0]


def _claim(remote: BackupRepository, buffer_uid: str) -> int:
    """Refuse a place whose content pruning would destroy. Returns the number of its newest backup, or 0."""
    numbers, owner = remote.numbers(), remote.owner()
    uid = next((manifest.buffer_uid for manifest in _newest(remote, numbers, 1).values()), owner)
    # What a first backup that never ended has left may be taken over.
    if uid != buffer_uid and (numbers or (owner is None and remote.objects())):
        raise ArgumentError(
            f"{remote.name} holds the backups of another buffer, which this one would displace; restore "
            "from it, or use another URL"
        )
    remote.prepare()
    if owner != buffer_uid:
        remote.claim(buffer_uid)
    return max(numbers, default=0)


def _newest(remote: BackupRepository, numbers: list[int], count: int) -> dict[int, Manifest]:
    """Of the manifests that can be read."""
    found: dict[int, Manifest] = {}
    for number in reversed(numbers):
        if len(found) < count:
            with suppress(DamagedError, NotFoundError):
                found[number] = remote.manifest(number)
    return found


def _spans(file: CapturedFile) -> Iterator[_Span]:
    """Pieces grow with their array. So they are few, and a last one that is sent again is a small part."""
    offset = 0
    while offset < file.used_bytes:
        share = min(max((file.earlier_bytes + offset) // 16, _SMALLEST_PIECE_BYTES), LARGEST_PIECE_BYTES)
        size_bytes = min(1 << (share.bit_length() - 1), file.used_bytes - offset)
        yield file.name, offset, size_bytes
        offset += size_bytes


class _Upload:
    def __init__(self, root: BufferDirectory, captured: CapturedBuffer, remote: BackupRepository) -> None:
        self.root, self.captured, self.remote = root, captured, remote
        self.taken_ns = captured.taken_ns
        self.spans = {file.name: list(_spans(file)) for file in captured.files}
        self.total_bytes = sum(file.used_bytes for file in captured.files)
        self.sent: dict[Piece, _Span] = {}
        # A file that is shared with the buffer is final, so its digests hold for as long as it is the same.
        statuses = {name: os.stat(os.path.join(captured.path, name)) for name in self.spans}
        self.stamps = {
            name: f"{name} {status.st_ino} {status.st_size} {status.st_mtime_ns}"
            for name, status in statuses.items()
            if status.st_nlink > 1
        }
        known = self._remembered()
        self.digests: dict[_Span, str] = {}
        for name, stamp in self.stamps.items():
            if len(digests := known.get(stamp, [])) == len(self.spans[name]):
                self.digests.update(zip(self.spans[name], digests, strict=True))

    def _remembered(self) -> dict[str, list[str]]:
        try:
            return dict(unseal(json.loads(self.root.read(_DIGESTS)), ("files",))["files"])
        except (StorageError, ValueError, TypeError, LookupError, RecursionError):
            return {}

    def _remember(self) -> None:
        files = {
            stamp: [self.digests[span] for span in self.spans[name]] for name, stamp in self.stamps.items()
        }
        with suppress(StorageError):
            self.root.directory.write([_DIGESTS], [json.dumps(seal({"files": files})).encode()])

    def send_missing(self, progress: Progress) -> set[Piece]:
        """Returns the objects that were there before."""
        present = self.remote.objects()
        claims: dict[Piece, _Span] = {}

        def send(span: _Span) -> None:
            name, offset, size_bytes = span
            with open(os.path.join(self.captured.path, name), "rb") as file:
                content = os.pread(file.fileno(), size_bytes, offset)
            if len(content) != size_bytes:
                raise DamagedError(f"{name} has the wrong size; `mmreplay verify` lists all damage")
            self.digests[span] = digest = hashlib.sha256(content).hexdigest()
            if (piece := (digest, size_bytes)) not in present and claims.setdefault(piece, span) is span:
                self.remote.put(digest, content)

        spans = [span for spans in self.spans.values() for span in spans]
        missing = [span for span in spans if (self.digests.get(span), span[2]) not in present]
        done = self.total_bytes - sum(span[2] for span in missing)

        def advance(span: _Span, _: None) -> None:
            nonlocal done
            progress(done := done + span[2], self.total_bytes)

        progress(done, self.total_bytes)
        run_in_threads(send, missing, advance, self.remote.threads)
        self.sent |= claims
        return present

    def finish(self, keep: int, newest_before: int) -> Backup:
        remote = self.remote
        with self._turn():
            numbers = remote.numbers()
            earlier = _newest(remote, numbers, max(keep - 1, 1))
            for number, other in earlier.items():
                if number > newest_before and other.taken_ns > self.taken_ns:
                    return self._result(number, 0)  # It was overtaken, by one that holds more.
            # Another backup may have removed some meanwhile, as no manifest named them yet.
            present = self.send_missing(lambda *_: None)
            files = {
                file.name: (
                    file.size_bytes,
                    [(self.digests[span], span[2]) for span in self.spans[file.name]],
                )
                for file in self.captured.files
            }
            manifest = Manifest(self.captured.catalog.uid, self.taken_ns, files)
            remote.publish(number := max(remote.numbers(), default=0) + 1, manifest)
            if not manifest.pieces <= remote.objects():
                remote.remove([number], [])
                raise StorageError(
                    EIO, f"{remote.name} lacks some of what was sent; is another backup running?"
                )
            remote.name_newest(number)
            kept = earlier if keep > 1 else {}
            others = _newest(remote, [n for n in remote.numbers() if n not in (*numbers, number)], keep)
            needed = {digest for each in (manifest, *(kept | others).values()) for digest, _ in each.pieces}
            remote.remove(set(numbers) - kept.keys(), {digest for digest, _ in present} - needed)
            if self.root.writable:
                self._remember()
        return self._result(number, len(manifest.encode()))

    def _turn(self) -> AbstractContextManager[None]:
        """A directory has a lock of its own. For other places, the buffer's has to do."""
        if self.remote.local_path:
            return locks.backing_up(core.Directory(self.remote.local_path), OWNER)
        return locks.backing_up(self.root.directory, locks.LOCK_FILE if self.root.writable else None)

    def _result(self, number: int, manifest_bytes: int) -> Backup:
        return Backup(number, self.total_bytes, sum(size for _, size in self.sent) + manifest_bytes)
