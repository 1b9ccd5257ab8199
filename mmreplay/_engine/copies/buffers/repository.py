"""The place of a backup, through fsspec."""

import hashlib
import os
import posixpath
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from errno import EACCES
from typing import Any

from mmreplay._files import staging
from mmreplay._format.manifest import DIGEST, Manifest, Piece
from mmreplay._kernel import core
from mmreplay._remote.files import open_for_writing
from mmreplay._remote.transfers import run_in_threads
from mmreplay._util.classes import Closing
from mmreplay.errors import DamagedError, NotFoundError, StorageError

OWNER = "owner"
_NEWEST = "newest"
_NUMBERS_TO_TRY = 64

_MANIFEST = re.compile(r"(\d{12})\.json", re.ASCII)
_UNFINISHED = re.compile(r"[0-9a-f]{32}\.partial")


class BackupRepository(Closing):
    """Safe between threads, of which `threads` can work at once."""

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        self._place = place = open_for_writing(url, storage_options)
        self.name, self.threads = place.name, place.threads
        self.local_path = os.path.realpath(place.root) if place.is_local else None
        # Here writing begins by emptying the file, which an overlapping backup may have finished and named.
        self._writes_in_place = place.is_local or place.is_server

    def close(self) -> None:
        self._place.close()

    def prepare(self) -> None:
        for folder in ("objects", "manifests"):
            if self.local_path:
                staging.make_directories(os.path.join(self.local_path, folder))
            else:
                self._place.make_folders(self._place.path(folder))

    def owner(self) -> str | None:
        """The uid of the buffer that last set out to back up here."""
        try:
            return self._read(OWNER).decode("latin-1").strip()
        except NotFoundError:
            return None

    def claim(self, buffer_uid: str) -> None:
        self._write(OWNER, f"{buffer_uid}\n".encode())

    # Objects

    def objects(self) -> set[Piece]:
        return {(name, size) for name, size in self._listing("objects").items() if DIGEST.fullmatch(name)}

    def put(self, digest: str, content: bytes) -> None:
        # One that is cut short does no harm: an object counts only with its size.
        (self._write_whole if self._writes_in_place else self._write)(f"objects/{digest}", content)

    def get(self, piece: Piece) -> bytes:
        for _ in range(2):
            try:
                content = self._read(f"objects/{piece[0]}")
            except NotFoundError:
                raise DamagedError(f"{self.name}/objects/{piece[0]} is missing from the backup") from None
            if (hashlib.sha256(content).hexdigest(), len(content)) == piece:
                return content
        raise DamagedError(
            f"{self.name}/objects/{piece[0]} does not match its digest. If you have the buffer, delete the "
            "object and back up again"
        )

    # Manifests

    def numbers(self) -> list[int]:
        """Of the manifests, oldest first."""
        return sorted(
            int(match[1]) for match in map(_MANIFEST.fullmatch, self._listing("manifests")) if match
        )

    def numbers_to_read(self) -> list[int]:
        """The same, or where nothing may be listed, as on a web server, at least the newest."""
        try:
            if (numbers := self.numbers()) or self.local_path:
                return numbers
        except StorageError as error:
            if error.errno != EACCES:
                raise
        try:
            tried = [int(self._read(_NEWEST))]
        except (NotFoundError, ValueError):
            tried = list(range(1, _NUMBERS_TO_TRY)) if self.owner() else []  # Release 1 left no such file.
        found = [number for number in tried if self._place.kind(self._place.path(_manifest_name(number)))]
        while found and self._seems_to_have(found[-1] + 1):
            found.append(found[-1] + 1)
        return found

    def _seems_to_have(self, number: int) -> bool:
        """Look for a manifest that nothing names. A bucket that may not be listed refuses what it lacks."""
        try:
            return self._place.kind(self._place.path(_manifest_name(number))) is not None
        except StorageError as error:
            if error.errno != EACCES:
                raise
        return False

    def name_newest(self, number: int) -> None:
        (self._write if self._place.is_object_store else self._write_whole)(_NEWEST, f"{number}\n".encode())

    def manifest(self, number: int) -> Manifest:
        return Manifest.decode(self._read(name := _manifest_name(number)), f"{self.name}/{name}")

    def publish(self, number: int, manifest: Manifest) -> None:
        self._sync("objects")
        write = self._write if self._place.is_object_store else self._write_whole
        write(_manifest_name(number), manifest.encode())
        self._sync("manifests")
        self.manifest(number)  # Older ones go next, so this one must be readable.

    def remove(self, numbers: Iterable[int], digests: Iterable[str]) -> None:
        """Those manifests, then those objects, and what interrupted writes have left."""
        self._remove(list(map(_manifest_name, numbers)))
        self._sync("manifests")
        self._remove([f"objects/{digest}" for digest in digests])
        for folder in ("objects", "manifests") if self._writes_in_place else ("manifests",):
            self._remove(
                [f"{folder}/{name}" for name in self._listing(folder) if _UNFINISHED.fullmatch(name)]
            )

    # Files

    def _listing(self, folder: str) -> dict[str, int]:
        # The local listing gives up if a file goes away under it.
        for _ in range(10 if self.local_path and os.path.isdir(self._place.path(folder)) else 1):
            with suppress(NotFoundError):
                entries = self._place.listing(self._place.path(folder))
                return {posixpath.basename(entry["name"]): entry["size"] for entry in entries}
        return {}

    def _read(self, name: str) -> bytes:
        return self._place.read(self._place.path(name))

    def _write(self, name: str, content: bytes) -> None:
        self._place.write(self._place.path(name), content)

    def _write_whole(self, name: str, content: bytes) -> None:
        # Another backup that ends meanwhile takes the unfinished file for a leftover.
        for _ in range(3):
            with suppress(FileNotFoundError):
                return self._write_aside_and_move(name, content)
        return self._write_aside_and_move(name, content)

    def _write_aside_and_move(self, name: str, content: bytes) -> None:
        unfinished = f"{posixpath.dirname(name) or 'manifests'}/{os.urandom(16).hex()}.partial"
        self._place.write_atomically(self._place.path(unfinished), self._place.path(name), content)

    def _sync(self, folder: str) -> None:
        if self.local_path:
            core.Directory(self.local_path).sync([folder])

    def _remove(self, names: list[str]) -> None:
        run_in_threads(self._place.remove, map(self._place.path, names), lambda *_: None, self.threads)


def _manifest_name(number: int) -> str:
    return f"manifests/{number:012}.json"
