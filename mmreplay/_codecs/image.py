"""What the codecs for images have in common. Each entry is an image file."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any, ClassVar

import numpy as np

from mmreplay._codecs.base import Codec
from mmreplay._util.arrays import Array
from mmreplay._util.imports import importing, needing
from mmreplay.errors import ArgumentError

MAX_SIDE = 65_500  # JPEG's limit.
_MOST_EXTRA_BYTES = 1 << 20  # For a file's headers and comments.


class ImageCodec(Codec):
    name: ClassVar[str]
    channels: ClassVar[tuple[int, ...]]
    dtypes: ClassVar[tuple[str, ...]]
    usual_ratio: ClassVar[int]  # Of the pixels' size to the file's.

    @abstractmethod
    def _encode(self, image: Array) -> bytes:
        """Of contiguous (height, width, channels)."""

    @abstractmethod
    def _decode(self, file: Any, image: Array) -> None:
        """Raises a ValueError unless the file is whole and fits. Its header never decides an allocation."""

    def _check(self, file: bytes, form: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        """Raises as `_decode` would."""
        self._decode(file, np.empty(form, dtype))

    @classmethod
    def _require_only(cls, config: Mapping[str, Any], *known: str) -> None:
        for key, value in config.items():
            if value is not None and key not in ("id", *known):
                raise ArgumentError(f"the codec {cls.name} has no option {key!r:.60}")

    def form(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], bool] | None:
        """((height, width, channels), whether the channels come first) of a frame; None if it is no image."""
        sizes = list(shape)
        while len(sizes) > 3 and 1 in sizes:
            sizes.remove(1)
        sizes += [1] * (len(sizes) == 2)
        if len(sizes) == 3 and max(sizes) <= MAX_SIDE:
            if sizes[2] in self.channels:
                return tuple(sizes), False
            if sizes[0] in self.channels:
                return (sizes[1], sizes[2], sizes[0]), sizes[0] > 1
        return None

    def require_fit(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        if dtype.name not in self.dtypes or self.form(shape) is None:
            raise ArgumentError(
                f"{self.name} holds {' or '.join(self.dtypes)} images of up to {MAX_SIDE} pixels a side, "
                f"with {' or '.join(map(str, self.channels))} channels first or last; not {dtype} "
                f"{shape}. For stacked frames, pass dedupe=True and stack="
            )

    def documents(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> list[dict[str, Any]]:
        own = {"name": self.id, "configuration": self.settings}
        if not self._form(shape)[1]:
            return [own]
        channels = next(axis for axis, size in enumerate(shape, 1) if size > 1)
        order = [*(axis for axis in range(len(shape) + 1) if axis != channels), channels]
        return [{"name": "transpose", "configuration": {"order": order}}, own]

    def _form(self, shape: tuple[int, ...]) -> Any:
        return self.form(shape)

    def encode(self, value: Array) -> bytes:
        (height, width, channels), is_first = self._form(value.shape)
        if is_first:
            return self._encode(np.stack(list(value.reshape(channels, height, width)), axis=-1))
        return self._encode(np.ascontiguousarray(value).reshape(height, width, channels))

    def decode_into(self, file: Any, frame: Array) -> None:
        """Into an array of a frame's shape. Raises a ValueError that says what is wrong."""
        form, is_first = self._form(frame.shape)
        _require_size(file, frame.nbytes)
        if frame.flags.c_contiguous and not is_first:
            self._decode(file, frame.reshape(form))
            return
        self._decode(file, image := np.empty(form, frame.dtype))
        frame[...] = (image.transpose(2, 0, 1) if is_first else image).reshape(frame.shape)

    def check(self, file: bytes, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        """Raises as `decode_into` would."""
        _require_size(file, int(np.prod(shape)) * dtype.itemsize)
        self._check(file, self._form(shape)[0], dtype)


def _require_size(file: Any, frame_bytes: int) -> None:
    most = 2 * frame_bytes + _MOST_EXTRA_BYTES
    if not 0 < len(file) <= most:
        raise ValueError(f"it has {len(file)} bytes, and may have from 1 to {most}")


@cache
def library(module: str, purpose: str) -> Any:
    with importing(), needing(module, f"{purpose} (the extra images)"):
        return import_module(module)
