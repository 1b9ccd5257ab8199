"""The compression that a field may have: the codecs of numcodecs that every Zarr v3 reader knows.

The list is closed, since a stored name must never choose code to run (numcodecs has a pickle codec).
"""

import json
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from mmreplay._base.arguments import flag, whole_number
from mmreplay._base.lazy import lazy
from mmreplay.errors import ArgumentError

_SHORTHANDS: dict[str, dict[str, Any]] = {
    "zstd": {"id": "zstd", "level": 3},
    "lz4": {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 0},
}
_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
_LARGEST_BLOSC_BLOCK_BYTES = 715_827_542


@dataclass(frozen=True)
class Codec:
    """A numcodecs configuration, checked. Safe between threads."""

    text: str

    @classmethod
    def of(cls, codec: Any) -> Self:
        """From a shorthand, a numcodecs codec or its configuration."""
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
                "blocksize": whole_number(
                    "Blosc's blocksize", config.get("blocksize", 0), 0, _LARGEST_BLOSC_BLOCK_BYTES
                ),
            }
        else:
            raise ArgumentError(
                f'codec must be "zstd", "lz4", or a Zstd, Blosc or GZip of numcodecs, which Zarr v3 knows; '
                f"not {codec!r:.60}"
            )
        return cls(json.dumps({"id": name, **checked}))

    @lazy
    def config(self) -> dict[str, Any]:
        """Shared, so not to be changed."""
        return dict(json.loads(self.text))

    @property
    def argument(self) -> str | dict[str, Any]:
        """As `Field` takes it."""
        return next((name for name in _SHORTHANDS if Codec.of(name) == self), dict(self.config))

    def document(self, dtype: np.dtype[Any]) -> dict[str, Any]:
        """As Zarr v3 writes it."""
        config = dict(self.config)
        name = config.pop("id")
        if name == "blosc":
            config |= {"shuffle": _SHUFFLES[config["shuffle"]], "typesize": dtype.itemsize}
        return {"name": name, "configuration": config}
