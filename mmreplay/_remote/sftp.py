"""The connection to an SFTP server, which calls the paramiko client that fsspec has connected.

A server is only trusted if its key is in one of OpenSSH's `known_hosts` files.
"""

import base64
import hmac
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from errno import EACCES
from fnmatch import fnmatchcase
from threading import Timer
from typing import Any, NamedTuple

import paramiko

from mmreplay._remote.connection import FileInfo, RefusedError, ServerConnection

_TIMEOUT_S = 30
_USUAL_FILES = ("~/.ssh/known_hosts", "/etc/ssh/ssh_known_hosts")
_USUAL_PORT = 22


def default_options(given: Mapping[str, Any], closing: ExitStack) -> dict[str, Any]:
    """Return paramiko's options that make it trust only a known server, and limit every wait.

    `given` has the user's options, with the host and port. Closing `closing` ends the connection, even if
    logging in has failed.
    """
    timeout_s = given.get("timeout") or _TIMEOUT_S
    known = KnownHost(given.get("host", ""), given.get("port"), given.get("known_hosts"))

    class CheckedTransport(paramiko.Transport):
        """A transport that checks the server's key and limits every wait."""

        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords)
            closing.callback(self.close)

        def start_client(self, *arguments: Any, **keywords: Any) -> None:
            """Check the server's key before any login is sent. fsspec's client would accept any key."""
            security = self.get_security_options()
            # Ask first for the types of key that are on file for this server. An RSA key is on file as
            # "ssh-rsa", whichever hash its signatures use.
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
    """Turn a refused login into a `PermissionError`, so that it is not retried.

    paramiko raises the same classes of error for a bad network, so only their messages tell the two apart.
    """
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
    """A connection to an SFTP server. `fs.ftp` is fsspec's name for paramiko's SFTP client."""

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


# Checking a server's key


class _HostKeyLine(NamedTuple):
    """One line of a `known_hosts` file."""

    marker: str  # This is "@revoked" or "@cert-authority", or empty for an ordinary key.
    hosts: str  # This is a hashed name, or a list of patterns.
    key_type: str
    key: str


class KnownHost:
    """The keys that are on file for one server. A client should ask for a key of one of the `key_types`.

    paramiko's own reader knows neither patterns nor `@revoked`, and keeps one key of each type for a host.
    """

    def __init__(self, host: str, port: int | None, file: str | os.PathLike[str] | None) -> None:
        """Read the server's keys from `file`, or from the usual files if that is None."""
        self._host, self._port = host.lower(), int(port or _USUAL_PORT)
        self._name = self._host if self._port == _USUAL_PORT else f"[{self._host}]:{self._port}"
        self._files = [os.path.expanduser(each) for each in (_USUAL_FILES if file is None else [file])]
        lines = [line for each in self._files for line in _read_lines(each)]
        with_port = [line for line in lines if _matches(line.hosts, self._name)]
        without_port = [line for line in lines if _matches(line.hosts, self._host)]
        self._revoked = {line.key for line in with_port + without_port if line.marker == "@revoked"}
        # As in ssh, the lines for the host alone count if no line has the port.
        trusted = [line for line in with_port if not line.marker]
        trusted = trusted or [line for line in without_port if not line.marker]
        self._keys = {line.key for line in trusted}
        self.key_types = {line.key_type for line in trusted}

    def require(self, key: str) -> None:
        """Raise `PermissionError` unless the server is known by that key, which is in base64."""
        files = " or ".join(self._files)
        if key in self._revoked:
            raise PermissionError(EACCES, f"the host key of {self._name} is revoked in {files}")
        if not self._keys:
            raise PermissionError(
                EACCES,
                f"{self._name} is not a known host in {files}; connect once with `ssh -p {self._port} "
                f"{self._host}` and check its key, or name another file in the storage option `known_hosts`",
            )
        if key not in self._keys:
            raise PermissionError(
                EACCES,
                f"the host key of {self._name} is not the one in {files}, so this may be another server. If "
                f"you know that its key has changed, run `ssh-keygen -R '{self._name}'` and connect with ssh",
            )


def _read_lines(file: str) -> Iterator[_HostKeyLine]:
    """Yield the lines that hold a key. A missing file has none."""
    with suppress(FileNotFoundError, NotADirectoryError), open(file, errors="replace") as opened:
        for text in opened:
            words = text.split()
            if words and not words[0].startswith("@"):
                words.insert(0, "")  # The line has no marker.
            if len(words) >= 4 and not words[1].startswith("#"):
                yield _HostKeyLine(*words[:4])


def _matches(hosts: str, name: str) -> bool:
    """Return whether a line's hashed name, or its list of patterns, stands for that name."""
    if hosts.startswith("|1|"):
        with suppress(ValueError):
            salt, digest = map(base64.b64decode, hosts.removeprefix("|1|").split("|"))
            return hmac.digest(salt, name.encode(), "sha1") == digest
        return False
    patterns = hosts.lower().replace("[", "[[]").split(",")  # The brackets in "[host]:port" are no wildcard.
    matching = [pattern for pattern in patterns if fnmatchcase(name, pattern.removeprefix("!"))]
    return bool(matching) and not any(pattern.startswith("!") for pattern in matching)
