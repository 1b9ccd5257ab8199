"""The place of a backup, through fsspec."""

import hashlib
import os
import posixpath
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from errno import EDQUOT, EIO, ENOENT, ENOSPC, ENOTDIR, EROFS
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

from mmreplay._base.urls import file_system_to_write, is_local, protocols, shown
from mmreplay._kernel import core
from mmreplay._storage import staging
from mmreplay._storage.backup.manifest import DIGEST, Manifest, Piece
from mmreplay.errors import DamagedError, Error, NotFoundError, StorageError

_T = TypeVar("_T")
_U = TypeVar("_U")

OWNER = "owner"

_NAPS_S = (0.1, 0.4, 1, 3, 8)
_THREADS = 8
# These have no directories, and an object appears whole or not at all.
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "az", "oss"}
_MANIFEST = re.compile(r"(\d{12})\.json", re.ASCII)
_UNFINISHED = re.compile(r"[0-9a-f]{32}\.partial")


class Remote:
    """Safe between threads. A failure that may pass is tried again, for about twelve seconds."""

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        self.name = shown(url)
        self._fs, self._root = file_system_to_write(url, storage_options)
        self.local_path = os.path.realpath(self._root) if is_local(self._fs) else None
        self._is_object_store = not _OBJECT_STORES.isdisjoint(protocols(self._fs))

    def prepare(self) -> None:
        for folder in ("objects", "manifests"):
            if self.local_path:
                staging.make_directories(os.path.join(self.local_path, folder))
            elif not self._is_object_store:
                self._trying(self._fs.makedirs, self._path(folder), True)

    def owner(self) -> str | None:
        """The uid of the buffer that last set out to back up here."""
        try:
            return self._read(OWNER).decode("latin-1").strip()
        except NotFoundError:
            return None

    def claim(self, buffer_uid: str) -> None:
        self._trying(self._write, OWNER, f"{buffer_uid}\n".encode())

    # Objects

    def objects(self) -> set[Piece]:
        return {(name, size) for name, size in self._listing("objects").items() if DIGEST.fullmatch(name)}

    def put(self, digest: str, content: bytes) -> None:
        # One that is cut short does no harm: an object counts only with its size.
        self._trying(self._write_whole if self.local_path else self._write, f"objects/{digest}", content)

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

    def manifest(self, number: int) -> Manifest:
        return Manifest.decode(self._read(name := _manifest_name(number)), f"{self.name}/{name}")

    def publish(self, number: int, manifest: Manifest) -> None:
        self._sync("objects")
        write = self._write if self._is_object_store else self._write_whole
        self._trying(write, _manifest_name(number), manifest.encode())
        self._sync("manifests")
        self.manifest(number)  # Older ones go next, so this one must be readable.

    def remove(self, numbers: Iterable[int], digests: Iterable[str]) -> None:
        """Those manifests, then those objects, and what interrupted writes have left."""
        self._remove(list(map(_manifest_name, numbers)))
        self._sync("manifests")
        self._remove([f"objects/{digest}" for digest in digests])
        for folder in ("objects", "manifests") if self.local_path else ("manifests",):
            self._remove(
                [f"{folder}/{name}" for name in self._listing(folder) if _UNFINISHED.fullmatch(name)]
            )

    # Files

    def _path(self, name: str) -> str:
        return posixpath.join(self._root, name)

    def _listing(self, folder: str) -> dict[str, int]:
        def list_anew() -> list[dict[str, Any]]:
            self._fs.invalidate_cache()
            # The local listing gives up if a file goes away under it.
            for _ in range(10 if self.local_path and os.path.isdir(self._path(folder)) else 1):
                with suppress(FileNotFoundError):
                    return list(self._fs.ls(self._path(folder), detail=True))
            return []

        return {posixpath.basename(entry["name"]): entry["size"] for entry in self._trying(list_anew)}

    def _read(self, name: str) -> bytes:
        return bytes(self._trying(self._fs.cat_file, self._path(name)))

    def _write(self, name: str, content: bytes) -> None:
        self._fs.pipe_file(self._path(name), content)

    def _write_whole(self, name: str, content: bytes) -> None:
        # Another backup that ends meanwhile takes the unfinished file for a leftover.
        for _ in range(3):
            with suppress(FileNotFoundError):
                return self._write_aside_and_move(name, content)
        return self._write_aside_and_move(name, content)

    def _write_aside_and_move(self, name: str, content: bytes) -> None:
        unfinished = f"{posixpath.dirname(name)}/{os.urandom(16).hex()}.partial"
        self._write(unfinished, content)
        if self.local_path:
            with open(self._path(unfinished), "rb") as file:
                os.fsync(file.fileno())
            # Not fsspec's move, which copies in place if renaming fails.
            os.rename(self._path(unfinished), self._path(name))
        else:
            self._fs.mv(self._path(unfinished), self._path(name))

    def _sync(self, folder: str) -> None:
        if self.local_path:
            core.Directory(self.local_path).sync([folder])

    def _remove(self, names: list[str]) -> None:
        def remove(name: str) -> None:
            with suppress(NotFoundError):
                self._trying(self._fs.rm_file, self._path(name))

        in_threads(remove, names, lambda *_: None)

    def _trying(self, call: Callable[..., _T], *arguments: Any) -> _T:
        naps_s = iter(_NAPS_S[:1] if self.local_path else _NAPS_S)
        while True:
            try:
                return call(*arguments)
            except Error:
                raise
            except Exception as error:
                if _is_lasting(error) or (nap_s := next(naps_s, None)) is None:
                    message = f"{self.name}: {type(error).__name__}: {error}"
                    if isinstance(error, FileNotFoundError):
                        raise NotFoundError(ENOENT, message) from error
                    raise StorageError(getattr(error, "errno", None) or EIO, message) from error
            time.sleep(nap_s)


def _manifest_name(number: int) -> str:
    return f"manifests/{number:012}.json"


def _is_lasting(error: Exception) -> bool:
    return (
        isinstance(error, (FileNotFoundError, PermissionError, TypeError, NotImplementedError))
        or getattr(error, "errno", None) in (ENOSPC, EDQUOT, EROFS, ENOTDIR)
        or "Credentials" in type(error).__name__
    )


def in_threads(work: Callable[[_T], _U], items: Iterable[_T], finished: Callable[[_T, _U], None]) -> None:
    """`finished(item, work(item))` for each, in any order. Only `finished` runs in the caller's thread.

    An executor would not do: it takes a lock that a signal handler may have interrupted, and refuses at exit.
    """
    waiting = deque(items)
    count = len(waiting)
    results: SimpleQueue[tuple[_T, Any, BaseException | None]] = SimpleQueue()

    def run() -> None:
        with suppress(IndexError):
            while True:
                item = waiting.popleft()
                try:
                    results.put((item, work(item), None))
                except BaseException as error:
                    waiting.clear()
                    results.put((item, None, error))

    threads = []
    try:
        try:
            for _ in range(min(count, _THREADS)):
                (thread := Thread(target=run, name="mmreplay-backup", daemon=True)).start()
                threads.append(thread)
        except RuntimeError:
            run()  # The interpreter is shutting down.
        for _ in range(count):
            item, result, error = results.get()
            if error is not None:
                raise error
            finished(item, result)
    finally:
        waiting.clear()
        for thread in threads:
            thread.join()
