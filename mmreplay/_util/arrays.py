"""The names of array types, the conversion of users' values to arrays, and small tools for arrays."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmreplay._util.arguments import MAX_COUNT
from mmreplay._util.tensors import is_tensor, tensor_as_array
from mmreplay._util.trees import MAX_DEPTH
from mmreplay.errors import ArgumentError, ArgumentTypeError, IdError

Array = NDArray[Any]
Ids = NDArray[np.int64]
Mask = NDArray[np.bool_]

BLOCK_BYTES = 8 << 20


def as_array(name: str, value: Any) -> Array:
    """Return a user's value as an array of numbers or bools. `name` is for messages."""
    # An `isbuiltin` of 2 marks a dtype that a library has added to NumPy.
    if type(value) is np.ndarray and value.dtype.kind in "biufc" and value.dtype.isbuiltin != 2:
        return value
    if isinstance(value, np.ndarray) and hasattr(value, "mask") and np.ma.is_masked(value):
        raise ArgumentError(f"{name} has masked elements, which cannot be stored; fill them first")
    try:
        array = _numpy_array(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ArgumentError(f"{name} cannot be read as an array: {error}") from error
    if array.dtype.kind not in "biufc":
        kind = f"an array of {array.dtype}" if isinstance(value, np.ndarray) else f"{value!r:.60}"
        raise ArgumentTypeError(f"{name} is {kind}, but must be numbers or bools")
    return array


def _numpy_array(value: Any, depth: int = 0) -> Array:
    """Convert a value or a tensor. Floats that NumPy lacks, such as bfloat16, become float32 without loss."""
    if is_tensor(value):
        return tensor_as_array(value)
    try:
        array = np.asarray(value)
    except (TypeError, RuntimeError):
        if not isinstance(value, (list, tuple)) or depth > MAX_DEPTH:
            raise
        return np.asarray([_numpy_array(item, depth + 1) for item in value])
    # JAX has such floats as dtypes that it has added to NumPy.
    is_added = array.dtype.isbuiltin == 2 and np.can_cast(array.dtype, np.float32)
    return array.astype(np.float32) if is_added else array


def as_ids(ids: Any) -> Ids:
    """Return a private copy of the user's ids, as int64."""
    array = as_array("ids", ids)
    if array.dtype.kind not in "iu" and array.size:
        raise ArgumentTypeError(f"ids must be integers, not {array.dtype}")
    if array.dtype.kind == "u" and (array > MAX_COUNT).any():
        raise IdError(f"step {array.max()} does not exist")
    return np.array(array, np.int64, order="C")


def cast_exactly(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    """Return `array` in `dtype`. Floats may be rounded; any other change of a value is refused."""
    if array.dtype == dtype:
        # NumPy takes any byte for a bool, and Zarr only 0 and 1.
        return np.asarray(array.view(np.uint8) != 0) if dtype.kind == "b" else array
    source = array.real if array.dtype.kind == "c" and dtype.kind != "c" else array
    with np.errstate(all="ignore"):
        result = source.astype(dtype)
        if dtype.kind in "fc":
            lost = ~np.isfinite(result) & np.isfinite(source)
        else:
            lost = (result != source) | (result.astype(source.dtype) != source)
    if source is not array:
        lost = lost | (array.imag != 0)
    if lost.any():
        raise ArgumentError(
            f"{name} holds {array[lost].flat[0]}, which {dtype} cannot hold; "
            "convert it yourself, or declare the field with a wider dtype"
        )
    return result


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a shape without its axes of size 1."""
    return tuple(size for size in shape if size != 1)


def blocks(start: int, stop: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """Split a range of rows into (start, stop) ranges of about `BLOCK_BYTES` each."""
    rows = max(BLOCK_BYTES // max(row_bytes, 1), 1)
    for first in range(start, stop, rows):
        yield first, min(first + rows, stop)


def true_runs(mask: Mask, first_id: int) -> list[tuple[int, int]]:
    """Return the (start, stop) ids of each run of true values. The mask begins at `first_id`."""
    edges = (first_id + np.flatnonzero(np.diff(mask, prepend=False, append=False))).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def splitmix64(values: Array) -> Array:
    """Mix the bits of each `uint64` by SplitMix64's output function.

    Stored data and people's splits depend on the results, so they must never change.
    """
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ values >> np.uint64(31))
