"""The files at a URL, over a connection that is made anew when it breaks."""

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

from mmreplay._remote.opening import is_thread_safe, open_session
from mmreplay._remote.ranges import RangeReader
from mmreplay._remote.session import Info, ServerSession, Session
from mmreplay._remote.transfers import cancellable_sleep, check_cancellation
from mmreplay._util.classes import Closing
from mmreplay._util.urls import protocols, redact_message, redact_url
from mmreplay.errors import ArgumentError, ArgumentTypeError, Error, NotFoundError, StorageError

_T = TypeVar("_T")

_NAPS_S = (0.1, 0.4, 1, 3, 8)
_PATIENCE_S = 20  # From the first failure, for tries that each wait out a time limit.
_TRY_LATER = (408, 425, 429)  # The only HTTP statuses below 500 that may pass.
_THREADS = 8
# These have no directories, and an object appears whole or not at all.
_OBJECT_STORES = {"memory", "s3", "s3a", "gs", "gcs", "abfs", "az", "oss"}


class RemoteFiles(Closing):
    """For one backup, restore, export or import. Paths are the file system's own, and `root` is the URL's.

    It is safe between threads, but more than `threads` would only wait. A failure that may pass is tried
    again, for about twelve seconds. What is left is a `StorageError`.
    """

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        if storage_options is not None and not isinstance(storage_options, Mapping):
            raise ArgumentTypeError(f"storage_options must be a dict, not {type(storage_options).__name__}")
        self.name, self._url, self._options = redact_url(url), url, storage_options or {}
        chain, self._is_shared = protocols(url), is_thread_safe(url)
        self.threads = _THREADS if self._is_shared else 1
        self.is_local = chain[0] in ("file", "local")
        self.is_object_store = chain[0] in _OBJECT_STORES
        self.is_web = chain in (["http"], ["https"])
        self._last_protocol = chain[-1]
        self._is_near = chain[-1] in ("file", "local", "memory")
        self._lock = Lock()
        self._turn: AbstractContextManager[Any] = nullcontext() if self._is_shared else self._lock
        self._is_closed = False
        self._session: Session | None = None
        self._closing = ExitStack()
        self._given_up: StorageError | None = None
        self.root = ""
        self.is_server = self._trying(lambda session: isinstance(session, ServerSession))

    def close(self) -> None:
        """It never waits. A thread that is stuck in a call closes the connection when that call ends."""
        self._is_closed = True
        if self._lock.acquire(blocking=False):
            try:
                self._disconnect()
            finally:
                self._lock.release()

    def path(self, name: str) -> str:
        """Return the path of a file under `root`. On a web server, the query with its token stays last."""
        folder, mark, query = self.root.partition("?") if self.is_web else (self.root, "", "")
        return posixpath.join(folder, name) + mark + query

    # Reading

    def info(self, path: str) -> Info:
        return self._trying(lambda session: session.info(path))

    def kind(self, path: str) -> str | None:
        """None if nothing is there."""
        try:
            return str(self.info(path)["type"])
        except StorageError as error:
            if error.errno not in (ENOENT, ENOTDIR):
                raise
        return None

    def listing(self, path: str) -> list[Info]:
        return self._trying(lambda session: session.listing(path))

    def files(self, path: str, is_hidden: Callable[[str], bool]) -> Iterator[tuple[str, Info]]:
        """All under a folder. fsspec's generic walk would leave out a folder that it fails to list."""
        if self._is_shared:
            yield from self._trying(lambda session: session.find(path)).items()
            return
        for entry in self.listing(path):
            name = entry["name"].rstrip("/")
            if name != path.rstrip("/") and not is_hidden(name):
                info = self.info(name) if entry["type"] == "link" else entry
                yield from self.files(name, is_hidden) if info["type"] == "directory" else [(name, info)]

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        """The bounds are those of a slice."""
        return self._trying(lambda session: session.read(path, start, end))

    def download(self, path: str, dest: str) -> None:
        self._trying(lambda session: session.ask("get_file", path, dest))

    def matches(self) -> list[str]:
        """The paths that `root` stands for as a pattern."""
        return self._trying(lambda session: list(session.fs.glob(self.root)))

    def open(self, path: str) -> IO[bytes]:
        if self.is_server:  # fsspec's own file would die with the connection.
            return io.BufferedReader(RangeReader(partial(self.read, path), self.info(path)["size"]))
        if self._is_near or not (self.is_object_store and self._is_shared):
            return self._trying(lambda session: session.open(path))
        # s3fs would read 50 MiB ahead at each jump. Its file is still used, as it notices a replaced object.
        file = self._trying(lambda session: session.fs.open(path, "rb", cache_type="none"))

        def read(start: int, end: int, _: Session) -> bytes:
            file.seek(start)
            return bytes(file.read(end - start))

        return io.BufferedReader(RangeReader(lambda *bounds: self._trying(partial(read, *bounds)), file.size))

    # Writing

    def make_folders(self, path: str) -> None:
        if not self.is_object_store:
            self._trying(lambda session: session.make_folders(path))

    def write(self, path: str, content: bytes) -> None:
        self._trying(lambda session: session.write(path, content))

    def write_atomically(self, aside: str, path: str, content: bytes) -> None:
        """So that the file appears whole or not at all."""

        def write(session: Session) -> None:
            # Tried again as one: a second sync would pass over what the first has lost.
            session.write(aside, content)
            session.move(aside, path)

        self._trying(write)

    def remove(self, path: str) -> None:
        with suppress(NotFoundError):
            self._trying(lambda session: session.remove(path))

    def remove_tree(self, path: str) -> None:
        with suppress(NotFoundError):
            self._trying(lambda session: session.remove_tree(path))

    # Trying

    def _trying(self, call: Callable[[Session], _T]) -> _T:
        try:
            with self._turn:
                return self._again_and_again(call)
        finally:
            if self._is_closed:
                self.close()

    def _again_and_again(self, call: Callable[[Session], _T]) -> _T:
        if self._given_up:
            raise StorageError(*self._given_up.args)
        naps_s, deadline = iter(_NAPS_S[:1] if self._is_near else _NAPS_S), None
        while not self._is_closed:
            check_cancellation()
            try:
                return self._once(call)
            except Error:
                raise
            except Exception as raised:
                error = self._behind_absence(raised)
                if _is_lasting(error):
                    raise self._as_ours(error) from None
                deadline = deadline or time.monotonic() + _PATIENCE_S
                nap_s = next(naps_s, None)
                if nap_s is None or time.monotonic() > deadline:
                    # Or each call that waits for its turn would try for as long again.
                    self._given_up = None if self._is_shared else self._as_ours(error)
                    raise self._as_ours(error) from None
            cancellable_sleep(nap_s)
        raise StorageError(EIO, f"{self.name} is closed")

    def _once(self, call: Callable[[Session], _T]) -> _T:
        try:
            if self._session is None:
                self._session, self.root = open_session(self._url, self._options, self._closing)
            return call(self._session)
        except BaseException as error:
            # After anything but a clear answer, a reply may still be on its way.
            if self._session is None or not (self._is_shared or _is_lasting(error)):
                self._disconnect()
            raise

    def _behind_absence(self, error: Exception) -> Exception:
        """Return what really went wrong. fsspec takes any failure of a web server for a missing file."""
        if self._last_protocol not in ("http", "https") or not isinstance(error, FileNotFoundError):
            return error
        if isinstance(error.__cause__, Exception):
            return error if getattr(error.__cause__, "status", None) == 404 else error.__cause__
        if self.is_web or not str(error).startswith(f"{self._last_protocol}://"):
            return error
        # Its caches keep no cause, so the server is asked again without them.
        with RemoteFiles(str(error), self._options.get(self._last_protocol)) as plain:
            try:
                plain.info(plain.root)
            except StorageError as failure:
                raise failure from None
        return OSError("the server answers only now and then")

    def _disconnect(self) -> None:
        self._session = None
        with suppress(Exception):
            self._closing.close()

    def _as_ours(self, error: Exception) -> StorageError:
        """Restate a library's error. The original quotes URLs and headers, so it is never chained."""
        message = (
            f"{self.name}: {type(error).__name__}: {redact_message(str(error), self._url) or 'no answer'}"
        )
        if isinstance(error, FileNotFoundError):
            return NotFoundError(ENOENT, message)
        fallback = EACCES if _is_refusal(error) else EIO
        return StorageError(getattr(error, "errno", None) or fallback, message)


