"""The compression that a field may have: the codecs of numcodecs that every Zarr v3 reader knows.

The list is closed, since a stored name must never choose code to run (numcodecs has a pickle codec).
"""

import ctypes
import json
import struct
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mmreplay._base.arguments import Ids, flag, whole_number
from mmreplay._kernel import core
from mmreplay.errors import ArgumentError

_SHORTHANDS: dict[str, dict[str, Any]] = {
    "zstd": {"id": "zstd", "level": 3},
    "lz4": {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 0},
}
_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class Codec:
    """A numcodecs configuration, checked. Safe between threads."""

    text: str

    @classmethod
    def of(cls, codec: Any) -> Self:
        """From a shorthand, a numcodecs codec or its configuration."""
        if isinstance(codec, cls):
            return codec
        config: Any = _SHORTHANDS.get(codec) if isinstance(codec, str) else codec
        config = config.get_config() if hasattr(config, "get_config") else config
        name = config.get("id") if isinstance(config, dict) else None
        checked: dict[str, Any]
        if name == "zstd":
            level = whole_number("zstd's level", config.get("level", 0), -131072, 22)
            checked = {"level": level, "checksum": flag("zstd's checksum", config.get("checksum", False))}
        elif name == "gzip":
            checked = {"level": whole_number("gzip's level", config.get("level", 1), 0, 9)}
        elif name == "blosc" and config.get("cname") in ("lz4", "lz4hc", "blosclz", "zstd", "zlib"):
            checked = {
                "cname": config["cname"],
                "clevel": whole_number("Blosc's clevel", config.get("clevel", 5), 0, 9),
                "shuffle": whole_number("Blosc's shuffle", config.get("shuffle", 1), 0, 2),
                "blocksize": whole_number("Blosc's blocksize", config.get("blocksize", 0), 0, 1 << 30),
            }
        else:
            raise ArgumentError(
                f'codec must be "zstd", "lz4", or a Zstd, Blosc or GZip of numcodecs, which Zarr v3 knows; '
                f"not {codec!r:.60}"
            )
        return cls(json.dumps({"id": name, **checked}))

    @property
    def config(self) -> dict[str, Any]:
        return dict(json.loads(self.text))

    def __repr__(self) -> str:
        return next((repr(name) for name in _SHORTHANDS if Codec.of(name) == self), self.text)

    def document(self, dtype: np.dtype[Any]) -> dict[str, Any]:
        """As Zarr v3 writes it."""
        config = self.config
        name = config.pop("id")
        if name == "blosc":
            config |= {"shuffle": _SHUFFLES[config["shuffle"]], "typesize": dtype.itemsize}
        return {"name": name, "configuration": config}

    def encode(self, data: bytes, dtype: np.dtype[Any]) -> bytes:
        return bytes(_implementation(self.text).encode(np.frombuffer(data, dtype)))

    def decode(self, data: Bytes, edges: Ids, out: Bytes) -> int:
        """Decode `data[edges[i]:edges[i + 1]]` into `out[i]`. Returns an entry that is damaged, or -1."""
        codec = _implementation(self.text)
        if codec.codec_id == "zstd" and (functions := _zstd_functions()):
            return core.decode_zstd(functions, data, edges, out)
        for i, (start, stop) in enumerate(pairwise(edges.tolist())):
            # Blosc trusts the sizes in its header, and would read past the data.
            if codec.codec_id == "blosc" and (
                stop - start < 16
                or struct.unpack_from("<I4xI", data.data, start + 4) != (out.shape[1], stop - start)
            ):
                return i
            try:
                codec.decode(data[start:stop], out[i])
            except Exception:  # Each codec has errors of its own.
                return i
        return -1


@cache
def _implementation(text: str) -> Any:
    import numcodecs

    config = json.loads(text)
    return {"zstd": numcodecs.Zstd, "blosc": numcodecs.Blosc, "gzip": numcodecs.GZip}[config.pop("id")](
        **config
    )


@cache
def _zstd_functions() -> tuple[int, ...]:
    """The zstd inside numcodecs, if its build exposes it.

    Through Python, each row would need the GIL and a new context, which take as long as a small row does.
    """
    import numcodecs.zstd

    try:
        library = ctypes.CDLL(numcodecs.zstd.__file__)
        found = (library.ZSTD_createDCtx, library.ZSTD_decompressDCtx, library.ZSTD_freeDCtx)
    except (OSError, AttributeError):
        return ()
    return tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in found)
