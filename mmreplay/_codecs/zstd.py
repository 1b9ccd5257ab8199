"""Zstandard, by python-zstandard."""

import struct
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from mmreplay._codecs.base import Bytes, Compressor
from mmreplay._util.arguments import checked_flag, whole_number
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.imports import importing

_thread = threading.local()  # A context serves one thread at a time.


class Zstd(Compressor):
    id = "zstd"

    @staticmethod
    def checked(config: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "level": whole_number("zstd's level", config.get("level", 0), -131072, 22),
            "checksum": checked_flag("zstd's checksum", config.get("checksum", False)),
        }

    def encode(self, value: Array) -> bytes:
        level, checksum = self.settings.values()
        if (key := f"{level} {checksum}") not in (compressors := vars(_thread)):
            compressors[key] = _library().ZstdCompressor(level, write_checksum=checksum)
        return bytes(compressors[key].compress(value.data))

    def decode_one(self, entry: memoryview, size_bytes: int) -> bytes | None:
        zstandard = _library()
        with suppress(zstandard.ZstdError):
            if zstandard.frame_content_size(entry) == size_bytes:
                return bytes(zstandard.decompress(entry))
        return None

    def decode(self, data: Bytes, edges: Ids, size_bytes: int) -> list[Any]:
        """In one call without the GIL; one by one if an entry is damaged, or this build lacks the call."""
        zstandard = _library()
        if len(data) and "multi_decompress_to_buffer" in zstandard.backend_features:
            segments = np.empty((len(edges) - 1, 2), np.int64)
            segments[:, 0], segments[:, 1] = edges[:-1], edges[1:] - edges[:-1]
            entries = zstandard.BufferWithSegments(data, segments.tobytes())
            sizes = struct.pack("=Q", size_bytes) * len(segments)
            with suppress(zstandard.ZstdError):
                return list(zstandard.ZstdDecompressor().multi_decompress_to_buffer(entries, sizes))
        return super().decode(data, edges, size_bytes)


@cache
def _library() -> Any:
    with importing():
        import zstandard
    return zstandard
