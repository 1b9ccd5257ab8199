"""Blosc, by numcodecs."""

import struct
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from mmreplay._codecs.base import Compressor
from mmreplay._util.arguments import whole_number
from mmreplay._util.arrays import Array
from mmreplay._util.imports import importing
from mmreplay.errors import ArgumentError

_NAMES = ("lz4", "lz4hc", "blosclz", "zstd", "zlib")
_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
_LARGEST_BLOCK_BYTES = 715_827_542


class Blosc(Compressor):
    id = "blosc"

    @staticmethod
    def checked(config: Mapping[str, Any]) -> dict[str, Any]:
        if (name := config.get("cname")) not in _NAMES:
            raise ArgumentError(f"the codec Blosc must have one of the cnames {_NAMES}, not {name!r:.60}")
        return {
            "cname": name,
            "clevel": whole_number("Blosc's clevel", config.get("clevel", 5), 0, 9),
            "shuffle": whole_number("Blosc's shuffle", config.get("shuffle", 1), 0, 2),
            "blocksize": whole_number(
                "Blosc's blocksize", config.get("blocksize", 0), 0, _LARGEST_BLOCK_BYTES
            ),
        }

    def document(self, dtype: np.dtype[Any]) -> dict[str, Any]:
        more = {"shuffle": _SHUFFLES[self.settings["shuffle"]], "typesize": dtype.itemsize}
        return {"name": self.id, "configuration": self.settings | more}

    def encode(self, value: Array) -> bytes:
        return bytes(_library(**self.settings).encode(value.reshape(-1)))

    def decode_one(self, entry: memoryview, size_bytes: int) -> bytes | None:
        with suppress(RuntimeError, struct.error):
            # Blosc trusts the sizes in its header, and would read past the data.
            if struct.unpack_from("<4xI4xI", entry) == (size_bytes, len(entry)):
                return bytes(_library(**self.settings).decode(entry))
        return None


@cache
def _library(**settings: Any) -> Any:
    with importing():
        import multiprocessing

        import numcodecs

        # As zarr-python does. With threads of its own, Blosc takes a lock that Ctrl-C can leave held.
        numcodecs.blosc.use_threads = False
        codec = numcodecs.Blosc(**settings)
        # Its first call makes that lock all the same, which would fix the program's start method.
        method = multiprocessing.get_start_method(allow_none=True)
        codec.encode(b"\0")
        if method is None:
            multiprocessing.set_start_method(None, force=True)
    return codec
