"""Reading and writing the files at a URL, with retries, over a connection that is reopened if it breaks."""

import io
import posixpath
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from errno import EACCES, EDQUOT, EIO, EISDIR, ENOENT, ENOSPC, ENOTDIR, EROFS
from functools import partial
from threading import Lock
from typing import IO, Any, TypeVar

from mmreplay._remote.connecting import is_thread_safe, open_connection
from mmreplay._remote.connection import Connection, FileInfo, ServerConnection
from mmreplay._remote.ranges import RangeReader
from mmreplay._remote.transfers import cancellable_sleep, check_cancellation
from mmreplay._util.classes import Closing
from mmreplay._util.urls import protocols, redact_message, redact_url
from mmreplay.errors import ArgumentError, ArgumentTypeError, Error, NotFoundError, StorageError

_T = TypeVar("_T")

_RETRY_DELAYS_S = (0.1, 0.4, 1, 3, 8)
# No retry begins later than this after the first failure. It matters when each attempt ends in a timeout.
_RETRY_PERIOD_S = 20
_TRANSIENT_STATUSES = (408, 425, 429)  # These are the only HTTP statuses below 500 that are worth a retry.
_THREADS = 8  # So many calls run at once on a file system that is thread-safe.
# These file systems have no directories, and an object appears in them whole or not at all.
_OBJECT_STORES = {"memory", "s3", "s3a", "gs", "gcs", "abfs", "az", "oss"}


