"""One instance of an fsspec file system, and what is asked of it."""

import os
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from mmreplay._util.system import sync_file

Info = dict[str, Any]


class Session:
    """`FileNotFoundError` means that the thing is not there, and nothing else does."""

    def __init__(self, fs: Any) -> None:
        self.fs = fs

    def ask(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """Call one of the file system's methods that only read."""
        return getattr(self.fs, method)(*arguments, **keywords)

    def info(self, path: str) -> Info:
        self.fs.invalidate_cache()
        return dict(self.ask("info", path))

    def listing(self, path: str) -> list[Info]:
        self.fs.invalidate_cache()
        return list(self.ask("ls", path, detail=True))

    def find(self, path: str) -> dict[str, Info]:
        self.fs.invalidate_cache()
        return dict(self.ask("find", path, detail=True))

    def open(self, path: str) -> IO[bytes]:
        opened: IO[bytes] = self.fs.open(path, "rb")
        return opened

    def read(self, path: str, start: int | None, end: int | None) -> bytes:
        try:
            bounds = {} if start is None and end is None else {"start": start, "end": end}
            return bytes(self.ask("cat_file", path, **bounds))
        except KeyError as error:  # An archive's way to say it.
            raise FileNotFoundError(path) from error

    def write(self, path: str, content: bytes) -> None:
        self.fs.pipe_file(path, content)

    def make_folders(self, path: str) -> None:
        self.fs.makedirs(path, True)

    def move(self, source: str, target: str) -> None:
        self.fs.mv(source, target)

    def remove(self, path: str) -> None:
        self.fs.rm_file(path)

    def remove_tree(self, path: str) -> None:
        self.fs.invalidate_cache()
        self.fs.rm(path, recursive=True)


class LocalSession(Session):
    def move(self, source: str, target: str) -> None:
        """Once the content is on the disk. Not by fsspec's move, which copies in place if renaming fails."""
        with open(source, "rb") as file:
            sync_file(file.fileno())
        os.rename(source, target)


class RefusedError(OSError):
    """A server said no, and not why."""


class ServerSession(Session, ABC):
    """For SFTP and FTP. fsspec's composite calls rest on `exists`, which takes any failure for absence."""

    @abstractmethod
    def make_folder(self, path: str) -> None: ...

    @abstractmethod
    def remove_folder(self, path: str) -> None: ...

    @abstractmethod
    def rename(self, source: str, target: str) -> None: ...

    def kind(self, path: str) -> str | None:
        with suppress(FileNotFoundError):
            return str(self.info(path)["type"])
        return None

    @contextmanager
    def refusable_if(self, path: str, kind: str) -> Iterator[None]:
        """A refusal is passed over if `path` turns out to be of that kind."""
        try:
            yield
        except (RefusedError, PermissionError):
            if self.kind(path) != kind:
                raise

    def make_folders(self, path: str) -> None:
        if path.strip("/") and self.kind(path) != "directory":
            self.make_folders(posixpath.dirname(path.rstrip("/")))
            with self.refusable_if(path, "directory"):  # Somebody else may have been quicker.
                self.make_folder(path)

    def move(self, source: str, target: str) -> None:
        with self.refusable_if(target, "file"):  # Some servers never rename onto a file.
            return self.rename(source, target)
        self.info(source)
        self.remove(target)
        return self.rename(source, target)

    def remove_tree(self, path: str) -> None:
        # First as a file, since some servers list a link to a folder as a folder.
        with self.refusable_if(path, "directory"):
            return self.remove(path)
        for name in sorted((entry["name"] for entry in self.listing(path)), reverse=True):
            self.remove_tree(name)
        return self.remove_folder(path)
