"""The connection to an SFTP server, which calls the paramiko client that fsspec has connected."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from errno import EACCES
from threading import Timer
from typing import Any

import paramiko

from mmreplay._remote.connection import FileInfo, RefusedError, ServerConnection
from mmreplay._remote.known_hosts import KnownHost

_TIMEOUT_S = 30


def default_options(given: Mapping[str, Any], closing: ExitStack) -> dict[str, Any]:
    """Return the options by which only a known server is trusted, and no wait is endless.

    `given` has the user's options, with the host and port. `closing` ends the connection, even if logging
    in fails.
    """
    timeout_s = given.get("timeout") or _TIMEOUT_S
    known = KnownHost(given.get("host", ""), given.get("port"), given.get("known_hosts"))

    class CheckedTransport(paramiko.Transport):
        """A transport that checks the server's key and limits every wait."""

        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords)
            closing.callback(self.close)

        def start_client(self, *arguments: Any, **keywords: Any) -> None:
            """Check the server's key, which comes before any login. fsspec's client would take any."""
            security = self.get_security_options()
            # Ask first for the types of key that are on file for this server.
            security.key_types = sorted(
                security.key_types,
                key=lambda name: re.sub(r"rsa-sha2-\d+", "ssh-rsa", name) not in known.key_types,
            )
            super().start_client(*arguments, **keywords)
            if given.get("host_key_policy") is None:
                known.require(self.get_remote_server_key().get_base64())

        def open_sftp_client(self) -> Any:
            # paramiko has no time limit for this step.
            watchdog = Timer(timeout_s, self.close)
            watchdog.start()
            try:
                client = super().open_sftp_client()
            finally:
                watchdog.cancel()
            client.get_channel().settimeout(timeout_s)
            return client

    limits = ("timeout", "banner_timeout", "auth_timeout", "channel_timeout")
    return {**dict.fromkeys(limits, timeout_s), "transport_factory": CheckedTransport}


@contextmanager
def logging_in() -> Iterator[None]:
    """Turn a refused login into a `PermissionError`. paramiko raises the same errors for a bad network."""
    try:
        yield
    except FileNotFoundError as error:
        raise PermissionError(EACCES, f"there is no key file {error.filename}") from error
    except paramiko.SSHException as error:
        message = str(error)
        if isinstance(error, (paramiko.AuthenticationException, paramiko.BadHostKeyException)):
            is_refusal = not re.search("timeout|EOF", message)
        else:
            is_refusal = bool(re.search("authentication methods|known_hosts|key file|Invalid key", message))
        if is_refusal:
            raise PermissionError(EACCES, f"{error} (check the user, and the password or key)") from error
        raise


@contextmanager
def _translating_errors() -> Iterator[None]:
    """Turn the bare `OSError` that paramiko raises for an unexplained refusal into a `RefusedError`."""
    try:
        yield
    except OSError as error:
        if type(error) is OSError and error.errno is None:
            raise RefusedError(*error.args) from error
        raise


class SftpConnection(ServerConnection):
    """A connection to an SFTP server."""

    def listing(self, path: str) -> list[FileInfo]:
        return super().listing(path or ".")

    def read(self, path: str, start: int | None, end: int | None) -> bytes:
        with self.fs.ftp.open(path, "rb") as file:
            start, end, _ = slice(start, end).indices(file.stat().st_size)
            count = max(end - start, 0)
            file.seek(start)
            content: bytes = file.read(count)
        if len(content) < count:  # paramiko may take the end of the connection for that of the file.
            raise EOFError(f"{path} ended early")
        return content

    def make_folder(self, path: str) -> None:
        with _translating_errors():
            self.fs.ftp.mkdir(path)

    def remove_folder(self, path: str) -> None:
        self.fs.ftp.rmdir(path)

    def remove(self, path: str) -> None:
        with _translating_errors():
            self.fs.ftp.remove(path)

    def rename(self, source: str, target: str) -> None:
        try:
            with _translating_errors():
                self.fs.ftp.posix_rename(source, target)
        except (RefusedError, PermissionError):  # `posix_rename` is an extension that some servers lack.
            with _translating_errors():
                self.fs.ftp.rename(source, target)
