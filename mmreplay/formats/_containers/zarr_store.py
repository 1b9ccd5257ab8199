"""Reading other people's Zarr stores, of version 2 or 3, and giving zarr-python access to any files.

An array's metadata chooses the codecs that zarr-python runs, so it is checked before the array is opened.
"""

import asyncio
import json
import math
import posixpath
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store, SuffixByteRequest
from zarr.storage import LocalStore

from mmreplay._remote.transfers import Cancellation
from mmreplay._util.imports import importing, needing
from mmreplay._util.trees import nest
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import IncompleteColumn, NotAColumn, as_text

# A codec that is not listed here is refused, since some, such as `pickle`, would run code from the file.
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
    """Open every array in a store or a local folder. `files` are its keys, and `read` reads one of them."""
    store = LocalStore(store, read_only=True) if isinstance(store, str) else store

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
    leaves = {path: _open_array(store, path, arrays[path], chunk_counts[path]) for path in arrays}
    tree = ZarrTree(nest((tuple(path.split("/")), leaf) for path, leaf in leaves.items()))
    tree.attrs = attrs
    return tree


def _owning_array(file: str, arrays: dict[str, Any]) -> str:
    """Return the path of the array that a file lies in, or "" if it lies in none."""
    while file and file not in arrays:
        file = posixpath.dirname(file)
    return file


def _open_array(store: Any, path: str, metadata: dict[str, Any], chunk_count: int) -> Any:
    """Return an array as a column, a scalar or `NotAColumn`. Raise `FormatError` if a codec is not safe.

    `chunk_count` is the number of chunk files that the store has for this array.
    """
    dtype = metadata.get("dtype", metadata.get("data_type"))
    codecs = {name.removeprefix("numcodecs.") for name in _codec_names(metadata)}
    version: Any = 2 if "dtype" in metadata else 3
    if dtype in ("string", "|O") and codecs - _SAFE_CODECS == {"vlen-utf8"}:
        return as_text(zarr.open_array(store, path=path, mode="r", zarr_format=version))
    if not isinstance(dtype, str) or not dtype.lstrip("<>|=").startswith(("b1", "bool", "i", "u", "f", "c")):
        return NotAColumn("not numbers")
    if unknown := codecs - _SAFE_CODECS - _IMAGE_CODECS:
        raise FormatError(f"{path} asks for the codec {min(unknown)!r:.40}, which is not among the safe ones")
    if codecs & _IMAGE_CODECS:
        with importing(), needing("imagecodecs", f"the codec of {path}"):
            from imagecodecs.numcodecs import register_codecs
        register_codecs(verbose=False)
    array: Any = zarr.open_array(store, path=path, mode="r", zarr_format=version)
    if not array.shape:
        return array[()]
    grid = zip(array.shape, array.shards or array.chunks, strict=True)
    # `-(-a // b)` divides and rounds up.
    absent = math.prod(-(-size // chunk) for size, chunk in grid) - chunk_count
    # Writers leave out chunks that hold only the fill value. That is common in flags and rewards, so only
    # an array with several values in a row is suspect.
    if absent > 0 and math.prod(array.shape[1:]) > 1:
        missing = f"lacks {absent} chunk files, which would read as {array.fill_value}"
        return IncompleteColumn(array.shape, array.dtype, lambda a, b: np.asarray(array[a:b]), missing)
    return array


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


class CallbackStore(Store):
    """A Zarr store over plain functions that read and write files.

    It knows its keys beforehand: those that it is given, and those that are written to it. A file that cannot
    be read therefore raises an error. Other stores may take it for a missing chunk, and return fill values.

    `read` takes a key and the bounds of a slice. Without `write`, the store is read-only. At most `threads`
    calls of those two run at once, and none starts after `close`.
    """

    supports_writes = supports_listing = True
    supports_deletes = supports_partial_writes = False

    def __init__(
        self,
        keys: Iterable[str],
        threads: int,
        read: Callable[[str, int | None, int | None], bytes],
        write: Callable[[str, bytes], None] | None = None,
    ) -> None:
        super().__init__(read_only=write is None)
        self._keys, self._read, self._write = set(keys), read, write
        self._documents: dict[str, bytes] = {}  # zarr reads the metadata that it wrote many times.
        self._pool = ThreadPoolExecutor(threads, "mmreplay-zarr")
        self._read_cancellation = Cancellation()

    def __eq__(self, other: object) -> bool:
        return self is other

    def close(self) -> None:
        """Cancel the reads and wait for the writes. When one call fails, zarr leaves the others running."""
        self._read_cancellation.is_set = True
        self._pool.shutdown(cancel_futures=True)
        super().close()

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if key not in self._keys:
            return None
        if key in self._documents and byte_range is None:
            return prototype.buffer.from_bytes(self._documents[key])
        reading = self._pool.submit(self._read_cancellation.run, self._read, key, *_bounds(byte_range))
        return prototype.buffer.from_bytes(await asyncio.wrap_future(reading))

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[tuple[str, Any]]) -> Any:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return key in self._keys

    async def set(self, key: str, value: Any) -> None:
        if self._write is None:
            raise NotImplementedError("the store is read-only")
        await asyncio.wrap_future(self._pool.submit(self._write, key, value.to_bytes()))
        self._keys.add(key)
        if key.endswith("zarr.json"):
            self._documents[key] = value.to_bytes()

    async def set_partial_values(self, key_start_values: Any) -> None:
        """Older releases of zarr require this method, but it is never called."""
        raise NotImplementedError

    async def delete(self, key: str) -> None:
        if key in self._keys:
            raise NotImplementedError("the store deletes nothing")

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for key in sorted(key for key in self._keys if key.startswith(prefix)):
            yield key

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        folder = f"{prefix.rstrip('/')}/".lstrip("/")
        inside = (key.removeprefix(folder) for key in self._keys if key.startswith(folder))
        for name in sorted({key.partition("/")[0] for key in inside}):
            yield name


def _bounds(byte_range: Any) -> tuple[int | None, int | None]:
    """Return the start and the end of the slice that one of zarr's requests asks for."""
    if isinstance(byte_range, RangeByteRequest):
        return byte_range.start, byte_range.end
    if isinstance(byte_range, OffsetByteRequest):
        return byte_range.offset, None
    return (-byte_range.suffix if isinstance(byte_range, SuffixByteRequest) else None), None
