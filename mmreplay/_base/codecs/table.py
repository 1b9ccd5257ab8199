"""The codecs that a field may have.

The list is closed, since a stored name must never choose code to run (numcodecs has a pickle codec).
"""

from typing import Any

from mmreplay._base.codecs.blosc import Blosc
from mmreplay._base.codecs.codec import Codec
from mmreplay._base.codecs.gzip import Gzip
from mmreplay._base.codecs.zstd import Zstd
from mmreplay.errors import ArgumentError

_CODECS: tuple[type[Codec], ...] = (Zstd, Blosc, Gzip)
_SHORTHANDS: dict[str, dict[str, Any]] = {
    "zstd": {"id": "zstd", "level": 3},
    "lz4": {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 0},
}


def codec_of(given: Any) -> Codec:
    """From a shorthand, a numcodecs codec or its configuration."""
    config: Any = _SHORTHANDS.get(given) if isinstance(given, str) else given
    config = config.get_config() if hasattr(config, "get_config") else config
    for kind in _CODECS:
        if isinstance(config, dict) and config.get("id") == kind.id:
            return kind(config)
    raise ArgumentError(
        f'codec must be "zstd", "lz4", or a Zstd, Blosc or GZip of numcodecs, which Zarr v3 knows; '
        f"not {given!r:.60}"
    )


def plainly(given: Any) -> str | dict[str, Any]:
    """The one way in which a `Field` holds each codec: its shorthand, or else its whole configuration."""
    config = codec_of(given).config
    return next((name for name in _SHORTHANDS if codec_of(name).config == config), config)
