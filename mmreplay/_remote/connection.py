"""Connections, which make single requests to an fsspec file system. `RemoteFiles` adds the retries.

A connection raises `FileNotFoundError` only if the file or folder really is not there.
"""

import os
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import IO, Any

from mmreplay._remote.transfers import POLL_S, check_cancellation
from mmreplay._util.system import sync_file

FileInfo = dict[str, Any]
"""fsspec's details of a file or folder: its "name", "type" and "size", and whatever else is known."""


class Connection:
    """Wraps one instance of an fsspec file system, and bypasses that instance's cache of listings."""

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


class AsyncConnection(Connection):
    """A connection to S3, a web server or the like, whose reads end as soon as their caller gives up.

    fsspec's own blocking calls leave a request running on its event loop after Ctrl-C, and another thread
    that waits in one cannot be told to stop. So this calls the coroutine `_name` behind each method `name`.
    """

    def call_read_only(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """Run the coroutine on fsspec's event loop, and cancel it if the wait for it is interrupted."""
        loop = self.fs.loop
        function = getattr(self.fs, f"_{method}")
        tasks: list[Any] = []  # The loop puts its task here, so that `cancel` can find it.
        # Unlike a future, this has no lock that Ctrl-C could leave held.
        outcomes: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

        async def run() -> None:
            try:
                outcomes.put((await function(*arguments, **keywords), None))
            except BaseException as error:
                outcomes.put((None, error))

        def cancel() -> None:
            for task in tasks:
                task.cancel()

        outcome = None
        try:
            loop.call_soon_threadsafe(lambda: tasks.append(loop.create_task(run())))
            while outcome is None:
                check_cancellation()
                with suppress(Empty):
                    outcome = outcomes.get(timeout=POLL_S)
        except BaseException:
            loop.call_soon_threadsafe(cancel)
            raise
        result, error = outcome
        if error is not None:
            raise error
        return result


class RefusedError(OSError):
    """A server refused a request without giving a reason."""


class ServerConnection(Connection, ABC):
    """The base of the connections to SFTP and FTP servers.

    This class builds `make_folders`, `move` and `remove_tree` from single requests. fsspec's own versions
    rely on `exists`, which takes any failure for a missing file.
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
        """Rename a file. If the server will not rename onto an existing target, delete that target first."""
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
