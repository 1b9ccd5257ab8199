"""The directory or URL that holds one buffer's backups.

It has a numbered manifest for each backup, and an object for each piece that any manifest names. A backup
exists once its manifest does. `docs/format.md` lists the files.
"""

import hashlib
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from errno import EACCES, EIO, ENOENT
from typing import Any

from mmreplay._files import staging
from mmreplay._format.manifest import DIGEST, PUBLISHED, Manifest, Piece
from mmreplay._kernel import core
from mmreplay._remote.files import open_for_writing
from mmreplay._remote.transfers import run_in_threads
from mmreplay._util.classes import Closing
from mmreplay.errors import ArgumentError, DamagedError, NotFoundError, StorageError

OWNER = "owner"  # The file with the uid of the buffer that backs up here.
_NEWEST = "newest"  # The file with the number of the newest backup.
_NUMBERS_TO_TRY = 64  # If there is neither a listing nor that file, the numbers below this are tried.

_OWNER_CONTENT = rf"[0-9a-f]*({re.escape(PUBLISHED)})?\s*".encode()
_MANIFEST = re.compile(r"(\d{12})\.json", re.ASCII)
_UNFINISHED = re.compile(r"[0-9a-f]{32}\.partial")  # The names that `_write_aside_and_move` writes to.


