"""The lossless codecs that work on any bytes: Zstandard, Blosc and gzip."""

import struct
import threading
import zlib
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmreplay._codecs.base import RAW, Codec
from mmreplay._util.arguments import checked_flag, whole_number
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.imports import importing
from mmreplay.errors import ArgumentError

_BLOSC_NAMES = ("lz4", "lz4hc", "blosclz", "zstd", "zlib")
_BLOSC_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
_BLOSC_MAX_BLOCK = 715_827_542
_GZIP_WBITS = 31  # This tells zlib to use its largest window, and gzip's header.

_zstd_compressors = threading.local()  # A compressor can serve only one thread at a time.


class Undecodable(Exception):
    """The encoded value at `index` is damaged, or holds a value of another size."""

    def __init__(self, index: int) -> None:
        self.index = index


class Compressor(Codec):
    """A codec that sees a value as bytes, and gives exactly those bytes back."""

    def documents(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> list[dict[str, Any]]:
        return [RAW, {"name": self.id, "configuration": self.settings}]

    @abstractmethod
    def _decode_one(self, encoded: memoryview, size_bytes: int) -> bytes | None:
        """Return the value's bytes, or None if it is damaged. Never allocate much more than `size_bytes`."""

    def decode(self, data: NDArray[np.uint8], edges: Ids, size_bytes: int) -> list[Any]:
        """Decode each `data[edges[i]:edges[i + 1]]` to a buffer of `size_bytes`, or raise `Undecodable`."""
        values = []
        for index, (start, stop) in enumerate(pairwise(edges.tolist())):
            value = self._decode_one(data[start:stop].data, size_bytes)
            if value is None or len(value) != size_bytes:
                raise Undecodable(index)
            values.append(value)
        return values


class Zstd(Compressor):
    """Zstandard, through python-zstandard, which can decode a whole batch in one call without the GIL."""

    id = "zstd"

    def _checked_settings(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "level": whole_number("zstd's level", config.get("level", 0), -131072, 22),
            "checksum": checked_flag("zstd's checksum", config.get("checksum", False)),
        }

    def encode(self, value: Array) -> bytes:
        level, checksum = self.settings.values()
        compressors, key = vars(_zstd_compressors), f"{level} {checksum}"
        if key not in compressors:
            compressors[key] = _zstandard().ZstdCompressor(level, write_checksum=checksum)
        return bytes(compressors[key].compress(value.data))

    def _decode_one(self, encoded: memoryview, size_bytes: int) -> bytes | None:
        zstandard = _zstandard()
        with suppress(zstandard.ZstdError):
            if zstandard.frame_content_size(encoded) == size_bytes:
                return bytes(zstandard.decompress(encoded))
        return None

    def decode(self, data: NDArray[np.uint8], edges: Ids, size_bytes: int) -> list[Any]:
        zstandard = _zstandard()
        # A build against the system's zstd lacks the call for whole batches.
        if len(data) and "multi_decompress_to_buffer" in zstandard.backend_features:
            segments = np.empty((len(edges) - 1, 2), np.int64)  # Each value's offset and size.
            segments[:, 0], segments[:, 1] = edges[:-1], edges[1:] - edges[:-1]
            encoded = zstandard.BufferWithSegments(data, segments.tobytes())
            sizes = struct.pack("=Q", size_bytes) * len(segments)
            with suppress(zstandard.ZstdError):  # Going one by one then tells which value is damaged.
                return list(zstandard.ZstdDecompressor().multi_decompress_to_buffer(encoded, sizes))
        return super().decode(data, edges, size_bytes)


@cache
def _zstandard() -> Any:
    with importing():
        import zstandard
    return zstandard


class Blosc(Compressor):
    """Blosc, through numcodecs. The shorthand "lz4" stands for one of its configurations."""

    id = "blosc"

    def _checked_settings(self, config: Mapping[str, Any]) -> dict[str, Any]:
        name = config.get("cname")
        if name not in _BLOSC_NAMES:
            raise ArgumentError(
                f"the codec Blosc must have one of the cnames {_BLOSC_NAMES}, not {name!r:.60}"
            )
        return {
            "cname": name,
            "clevel": whole_number("Blosc's clevel", config.get("clevel", 5), 0, 9),
            "shuffle": whole_number("Blosc's shuffle", config.get("shuffle", 1), 0, 2),
            "blocksize": whole_number("Blosc's blocksize", config.get("blocksize", 0), 0, _BLOSC_MAX_BLOCK),
        }

    def documents(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> list[dict[str, Any]]:
        for_zarr = {"shuffle": _BLOSC_SHUFFLES[self.settings["shuffle"]], "typesize": dtype.itemsize}
        return [RAW, {"name": self.id, "configuration": self.settings | for_zarr}]

    def encode(self, value: Array) -> bytes:
        return bytes(_numcodecs_blosc(**self.settings).encode(value.reshape(-1)))

    def _decode_one(self, encoded: memoryview, size_bytes: int) -> bytes | None:
        with suppress(RuntimeError, struct.error):
            # Blosc trusts the two sizes in its header, and would read past the data if they were wrong.
            if struct.unpack_from("<4xI4xI", encoded) == (size_bytes, len(encoded)):
                return bytes(_numcodecs_blosc(**self.settings).decode(encoded))
        return None


@cache
def _numcodecs_blosc(**settings: Any) -> Any:
    with importing():
        import multiprocessing

        import numcodecs

        # With threads of its own, Blosc takes a lock that Ctrl-C can leave held. zarr-python does this too.
        numcodecs.blosc.use_threads = False
        codec = numcodecs.Blosc(**settings)
        # The first call creates that lock all the same, which settles the program's start method for
        # multiprocessing. Make that call here, and leave the method open again if it was open.
        method = multiprocessing.get_start_method(allow_none=True)
        codec.encode(b"\0")
        if method is None:
            multiprocessing.set_start_method(None, force=True)
    return codec


class Gzip(Compressor):
    """gzip, through the standard library."""

    id = "gzip"

    def _checked_settings(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return {"level": whole_number("gzip's level", config.get("level", 1), 0, 9)}

    def encode(self, value: Array) -> bytes:
        return zlib.compress(value.data, self.settings["level"], _GZIP_WBITS)

    def _decode_one(self, encoded: memoryview, size_bytes: int) -> bytes | None:
        stream = zlib.decompressobj(_GZIP_WBITS)
        with suppress(zlib.error):
            content = stream.decompress(encoded, size_bytes + 1)
            return content if stream.eof else None
        return None