class RemoteFiles(Closing):
    """The file system behind a URL, opened for one backup, restore, export or import.

    The methods take the file system's own paths, not URLs, and any thread may call them. A transient failure
    is retried for about twelve seconds. Any failure that remains is raised as a `StorageError`.

    Attributes:
        name: The URL without its credentials, for messages.
        root: The path that the URL names.
        threads: How many calls can run at once. Further calls only wait.
        is_local, is_object_store, is_web: What kind of file system it is.
        is_server: Whether it is an SFTP or FTP server.
    """

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        if storage_options is not None and not isinstance(storage_options, Mapping):
            raise ArgumentTypeError(f"storage_options must be a dict, not {type(storage_options).__name__}")
        self.name = redact_url(url)
        self._url, self._options = url, storage_options or {}
        chain = protocols(url)
        self._is_thread_safe = is_thread_safe(url)
        self.threads = _THREADS if self._is_thread_safe else 1
        self.is_local = chain[0] in ("file", "local")
        self.is_object_store = chain[0] in _OBJECT_STORES
        self.is_web = chain in (["http"], ["https"])
        self._innermost_protocol = chain[-1]
        self._is_on_this_machine = chain[-1] in ("file", "local", "memory")
        self._lock = Lock()
        self._call_lock: AbstractContextManager[Any] = nullcontext() if self._is_thread_safe else self._lock
        self._is_closed = False
        self._connection: Connection | None = None
        self._closing = ExitStack()
        self._final_error: StorageError | None = None  # Once it is set, every call fails with it.
        self.root = ""  # The first call connects, and sets it.
        self.is_server = self._call(lambda connection: isinstance(connection, ServerConnection))

    def close(self) -> None:
        """Disconnect without waiting. If a call holds the lock, that call disconnects when it ends."""
        self._is_closed = True
        if self._lock.acquire(blocking=False):
            try:
                self._disconnect()
            finally:
                self._lock.release()

    def path(self, name: str) -> str:
        """Return the path of a file under `root`. A web address keeps its query, such as a token, last."""
        folder, mark, query = self.root.partition("?") if self.is_web else (self.root, "", "")
        return posixpath.join(folder, name) + mark + query

    # Reading

    def info(self, path: str) -> FileInfo:
        """Return what fsspec knows of a file or folder, or raise `NotFoundError`."""
        return self._call(lambda connection: connection.info(path))

    def kind(self, path: str) -> str | None:
        """Return fsspec's type of a path, such as "file" or "directory", or None if nothing is there."""
        try:
            return str(self.info(path)["type"])
        except StorageError as error:
            if error.errno not in (ENOENT, ENOTDIR):
                raise
        return None

    def listing(self, path: str) -> list[FileInfo]:
        """Return the files and folders that lie directly in a folder."""
        return self._call(lambda connection: connection.listing(path))

    def files(self, path: str, is_hidden: Callable[[str], bool]) -> Iterator[tuple[str, FileInfo]]:
        """Yield the path and the details of every file under a folder, at any depth.

        A file system that is not thread-safe is walked here, because fsspec's generic walk would leave out a
        folder that it fails to list. Only that walk skips the paths for which `is_hidden` is true.
        """
        if self._is_thread_safe:
            yield from self._call(lambda connection: connection.find(path)).items()
            return
        for entry in self.listing(path):
            name = entry["name"].rstrip("/")
            if name != path.rstrip("/") and not is_hidden(name):
                info = self.info(name) if entry["type"] == "link" else entry
                if info["type"] == "directory":
                    yield from self.files(name, is_hidden)
                else:
                    yield name, info

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        """Return a file's content, or the part of it that the slice `[start:end]` would give."""
        return self._call(lambda connection: connection.read(path, start, end))

    def download(self, path: str, dest: str) -> None:
        """Copy a file to the local path `dest`."""
        self._call(lambda connection: connection.call_read_only("get_file", path, dest))

    def matches(self) -> list[str]:
        """Return the paths that match `root`, taken as a glob pattern."""
        return self._call(lambda connection: list(connection.fs.glob(self.root)))

    def open(self, path: str) -> IO[bytes]:
        """Open a file for reading. The result can seek."""
        if self.is_server:  # fsspec's own file would die with the connection.
            return io.BufferedReader(RangeReader(partial(self.read, path), self.info(path)["size"]))
        if self._is_on_this_machine or not (self.is_object_store and self._is_thread_safe):
            return self._call(lambda connection: connection.open(path))
        # s3fs would read 50 MiB ahead at each seek, so `RangeReader` does the caching. It still reads through
        # s3fs's file object, which notices if the object is replaced.
        file = self._call(lambda connection: connection.fs.open(path, "rb", cache_type="none"))

        def read(start: int, end: int, _: Connection) -> bytes:
            file.seek(start)
            return bytes(file.read(end - start))

        return io.BufferedReader(RangeReader(lambda *bounds: self._call(partial(read, *bounds)), file.size))

    # Writing

    def make_folders(self, path: str) -> None:
        """Create a folder and its parents, if they are missing and the file system has folders."""
        if not self.is_object_store:
            self._call(lambda connection: connection.make_folders(path))

    def write(self, path: str, content: bytes) -> None:
        self._call(lambda connection: connection.write(path, content))

    def write_atomically(self, temporary: str, path: str, content: bytes) -> None:
        """Write to the path `temporary` and rename it, so that the file appears whole or not at all."""

        def write(connection: Connection) -> None:
            # Both steps are retried together. After a failed sync, a second one may succeed although the
            # data is lost, so the file must be written again.
            connection.write(temporary, content)
            connection.move(temporary, path)

        self._call(write)

    def remove(self, path: str) -> None:
        """Delete a file, if it exists."""
        with suppress(NotFoundError):
            self._call(lambda connection: connection.remove(path))

    def remove_tree(self, path: str) -> None:
        """Delete a folder with all that it holds, if it exists."""
        with suppress(NotFoundError):
            self._call(lambda connection: connection.remove_tree(path))

    # Retrying

    def _call(self, request: Callable[[Connection], _T]) -> _T:
        """Run a request on the connection. Requests take turns if the file system is not thread-safe."""
        try:
            with self._call_lock:
                return self._call_with_retries(request)
        finally:
            if self._is_closed:
                self.close()

    def _call_with_retries(self, request: Callable[[Connection], _T]) -> _T:
        """Run the request until it succeeds, fails for good, or has used up its retries.

        A file system on this machine gets only one retry.
        """
        if self._final_error:
            raise StorageError(*self._final_error.args)
        delays_s = iter(_RETRY_DELAYS_S[:1] if self._is_on_this_machine else _RETRY_DELAYS_S)
        deadline = None
        while not self._is_closed:
            check_cancellation()
            try:
                return self._call_once(request)
            except Error:
                raise
            except Exception as raised:
                error = self._real_cause(raised)
                if _is_permanent(error):
                    raise self._as_storage_error(error) from None
                deadline = deadline or time.monotonic() + _RETRY_PERIOD_S
                delay_s = next(delays_s, None)
                if delay_s is None or time.monotonic() > deadline:
                    if not self._is_thread_safe:
                        # Otherwise each call that waits for the lock would retry for as long again.
                        self._final_error = self._as_storage_error(error)
                    raise self._as_storage_error(error) from None
            cancellable_sleep(delay_s)
        raise StorageError(EIO, f"{self.name} is closed")

    def _call_once(self, request: Callable[[Connection], _T]) -> _T:
        """Connect if need be, and run the request."""
        try:
            if self._connection is None:
                self._connection, self.root = open_connection(self._url, self._options, self._closing)
            return request(self._connection)
        except BaseException as error:
            # Drop a connection that is half open. Also drop one that serves a single thread, unless the
            # server has clearly answered: a late reply would be taken for the reply to the next request.
            if self._connection is None or not (self._is_thread_safe or _is_permanent(error)):
                self._disconnect()
            raise

    def _real_cause(self, error: Exception) -> Exception:
        """Return what really went wrong. fsspec reports any failure of a web server as a missing file."""
        protocol = self._innermost_protocol
        if protocol not in ("http", "https") or not isinstance(error, FileNotFoundError):
            return error
        if isinstance(error.__cause__, Exception):
            return error if getattr(error.__cause__, "status", None) == 404 else error.__cause__
        if self.is_web or not str(error).startswith(f"{protocol}://"):
            return error
        # fsspec's caches drop the cause, so the server is asked again without them.
        with RemoteFiles(str(error), self._options.get(protocol)) as uncached:
            try:
                uncached.info(uncached.root)
            except StorageError as failure:
                raise failure from None
        return OSError("the server answers only now and then")

    def _disconnect(self) -> None:
        self._connection = None
        with suppress(Exception):
            self._closing.close()

    def _as_storage_error(self, error: Exception) -> StorageError:
        """Restate a library's error. The original quotes URLs and headers, so it is never chained."""
        reason = redact_message(str(error), self._url) or "no answer"
        message = f"{self.name}: {type(error).__name__}: {reason}"
        if isinstance(error, FileNotFoundError):
            return NotFoundError(ENOENT, message)
        fallback = EACCES if _is_refusal(error) else EIO
        return StorageError(getattr(error, "errno", None) or fallback, message)


