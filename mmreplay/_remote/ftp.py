"""FTP, by the ftplib client that fsspec has connected.

fsspec takes any refusal to read for a missing file, and any refusal to list for an empty folder. FTP has one
code for "missing" and "forbidden", so here a thing is missing only if the listing of its folder lacks it.
"""

import ftplib
import io
import posixpath
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from errno import EACCES, ENOENT, ENOSPC
from typing import Any

from mmreplay._remote.session import Info, ServerSession

# A listing is cached only if it succeeded, which is how `listing` can tell.
OPTIONS = {"use_listings_cache": True, "listings_expiry_time": None}


@contextmanager
def logging_in() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Only these frames hold the half-made file system, which closes its socket when it is let go.
        traceback.clear_frames(error.__traceback__)
        if isinstance(error, ftplib.error_perm):
            raise PermissionError(EACCES, f"{error} (check the user and the password)") from error
        raise


class FtpSession(ServerSession):
    @contextmanager
    def _asking(self, path: str, needs: str | None = None) -> Iterator[Any]:
        """`needs` is what must exist for the request to succeed, if that is not `path`."""
        try:
            yield self.fs.ftp
        except (ftplib.error_perm, ftplib.error_temp) as error:
            if str(error).startswith(("452", "552")):
                raise OSError(ENOSPC, str(error), path) from error
            if isinstance(error, ftplib.error_temp) and not str(error).startswith("450"):
                raise
            self.info(needs or path)
            if isinstance(error, ftplib.error_temp):
                raise
            raise PermissionError(EACCES, str(error), path) from error

    def _can_enter(self, path: str) -> bool:
        """It is cheaper than a listing, and works where the folder above may not be listed."""
        with suppress(ftplib.error_perm):
            return bool(self.fs.ftp.cwd(path))
        return False

    def info(self, path: str) -> Info:
        if path == "/" or self._can_enter(path):
            return {"name": path, "size": 0, "type": "directory"}
        for entry in self.listing(posixpath.dirname(path)):
            if entry["name"] == path:
                return entry
        raise FileNotFoundError(ENOENT, "No such file", path)

    def listing(self, path: str) -> list[Info]:
        self.fs.invalidate_cache()
        if self._can_enter(path):
            with suppress(FileNotFoundError):
                entries: list[Info] = self.fs.ls(path, detail=True)
                if path in self.fs.dircache:
                    return entries
        self.info(path)
        with self._asking(path) as ftp:
            ftp.dir(path, lambda line: None)  # For the server's reason.
        raise OSError(f"the server did not list {path}")

    def read(self, path: str, start: int | None, end: int | None) -> bytes:
        if start is None and end is None:
            with self._asking(path) as ftp:
                ftp.retrbinary(f"RETR {path}", (whole := io.BytesIO()).write, self.fs.blocksize)
            return whole.getvalue()
        if end is None or min(start or 0, end) < 0:
            start, end, _ = slice(start, end).indices(self.info(path)["size"])
        count = max(end - (start or 0), 0)
        with self._asking(path) as ftp:
            ftp.voidcmd("TYPE I")
            with ftp.transfercmd(f"RETR {path}", start or None) as data, data.makefile("rb") as stream:
                content: bytes = stream.read(count)
            try:
                ftp.voidresp()
            except ftplib.error_temp:
                if len(content) < count:  # Otherwise the server only had more to send.
                    raise
        return content

    def write(self, path: str, content: bytes) -> None:
        with self._asking(path, posixpath.dirname(path)) as ftp:
            ftp.storbinary(f"STOR {path}", io.BytesIO(content), self.fs.blocksize)

    def make_folder(self, path: str) -> None:
        with self._asking(path, posixpath.dirname(path)) as ftp:
            ftp.mkd(path)

    def remove_folder(self, path: str) -> None:
        with self._asking(path) as ftp:
            ftp.rmd(path)

    def remove(self, path: str) -> None:
        with self._asking(path) as ftp:
            ftp.delete(path)

    def rename(self, source: str, target: str) -> None:
        with self._asking(source) as ftp:
            ftp.rename(source, target)
