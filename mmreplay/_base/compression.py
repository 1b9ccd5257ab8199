"""Compressing single values, with the C libraries inside numcodecs and with zlib.

The libraries are called directly where the build exposes them. The Python interface of Blosc takes a global
lock that Ctrl-C can leave held, and making that lock fixes the start method of `multiprocessing`. That of
zstd needs the GIL and a new context for each row, which take as long as a small row does.
"""

import ctypes
import importlib
import struct
import zlib
from collections.abc import Mapping
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmreplay._base.arguments import Ids
from mmreplay._kernel import core

Bytes = NDArray[np.uint8]
Config = Mapping[str, Any]

_BLOSC_HEADER_BYTES = 16
_GZIP = 31  # To zlib: the largest window, in gzip's framing.


def encode(config: Config, data: bytes, dtype: np.dtype[Any]) -> bytes:
    if config["id"] == "gzip":
        return zlib.compress(data, config["level"], _GZIP)
    if config["id"] == "blosc" and (functions := _blosc_functions()):
        out = ctypes.create_string_buffer(len(data) + _BLOSC_HEADER_BYTES)
        settings = (config["clevel"], config["shuffle"], dtype.itemsize)
        size = functions[0](
            *settings, len(data), data, out, len(out), config["cname"].encode(), config["blocksize"], 1
        )
        if size <= 0:
            raise MemoryError(f"Blosc failed with code {size}")
        return ctypes.string_at(out, size)
    return bytes(_numcodec(*config.items()).encode(np.frombuffer(data, dtype)))


def decode(config: Config, data: Bytes, edges: Ids, out: Bytes) -> int:
    """Decode `data[edges[i]:edges[i + 1]]` into `out[i]`. Returns an entry that is damaged, or -1."""
    if config["id"] == "zstd" and (functions := _zstd_functions()):
        return core.decode_zstd(functions, data, edges, out)
    fills = {"zstd": _zstd_fills, "blosc": _blosc_fills, "gzip": _gzip_fills}[config["id"]]
    for i, (start, stop) in enumerate(pairwise(edges.tolist())):
        try:
            if not fills(config, data[start:stop], out[i]):
                return i
        except (RuntimeError, ValueError, IndexError, struct.error, zlib.error):
            return i
    return -1


# Each says whether the entry has filled its row exactly. numcodecs would leave the rest of a row as it was.


def _gzip_fills(config: Config, entry: Bytes, row: Bytes) -> bool:
    stream = zlib.decompressobj(_GZIP)
    content = stream.decompress(entry.data, len(row) + 1)
    if whole := stream.eof and len(content) == len(row):
        row[:] = np.frombuffer(content, np.uint8)
    return whole


def _blosc_fills(config: Config, entry: Bytes, row: Bytes) -> bool:
    # Blosc trusts the sizes in its header, and would read past the data.
    if struct.unpack_from("<4xI4xI", entry.data) != (len(row), len(entry)):
        return False
    if functions := _blosc_functions():
        return bool(functions[1](entry.ctypes.data, row.ctypes.data, len(row), 1) == len(row))
    _numcodec(*config.items()).decode(entry, row)
    return True


def _zstd_fills(config: Config, entry: Bytes, row: Bytes) -> bool:
    # The frame's header states its content's size (RFC 8878, section 3.1.1.1).
    descriptor = int(entry[4])
    single_segment = descriptor >> 5 & 1
    offset = 6 - single_segment + (0, 1, 2, 4)[descriptor & 3]
    width = (single_segment, 2, 4, 8)[descriptor >> 6]
    if int.from_bytes(entry[offset : offset + width].tobytes(), "little") + 256 * (width == 2) != len(row):
        return False
    _numcodec(*config.items()).decode(entry, row)
    return True


@cache
def _numcodec(*items: tuple[str, Any]) -> Any:
    import numcodecs

    config = dict(items)
    return {"zstd": numcodecs.Zstd, "blosc": numcodecs.Blosc}[config.pop("id")](**config)


def _exposed(module: str, *names: str) -> tuple[Any, ...]:
    """Those C functions of one of numcodecs' modules, or none."""
    try:
        library = ctypes.CDLL(importlib.import_module(f"numcodecs.{module}").__file__)
        return tuple(getattr(library, name) for name in names)
    except (OSError, AttributeError):
        return ()


@cache
def _zstd_functions() -> tuple[int, ...]:
    found = _exposed("zstd", "ZSTD_createDCtx", "ZSTD_decompressDCtx", "ZSTD_freeDCtx")
    return tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in found)


@cache
def _blosc_functions() -> tuple[Any, ...]:
    if found := _exposed("blosc", "blosc_compress_ctx", "blosc_decompress_ctx"):
        number, size, address = ctypes.c_int, ctypes.c_size_t, ctypes.c_void_p
        found[0].argtypes = (number, number, size, size, address, address, size, address, size, number)
        found[1].argtypes = (address, address, size, number)
    return found
