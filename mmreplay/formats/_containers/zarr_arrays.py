"""Reading the arrays in other people's Zarr stores, of version 2 or 3.

An array's metadata chooses the codecs that zarr-python runs, so it is checked before the array is opened.
"""

import json
import math
import posixpath
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import zarr

from mmreplay._util.imports import importing, needing
from mmreplay._util.trees import nest
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import IncompleteColumn, NotAColumn, as_text

_SAFE_CODECS = {
    *("blosc", "zstd", "zlib", "gzip", "lz4", "bz2", "lzma", "crc32c", "crc32", "adler32", "fletcher32"),
    *("bytes", "transpose", "sharding_indexed", "delta", "shuffle", "packbits", "bitround", "quantize"),
    "fixedscaleoffset",
}
_IMAGE_CODECS = {f"imagecodecs_{name}" for name in ("jpeg", "jpeg2k", "jpegxl", "png", "webp", "avif")}
_METADATA_FILES = (".zarray", ".zattrs", ".zgroup", "zarr.json")


class ZarrTree(dict[str, Any]):
    """The arrays of a Zarr store, and the `attrs` of its root group."""

    attrs: dict[str, Any]


def open_tree(store: Any, where: str, files: Sequence[str], read: Callable[[str], bytes]) -> ZarrTree:
    """Open every array in a store. `files` are all of the store's keys, and `read` gives a key's content."""

    def read_json(file: str) -> Any:
        return json.loads(read(file)) if file in files else {}

    attrs = read_json(".zattrs") | read_json("zarr.json").get("attributes", {})
    if "mmreplay" in attrs:
        raise FormatError(f"{where} is an mmreplay buffer already; `mmreplay snapshot` copies one")
    nodes = {
        posixpath.dirname(file): read_json(file)
        for file in files
        if posixpath.basename(file) in (".zarray", "zarr.json") and "/" in file
    }
    arrays = {path: metadata for path, metadata in nodes.items() if "shape" in metadata}
    chunk_files = (file for file in files if posixpath.basename(file) not in _METADATA_FILES)
    chunk_counts = Counter(_owning_array(file, arrays) for file in chunk_files)
    leaves = {
        tuple(path.split("/")): _as_leaf(_open_array(store, path, metadata), chunk_counts[path])
        for path, metadata in arrays.items()
    }
    tree = ZarrTree(nest(leaves.items()))
    tree.attrs = attrs
    return tree


def _owning_array(file: str, arrays: dict[str, Any]) -> str:
    """Return the path of the array that a file lies in, or "" if it lies in none."""
    while file and file not in arrays:
        file = posixpath.dirname(file)
    return file


def _as_leaf(array: Any, chunk_count: int) -> Any:
    """Return what stands for an array in the tree. `chunk_count` is how many chunk files it has."""
    if isinstance(array, NotAColumn):
        return array
    if not array.shape:
        return array[()]
    grid = zip(array.shape, array.shards or array.chunks, strict=True)
    absent = math.prod(-(-size // chunk) for size, chunk in grid) - chunk_count
    # Writers leave out chunks that hold only the fill value. That is common in flags and rewards, so only
    # an array with several values in a row is suspect.
    if absent > 0 and math.prod(array.shape[1:]) > 1:
        lack = f"lacks {absent} chunk files, which would read as {array.fill_value}"
        return IncompleteColumn(array.shape, array.dtype, lambda a, b: np.asarray(array[a:b]), lack)
    return array


def _open_array(store: Any, path: str, metadata: dict[str, Any]) -> Any:
    """Open an array of numbers if its codecs are safe. Return `NotAColumn` for any other dtype."""
    dtype = metadata.get("dtype", metadata.get("data_type"))
    codecs = {name.removeprefix("numcodecs.") for name in _codec_names(metadata)}
    version: Any = 2 if "dtype" in metadata else 3
    if dtype in ("string", "|O") and codecs - _SAFE_CODECS == {"vlen-utf8"}:
        text = zarr.open_array(store, path=path, mode="r", zarr_format=version)
        return NotAColumn("not numbers", as_text(text))
    if not isinstance(dtype, str) or not dtype.lstrip("<>|=").startswith(("b1", "bool", "i", "u", "f", "c")):
        return NotAColumn("not numbers")
    if unknown := codecs - _SAFE_CODECS - _IMAGE_CODECS:
        raise FormatError(f"{path} asks for the codec {min(unknown)!r:.40}, which is not among the safe ones")
    if codecs & _IMAGE_CODECS:
        with importing(), needing("imagecodecs", f"the codec of {path}"):
            from imagecodecs.numcodecs import register_codecs
        register_codecs(verbose=False)
    return zarr.open_array(store, path=path, mode="r", zarr_format=version)


def _codec_names(metadata: dict[str, Any]) -> Iterator[str]:
    """Yield the name of every codec in an array's metadata, including those inside other codecs."""
    codecs = [metadata.get("compressor")]
    for key in ("filters", "codecs", "index_codecs"):
        codecs += metadata.get(key) or ()
    for codec in filter(None, codecs):
        yield from (str(codec[key]) for key in ("id", "name") if key in codec)
        configuration = codec.get("configuration", {})
        yield from _codec_names(configuration)
        if "id" in configuration:
            yield str(configuration["id"])