class BackupRepository(Closing):
    """Reads and writes the files of a buffer's backups. It is safe between threads.

    Attributes:
        name: The URL, as messages show it.
        threads: How many transfers can run at once.
        local_path: The real path if it is a local directory, and otherwise None.
    """

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        self._files = files = open_for_writing(url, storage_options)
        self.name = files.name
        self.threads = files.threads
        self.local_path = os.path.realpath(files.root) if files.is_local else None
        # On a local disk or a file server, a plain write begins by emptying the file. That would damage an
        # object which an overlapping backup has finished, and has named in its manifest.
        self._writes_in_place = files.is_local or files.is_server

    def close(self) -> None:
        self._files.close()

    def make_folders(self) -> None:
        for folder in ("objects", "manifests"):
            if self.local_path:
                staging.make_directories(os.path.join(self.local_path, folder))
            else:
                self._files.make_folders(self._files.path(folder))

    def owner(self) -> str | None:
        """Return the uid of the buffer that last set out to back up here, if any has."""
        try:
            return self._read(OWNER).decode("latin-1").strip()
        except NotFoundError:
            return None

    def inner_owners(self) -> dict[str, str]:
        """Return the owner of each folder here that is a repository of its own, by the folder's name."""
        owners = {}
        with suppress(NotFoundError):
            for entry in self._files.listing(self._files.root):
                folder = posixpath.basename(entry["name"].rstrip("/"))
                if entry["type"] != "file":
                    with suppress(NotFoundError), _ignore_access_denied():
                        owners[folder] = self._read(f"{folder}/{OWNER}").decode("latin-1").strip()
        return owners

    def require_no_other_files(self) -> None:
        """Refuse a place that has a file of the user's under a name which a backup would overwrite."""
        for name, content in ((OWNER, _OWNER_CONTENT), (_NEWEST, rb"\d*\s*")):
            with suppress(NotFoundError):
                if not re.fullmatch(content, self._read(name)):
                    raise ArgumentError(
                        f"{self.name} has a file {name!r}, which a backup would overwrite; use a new folder"
                    )

    def set_owner(self, buffer_uid: str) -> None:
        self._write(OWNER, f"{buffer_uid}\n".encode())

    # Objects

    def objects(self) -> set[Piece]:
        """Return the digest and size of each object that is here."""
        return {(name, size) for name, size in self._list("objects").items() if DIGEST.fullmatch(name)}

    def put(self, digest: str, content: bytes) -> None:
        """Store an object. One that is cut short does no harm, since a wrong size counts as missing."""
        write = self._write_atomically if self._writes_in_place else self._write
        write(f"objects/{digest}", content)

    def get(self, piece: Piece) -> bytes:
        """Return the content of an object.

        Raise `DamagedError` if it is missing, or is wrong twice in a row.
        """
        name = f"objects/{piece[0]}"
        for _ in range(2):
            try:
                content = self._read(name)
            except NotFoundError:
                raise DamagedError(f"{self.name}/{name} is missing from the backup") from None
            if (hashlib.sha256(content).hexdigest(), len(content)) == piece:
                return content
        raise DamagedError(
            f"{self.name}/{name} does not match its digest. If you have the buffer, delete the object and "
            "back up again"
        )

    # Manifests

    def numbers(self) -> list[int]:
        """Return the numbers of the backups, oldest first."""
        return sorted(int(match[1]) for match in map(_MANIFEST.fullmatch, self._list("manifests")) if match)

    def numbers_to_read(self) -> list[int]:
        """Return `numbers()`. Where nothing can be listed, as on a web server, return at least the newest."""
        with _ignore_access_denied():
            numbers = self.numbers()
            if numbers or self.local_path:
                return numbers
        try:
            guesses = [int(self._read(_NEWEST))]
        except (NotFoundError, ValueError):
            guesses = list(range(1, _NUMBERS_TO_TRY)) if self.owner() else []  # Release 1 had no `newest`.
        numbers = [number for number in guesses if self._has_manifest(number)]
        # The file `newest` may be behind. A bucket that cannot be listed denies access to missing files.
        with _ignore_access_denied():
            while numbers and self._has_manifest(numbers[-1] + 1):
                numbers.append(numbers[-1] + 1)
        return numbers

    def _has_manifest(self, number: int) -> bool:
        return self._files.kind(self._files.path(_manifest_name(number))) is not None

    def manifest(self, number: int) -> Manifest:
        name = _manifest_name(number)
        return Manifest.decode(self._read(name), f"{self.name}/{name}")

    def find_manifest(self, number: int | None) -> tuple[int, Manifest]:
        """Return the number and the manifest of that backup, or with None of the newest.

        Raise `NotFoundError` if there is no such backup. An older backup never stands in for a damaged one.
        """
        if number is not None:
            with suppress(NotFoundError):
                manifest = self.manifest(number)
                if manifest.has_steps:
                    return number, manifest
        numbers = self.numbers_to_read()
        if numbers and number is not None:
            raise NotFoundError(ENOENT, f"{self.name} has no backup {number}; it keeps {numbers[-20:]}")
        for newest in reversed(numbers):
            manifest = self.manifest(newest)
            if manifest.has_steps:  # The checkpoint of a read-only handle is no backup of the buffer.
                return newest, manifest
        raise NotFoundError(ENOENT, f"there is no backup or snapshot at {self.name}")

    def publish(self, manifest: Manifest) -> int:
        """Make the objects durable, and then store the manifest under the next number. Return that number.

        If one of its pieces is missing, remove the manifest again and raise `StorageError`.
        """
        number = max(self.numbers(), default=0) + 1
        self._sync("objects")
        self._write_atomically(_manifest_name(number), manifest.encode())
        self._sync("manifests")
        self.manifest(number)  # Older backups are removed next, so this one must be readable.
        if not manifest.pieces <= self.objects():
            self.remove([number], [])
            raise StorageError(EIO, f"{self.name} lacks some of what was sent; is another backup running?")
        self._write_atomically(_NEWEST, f"{number}\n".encode())  # It is for readers that cannot list files.
        return number

    def remove(self, numbers: Iterable[int], digests: Iterable[str]) -> None:
        """Remove those manifests, then those objects, and then whatever interrupted writes have left."""
        self._remove(map(_manifest_name, numbers))
        self._sync("manifests")
        self._remove(f"objects/{digest}" for digest in digests)
        for folder in ("objects", "manifests") if self._writes_in_place else ("manifests",):
            self._remove(f"{folder}/{name}" for name in self._list(folder) if _UNFINISHED.fullmatch(name))

    # Files

    def _list(self, folder: str) -> dict[str, int]:
        """Return the size of each file in a folder, by its name."""
        path = self._files.path(folder)
        # A local listing fails if a file goes away under it, so it is tried again.
        tries = 10 if self.local_path and os.path.isdir(path) else 1
        for _ in range(tries):
            with suppress(NotFoundError):
                return {posixpath.basename(file["name"]): file["size"] for file in self._files.listing(path)}
        return {}

    def _read(self, name: str) -> bytes:
        return self._files.read(self._files.path(name))

    def _write(self, name: str, content: bytes) -> None:
        self._files.write(self._files.path(name), content)

    def _write_atomically(self, name: str, content: bytes) -> None:
        """Write a file so that it appears whole. An object store does that by itself."""
        if self._files.is_object_store:
            return self._write(name, content)
        # Another backup that ends meanwhile takes the unfinished file for a leftover, and removes it.
        for _ in range(3):
            with suppress(FileNotFoundError):
                return self._write_aside_and_move(name, content)
        return self._write_aside_and_move(name, content)

    def _write_aside_and_move(self, name: str, content: bytes) -> None:
        unfinished = f"{posixpath.dirname(name) or 'manifests'}/{os.urandom(16).hex()}.partial"
        self._files.write_atomically(self._files.path(unfinished), self._files.path(name), content)

    def _sync(self, folder: str) -> None:
        if self.local_path:
            core.Directory(self.local_path).sync([folder])

    def _remove(self, names: Iterable[str]) -> None:
        run_in_threads(self._files.remove, map(self._files.path, names), lambda *_: None, self.threads)


def _manifest_name(number: int) -> str:
    return f"manifests/{number:012}.json"


@contextmanager
def _ignore_access_denied() -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        if error.errno != EACCES:
            raise
