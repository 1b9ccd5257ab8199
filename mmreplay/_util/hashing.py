"""Mixing the bits of whole numbers. What is stored and people's splits depend on it, so it never changes."""

import numpy as np

from mmreplay._util.arguments import Array


def mixed(values: Array) -> Array:
    """Apply SplitMix64's output function to an array of `uint64`."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ values >> np.uint64(31))
