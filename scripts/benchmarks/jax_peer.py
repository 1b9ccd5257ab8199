"""Flashbax's buffer, filled with the same steps, in its fastest setting."""

import os
from collections.abc import Callable

import numpy as np

# JAX would take most of a GPU's memory at once, and ask a cloud's metadata server whether it is on a TPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")

import flashbax
import jax


def flashbax_sampler(steps: dict[str, np.ndarray], n: int, platform: str) -> Callable[[], object]:
    """One jitted call splits the key and draws. It raises a RuntimeError if JAX lacks the platform."""
    with jax.default_device(device := jax.devices(platform)[0]):
        buffer = flashbax.make_item_buffer(len(steps["obs"]), 1, n, add_batches=True)
        state = buffer.add(buffer.init({name: array[0] for name, array in steps.items()}), steps)
        state, key = jax.device_put((state, jax.random.PRNGKey(0)), device)

    @jax.jit
    def draw(state: object, key: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
        key, own = jax.random.split(key)
        return key, buffer.sample(state, own).experience

    def sample() -> object:
        nonlocal key
        key, batch = draw(state, key)
        return batch["obs"].block_until_ready()  # All outputs of a call are ready together.

    return sample
