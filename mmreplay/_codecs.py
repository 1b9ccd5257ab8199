"""The codecs that can compress a field's values, and the ways in which users name them.

To add one, write a subclass of `Compressor` or of `ImageCodec`, and list it in `_CODECS`. That list is
closed, since a stored name must never choose code to run (numcodecs has a pickle codec).

Codecs are called through their libraries' Python interfaces, never by C symbol, since another library in the
process may export the same symbols.
"""

import math
import re
import struct
import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from mmreplay._util.arguments import checked_flag, whole_number
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.imports import importing, needing
from mmreplay.errors import ArgumentError

RAW = {"name": "bytes", "configuration": {"endian": "little"}}
"""How a Zarr document describes values that are stored as a plain C array."""


class Codec(ABC):
    """Compresses one value at a time. It is safe to use from several threads."""

    id: ClassVar[str]  # The name by which numcodecs and Zarr know the codec.

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.settings = self._checked_settings(config)

    @abstractmethod
    def _checked_settings(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Check a numcodecs configuration, and return all of the codec's settings, defaults included."""

    @property
    def config(self) -> dict[str, Any]:
        """The whole configuration, as numcodecs writes it."""
        return {"id": self.id, **self.settings}

    @abstractmethod
    def documents(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> list[dict[str, Any]]:
        """Return the `codecs` that a Zarr v3 document lists for a chunk that holds one such value."""

    @abstractmethod
    def encode(self, value: Array) -> bytes:
        """Compress a contiguous array."""


# The lossless codecs that work on any bytes: Zstandard, Blosc and gzip

_CNAMES = ("lz4", "lz4hc", "blosclz", "zstd", "zlib")  # Blosc's inner compressors, which it calls cnames.
_BLOSC_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
_BLOSC_MAX_BLOCK = 715_827_542  # This is c-blosc's `BLOSC_MAX_BLOCKSIZE`.
_GZIP_WBITS = 31  # This tells zlib to use its largest window, and gzip's header.

_zstd_compressors = threading.local()  # A compressor can serve only one thread at a time.


class Undecodable(Exception):
    """The encoded value at `index` is damaged, or holds a value of another size."""

    def __init__(self, index: int) -> None:
        self.index = index


class Compressor(Codec):
    """A codec that sees a value as bytes, and gives exactly those bytes back."""

    def documents(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> list[dict[str, Any]]:
        return [RAW, {"name": self.id, "configuration": self.settings}]

    @abstractmethod
    def _decode_one(self, encoded: memoryview, size_bytes: int) -> bytes | None:
        """Return the value's bytes, or None if it is damaged. Never allocate much more than `size_bytes`."""

    def decode(self, data: NDArray[np.uint8], edges: Ids, size_bytes: int) -> list[Any]:
        """Decode each `data[edges[i]:edges[i + 1]]` to a buffer of `size_bytes`, or raise `Undecodable`."""
        values = []
        for index, (start, stop) in enumerate(pairwise(edges.tolist())):
            value = self._decode_one(data[start:stop].data, size_bytes)
            if value is None or len(value) != size_bytes:
                raise Undecodable(index)
            values.append(value)
        return values


class Zstd(Compressor):
    """Zstandard, through python-zstandard, which can decode a whole batch in one call without the GIL."""

    id = "zstd"

    def _checked_settings(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "level": whole_number("zstd's level", config.get("level", 0), -131072, 22),
            "checksum": checked_flag("zstd's checksum", config.get("checksum", False)),
        }

    def encode(self, value: Array) -> bytes:
        level, checksum = self.settings.values()
        compressors, key = vars(_zstd_compressors), f"{level} {checksum}"
        if key not in compressors:
            compressors[key] = _zstandard().ZstdCompressor(level, write_checksum=checksum)
        return bytes(compressors[key].compress(value.data))

    def _decode_one(self, encoded: memoryview, size_bytes: int) -> bytes | None:
        zstandard = _zstandard()
        with suppress(zstandard.ZstdError):
            if zstandard.frame_content_size(encoded) == size_bytes:
                return bytes(zstandard.decompress(encoded))
        return None

    def decode(self, data: NDArray[np.uint8], edges: Ids, size_bytes: int) -> list[Any]:
        zstandard = _zstandard()
        # A build against the system's zstd lacks the call for whole batches.
        if len(data) and "multi_decompress_to_buffer" in zstandard.backend_features:
            segments = np.empty((len(edges) - 1, 2), np.int64)  # Each value's offset and size.
            segments[:, 0], segments[:, 1] = edges[:-1], edges[1:] - edges[:-1]
            encoded = zstandard.BufferWithSegments(data, segments.tobytes())
            sizes = struct.pack("=Q", size_bytes) * len(segments)
            with suppress(zstandard.ZstdError):  # Going one by one then tells which value is damaged.
                return list(zstandard.ZstdDecompressor().multi_decompress_to_buffer(encoded, sizes))
        return super().decode(data, edges, size_bytes)


@cache
def _zstandard() -> Any:
    with importing():
        return import_module("zstandard")


class Blosc(Compressor):
    """Blosc, through numcodecs. The shorthand "lz4" stands for one of its configurations."""

    id = "blosc"

    def _checked_settings(self, config: Mapping[str, Any]) -> dict[str, Any]:
        name = config.get("cname")
        if name not in _CNAMES:
            raise ArgumentError(f"the codec Blosc must have one of the cnames {_CNAMES}, not {name!r:.60}")
        return {
            "cname": name,
            "clevel": whole_number("Blosc's clevel", config.get("clevel", 5), 0, 9),
            "shuffle": whole_number("Blosc's shuffle", config.get("shuffle", 1), 0, 2),
            "blocksize": whole_number("Blosc's blocksize", config.get("blocksize", 0), 0, _BLOSC_MAX_BLOCK),
        }

    def documents(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> list[dict[str, Any]]:
        for_zarr = {"shuffle": _BLOSC_SHUFFLES[self.settings["shuffle"]], "typesize": dtype.itemsize}
        return [RAW, {"name": self.id, "configuration": self.settings | for_zarr}]

    def encode(self, value: Array) -> bytes:
        return bytes(_numcodecs_blosc(**self.settings).encode(value.reshape(-1)))

    def _decode_one(self, encoded: memoryview, size_bytes: int) -> bytes | None:
        with suppress(RuntimeError, struct.error):
            # Blosc trusts the two sizes in its header, and would read past the data if they were wrong.
            if struct.unpack_from("<4xI4xI", encoded) == (size_bytes, len(encoded)):
                return bytes(_numcodecs_blosc(**self.settings).decode(encoded))
        return None


@cache
def _numcodecs_blosc(**settings: Any) -> Any:
    with importing():
        import multiprocessing

        import numcodecs

        # Switch Blosc's own threads off, as zarr-python does. They need a lock that Ctrl-C can leave held.
        numcodecs.blosc.use_threads = False
        codec = numcodecs.Blosc(**settings)
        # The first call creates that lock all the same, which fixes the program's start method for
        # multiprocessing. Make that call here, and unset the method again if the program had not chosen one.
        method = multiprocessing.get_start_method(allow_none=True)
        codec.encode(b"\0")
        if method is None:
            multiprocessing.set_start_method(None, force=True)
    return codec


class Gzip(Compressor):
    """gzip, through the standard library."""

    id = "gzip"

    def _checked_settings(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return {"level": whole_number("gzip's level", config.get("level", 1), 0, 9)}

    def encode(self, value: Array) -> bytes:
        return zlib.compress(value.data, self.settings["level"], _GZIP_WBITS)

    def _decode_one(self, encoded: memoryview, size_bytes: int) -> bytes | None:
        stream = zlib.decompressobj(_GZIP_WBITS)
        with suppress(zlib.error):
            content = stream.decompress(encoded, size_bytes + 1)
            return content if stream.eof else None
        return None


# The codecs that store each frame as an image file: JPEG and PNG
#
# JPEG goes through simplejpeg, which can read a header alone and which reports libjpeg-turbo's warnings.
# imagecodecs does neither, and so would decode a cut-off JPEG file as grey. It serves for PNG.

MAX_SIDE = 65_500  # This is JPEG's limit.
_MAX_EXTRA_BYTES = 1 << 20  # What a file may have for headers and comments.
_JPEG_CHANNELS = {"Gray": 1, "RGB": 3, "YCbCr": 3}  # The other colour spaces have 4.
_PNG_END_MARK = b"IEND\xaeB`\x82"  # The type and the CRC of the chunk that ends every PNG file.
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
        """Return a configuration's level, or the default. Refuse any other option."""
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
    """Raise `ValueError` if a file is empty, or far larger than its pixels."""
    max_bytes = 2 * frame_bytes + _MAX_EXTRA_BYTES
    if not 0 < len(file) <= max_bytes:
        raise ValueError(f"it has {len(file)} bytes, and may have from 1 to {max_bytes}")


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
        return bytes(_simplejpeg().encode_jpeg(image, quality, colours, subsampling, fastdct=False))

    def _decode(self, file: Any, image: Array) -> None:
        _require_jpeg_shape(file, image.shape)
        _simplejpeg().decode_jpeg(file, "GRAY" if image.shape[2] == 1 else "RGB", buffer=image)

    def _check(self, file: bytes, image_shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        _require_jpeg_shape(file, image_shape)
        # This decodes the image at an eighth of its size, which still reads every bit of the file.
        _simplejpeg().decode_jpeg(file, "GRAY", min_height=1, min_width=1)


def _require_jpeg_shape(file: Any, image_shape: tuple[int, ...]) -> None:
    """Raise `ValueError` unless the file's header gives that height, width and number of channels."""
    try:
        height, width, colours, _ = _simplejpeg().decode_jpeg_header(file)
    except KeyError:
        raise ValueError("its colours or their sampling are of no usual kind") from None
    file_shape = (height, width, _JPEG_CHANNELS.get(colours, 4))
    if file_shape != image_shape:
        raise ValueError(f"its height, width and channels are {file_shape}, not {image_shape}")


@cache
def _simplejpeg() -> Any:
    with importing(), needing("simplejpeg", "JPEG (the extra images)"):
        return import_module("simplejpeg")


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
            decoded = _imagecodecs("png_decode")(file, out=out)
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"it is damaged, or not {image.dtype} {out.shape} ({error})") from None
        if (decoded.shape, decoded.dtype) != (out.shape, out.dtype):
            raise ValueError(f"it is {decoded.dtype} {decoded.shape}, not {image.dtype} {out.shape}")


def _without_single_channel(image: Array) -> Array:
    return image.reshape(image.shape[:2]) if image.shape[2] == 1 else image


@cache
def _imagecodecs(function_name: str) -> Any:
    """Return a function of imagecodecs. The library imports each codec when that is first named."""
    with importing(), needing("imagecodecs", "PNG (the extra images)"):
        return getattr(import_module("imagecodecs"), function_name)


# The names of codecs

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
