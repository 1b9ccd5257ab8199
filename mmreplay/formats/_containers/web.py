"""Downloading a file or a Zarr store from a web server, so that it can be imported.

A web server may list no folders, ignore requests for ranges and keep no times, so it is not read in place.
"""

import itertools
import json
import math
import os
import posixpath
from collections.abc import Callable, Collection, Iterator
from errno import EACCES, ENOENT
from typing import Any

from mmreplay._files.staging import system_calls
from mmreplay._remote.files import RemoteFiles
from mmreplay._remote.transfers import run_in_threads
from mmreplay.errors import FormatError, NotFoundError, StorageError

MAX_CHUNKS = 10_000_000
_STEMS = "obs observation state action act reward rew terminal terminated truncation truncated timeout done"
# These arrays are looked for in a store that does not list its own.
_USUAL_ARRAYS = [
    *(f"{lead}{stem}{s}" for stem in _STEMS.split() for s in ("", "s") for lead in ("", "data/")),
    *(f"next_{stem}" for stem in ("obs", "observation", "observations", "state", "states")),
    *(f"data/{name}" for name in ("img", "image", "keypoint")),
    "meta/episode_ends",
    "episode_ends",
]


def download(
    server: RemoteFiles, dest: str, array_names: Collection[str], note: Callable[[str], None]
) -> dict[str, Any]:
    """Copy the file or Zarr store at the server's URL to `dest`.

    `array_names` are arrays to look for in a store, beside the usual ones. `note` takes a message for the
    user. Return the server's details of a single file, or an empty dict for a store.
    """
    refusal = None
    try:
        info = server.info(server.root)
    except StorageError as error:
        if error.errno not in (ENOENT, EACCES):
            raise
        # A server may refuse a store's folder, and yet serve the files in it.
        refusal = error if error.errno == EACCES else None
    else:
        if info.get("mimetype") != "text/html":
            server.download(server.root, dest)
            return info
    if _download_store(server, dest, array_names, note):
        return {}
    raise refusal or NotFoundError(ENOENT, f"{server.name} is neither a file of data nor a Zarr store")


def _download_store(
    server: RemoteFiles, dest: str, array_names: Collection[str], note: Callable[[str], None]
) -> bool:
    """Download the metadata, and then every chunk that it implies. Return False if there is no store."""
    base, mark, query = server.root.partition("?")

    def fetch(key: str) -> bytes | None:
        """Download one file of the store and return its content, or return None if it is missing."""
        if not {"", ".", ".."}.isdisjoint(key.split("/")):
            raise FormatError(f"{server.name} names {key!r:.60}, which is no key of a store")
        try:
            content = server.read(f"{base.rstrip('/')}/{key}{mark}{query}")
        except NotFoundError:
            return None
        path = os.path.join(dest, key)
        with system_calls(dest):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                file.write(content)
        return content

    if root := fetch("zarr.json"):
        document = "zarr.json"
        listed = (json.loads(root).get("consolidated_metadata") or {}).get("metadata")
    elif fetch(".zgroup"):
        fetch(".zattrs")
        document = ".zarray"
        keys = json.loads(fetch(".zmetadata") or "{}").get("metadata", ())
        listed = [posixpath.dirname(key) for key in keys if key.endswith("/.zarray")]
    else:
        return False
    if not listed:
        note(
            "the server lists nothing and the store has no consolidated metadata, so only arrays with the "
            "usual names were looked for; name others with --map NAME=NAME"
        )
    chunks: list[str] = []
    for name in dict.fromkeys(listed or [*_USUAL_ARRAYS, *array_names]):
        content = fetch(f"{name}/{document}")
        if listed and not content:
            raise NotFoundError(ENOENT, f"{server.name} lists {name}, and lacks its {document}")
        metadata = json.loads(content or "{}")
        if "shape" in metadata:
            chunk_keys = _chunk_keys(metadata, MAX_CHUNKS - len(chunks), server.name)
            chunks += (f"{name}/{key}" for key in chunk_keys)
    # Each call returns only a bool, so that no chunk's content is held in memory.
    run_in_threads(lambda key: fetch(key) is None, chunks, lambda *_: None, server.threads)
    return True


def _chunk_keys(metadata: dict[str, Any], max_count: int, where: str) -> Iterator[str]:
    """Yield the key of every chunk that an array with this metadata can have, or refuse over `max_count`."""
    if "chunks" in metadata:  # This is version 2 of Zarr.
        sizes = metadata["chunks"]
        prefix = []
        separator = metadata.get("dimension_separator") or "."
    else:
        sizes = metadata["chunk_grid"]["configuration"]["chunk_shape"]
        encoding = metadata["chunk_key_encoding"]
        prefix = ["c"] if encoding["name"] == "default" else []
        separator = encoding.get("configuration", {}).get("separator", "/" if prefix else ".")
    counts = [-(-whole // part) for whole, part in zip(metadata["shape"], sizes, strict=True)]
    if math.prod(max(count, 1) for count in counts) > max_count:
        raise FormatError(f"{where} has over {MAX_CHUNKS} chunks; download it, and import the folder")
    for indices in itertools.product(*map(range, counts)):
        yield separator.join([*prefix, *map(str, indices)]) or "0"
