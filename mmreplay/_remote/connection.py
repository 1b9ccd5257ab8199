"""Connections, which make single requests to an fsspec file system. `RemoteFiles` adds the retries.

A connection raises `FileNotFoundError` only if the file or folder really is not there.
"""

import os
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from mmreplay._util.system import sync_file

FileInfo = dict[str, Any]
"""fsspec's details of a file or folder: its "name", "type" and "size", and whatever else is known."""


class Connection:
    """Wraps one instance of an fsspec file system, and never answers from its cache of listings."""

    def __init__(self, fs: Any) -> None:
        self.fs = fs

    def call_read_only(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """Call one of the file system's methods that only read, and so may be abandoned halfway."""
        return getattr(self.fs, method)(*arguments, **keywords)

    def info(self, path: str) -> FileInfo:
        self.fs.invalidate_cache()
        return dict(self.call_read_only("info", path))

    def listing(self, path: str) -> list[FileInfo]:
        self.fs.invalidate_cache()
        return list(self.call_read_only("ls", path, detail=True))

    def find(self, path: str) -> dict[str, FileInfo]:
        """Return every file under a folder, at any depth, by its path."""
        self.fs.invalidate_cache()
        return dict(self.call_read_only("find", path, detail=True))

    def open(self, path: str) -> IO[bytes]:
        opened: IO[bytes] = self.fs.open(path, "rb")
        return opened

    def read(self, path: str, start: int | None, end: int | None) -> bytes:
        try:
            bounds = {} if start is None and end is None else {"start": start, "end": end}
            return bytes(self.call_read_only("cat_file", path, **bounds))
        except KeyError as error:  # An archive reports a missing member in this way.
            raise FileNotFoundError(path) from error

    def write(self, path: str, content: bytes) -> None:
        self.fs.pipe_file(path, content)

    def make_folders(self, path: str) -> None:
        self.fs.makedirs(path, exist_ok=True)

    def move(self, source: str, target: str) -> None:
        self.fs.mv(source, target)

    def remove(self, path: str) -> None:
        self.fs.rm_file(path)

    def remove_tree(self, path: str) -> None:
        self.fs.invalidate_cache()
        self.fs.rm(path, recursive=True)


class LocalConnection(Connection):
    """A connection to this machine's file system."""

    def move(self, source: str, target: str) -> None:
        """Sync the file and rename it. fsspec's `mv` would copy in place if the renaming failed."""
        with open(source, "rb") as file:
            sync_file(file.fileno())
        os.rename(source, target)


class RefusedError(OSError):
    """A server refused a request without giving a reason."""


class ServerConnection(Connection, ABC):
    """The base of the connections to SFTP and FTP servers.

    It builds the operations of several steps from single requests. fsspec's own versions of them rely on
    `exists`, which takes any failure for a missing file.
    """

    @abstractmethod
    def make_folder(self, path: str) -> None:
        """Create one folder, whose parent exists."""

    @abstractmethod
    def remove_folder(self, path: str) -> None:
        """Delete an empty folder."""

    @abstractmethod
    def rename(self, source: str, target: str) -> None:
        """Rename a file. The server may refuse if `target` exists."""

    def _kind(self, path: str) -> str | None:
        """Return fsspec's type of a path, or None if nothing is there."""
        with suppress(FileNotFoundError):
            return str(self.info(path)["type"])
        return None

    @contextmanager
    def _ignoring_refusal_if(self, path: str, kind: str) -> Iterator[None]:
        """Suppress the server's refusal if `path` turns out to be of that kind: "file" or "directory"."""
        try:
            yield
        except (RefusedError, PermissionError):
            if self._kind(path) != kind:
                raise

    def make_folders(self, path: str) -> None:
        if path.strip("/") and self._kind(path) != "directory":
            self.make_folders(posixpath.dirname(path.rstrip("/")))
            with self._ignoring_refusal_if(path, "directory"):  # Somebody else may have been quicker.
                self.make_folder(path)

    def move(self, source: str, target: str) -> None:
        with self._ignoring_refusal_if(target, "file"):  # Some servers never rename onto a file.
            return self.rename(source, target)
        self.info(source)  # This raises if the source is missing, before the target is deleted.
        self.remove(target)
        return self.rename(source, target)

    def remove_tree(self, path: str) -> None:
        # Try to delete it as a file first, since some servers list a link to a folder as a folder.
        with self._ignoring_refusal_if(path, "directory"):
            return self.remove(path)
        for name in sorted((entry["name"] for entry in self.listing(path)), reverse=True):
            self.remove_tree(name)
        return self.remove_folder(path)
