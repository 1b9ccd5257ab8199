"""What the presets have in common."""

import os
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

import mmreplay as mr

Array = NDArray[Any]
Location = str | os.PathLike[str]


def float_fields(**shapes: int | tuple[int, ...]) -> dict[str, mr.Field]:
    """Return a float32 field for each name, of the given size or shape."""
    return {name: mr.Field(shape, "float32") for name, shape in shapes.items()}


class Preset:
    """The base class of the presets. A preset opens one `Buffer`, and closes it at the end of a `with` block.

    A preset can be pickled for another process. It needs no code for that, because `Buffer` pickles as its
    path and mode, without the steps.
    """

    def __init__(self, path: Location, seed: int | None = None) -> None:
        self.buffer = mr.open(path, seed=seed)

    def _generator(self, *extra_seeds: int) -> np.random.Generator:
        """Return a generator that follows from the buffer's random state, which a checkpoint holds.

        It gives the same numbers until a batch is drawn from the buffer, or the `extra_seeds` differ.
        """
        return np.random.default_rng([self.buffer.rng_state["state"]["state"], *extra_seeds])

    def close(self) -> None:
        """Commit the steps, and close the buffer's files."""
        self.buffer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
