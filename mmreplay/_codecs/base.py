"""What every codec does."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from mmreplay._util.arrays import Array, Ids

Bytes = NDArray[np.uint8]

RAW = {"name": "bytes", "configuration": {"endian": "little"}}


class Undecodable(Exception):
    """The entry at `index` is damaged, or holds a value of another size."""

    def __init__(self, index: int) -> None:
        self.index = index


class Codec(ABC):
    """Compresses single values. Safe between threads."""

    id: ClassVar[str]  # As numcodecs and Zarr call it.

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.settings = self.checked(config)

    @staticmethod
    @abstractmethod
    def checked(config: Mapping[str, Any]) -> dict[str, Any]:
        """All settings, from a numcodecs configuration."""

    @property
    def config(self) -> dict[str, Any]:
        return {"id": self.id, **self.settings}

    @abstractmethod
    def documents(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> list[dict[str, Any]]:
        """The codecs of a Zarr v3 chunk that holds one value."""

    @abstractmethod
    def encode(self, value: Array) -> bytes:
        """Of a contiguous array."""


class Compressor(Codec):
    """One that sees a value as bytes, and gives the same bytes back."""

    def document(self, dtype: np.dtype[Any]) -> dict[str, Any]:
        return {"name": self.id, "configuration": self.settings}

    def documents(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> list[dict[str, Any]]:
        return [RAW, self.document(dtype)]

    @abstractmethod
    def decode_one(self, entry: memoryview, size_bytes: int) -> bytes | None:
        """None if the entry is damaged. It never takes much more memory than the value should have."""

    def decode(self, data: Bytes, edges: Ids, size_bytes: int) -> list[Any]:
        """A buffer of exactly `size_bytes` for each entry `data[edges[i]:edges[i + 1]]`."""
        values = []
        for index, (start, stop) in enumerate(pairwise(edges.tolist())):
            value = self.decode_one(data[start:stop].data, size_bytes)
            if value is None or len(value) != size_bytes:
                raise Undecodable(index)
            values.append(value)
        return values
