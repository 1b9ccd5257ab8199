"""The base class of the presets."""

import os
from typing import Any, Self

from numpy.typing import NDArray

import mmreplay as mr

Array = NDArray[Any]
Location = str | os.PathLike[str]


class Preset:
    """The owner of one buffer. It pickles as its path and settings, so another process can use it too."""

    def __init__(self, path: Location, seed: int | None = None) -> None:
        self.buffer = mr.open(path, seed=seed)

    def close(self) -> None:
        """Commit the steps, and close the buffer's files."""
        self.buffer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
