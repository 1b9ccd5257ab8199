"""The interface that every codec has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from mmreplay._util.arrays import Array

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
