"""The names of array types, the conversion of users' values to arrays, and small tools for arrays.

Those values may be PyTorch's tensors, on any device. This module never imports PyTorch: only a caller who has
imported it can have a tensor.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmreplay._util.arguments import MAX_COUNT
from mmreplay._util.trees import MAX_DEPTH
from mmreplay.errors import ArgumentError, ArgumentTypeError, IdError

Array = NDArray[Any]
Ids = NDArray[np.int64]
Mask = NDArray[np.bool_]

BLOCK_BYTES = 8 << 20  # A long run of rows is read in blocks of about this size, to bound the memory.


# Converting values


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
        # A bool of NumPy may hold any byte, but Zarr allows only 0 and 1.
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


# Converting tensors

# Small tensors are joined on their device, so that one transfer copies them all. A larger one than this goes
# alone: joining would take as much memory again, and save no time.
_MOST_JOINED_BYTES = 64 << 20
_DEEPEST = 64  # Nothing that can be stored nests this deep: fields nest less, and arrays have fewer axes.


class _TooDeep(Exception):
    """The values nest too deep, and perhaps hold themselves. The conversion that follows refuses them."""


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def tensor_as_array(tensor: Any) -> Array:
    """Return a tensor as an array. Floats that NumPy lacks, such as bfloat16, become float32 without loss."""
    try:
        return np.asarray(tensor.cpu().numpy(force=True))
    except TypeError:
        if not tensor.is_floating_point():
            raise
    return np.asarray(tensor.cpu().float().numpy(force=True))


def copy_to_host(*values: Any) -> tuple[Any, ...]:
    """Return nested values with their tensors as arrays. Each device's tensors are copied together."""
    kind = getattr(sys.modules.get("torch"), "Tensor", None)
    if kind is None:
        return values
    by_id: dict[int, Any] = {}  # The tensors by their `id`, and later their copies.
    try:
        # A mapping may make its tensors anew each time, so it is read once.
        copies = [_map_tensors(value, kind, lambda t: by_id.setdefault(id(t), t)) for value in values]
    except _TooDeep:
        return values
    if not by_id:
        return values
    by_device: dict[Any, list[Any]] = {}
    for tensor in by_id.values():
        if not tensor.is_cpu and tensor.layout == sys.modules["torch"].strided and not tensor.is_nested:
            own_group = id(tensor) if tensor.nbytes > _MOST_JOINED_BYTES else None
            by_device.setdefault((tensor.device, own_group), []).append(tensor)
    for (device, _), tensors in by_device.items():
        try:
            by_id |= _copy_together(tensors)
        except RuntimeError as error:
            raise ArgumentError(f"the tensors on {device} cannot be read: {error}") from error
    return tuple(_map_tensors(value, kind, lambda t: _try_as_array(by_id[id(t)])) for value in copies)


def _map_tensors(value: Any, kind: type, function: Callable[[Any], Any], depth: int = 0) -> Any:
    """Return nested lists and mappings with `function` applied to each tensor, whose class is `kind`."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, kind):
        return function(value)
    if depth > _DEEPEST:
        raise _TooDeep
    if isinstance(value, (list, tuple)):
        # Only the first item is looked at, since lists of numbers may be long.
        # A tensor further on in one is converted later, by itself.
        is_flat = not value or not isinstance(value[0], (kind, list, tuple))
        return value if is_flat else [_map_tensors(item, kind, function, depth + 1) for item in value]
    if isinstance(value, Mapping):
        return {key: _map_tensors(item, kind, function, depth + 1) for key, item in value.items()}
    return value


def _try_as_array(tensor: Any) -> Any:
    """Return a tensor as an array, or unchanged if that fails. A later error then names its field."""
    try:
        return tensor_as_array(tensor)
    except (TypeError, RuntimeError):
        return tensor


def _copy_together(tensors: list[Any]) -> dict[int, Any]:
    """Copy tensors of one device to the host in one transfer. Return the copies by the originals' `id`."""
    torch = sys.modules["torch"]
    if len(tensors) == 1:
        return {id(tensors[0]): tensors[0].detach().cpu()}
    tensors = sorted(tensors, key=lambda tensor: -tensor.element_size())  # So that each stays aligned.
    dense = [tensor.detach().resolve_conj().resolve_neg().contiguous() for tensor in tensors]
    as_bytes = [tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8) for tensor in dense]
    block = torch.cat(as_bytes).cpu()
    pieces = block.split([tensor.nbytes for tensor in tensors])
    return {id(t): piece.view(t.dtype).view(t.shape) for t, piece in zip(tensors, pieces, strict=True)}


# Small tools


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
