"""Sends a batch to a JAX device, or to several, in one transfer.

The host packs all arrays into one block of 32-bit words, and a compiled function cuts the block up on the
device. The block keeps the leading axes that a sharding splits. Each of its rows holds a row of every array,
so splitting the block splits them all.
"""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from mmreplay._util.arrays import Array, cast_exactly
from mmreplay._util.imports import needing
from mmreplay._util.trees import Path, flatten_batch, format_path, nest
from mmreplay.errors import ArgumentError, ArgumentTypeError

with needing("jax>=0.4.35"):
    import jax
    from jax.sharding import NamedSharding, PartitionSpec, Sharding

__all__ = ["to_jax"]

_ShapeAndDtype = tuple[tuple[int, ...], np.dtype[Any]]


def to_jax(batch: Mapping[str, Any], device: Any = None) -> dict[str, Any]:
    """Return a batch as JAX arrays, with the same nesting. They are sent in one copy. Text stays as it is.

    Unless JAX is set to 64 bits, 64-bit floats are rounded to 32 bits, and integers that do not fit into 32
    bits are refused.

    Args:
        batch: What `sample` or `read` has returned.
        device: A device, or a sharding. A `NamedSharding` may split the leading axes that all arrays share.
            By default, JAX's default device.

    Raises:
        ArgumentError: An integer does not fit, or the sharding splits an axis that the arrays do not share.
    """
    leaves = flatten_batch(batch)
    arrays = {path: _in_jax_dtype(path, value) for path, value in leaves.items() if not _is_text(value)}
    if not arrays:
        return nest(leaves.items())
    axes, sharding = _split_axes(device)
    leading = next(iter(arrays.values())).shape[:axes]
    for path, array in arrays.items():
        if array.shape[:axes] != leading or array.ndim < axes:
            raise ArgumentError(
                f"the sharding splits the first {axes} axes, which {format_path(path)} of shape "
                f"{array.shape} does not share with the other arrays"
            )
    block = np.concatenate([_as_words(array, leading) for array in arrays.values()], axis=-1)
    unpack = _compile_unpacker(tuple((array.shape, array.dtype) for array in arrays.values()), axes, sharding)
    parts = unpack(jax.device_put(block, sharding or device))
    return nest((leaves | dict(zip(arrays, parts, strict=True))).items())


def _is_text(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "UT"


def _in_jax_dtype(path: Path, value: Any) -> Array:
    """Cast a value to the dtype that JAX would give it. Refuse non-numbers, and integers that do not fit."""
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise ArgumentTypeError(f"{format_path(path)} is {array.dtype}, which is not from a batch")
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype))
    try:
        return cast_exactly(format_path(path), array, dtype)
    except ArgumentError as error:
        raise ArgumentError(f"{error}; take it out of the batch, or set jax_enable_x64") from None


def _split_axes(device: Any) -> tuple[int, Any]:
    """Return how many leading axes the block must keep, and the block's sharding, or None for one device."""
    if isinstance(device, NamedSharding):
        axes = max((axis + 1 for axis, name in enumerate(device.spec) if name is not None), default=0)
        return axes, NamedSharding(device.mesh, PartitionSpec(*device.spec[:axes]))  # type: ignore[no-untyped-call]
    if isinstance(device, Sharding) and not device.is_fully_replicated:
        raise ArgumentTypeError(
            f"of the shardings that split arrays, only a NamedSharding is taken, not {device!r:.60}"
        )
    return 0, device if isinstance(device, Sharding) else None


def _as_words(array: Array, leading: tuple[int, ...]) -> Array:
    """Return the array's bytes as rows of 32-bit words, which a device unpacks faster than single bytes."""
    row_size = math.prod(array.shape[len(leading) :])
    rows = np.ascontiguousarray(array).reshape(*leading, row_size).view(np.uint8)
    if padding := -rows.shape[-1] % 4:
        rows = np.concatenate([rows, np.zeros((*leading, padding), np.uint8)], axis=-1)
    return rows.view(np.uint32)


@lru_cache(maxsize=64)
def _compile_unpacker(arrays: tuple[_ShapeAndDtype, ...], axes: int, sharding: Any) -> Callable[[Any], Any]:
    """Return a compiled function that cuts a block with that many leading `axes` into those arrays."""

    def unpack(block: Any) -> list[Any]:
        parts, start = [], 0
        for shape, dtype in arrays:
            stop = start + (math.prod(shape[axes:]) * dtype.itemsize + 3) // 4
            parts.append(_from_words(block[..., start:stop], shape, dtype))
            start = stop
        return parts

    return jax.jit(unpack) if sharding is None else jax.jit(unpack, out_shardings=sharding)


def _from_words(words: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """Undo `_as_words` on the device. JAX cannot reinterpret bits as complex numbers or bools directly."""
    if dtype.kind == "c":
        pairs = _from_words(words, (*shape, 2), np.dtype(f"f{dtype.itemsize // 2}"))
        return jax.lax.complex(pairs[..., 0], pairs[..., 1])
    if dtype.kind == "b":
        return _from_words(words, shape, np.dtype(np.uint8)) != 0
    leading = words.shape[:-1]
    row_size = math.prod(shape[len(leading) :])
    if dtype.itemsize == 8:  # The cast joins each pair of words on the last axis into one value.
        words = words.reshape(*leading, row_size, 2)
    values = jax.lax.bitcast_convert_type(words, dtype)
    padded_rows = values.reshape(*leading, math.prod(values.shape[len(leading) :]))
    return padded_rows[..., :row_size].reshape(shape)
