"""The codecs that a field may have.

The list is closed, since a stored name must never choose code to run (numcodecs has a pickle codec).
"""

import re
from typing import Any

from mmreplay._codecs.base import Codec
from mmreplay._codecs.blosc import Blosc
from mmreplay._codecs.gzip import Gzip
from mmreplay._codecs.jpeg import Jpeg
from mmreplay._codecs.png import Png
from mmreplay._codecs.zstd import Zstd
from mmreplay.errors import ArgumentError

_CODECS: tuple[type[Codec], ...] = (Zstd, Blosc, Gzip, Jpeg, Png)
_SHORTHANDS: dict[str, dict[str, Any]] = {
    "zstd": {"id": "zstd", "level": 3},
    "lz4": {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 0},
    "jpeg": {"id": Jpeg.id},
    "png": {"id": Png.id},
}


def parse_codec(given: Any) -> Codec:
    """From a shorthand, a numcodecs codec or its configuration."""
    config: Any = given
    if isinstance(given, str):
        quality = re.fullmatch(r"jpeg:(\d{1,9})", name := given.lower().replace("jpg", "jpeg"), re.ASCII)
        config = {"id": Jpeg.id, "level": int(quality[1])} if quality else _SHORTHANDS.get(name)
    config = config.get_config() if hasattr(config, "get_config") else config
    for kind in _CODECS:
        if isinstance(config, dict) and config.get("id") == kind.id:
            return kind(config)
    raise ArgumentError(
        'codec must be "zstd", "lz4", "jpeg", "jpeg:<quality>", "png", or a Zstd, Blosc or GZip of '
        f"numcodecs, which Zarr v3 knows; not {given!r:.60}"
    )


def canonical_codec(given: Any) -> str | dict[str, Any]:
    """The one way in which a `Field` holds each codec: its shorthand, or else its whole configuration."""
    config = parse_codec(given).config
    otherwise = f"jpeg:{config['level']}" if config["id"] == Jpeg.id else config
    return next((name for name in _SHORTHANDS if parse_codec(name).config == config), otherwise)
