"""Other people's Zarr stores, of version 2 or 3. Their metadata chooses codecs, so it is checked first."""

import json
import math
import posixpath
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import zarr

from mmreplay._util.arrays import Array
from mmreplay._util.imports import importing, needing
from mmreplay._util.trees import nest
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import IncompleteColumn, NotAColumn, as_text

_CODECS = {
    *("blosc", "zstd", "zlib", "gzip", "lz4", "bz2", "lzma", "crc32c", "crc32", "adler32", "fletcher32"),
    *("bytes", "transpose", "sharding_indexed", "delta", "shuffle", "packbits", "bitround", "quantize"),
    "fixedscaleoffset",
}
_IMAGE_CODECS = {f"imagecodecs_{name}" for name in ("jpeg", "jpeg2k", "jpegxl", "png", "webp", "avif")}


class Store(dict[str, Any]):
    attrs: dict[str, Any]


def open_tree(store: Any, name: str, files: Sequence[str], read: Callable[[str], bytes]) -> Store:
    """`files` are all that the store holds, and `read` gives one's content."""

    def document(file: str) -> Any:
        return json.loads(read(file)) if file in files else {}

    attrs = document(".zattrs") | document("zarr.json").get("attributes", {})
    if "mmreplay" in attrs:
        raise FormatError(f"{name} is an mmreplay buffer already; `mmreplay snapshot` copies one")
    documents = {
        posixpath.dirname(name): document(name)
        for name in files
        if posixpath.basename(name) in (".zarray", "zarr.json") and "/" in name
    }
    documents = {path: meta for path, meta in documents.items() if "shape" in meta}
    chunk_counts = Counter(_owner(name, documents) for name in files if not _is_metadata(name))
    arrays = []
    for path, meta in documents.items():
        array = _open_array(store, path, meta)
        if not isinstance(array, NotAColumn) and not array.shape:
            array = array[()]
        elif not isinstance(array, NotAColumn):
            grid = zip(array.shape, array.shards or array.chunks, strict=True)
            absent = math.prod(-(-size // chunk) for size, chunk in grid) - chunk_counts[path]
            if absent > 0 and _is_wide(array):
                lack = f"lacks {absent} chunk files, which would read as {array.fill_value}"
                array = IncompleteColumn(array.shape, array.dtype, partial(_rows, array), lack)
        arrays.append((tuple(path.split("/")), array))
    tree = Store(nest(arrays))
    tree.attrs = attrs
    return tree


def _rows(array: Any, start: int, stop: int) -> Array:
    return np.asarray(array[start:stop])


def _is_wide(array: Any) -> bool:
    """Writers leave out chunks that hold only the fill value, which is common in flags and rewards."""
    return math.prod(array.shape[1:]) > 1


def _is_metadata(name: str) -> bool:
    return posixpath.basename(name) in (".zarray", ".zattrs", ".zgroup", "zarr.json")


def _owner(name: str, documents: dict[str, Any]) -> str:
    while name and name not in documents:
        name = posixpath.dirname(name)
    return name


def _open_array(store: Any, path: str, meta: dict[str, Any]) -> Any:
    dtype = meta.get("dtype", meta.get("data_type"))
    codecs = {name.removeprefix("numcodecs.") for name in _codec_names(meta)}
    if dtype in ("string", "|O") and codecs - _CODECS == {"vlen-utf8"}:
        text = zarr.open_array(store, path=path, mode="r", zarr_format=2 if "dtype" in meta else 3)
        return NotAColumn("not numbers", as_text(text))
    if not isinstance(dtype, str) or not dtype.lstrip("<>|=").startswith(("b1", "bool", "i", "u", "f", "c")):
        return NotAColumn("not numbers")
    if unknown := codecs - _CODECS - _IMAGE_CODECS:
        raise FormatError(f"{path} asks for the codec {min(unknown)!r:.40}, which is not among the safe ones")
    if codecs & _IMAGE_CODECS:
        with importing(), needing("imagecodecs", f"the codec of {path}"):
            from imagecodecs.numcodecs import register_codecs
        register_codecs(verbose=False)
    return zarr.open_array(store, path=path, mode="r", zarr_format=2 if "dtype" in meta else 3)


def _codec_names(meta: dict[str, Any]) -> Iterator[str]:
    chains = [[meta.get("compressor")], *(meta.get(key) for key in ("filters", "codecs", "index_codecs"))]
    for codec in filter(None, (codec for chain in chains for codec in chain or ())):
        yield from (str(codec[key]) for key in ("id", "name") if key in codec)
        yield from _codec_names(configuration := codec.get("configuration", {}))
        if "id" in configuration:
            yield str(configuration["id"])
