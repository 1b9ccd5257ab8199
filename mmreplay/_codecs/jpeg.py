"""JPEG, by simplejpeg."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmreplay._codecs.image import ImageCodec, library
from mmreplay._util.arguments import whole_number
from mmreplay._util.arrays import Array

QUALITY = 90
_CHANNELS = {"Gray": 1, "RGB": 3, "YCbCr": 3}


class Jpeg(ImageCodec):
    id, name = "imagecodecs_jpeg", "JPEG"
    channels, dtypes, usual_ratio = (1, 3), ("uint8",), 16

    @staticmethod
    def checked(config: Mapping[str, Any]) -> dict[str, Any]:
        Jpeg._require_only(config, "level")
        level = config.get("level")
        return {"level": whole_number("JPEG's quality", QUALITY if level is None else level, 1, 100)}

    def _encode(self, image: Array) -> bytes:
        options = ("GRAY", "Gray") if image.shape[2] == 1 else ("RGB", "420")
        file: bytes = _library().encode_jpeg(image, self.settings["level"], *options, fastdct=False)
        return file

    def _decode(self, file: Any, image: Array) -> None:
        _require_form(file, image.shape)
        _library().decode_jpeg(file, "GRAY" if image.shape[2] == 1 else "RGB", buffer=image)

    def _check(self, file: bytes, form: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        _require_form(file, form)
        # At an eighth of its size, which still reads every bit of it.
        _library().decode_jpeg(file, "GRAY", min_height=1, min_width=1)


def _require_form(file: Any, form: tuple[int, ...]) -> None:
    try:
        height, width, colours, _ = _library().decode_jpeg_header(file)
    except KeyError:
        raise ValueError("its colours or their sampling are of no usual kind") from None
    if (found := (height, width, _CHANNELS.get(colours, 4))) != form:
        raise ValueError(f"its height, width and channels are {found}, not {form}")


def _library() -> Any:
    return library("simplejpeg", "JPEG")