def open_for_writing(url: str, storage_options: Mapping[str, Any] | None) -> RemoteFiles:
    """Open a URL for writing. Refuse one that goes through a cache, or that fsspec takes for a pattern."""
    if "://" in url and re.search(r"(^|::)(\w+cache|cached)::", url):
        raise ArgumentError(f"{redact_url(url)} goes through a cache, which may be stale; give the plain URL")
    files = RemoteFiles(url, storage_options)
    if not (files.is_local or files.is_web) and re.search(r"[*?\[]", files.root):
        files.close()
        root = redact_message(files.root, url)
        raise ArgumentError(f"fsspec takes the *, ? or [ in {root!r} for a pattern; choose another name")
    return files


def _is_refusal(error: BaseException) -> bool:
    """Return whether the server has understood the request, and will say no to it again."""
    status = getattr(error, "status", None)
    is_client_error = status in range(400, 500) and status not in _TRANSIENT_STATUSES
    return isinstance(error, PermissionError) or is_client_error


def _is_permanent(error: BaseException) -> bool:
    """Return whether a retry would fail in the same way."""
    return (
        isinstance(error, (FileNotFoundError, TypeError, NotImplementedError))
        or getattr(error, "errno", None) in (ENOSPC, EDQUOT, EROFS, ENOTDIR, EISDIR)
        or _is_refusal(error)
        or "Credentials" in type(error).__name__  # Such as botocore's `NoCredentialsError`.
        or type(error).__name__ == "FileExpired"  # The object on S3 was replaced while it was read.
    )
