"""Finding the sources of an import, and recognising those that a task has imported before.

A task lists the `SourceFingerprint` of each source in the attr `SOURCES_ATTR`. It also describes the source
that created it in `FIRST_SOURCE_ATTR`, with the options, which is all that release 1 stored.
"""

import glob
import hashlib
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from errno import EEXIST, ENOENT
from typing import Any, NamedTuple

from mmreplay._format.record import FIRST_SOURCE_ATTR, SOURCES_ATTR
from mmreplay._remote.files import RemoteFiles
from mmreplay._util.urls import checked_url, protocols, redact_url
from mmreplay.errors import ArgumentError, ExistsError, NotFoundError
from mmreplay.formats._containers.source import ImportSource, natural_sort_key
from mmreplay.formats._reading.context import ImportContext

MAX_SOURCES = 8000
_WILDCARD = re.compile(r"[*?\[]")
_SUFFIXES = re.compile(
    r"(\.(gz|bz2|xz|zip|pkl|pickle|npy|npz|h5|hdf5|zarr|parquet|arrow|pt|pth|csv|tsv|txt|jsonl?|ndjson))+$"
)


def as_urls(sources: Any) -> list[str]:
    """Return the text of one source, or of each in a list."""
    listed = sources if isinstance(sources, (list, tuple)) else [sources]
    return [checked_url("source", source) for source in listed]


def expand_patterns(sources: Any, storage_options: Mapping[str, Any] | None) -> list[str]:
    """Return the URLs of one source or a list of them. A pattern gives its matches, in natural order."""
    urls: list[str] = []
    for url in as_urls(sources):
        urls += _find_matches(url, storage_options) if _WILDCARD.search(url) else [url]
    if not 0 < len(urls) <= MAX_SOURCES:
        raise ArgumentError(
            f"an import takes 1 to {MAX_SOURCES} sources, not {len(urls)}; a folder counts as one"
        )
    return urls


def _find_matches(url: str, storage_options: Mapping[str, Any] | None) -> list[str]:
    """Return a pattern's matches. A chained URL, a web address or an existing file is no pattern."""
    chain = protocols(url)
    if len(chain) > 1 or chain[0] in ("http", "https"):
        return [url]
    with RemoteFiles(url, storage_options) as files:
        if files.kind(files.root) or not _WILDCARD.search(files.root):
            return [url]
        if "://" in url:
            prefix = url.removesuffix(files.root.lstrip("/"))
            matches = [prefix + match.lstrip("/") for match in files.matches()]
        else:
            matches = glob.glob(os.path.expanduser(url), recursive=True)
    if not matches:
        raise NotFoundError(ENOENT, f"there is no file {redact_url(url)}")
    return sorted(matches, key=natural_sort_key)


def path_of(url: str) -> str:
    """Return a URL without its protocol and credentials, or the real path of a local file."""
    return redact_url(url).partition("://")[2] if "://" in url else os.path.realpath(os.path.expanduser(url))


def default_task_name(paths: Sequence[str]) -> str:
    """Name a task after its source's file or folder, or after the folder that several sources share."""
    common = posixpath.commonpath([f"/{redact_url(path)}" for path in paths])
    # Minari, TorchRL and others give these names to the parts of every data set, so they identify none.
    names = [name for name in common.split("/") if name not in ("", "data", "main_data.hdf5", "storage")]
    return _SUFFIXES.sub("", names[-1] if names else "") or "data"


class SourceFingerprint(NamedTuple):
    """How a task's attrs identify a source. It holds only digests, so that no path or signature is stored."""

    address: str  # A digest of where the source is.
    stamp: str  # A digest of its files' names, sizes and times.
    content: str  # A digest of its content, or "" if that would take a download.

    @classmethod
    def of(cls, source: ImportSource, key: str | None) -> "SourceFingerprint":
        """Return a source's fingerprint. Each `key` of a file counts as a source of its own."""

        def with_key(text: str) -> str:
            return text and hashlib.sha256(ascii((text, key)).encode()).hexdigest()[:24]

        return cls(with_key(source.address), source.stamp(), with_key(source.digest()))

    def is_among(self, listed: Sequence[Sequence[str]], name: str) -> bool:
        """Return whether this source, or a copy of it, is among the `listed` fingerprints.

        Raise `ExistsError` if its address is listed, but the source has changed. `name` is for that message.
        """
        others = [SourceFingerprint(*entry) for entry in listed]
        if any(map(self._is_same, others)):
            return True
        if any(other.address == self.address for other in others):
            raise ExistsError(
                EEXIST,
                f"{name} has changed since the task took it in. If all of its steps are new, rename it; if "
                "not, import it as another task, with --task",
            )
        return False

    def _is_same(self, other: "SourceFingerprint") -> bool:
        if self.content and other.content:
            return self.content == other.content
        return self.address == other.address and self.stamp == other.stamp


def describe_source(context: ImportContext) -> dict[str, str]:
    """Return what `FIRST_SOURCE_ATTR` holds if this source creates the task."""
    layout = context.layout
    options: list[Any] = [
        sorted(layout.map.items()),
        layout.derive_next_obs,
        layout.key,
        layout.rows,
        layout.second_axis,
    ]
    if layout.envs or layout.shuffled:  # Without them, the text is the one that release 1 wrote.
        options += [layout.envs, layout.shuffled]
    earlier = ("format", "map", "derive_next_obs", "key", "rows", "second_axis", "envs", "shuffled", "codec")
    if later := {name: value for name, value in layout.stated().items() if name not in earlier}:
        options.insert(0, later)
    name, stamp = context.source.basename, context.source.stamp()
    return {"from": name, "format": context.format, "stamp": stamp, "options": repr(tuple(options))}


def is_first_source(attrs: Mapping[str, Any], description: Mapping[str, str]) -> bool:
    """Return whether the task's first source has all the entries of that description."""
    stored = attrs.get(FIRST_SOURCE_ATTR)
    if not isinstance(stored, dict):
        return False
    without_query = str(stored.get("from")).partition("?")[0]  # Release 1 kept a URL's query in the name.
    return all(
        stored.get(key) == value
        or (key == "from" and without_query == value)
        or (key == "format" and {stored.get(key), value} == {"flat", "lists"})  # One reader has both.
        for key, value in description.items()
    )


def was_imported_by_release_1(
    attrs: Mapping[str, Any], description: Mapping[str, str], key: str | None
) -> bool:
    """Return whether this source created the task, and yet has no fingerprint in the task's attrs.

    That is so in a task from release 1. The source can then be recognised only by its name and its stamp.
    """
    compared = ("from", "stamp", "options") if key else ("from", "stamp")  # The options hold the key.
    stamps = {SourceFingerprint(*entry).stamp for entry in attrs.get(SOURCES_ATTR, ())}
    is_first = is_first_source(attrs, {name: description[name] for name in compared})
    return is_first and description["stamp"] not in stamps
