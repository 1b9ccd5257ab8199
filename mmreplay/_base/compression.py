"""Compressing single values: zstd by python-zstandard, Blosc by numcodecs, and gzip by zlib."""

import struct
import threading
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmreplay._base.arguments import Ids
from mmreplay._base.imports import importing

Bytes = NDArray[np.uint8]
Config = Mapping[str, Any]

_GZIP = 31  # To zlib: the largest window, in gzip's framing.

_thread = threading.local()  # A zstd context serves one thread at a time.


class Undecodable(Exception):
    """The entry at `index` is damaged, or holds a value of another size."""

    def __init__(self, index: int) -> None:
        self.index = index


def encode(config: Config, data: bytes, dtype: np.dtype[Any]) -> bytes:
    if config["id"] == "gzip":
        return zlib.compress(data, config["level"], _GZIP)
    if config["id"] == "blosc":
        return bytes(_blosc(*config.items()).encode(np.frombuffer(data, dtype)))
    compressors = vars(_thread)
    if (key := f"{config['level']} {config['checksum']}") not in compressors:
        compressors[key] = _zstandard().ZstdCompressor(config["level"], write_checksum=config["checksum"])
    return bytes(compressors[key].compress(data))


def decode(config: Config, data: Bytes, edges: Ids, size_bytes: int) -> list[Any]:
    """A buffer of exactly `size_bytes` for each entry `data[edges[i]:edges[i + 1]]`."""
    if config["id"] == "zstd" and (together := _zstd_together(data, edges, size_bytes)) is not None:
        return together
    decode_one, values = _DECODERS[config["id"]], []
    for index, (start, stop) in enumerate(pairwise(edges.tolist())):
        value = decode_one(config, data[start:stop].data, size_bytes)
        if value is None or len(value) != size_bytes:
            raise Undecodable(index)
        values.append(value)
    return values


def _zstd_together(data: Bytes, edges: Ids, size_bytes: int) -> list[Any] | None:
    """In one call, without the GIL. None if an entry is damaged, or this build lacks the call."""
    zstandard = _zstandard()
    if len(data) and "multi_decompress_to_buffer" in zstandard.backend_features:
        segments = np.empty((len(edges) - 1, 2), np.int64)
        segments[:, 0], segments[:, 1] = edges[:-1], edges[1:] - edges[:-1]
        entries = zstandard.BufferWithSegments(data, segments.tobytes())
        sizes = struct.pack("=Q", size_bytes) * len(segments)
        with suppress(zstandard.ZstdError):
            return list(zstandard.ZstdDecompressor().multi_decompress_to_buffer(entries, sizes))
    return None


# Each gives None for a damaged entry, and never takes much more memory than the value should have.


def _gzip_value(config: Config, entry: memoryview, size_bytes: int) -> bytes | None:
    with suppress(zlib.error):
        content = (stream := zlib.decompressobj(_GZIP)).decompress(entry, size_bytes + 1)
        return content if stream.eof else None
    return None


def _blosc_value(config: Config, entry: memoryview, size_bytes: int) -> bytes | None:
    with suppress(RuntimeError, struct.error):
        # Blosc trusts the sizes in its header, and would read past the data.
        if struct.unpack_from("<4xI4xI", entry) == (size_bytes, len(entry)):
            return bytes(_blosc(*config.items()).decode(entry))
    return None


def _zstd_value(config: Config, entry: memoryview, size_bytes: int) -> bytes | None:
    zstandard = _zstandard()
    with suppress(zstandard.ZstdError):
        if zstandard.frame_content_size(entry) == size_bytes:
            return bytes(zstandard.decompress(entry))
    return None


_DECODERS: dict[str, Callable[[Config, memoryview, int], bytes | None]] = {
    "gzip": _gzip_value,
    "blosc": _blosc_value,
    "zstd": _zstd_value,
}


@cache
def _zstandard() -> Any:
    with importing():
        import zstandard
    return zstandard


@cache
def _blosc(*settings: tuple[str, Any]) -> Any:
    with importing():
        import multiprocessing

        import numcodecs

        # As zarr-python does. With threads of its own, Blosc takes a lock that Ctrl-C can leave held.
        numcodecs.blosc.use_threads = False
        codec = numcodecs.get_codec(dict(settings))
        # Its first call makes that lock all the same, which would fix the program's start method.
        method = multiprocessing.get_start_method(allow_none=True)
        codec.encode(b"\0")
        if method is None:
            multiprocessing.set_start_method(None, force=True)
    return codec
