"""gzip, by zlib."""

import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mmreplay._codecs.base import Compressor
from mmreplay._util.arguments import whole_number
from mmreplay._util.arrays import Array

_FRAMING = 31  # To zlib: the largest window, with gzip's header.


class Gzip(Compressor):
    id = "gzip"

    @staticmethod
    def checked(config: Mapping[str, Any]) -> dict[str, Any]:
        return {"level": whole_number("gzip's level", config.get("level", 1), 0, 9)}

    def encode(self, value: Array) -> bytes:
        return zlib.compress(value.data, self.settings["level"], _FRAMING)

    def decode_one(self, entry: memoryview, size_bytes: int) -> bytes | None:
        with suppress(zlib.error):
            content = (stream := zlib.decompressobj(_FRAMING)).decompress(entry, size_bytes + 1)
            return content if stream.eof else None
        return None
