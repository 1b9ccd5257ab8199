"""The connection to an FTP server, which calls the ftplib client that fsspec has connected.

fsspec takes any refusal to read for a missing file, and any refusal to list for an empty folder. FTP has one
reply code for "missing" and "forbidden", so here a path is missing only if its folder's listing lacks it.
"""

import ftplib
import io
import posixpath
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from errno import EACCES, ENOENT, ENOSPC
from typing import Any

from mmreplay._remote.connection import FileInfo, ServerConnection

# fsspec caches a listing only if it succeeded. That is how `listing` tells an empty folder from a refusal.
OPTIONS = {"use_listings_cache": True, "listings_expiry_time": None}


@contextmanager
def logging_in() -> Iterator[None]:
    """Turn a refused login into a `PermissionError`, and close the socket after any failure."""
    try:
        yield
    except Exception as error:
        # Only the traceback's frames hold the half-made file system. Freeing it closes its socket.
        traceback.clear_frames(error.__traceback__)
        if isinstance(error, ftplib.error_perm):
            raise PermissionError(EACCES, f"{error} (check the user and the password)") from error
        raise


class FtpConnection(ServerConnection):
    """A connection to an FTP server."""

    @contextmanager
    def _translating_errors(self, path: str, required: str | None = None) -> Iterator[Any]:
        """Yield the ftplib client, and turn the server's refusal of a request into the fitting `OSError`.

        `required` is the path that must exist for the request to succeed, if that is not `path`.
        """
        try:
            yield self.fs.ftp
        except (ftplib.error_perm, ftplib.error_temp) as error:
            if str(error).startswith(("452", "552")):  # The server is out of space.
                raise OSError(ENOSPC, str(error), path) from error
            if isinstance(error, ftplib.error_temp) and not str(error).startswith("450"):
                raise  # Of the temporary replies, only 450 may mean that a file is missing.
            self.info(required or path)  # This raises `FileNotFoundError` if that is the reason.
            if isinstance(error, ftplib.error_temp):
                raise
            raise PermissionError(EACCES, str(error), path) from error

    def _can_enter(self, path: str) -> bool:
        """Return whether the path is a folder that the client may change into.

        This is cheaper than a listing, and works even if the parent folder may not be listed.
        """
        with suppress(ftplib.error_perm):
            return bool(self.fs.ftp.cwd(path))
        return False

    def info(self, path: str) -> FileInfo:
        if path == "/" or self._can_enter(path):
            return {"name": path, "size": 0, "type": "directory"}
        for entry in self.listing(posixpath.dirname(path)):
            if entry["name"] == path:
                return entry
        raise FileNotFoundError(ENOENT, "No such file", path)

    def listing(self, path: str) -> list[FileInfo]:
        self.fs.invalidate_cache()
        if self._can_enter(path):
            with suppress(FileNotFoundError):
                entries: list[FileInfo] = self.fs.ls(path, detail=True)
                if path in self.fs.dircache:
                    return entries
        # The listing has failed. Either of the next two requests raises the server's reason.
        self.info(path)
        with self._translating_errors(path) as ftp:
            ftp.dir(path, lambda line: None)
        raise OSError(f"the server did not list {path}")

    def read(self, path: str, start: int | None, end: int | None) -> bytes:
        if start is None and end is None:
            whole = io.BytesIO()
            with self._translating_errors(path) as ftp:
                ftp.retrbinary(f"RETR {path}", whole.write, self.fs.blocksize)
            return whole.getvalue()
        if end is None or min(start or 0, end) < 0:
            start, end, _ = slice(start, end).indices(self.info(path)["size"])
        count = max(end - (start or 0), 0)
        with self._translating_errors(path) as ftp:
            ftp.voidcmd("TYPE I")  # This selects binary mode.
            with ftp.transfercmd(f"RETR {path}", start or None) as data, data.makefile("rb") as stream:
                content: bytes = stream.read(count)
            try:
                ftp.voidresp()
            except ftplib.error_temp:
                if len(content) < count:  # Otherwise the server only complains that it had more to send.
                    raise
        return content

    def write(self, path: str, content: bytes) -> None:
        with self._translating_errors(path, posixpath.dirname(path)) as ftp:
            ftp.storbinary(f"STOR {path}", io.BytesIO(content), self.fs.blocksize)

    def make_folder(self, path: str) -> None:
        with self._translating_errors(path, posixpath.dirname(path)) as ftp:
            ftp.mkd(path)

    def remove_folder(self, path: str) -> None:
        with self._translating_errors(path) as ftp:
            ftp.rmd(path)

    def remove(self, path: str) -> None:
        with self._translating_errors(path) as ftp:
            ftp.delete(path)

    def rename(self, source: str, target: str) -> None:
        with self._translating_errors(source) as ftp:
            ftp.rename(source, target)
