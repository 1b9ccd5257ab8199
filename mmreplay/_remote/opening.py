"""From a URL to a session."""

# fsspec needs it, and it cannot be imported once the interpreter exits, when a last backup may be made.
import concurrent.futures.thread  # noqa: F401
import logging
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any
from urllib.parse import unquote

from mmreplay._remote.session import LocalSession, Session
from mmreplay._util.imports import importing
from mmreplay._util.urls import hides_separator, protocols, redact_message, redact_url
from mmreplay.errors import ArgumentError, MissingExtraError

# Local calls share no state, those in memory are single operations on a dict, and the rest run on fsspec's
# one event loop, over a pool of connections that mends itself.
_THREAD_SAFE = {"file", "local", "memory", "s3", "s3a", "gs", "gcs", "abfs", "az", "http", "https"}
_LOGGERS = ("fsspec", "fsspec.http", "fsspec.cached", "fsspec.caching")  # These log whole URLs.


def is_thread_safe(url: str) -> bool:
    return _THREAD_SAFE.issuperset(protocols(url))


def open_session(url: str, options: Mapping[str, Any], closing: ExitStack) -> tuple[Session, str]:
    """With the URL's path in it. Only a thread-safe file system may come from fsspec's cache of instances."""
    with importing():
        import fsspec  # It takes longer to import than all of this package.

    if url.startswith("file://"):
        url = unquote(re.sub("^file://(localhost(?=/))?", "", url))
    elif "://" not in url and re.match(r"\w+::", url):
        raise ArgumentError(f"{url} is a chained URL without a protocol; write file:// before the path")
    if "://" not in url:
        with importing():
            return LocalSession(fsspec.filesystem("file")), os.path.realpath(os.path.expanduser(url))
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_scrub_record)
    try:
        return _connect(url, dict(options), closing)
    except ImportError as error:
        raise MissingExtraError(f"{redact_url(url)} needs another package: {error}") from error
    except (ValueError, TypeError) as error:
        if hides_separator(url):  # The error may quote a part of the password.
            raise ArgumentError(
                f"{redact_url(url)} cannot be used; give the password as the storage option `password`"
            ) from None
        raise ArgumentError(f"{redact_url(url)} cannot be used: {redact_message(str(error), url)}") from None


def _scrub_record(record: logging.LogRecord) -> bool:
    """Take the credentials out of what fsspec logs, and let the record pass."""
    message = record.getMessage()
    if record.exc_info:
        message += f" {type(record.exc_info[1]).__name__}: {record.exc_info[1]}"
    record.msg, record.args, record.exc_info = redact_message(message), (), None
    return True


def _connect(url: str, options: dict[str, Any], closing: ExitStack) -> tuple[Session, str]:
    with importing():
        import fsspec.asyn

        from mmreplay._remote import ftp
        from mmreplay._remote.asynchronous import AsyncSession

    kind: type[Session] = Session
    with ExitStack() as logging_in:
        for protocol in (chain := protocols(url)):
            given = fsspec.config.conf.get(protocol, {}) | options.get(protocol, {})
            given |= options if protocol == chain[0] else {}
            with importing():
                modules = {base.__module__ for base in fsspec.get_filesystem_class(protocol).__mro__}
            ours: dict[str, Any] = {}
            if "fsspec.implementations.sftp" in modules:
                with importing():
                    from mmreplay._remote import sftp

                address = fsspec.utils.infer_storage_options(url[url.find(f"{protocol}://") :])
                kind, ours = sftp.SftpSession, sftp.options(address | given, closing)
                options = _without(("known_hosts",), options, protocol)  # paramiko has no such option.
                logging_in.enter_context(sftp.logging_in())
            elif "fsspec.implementations.ftp" in modules:
                kind, options = ftp.FtpSession, options | (ftp.OPTIONS if len(chain) == 1 else {})
                logging_in.enter_context(ftp.logging_in())
            elif "fsspec.implementations.http" in modules:
                with importing():
                    from mmreplay._remote import http

                options = _without(("timeout", "client_kwargs"), options, protocol)
                options[protocol] |= http.options(given)
            elif "s3fs.core" in modules and protocol != chain[0] and "default_block_size" not in given:
                # An archive opens the object by itself, and would read 50 MiB ahead at each jump.
                options[protocol] = options.get(protocol, {}) | {"default_block_size": 1 << 20}
            if protocol not in _THREAD_SAFE:
                options[protocol] = ours | options.get(protocol, {}) | {"skip_instance_cache": True}
        fs, path = fsspec.url_to_fs(url, **options)
    if len(chain) == 1 and is_thread_safe(url) and isinstance(fs, fsspec.asyn.AsyncFileSystem):
        return AsyncSession(fs), path
    if len(chain) > 1 or kind is Session:
        return (LocalSession if chain[0] in ("file", "local") else Session)(fs), path
    closing.callback(fs.ftp.close if kind is ftp.FtpSession else fs.client.close)
    return kind(fs), path


def _without(names: tuple[str, ...], options: dict[str, Any], protocol: str) -> dict[str, Any]:
    """Return the options without those, whether they are given at the top or under the protocol."""
    own = {key: value for key, value in options.get(protocol, {}).items() if key not in names}
    return {key: value for key, value in options.items() if key not in names} | {protocol: own}
