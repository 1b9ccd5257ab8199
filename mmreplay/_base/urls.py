"""Places that fsspec can reach."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from mmreplay.errors import ArgumentError, ArgumentTypeError, MissingExtraError


def checked_url(name: str, url: Any) -> str:
    if not isinstance(url, (str, os.PathLike)):
        raise ArgumentTypeError(f"{name} must be a path or a URL, not {url!r:.60}")
    text = os.fsdecode(url)
    if not text or "\0" in text:
        raise ArgumentError(f"{name} must be a path or a URL, not {text!r}")
    return text


def file_system(url: str, storage_options: Mapping[str, Any] | None) -> tuple[Any, str]:
    """The file system of a URL or local path, and the path in it."""
    import fsspec  # It takes longer to import than all of this package.

    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise ArgumentTypeError(f"storage_options must be a dict, not {type(storage_options).__name__}")
    if url.startswith("file://"):
        url = unquote(re.sub("^file://(localhost(?=/))?", "", url))
    elif "://" not in url and re.match(r"\w+::", url):
        raise ArgumentError(f"{url} is a chained URL without a protocol; write file:// before the path")
    if "://" not in url:
        return fsspec.filesystem("file"), os.path.realpath(os.path.expanduser(url))
    try:
        fs, path = fsspec.url_to_fs(url, **(storage_options or {}))
    except ImportError as error:
        raise MissingExtraError(f"{shown(url)} needs another package: {error}") from error
    except (ValueError, TypeError) as error:
        raise ArgumentError(f"{shown(url)} cannot be used: {error}") from error
    return fs, path


def file_system_to_write(url: str, storage_options: Mapping[str, Any] | None) -> tuple[Any, str]:
    """Like `file_system`, less the places where fsspec would touch another file than is meant."""
    if "://" in url and re.search(r"(^|::)(\w+cache|cached)::", url):
        raise ArgumentError(f"{shown(url)} goes through a cache, which may be stale; give the plain URL")
    fs, path = file_system(url, storage_options)
    if not is_local(fs) and re.search(r"[*?\[]", path):
        raise ArgumentError(f"fsspec takes the *, ? or [ in {path!r} for a pattern; choose another name")
    return fs, path


def protocols(fs: Any) -> tuple[str, ...]:
    return (fs.protocol,) if isinstance(fs.protocol, str) else tuple(fs.protocol)


def is_local(fs: Any) -> bool:
    return "file" in protocols(fs)


def shown(url: str) -> str:
    """Without a password or a signature."""
    return re.sub(r"(?<=://)[^/@]*@|\?.*", "", url) if "://" in url else url