def open_for_writing(url: str, storage_options: Mapping[str, Any] | None) -> RemoteFiles:
    """Any but those where fsspec would touch another file than is meant."""
    if "://" in url and re.search(r"(^|::)(\w+cache|cached)::", url):
        raise ArgumentError(f"{redact_url(url)} goes through a cache, which may be stale; give the plain URL")
    place = RemoteFiles(url, storage_options)
    if not (place.is_local or place.is_web) and re.search(r"[*?\[]", place.root):
        place.close()
        raise ArgumentError(
            f"fsspec takes the *, ? or [ in {redact_message(place.root, url)!r} for a pattern; choose "
            "another name"
        )
    return place


def _is_refusal(error: BaseException) -> bool:
    """Return whether the server has understood the request, and will say no to it again."""
    status = getattr(error, "status", None)
    return isinstance(error, PermissionError) or (status in range(400, 500) and status not in _TRY_LATER)


def _is_lasting(error: BaseException) -> bool:
    return (
        isinstance(error, (FileNotFoundError, TypeError, NotImplementedError))
        or getattr(error, "errno", None) in (ENOSPC, EDQUOT, EROFS, ENOTDIR, EISDIR)
        or _is_refusal(error)
        or "Credentials" in type(error).__name__
        or type(error).__name__ == "FileExpired"  # The object on S3 was replaced while it was read.
    )
