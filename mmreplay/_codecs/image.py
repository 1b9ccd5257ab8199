"""The codecs that store each frame as an image file: JPEG and PNG.

JPEG goes through simplejpeg, which can read a header alone and which reports libjpeg-turbo's warnings.
imagecodecs does neither, and so would decode a cut-off JPEG file as grey. It serves for PNG.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any, ClassVar

import numpy as np

from mmreplay._codecs.base import Codec
from mmreplay._util.arguments import whole_number
from mmreplay._util.arrays import Array
from mmreplay._util.imports import importing, needing
from mmreplay.errors import ArgumentError

MAX_SIDE = 65_500  # This is JPEG's limit.
_MAX_EXTRA_BYTES = 1 << 20  # What a file may have for headers and comments.
_JPEG_CHANNELS = {"Gray": 1, "RGB": 3, "YCbCr": 3}  # The other colour spaces have 4.
_PNG_END_MARK = b"IEND\xaeB`\x82"
_PNG_TAIL_BYTES = 4096  # The end mark must lie within so many bytes of the file's end.


class ImageCodec(Codec):
    """A codec whose encoded values are image files.

    A *frame* is an array as the field has it: its channels may come first, last or not at all, and it may
    have further axes of size 1. An *image* is its pixels as a contiguous (height, width, channels) array.
    """

    name: ClassVar[str]  # What messages call the format.
    channels: ClassVar[tuple[int, ...]]  # The numbers of channels that it can hold.
    dtypes: ClassVar[tuple[str, ...]]
    usual_ratio: ClassVar[int]  # How many times smaller than its pixels a file usually is.

    @abstractmethod
    def _encode(self, image: Array) -> bytes:
        """Return the file for an image."""

    @abstractmethod
    def _decode(self, file: Any, image: Array) -> None:
        """Fill `image`, or raise a `ValueError` unless the file is whole and has that shape and dtype.

        The sizes in the file's header must never decide how much memory is allocated.
        """

    def _check(self, file: bytes, image_shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        """Raise what `_decode` would raise. A subclass may know a faster way than decoding."""
        self._decode(file, np.empty(image_shape, dtype))

    def _level_in(self, config: Mapping[str, Any], default: int) -> Any:
        """Return the level, which is the only option that a configuration may set."""
        for key, value in config.items():
            if value is not None and key not in ("id", "level"):
                raise ArgumentError(f"the codec {self.name} has no option {key!r:.60}")
        return default if config.get("level") is None else config["level"]

    def find_layout(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], bool] | None:
        """Return the shape of a frame's image, and whether the frame has its channels first.

        Return None if the codec cannot hold frames of this shape.
        """
        sizes = list(shape)
        while len(sizes) > 3 and 1 in sizes:
            sizes.remove(1)
        if len(sizes) == 2:
            sizes.append(1)
        if len(sizes) == 3 and max(sizes) <= MAX_SIDE:
            if sizes[2] in self.channels:
                return tuple(sizes), False
            if sizes[0] in self.channels:
                return (sizes[1], sizes[2], sizes[0]), sizes[0] > 1
        return None

    def _layout(self, shape: tuple[int, ...]) -> Any:
        """Like `find_layout`, for a shape that has passed `require_fit` and so has one."""
        return self.find_layout(shape)

    def require_fit(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        """Refuse frames that the codec cannot hold."""
        if dtype.name not in self.dtypes or self.find_layout(shape) is None:
            raise ArgumentError(
                f"{self.name} holds {' or '.join(self.dtypes)} images of up to {MAX_SIDE} pixels a side, "
                f"with {' or '.join(map(str, self.channels))} channels first or last; not {dtype} "
                f"{shape}. For stacked frames, pass dedupe=True and stack="
            )

    def documents(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> list[dict[str, Any]]:
        document = {"name": self.id, "configuration": self.settings}
        _, has_channels_first = self._layout(shape)
        if not has_channels_first:
            return [document]
        # Axis 0 of the chunk is the steps', so the frame's own axes count from 1.
        channel_axis = next(axis for axis, size in enumerate(shape, 1) if size > 1)
        order = [*(axis for axis in range(len(shape) + 1) if axis != channel_axis), channel_axis]
        return [{"name": "transpose", "configuration": {"order": order}}, document]

    def encode(self, value: Array) -> bytes:
        (height, width, channels), has_channels_first = self._layout(value.shape)
        if has_channels_first:
            return self._encode(np.stack(list(value.reshape(channels, height, width)), axis=-1))
        return self._encode(np.ascontiguousarray(value).reshape(height, width, channels))

    def decode_into(self, file: Any, frame: Array) -> None:
        """Fill a frame from a file, or raise a `ValueError` that says what is wrong with the file."""
        image_shape, has_channels_first = self._layout(frame.shape)
        _require_plausible_size(file, frame.nbytes)
        if frame.flags.c_contiguous and not has_channels_first:
            self._decode(file, frame.reshape(image_shape))
            return
        image = np.empty(image_shape, frame.dtype)
        self._decode(file, image)
        frame[...] = (image.transpose(2, 0, 1) if has_channels_first else image).reshape(frame.shape)

    def check(self, file: bytes, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        """Raise what `decode_into` would raise for a frame of this shape and dtype."""
        _require_plausible_size(file, math.prod(shape) * dtype.itemsize)
        self._check(file, self._layout(shape)[0], dtype)


def _require_plausible_size(file: Any, frame_bytes: int) -> None:
    max_bytes = 2 * frame_bytes + _MAX_EXTRA_BYTES
    if not 0 < len(file) <= max_bytes:
        raise ValueError(f"it has {len(file)} bytes, and may have from 1 to {max_bytes}")


@cache
def _import_extra(module: str, purpose: str) -> Any:
    with importing(), needing(module, f"{purpose} (the extra images)"):
        return import_module(module)


class Jpeg(ImageCodec):
    """JPEG, which is lossy. Its level is the quality."""

    id = "imagecodecs_jpeg"
    name = "JPEG"
    channels = (1, 3)
    dtypes = ("uint8",)
    usual_ratio = 16

    def _checked_settings(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return {"level": whole_number("JPEG's quality", self._level_in(config, default=90), 1, 100)}

    def _encode(self, image: Array) -> bytes:
        colours, subsampling = ("GRAY", "Gray") if image.shape[2] == 1 else ("RGB", "420")
        quality = self.settings["level"]
        file: bytes = _simplejpeg().encode_jpeg(image, quality, colours, subsampling, fastdct=False)
        return file

    def _decode(self, file: Any, image: Array) -> None:
        _require_jpeg_shape(file, image.shape)
        _simplejpeg().decode_jpeg(file, "GRAY" if image.shape[2] == 1 else "RGB", buffer=image)

    def _check(self, file: bytes, image_shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        _require_jpeg_shape(file, image_shape)
        # This decodes the image at an eighth of its size, which still reads every bit of the file.
        _simplejpeg().decode_jpeg(file, "GRAY", min_height=1, min_width=1)


def _require_jpeg_shape(file: Any, image_shape: tuple[int, ...]) -> None:
    try:
        height, width, colours, _ = _simplejpeg().decode_jpeg_header(file)
    except KeyError:
        raise ValueError("its colours or their sampling are of no usual kind") from None
    found = (height, width, _JPEG_CHANNELS.get(colours, 4))
    if found != image_shape:
        raise ValueError(f"its height, width and channels are {found}, not {image_shape}")


def _simplejpeg() -> Any:
    return _import_extra("simplejpeg", "JPEG")


class Png(ImageCodec):
    """PNG, which is lossless. Its level is zlib's."""

    id = "imagecodecs_png"
    name = "PNG"
    channels = (1, 2, 3, 4)
    dtypes = ("uint8", "uint16")
    usual_ratio = 2

    def _checked_settings(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return {"level": whole_number("PNG's level", self._level_in(config, default=1), 0, 9)}

    def _encode(self, image: Array) -> bytes:
        return bytes(_imagecodecs("png_encode")(_without_single_channel(image), **self.settings))

    def _decode(self, file: Any, image: Array) -> None:
        if _PNG_END_MARK not in bytes(file[-_PNG_TAIL_BYTES:]):
            raise ValueError("it is cut off")
        out = _without_single_channel(image)
        try:
            found = _imagecodecs("png_decode")(file, out=out)
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"it is damaged, or not {image.dtype} {out.shape} ({error})") from None
        if (found.shape, found.dtype) != (out.shape, out.dtype):
            raise ValueError(f"it is {found.dtype} {found.shape}, not {image.dtype} {out.shape}")


def _without_single_channel(image: Array) -> Array:
    return image.reshape(image.shape[:2]) if image.shape[2] == 1 else image


@cache
def _imagecodecs(function_name: str) -> Any:
    imagecodecs = _import_extra("imagecodecs", "PNG")
    with importing():  # The library imports each codec when that is first named.
        return getattr(imagecodecs, function_name)
