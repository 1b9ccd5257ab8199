"""Checking a server's key against OpenSSH's `known_hosts` files.

paramiko's own reader knows neither patterns nor `@revoked`, and keeps one key of each type for a host.
"""

import base64
import hmac
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from errno import EACCES
from typing import NamedTuple

_USUAL_FILES = ("~/.ssh/known_hosts", "/etc/ssh/ssh_known_hosts")
_USUAL_PORT = 22


class _HostKeyLine(NamedTuple):
    """One line of a `known_hosts` file."""

    marker: str  # This is "@revoked" or "@cert-authority", or empty for an ordinary key.
    hosts: str  # This is a hashed name, or a list of patterns.
    key_type: str
    key: str


class KnownHost:
    """The keys that are on file for one server. A client should ask for a key of one of the `key_types`."""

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
                words.insert(0, "")
            if len(words) >= 4 and not words[1].startswith("#"):
                yield _HostKeyLine(*words[:4])


def _matches(hosts: str, name: str) -> bool:
    """Return whether a line's hashed name, or its list of patterns, stands for that name."""
    if hosts.startswith("|1|"):
        with suppress(ValueError):
            salt, digest = map(base64.b64decode, hosts.removeprefix("|1|").split("|"))
            return hmac.digest(salt, name.encode(), "sha1") == digest
        return False
    is_named = False
    for pattern in hosts.lower().split(","):
        regex = re.escape(pattern.removeprefix("!")).replace(r"\*", ".*").replace(r"\?", ".")
        if re.fullmatch(regex, name):
            if pattern.startswith("!"):
                return False
            is_named = True
    return is_named
