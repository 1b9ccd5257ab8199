"""The list of the codecs that a field may have, and the ways in which users name them.

The list is closed, since a stored name must never choose code to run (numcodecs has a pickle codec).
"""

import re
from typing import Any

from mmreplay._codecs.base import Codec
from mmreplay._codecs.compressors import Blosc, Gzip, Zstd
from mmreplay._codecs.image import Jpeg, Png
from mmreplay.errors import ArgumentError

_CODECS: tuple[type[Codec], ...] = (Zstd, Blosc, Gzip, Jpeg, Png)
_SHORTHANDS: dict[str, dict[str, Any]] = {
    "zstd": {"id": "zstd", "level": 3},
    "lz4": {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 0},
    "jpeg": {"id": Jpeg.id},
    "png": {"id": Png.id},
}


def parse_codec(given: Any) -> Codec:
    """Return the codec for a shorthand, a codec object of numcodecs, or such an object's configuration."""
    config = given.get_config() if hasattr(given, "get_config") else given
    if isinstance(given, str):
        name = given.lower().replace("jpg", "jpeg")
        quality = re.fullmatch(r"jpeg:(\d{1,9})", name, re.ASCII)
        config = {"id": Jpeg.id, "level": int(quality[1])} if quality else _SHORTHANDS.get(name)
    for codec_class in _CODECS:
        if isinstance(config, dict) and config.get("id") == codec_class.id:
            return codec_class(config)
    raise ArgumentError(
        'codec must be "zstd", "lz4", "jpeg", "jpeg:<quality>", "png", or a Zstd, Blosc or GZip of '
        f"numcodecs, which Zarr v3 knows; not {given!r:.60}"
    )


def canonical_codec(given: Any) -> str | dict[str, Any]:
    """Return what `Field.codec` holds for a codec: its shorthand if it has one, or else its configuration."""
    config = parse_codec(given).config
    for name in _SHORTHANDS:
        if parse_codec(name).config == config:
            return name
    return f"jpeg:{config['level']}" if config["id"] == Jpeg.id else config
