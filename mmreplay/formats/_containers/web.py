"""Sources on a web server. It may list nothing, ignore ranges and keep no times, so they are downloaded."""

import itertools
import json
import math
import os
import posixpath
from collections.abc import Callable, Collection, Iterator
from errno import ENOENT
from typing import Any

from mmreplay._files.staging import system_calls
from mmreplay._remote.files import RemoteFiles
from mmreplay._remote.transfers import run_in_threads
from mmreplay.errors import FormatError, NotFoundError

MAX_CHUNKS = 10_000_000
_STEMS = "obs observation state action act reward rew terminal terminated truncation truncated timeout done"
_USUAL = [
    *(f"{lead}{stem}{s}" for stem in _STEMS.split() for s in ("", "s") for lead in ("", "data/")),
    *(f"next_{stem}" for stem in ("obs", "observation", "observations", "state", "states")),
    *(f"data/{name}" for name in ("img", "image", "keypoint")),
    "meta/episode_ends",
    "episode_ends",
]


def download_store(
    place: RemoteFiles, dest: str, named: Collection[str], note: Callable[[str], None]
) -> bool:
    """Whether the place is a Zarr store. `named` are arrays to look for, beside the usual ones."""
    base, mark, query = place.root.partition("?")

    def fetch(key: str) -> bytes | None:
        if not {"", ".", ".."}.isdisjoint(key.split("/")):
            raise FormatError(f"{place.name} names {key!r:.60}, which is no key of a store")
        try:
            content = place.read(f"{base.rstrip('/')}/{key}{mark}{query}")
        except NotFoundError:
            return None
        with system_calls(dest):
            os.makedirs(os.path.dirname(path := os.path.join(dest, key)), exist_ok=True)
            with open(path, "wb") as file:
                file.write(content)
        return content

    if root := fetch("zarr.json"):
        document, listed = "zarr.json", (json.loads(root).get("consolidated_metadata") or {}).get("metadata")
    elif fetch(".zgroup"):
        fetch(".zattrs")
        keys = json.loads(fetch(".zmetadata") or "{}").get("metadata", ())
        document, listed = ".zarray", [posixpath.dirname(key) for key in keys if key.endswith("/.zarray")]
    else:
        return False
    if not listed:
        note(
            "the server lists nothing and the store has no consolidated metadata, so only arrays with the "
            "usual names were looked for; name others with --map NAME=NAME"
        )
    chunks: list[str] = []
    for name in dict.fromkeys(listed or [*_USUAL, *named]):
        if (content := fetch(f"{name}/{document}")) and "shape" in (meta := json.loads(content)):
            chunks += (f"{name}/{key}" for key in _chunk_keys(meta, MAX_CHUNKS - len(chunks), place.name))
        elif listed and not content:
            raise NotFoundError(ENOENT, f"{place.name} lists {name}, and lacks its {document}")
    run_in_threads(lambda key: fetch(key) is None, chunks, lambda *_: None, place.threads)
    return True


def _chunk_keys(meta: dict[str, Any], most: int, where: str) -> Iterator[str]:
    if "chunks" in meta:
        sizes, lead, separator = meta["chunks"], [], meta.get("dimension_separator") or "."
    else:
        sizes, encoding = meta["chunk_grid"]["configuration"]["chunk_shape"], meta["chunk_key_encoding"]
        lead = ["c"] * (encoding["name"] == "default")
        separator = encoding.get("configuration", {}).get("separator", "/" if lead else ".")
    counts = [-(-whole // part) for whole, part in zip(meta["shape"], sizes, strict=True)]
    if math.prod(max(count, 1) for count in counts) > most:
        raise FormatError(f"{where} has over {MAX_CHUNKS} chunks; download it, and import the folder")
    for place in itertools.product(*map(range, counts)):
        yield separator.join([*lead, *map(str, place)]) or "0"
