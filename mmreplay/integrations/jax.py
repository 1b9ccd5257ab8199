"""Sending a batch to a JAX device, or to several, in one transfer."""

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

_Form = tuple[tuple[int, ...], np.dtype[Any]]


def to_jax(batch: Mapping[str, Any], device: Any = None) -> dict[str, Any]:
    """Return a batch as JAX arrays, nested alike. They cross in one transfer, and text stays as it is.

    Unless JAX is set to 64 bits, such floats are rounded to 32, and integers that do not fit are refused.

    Args:
        batch: From `sample` or `read`.
        device: A device, or a sharding. A `NamedSharding` may split the leading axes that all arrays share.
            By default, JAX's default device.

    Raises:
        ArgumentError: An integer does not fit, or the sharding splits an axis that the arrays do not share.
    """
    leaves = flatten_batch(batch)
    arrays = {path: _canonical(path, value) for path, value in leaves.items() if not _is_text(value)}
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
    # Each row of the block holds a row of every array, so splitting the block splits them all.
    block = np.concatenate([_words(array, leading) for array in arrays.values()], axis=-1)
    forms = tuple((array.shape, array.dtype) for array in arrays.values())
    parts = _unpacker(forms, axes, sharding)(jax.device_put(block, sharding or device))
    return nest((leaves | dict(zip(arrays, parts, strict=True))).items())


def _is_text(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "UT"


def _canonical(path: Path, value: Any) -> Array:
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise ArgumentTypeError(f"{format_path(path)} is {array.dtype}, which is not from a batch")
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype))
    try:
        return cast_exactly(format_path(path), array, dtype)
    except ArgumentError as error:
        raise ArgumentError(f"{error}; take it out of the batch, or set jax_enable_x64") from None


def _split_axes(device: Any) -> tuple[int, Any]:
    """(how many leading axes it names, the sharding if it is one)."""
    if isinstance(device, NamedSharding):
        axes = max((axis + 1 for axis, name in enumerate(device.spec) if name is not None), default=0)
        return axes, NamedSharding(device.mesh, PartitionSpec(*device.spec[:axes]))  # type: ignore[no-untyped-call]
    if isinstance(device, Sharding) and not device.is_fully_replicated:
        raise ArgumentTypeError(
            f"of the shardings that split arrays, only a NamedSharding is taken, not {device!r:.60}"
        )
    return 0, device if isinstance(device, Sharding) else None


def _word_count(form: _Form, axes: int) -> int:
    return -(-math.prod(form[0][axes:]) * form[1].itemsize // 4)


def _words(array: Array, leading: tuple[int, ...]) -> Array:
    """Words, since a device unpacks bytes more slowly."""
    rows = (
        np.ascontiguousarray(array).reshape(*leading, math.prod(array.shape[len(leading) :])).view(np.uint8)
    )
    if missing := -rows.shape[-1] % 4:
        rows = np.concatenate([rows, np.zeros((*leading, missing), np.uint8)], axis=-1)
    return rows.view(np.uint32)


@lru_cache(maxsize=64)
def _unpacker(forms: tuple[_Form, ...], axes: int, sharding: Any) -> Callable[[Any], list[Any]]:
    def unpack(block: Any) -> list[Any]:
        ends = np.cumsum([0, *(_word_count(form, axes) for form in forms)])
        return [_unpacked(block[..., a:b], form) for a, b, form in zip(ends, ends[1:], forms, strict=False)]

    return jax.jit(unpack) if sharding is None else jax.jit(unpack, out_shardings=sharding)


def _unpacked(words: Any, form: _Form) -> Any:
    shape, dtype = form
    if dtype.kind == "c":
        pairs = _unpacked(words, ((*shape, 2), np.dtype(f"f{dtype.itemsize // 2}")))
        return jax.lax.complex(pairs[..., 0], pairs[..., 1])
    leading, plain = words.shape[:-1], np.dtype(np.uint8) if dtype.kind == "b" else dtype
    count = math.prod(shape[len(leading) :])
    if dtype.itemsize == 8:
        words = words.reshape(*leading, count, 2)
    values = jax.lax.bitcast_convert_type(words, plain)
    values = values.reshape(*leading, math.prod(values.shape[len(leading) :]))[..., :count].reshape(shape)
    return values != 0 if dtype.kind == "b" else values
