"""PNG, by imagecodecs."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from mmreplay._codecs.image import ImageCodec, library
from mmreplay._util.arguments import whole_number
from mmreplay._util.arrays import Array
from mmreplay._util.imports import importing

_TAIL_BYTES = 4096  # In which its end mark must lie.


class Png(ImageCodec):
    id, name = "imagecodecs_png", "PNG"
    channels, dtypes, usual_ratio = (1, 2, 3, 4), ("uint8", "uint16"), 2

    @staticmethod
    def checked(config: Mapping[str, Any]) -> dict[str, Any]:
        Png._require_only(config, "level")
        level = config.get("level")
        return {"level": whole_number("PNG's level", 1 if level is None else level, 0, 9)}

    def _encode(self, image: Array) -> bytes:
        return bytes(_functions()[0](_plain(image), **self.settings))

    def _decode(self, file: Any, image: Array) -> None:
        if b"IEND\xaeB`\x82" not in bytes(file[-_TAIL_BYTES:]):
            raise ValueError("it is cut off")
        try:
            found = _functions()[1](file, out=(wanted := _plain(image)))
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"it is damaged, or not {image.dtype} {wanted.shape} ({error})") from None
        if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            raise ValueError(f"it is {found.dtype} {found.shape}, not {image.dtype} {wanted.shape}")


def _plain(image: Array) -> Array:
    return image.reshape(image.shape[:2]) if image.shape[2] == 1 else image


@cache
def _functions() -> tuple[Any, Any]:
    imagecodecs = library("imagecodecs", "PNG")
    with importing():  # It imports each codec when that is first named.
        return imagecodecs.png_encode, imagecodecs.png_decode
