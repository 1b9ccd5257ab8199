"""Which sources an import has, and which of them a task has taken in already."""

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

FIRST, ALL = FIRST_SOURCE_ATTR, SOURCES_ATTR
MAX_SOURCES = 8000
_SUFFIXES = re.compile(
    r"(\.(gz|bz2|xz|zip|pkl|pickle|npy|npz|h5|hdf5|zarr|parquet|arrow|pt|pth|csv|tsv|txt|jsonl?|ndjson))+$"
)


def expanded(sources: Any, storage_options: Mapping[str, Any] | None) -> list[str]:
    """Each pattern gives its matches, in their natural order."""
    found: list[str] = []
    for source in sources if isinstance(sources, (list, tuple)) else [sources]:
        url = checked_url("source", source)
        found += _matches(url, storage_options) if re.search(r"[*?\[]", url) else [url]
    if not 0 < len(found) <= MAX_SOURCES:
        raise ArgumentError(
            f"an import takes 1 to {MAX_SOURCES} sources, not {len(found)}; a folder counts as one"
        )
    return found


def _matches(url: str, storage_options: Mapping[str, Any] | None) -> list[str]:
    if len(chain := protocols(url)) > 1 or chain[0] in ("http", "https"):
        return [url]
    with RemoteFiles(url, storage_options) as place:
        if place.kind(place.root) or not re.search(r"[*?\[]", place.root):
            return [url]
        if "://" not in url:
            matches = glob.glob(os.path.expanduser(url), recursive=True)
        else:
            matches = [
                url.removesuffix(place.root.lstrip("/")) + each.lstrip("/") for each in place.matches()
            ]
    if not matches:
        raise NotFoundError(ENOENT, f"there is no file {redact_url(url)}")
    return sorted(matches, key=natural_sort_key)


def address(url: str) -> str:
    return redact_url(url).partition("://")[2] if "://" in url else os.path.realpath(os.path.expanduser(url))


def default_name(roots: Sequence[str]) -> str:
    """Of several sources, that of the folder which they share."""
    root = posixpath.commonpath([f"/{redact_url(root)}" for root in roots])
    parts = [part for part in root.split("/") if part not in ("", "data", "main_data.hdf5", "storage")]
    return _SUFFIXES.sub("", parts[-1] if parts else "") or "data"


class Origin(NamedTuple):
    """As a task's attrs list it. Only digests, so that no path or signature is stored."""

    address: str
    stamp: str
    content: str

    @classmethod
    def of(cls, source: ImportSource, key: str | None) -> "Origin":
        """Each key of a file is a source of its own."""

        def keyed(text: str) -> str:
            return text and hashlib.sha256(ascii((text, key)).encode()).hexdigest()[:24]

        return cls(keyed(source.address), source.stamp(), keyed(source.digest()))

    def is_among(self, listed: Sequence[Sequence[str]], name: str) -> bool:
        """A copy counts too. One that has changed in its place is refused."""
        others = [Origin(*each) for each in listed]
        for other in others:
            if self.content == other.content if self.content and other.content else self[:2] == other[:2]:
                return True
        if any(other.address == self.address for other in others):
            raise ExistsError(
                EEXIST,
                f"{name} has changed since the task took it in. If all of its steps are new, rename it; if "
                "not, import it as another task, with --task",
            )
        return False


def is_same_first(
    stored: Any, given: Mapping[str, str], keys: Sequence[str] = ("from", "format", "stamp", "options")
) -> bool:
    """Release 1 kept a URL's query in the name."""
    return isinstance(stored, dict) and all(
        stored.get(key) == given[key]
        or (key == "from" and str(stored.get(key)).partition("?")[0] == given[key])
        for key in keys
    )
