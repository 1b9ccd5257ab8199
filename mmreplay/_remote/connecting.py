"""Opening the right kind of `Connection` for a URL, with the options that its file system needs."""

# fsspec needs this module. It cannot be imported while the interpreter exits, when a last backup may be made.
import concurrent.futures.thread  # noqa: F401
import logging
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any
from urllib.parse import unquote

from mmreplay._remote.connection import AsyncConnection, Connection, LocalConnection
from mmreplay._util.imports import importing
from mmreplay._util.urls import hides_separator, protocols, redact_message, redact_url
from mmreplay.errors import ArgumentError, MissingExtraError

# Local calls share no state, and calls in memory are single operations on a dict. The other file systems in
# this set run on fsspec's one event loop, over a pool of connections that replaces the broken ones.
_THREAD_SAFE = {"file", "local", "memory", "s3", "s3a", "gs", "gcs", "abfs", "az", "http", "https"}
_LOGGERS = ("fsspec", "fsspec.http", "fsspec.cached", "fsspec.caching")  # These log whole URLs.
_HTTP_TIMEOUT_S = 30


def is_thread_safe(url: str) -> bool:
    """Return whether several threads may use the URL's file system at once."""
    return _THREAD_SAFE.issuperset(protocols(url))


def open_connection(url: str, options: Mapping[str, Any], closing: ExitStack) -> tuple[Connection, str]:
    """Return a connection, and the path that the URL names in its file system.

    `options` are the user's storage options. The caller disconnects by closing `closing`.
    """
    with importing():
        import fsspec  # It takes longer to import than all of this package.

    if url.startswith("file://"):
        url = unquote(re.sub("^file://(localhost(?=/))?", "", url))
    elif "://" not in url and re.match(r"\w+::", url):
        raise ArgumentError(f"{url} is a chained URL without a protocol; write file:// before the path")
    if "://" not in url:
        with importing():
            return LocalConnection(fsspec.filesystem("file")), os.path.realpath(os.path.expanduser(url))
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_redact_log_record)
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


def _redact_log_record(record: logging.LogRecord) -> bool:
    """Take the credentials out of what fsspec logs, and let the record pass."""
    message = record.getMessage()
    if record.exc_info:
        message += f" {type(record.exc_info[1]).__name__}: {record.exc_info[1]}"
    record.msg, record.args, record.exc_info = redact_message(message), (), None
    return True


def _connect(url: str, options: dict[str, Any], closing: ExitStack) -> tuple[Connection, str]:
    """Adjust the options for each protocol in the URL's chain, and have fsspec create the file system.

    A chained URL, such as `zip://data::s3://bucket/file.zip`, has several protocols, the outermost first.
    Return what `open_connection` does.
    """
    with importing():
        import fsspec.asyn

        from mmreplay._remote import ftp

    chain = protocols(url)
    connection_class: type[Connection] = Connection
    with ExitStack() as logging_in:
        for protocol in chain:
            # These are the user's options for this protocol, from fsspec's configuration and from the call.
            given = fsspec.config.conf.get(protocol, {}) | options.get(protocol, {})
            if protocol == chain[0]:  # The options at the top level are for the outermost protocol.
                given |= options
            with importing():
                # The modules of all its base classes tell the kind of file system, even for a subclass.
                modules = {base.__module__ for base in fsspec.get_filesystem_class(protocol).__mro__}
            defaults: dict[str, Any] = {}
            if "fsspec.implementations.sftp" in modules:
                with importing():
                    from mmreplay._remote import sftp

                connection_class = sftp.SftpConnection
                address = fsspec.utils.infer_storage_options(url[url.find(f"{protocol}://") :])
                defaults = sftp.default_options(address | given, closing)
                options = _drop_options(("known_hosts",), options, protocol)  # paramiko has no such option.
                logging_in.enter_context(sftp.logging_in())
            elif "fsspec.implementations.ftp" in modules:
                connection_class = ftp.FtpConnection
                if len(chain) == 1:
                    options |= ftp.OPTIONS
                logging_in.enter_context(ftp.logging_in())
            elif "fsspec.implementations.http" in modules:
                options = _drop_options(("timeout", "client_kwargs"), options, protocol)
                options[protocol]["client_kwargs"] = _http_client_options(given)
            elif "s3fs.core" in modules and protocol != chain[0] and "default_block_size" not in given:
                # An archive opens the object by itself, and would read 50 MiB ahead at each seek.
                options[protocol] = options.get(protocol, {}) | {"default_block_size": 1 << 20}
            if protocol not in _THREAD_SAFE:  # Nobody else may share this instance of the file system.
                options[protocol] = defaults | options.get(protocol, {}) | {"skip_instance_cache": True}
        fs, path = fsspec.url_to_fs(url, **options)
    if len(chain) == 1 and is_thread_safe(url) and isinstance(fs, fsspec.asyn.AsyncFileSystem):
        return AsyncConnection(fs), path
    if chain[0] in ("file", "local"):
        return LocalConnection(fs), path
    if len(chain) > 1 or connection_class is Connection:
        return Connection(fs), path
    # Only SFTP and FTP servers are left here.
    closing.callback(fs.ftp.close if connection_class is ftp.FtpConnection else fs.client.close)
    return connection_class(fs), path


def _http_client_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return aiohttp's options, with a timeout that applies only while the server is silent.

    By default, aiohttp ends each request after five minutes in all. A user's own `ClientTimeout` is kept.
    """
    with importing():
        import aiohttp

    client = dict(given.get("client_kwargs") or {})
    timeout = given.get("timeout") or client.get("timeout") or _HTTP_TIMEOUT_S
    if not isinstance(timeout, aiohttp.ClientTimeout):
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=timeout, sock_read=timeout)
    return client | {"timeout": timeout}


def _drop_options(names: tuple[str, ...], options: dict[str, Any], protocol: str) -> dict[str, Any]:
    """Return the options without the named ones, whether those are at the top level or under the protocol."""
    nested = {key: value for key, value in options.get(protocol, {}).items() if key not in names}
    return {key: value for key, value in options.items() if key not in names} | {protocol: nested}
