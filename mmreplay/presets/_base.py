"""What the presets have in common."""

import os
from typing import Any, Self

from numpy.typing import NDArray

import mmreplay as mr

Array = NDArray[Any]
Location = str | os.PathLike[str]


class Preset:
    """It pickles as its path and settings, so another process can use it too."""

    def __init__(self, path: Location, seed: int | None = None) -> None:
        self.buffer = mr.open(path, seed=seed)

    def close(self) -> None:
        """Commit, and let go of the files."""
        self.buffer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
