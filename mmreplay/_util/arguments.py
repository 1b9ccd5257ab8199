"""Checks and conversions of what callers pass: numbers, arrays and nested mappings."""

import math
import numbers
import operator
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from mmreplay._util.tensors import is_tensor, tensor_as_array
from mmreplay._util.urls import refuse_collapsed_url, shown
from mmreplay.errors import ArgumentError, ArgumentTypeError, IdError

Array = NDArray[Any]
Ids = NDArray[np.int64]
Mask = NDArray[np.bool_]
Path = tuple[str, ...]
"""The keys that lead to a field in a nested step."""
Batch = dict[str, Any]
Progress = Callable[[int, int], None]
"""Called with the work done so far, and its total."""

MAX_DEPTH = 12
MAX_COUNT = 2**62 - 1

_T = TypeVar("_T")


def whole_number(name: str, value: Any, least: int, most: int = MAX_COUNT) -> int:
    """`value` as an int. A float that is whole will do, since people write capacities as 1e6."""
    if type(value) is not int:
        if isinstance(value, (float, np.floating)) and float(value).is_integer():
            value = int(value)
        elif isinstance(value, (bool, np.bool_)) or not isinstance(value, numbers.Integral):
            raise ArgumentTypeError(f"{name} must be a whole number, not {value!r}")
        value = operator.index(value)
    if not least <= value <= most:
        limit = f"at least {least}" if value < least else f"at most {most}"
        raise ArgumentError(f"{name} must be {limit}, not {value}")
    return int(value)


def real_number(name: str, value: Any, least: float, most: float = math.inf) -> float:
    if isinstance(value, (bool, np.bool_)) or not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"{name} must be a number, not {value!r}")
    if not least <= float(value) <= most:
        limit = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise ArgumentError(f"{name} must be {limit}, not {value}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def checked_seed(seed: Any) -> int | None:
    return None if seed is None else whole_number("seed", seed, 0, 2**128 - 1)


def checked_sync_every(sync_every: Any) -> float | None:
    return None if sync_every is None else real_number("sync_every", sync_every, 0.001)


def checked_path(name: str, path: Any) -> str:
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise ArgumentTypeError(f"{name} must be the path of a directory, not {shown(repr(path)):.60}")
    text = os.fsdecode(path)
    if not text or "\0" in text or "://" in text:
        raise ArgumentError(f"{shown(text)!r} is not a path; a buffer is a directory on a local file system")
    refuse_collapsed_url(name, text)
    return os.path.realpath(os.path.expanduser(text))


def checked_progress(progress: Progress | None) -> Progress:
    if progress is not None and not callable(progress):
        raise ArgumentTypeError(f"progress must be a function of (done, total), not {progress!r:.60}")
    return progress or (lambda done, total: None)


def field_path(name: Any) -> Path:
    """A field or group is named by its name, or inside a group by a tuple of names."""
    path = name if isinstance(name, tuple) else (name,)
    if not path or not all(isinstance(key, str) for key in path):
        raise ArgumentTypeError(
            f"a field is named by text, or by a tuple such as ('obs', 'image'), not {name!r:.60}"
        )
    return path


def as_array(name: str, value: Any) -> Array:
    """`value` as a numeric or bool array."""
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
    """The floats that NumPy lacks, such as bfloat16, become float32, which holds them exactly."""
    if is_tensor(value):
        return tensor_as_array(value)
    try:
        array = np.asarray(value)
    except (TypeError, RuntimeError):
        if not isinstance(value, (list, tuple)) or depth > MAX_DEPTH:
            raise
        return np.asarray([_numpy_array(item, depth + 1) for item in value])
    # JAX has them as dtypes that it has added to NumPy.
    is_added = array.dtype.isbuiltin == 2 and np.can_cast(array.dtype, np.float32)
    return array.astype(np.float32) if is_added else array


def as_ids(ids: Any) -> Ids:
    """A private copy of the caller's ids."""
    array = as_array("ids", ids)
    if array.dtype.kind not in "iu" and array.size:
        raise ArgumentTypeError(f"ids must be integers, not {array.dtype}")
    if array.dtype.kind == "u" and (array > MAX_COUNT).any():
        raise IdError(f"step {array.max()} does not exist")
    return np.array(array, np.int64, order="C")


def cast(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    """`array` in `dtype`. Floats may be rounded; any other change of value is refused."""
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


def format_path(path: Path) -> str:
    """A field's path as it is written in messages."""
    return path[0] + "".join(f"[{key!r}]" for key in path[1:])


def as_written(path: Path | None) -> str | Path | None:
    """Return a field's name as users give it: a string, or a tuple if it lies in a group."""
    return path[0] if path and len(path) == 1 else path


def path_named(fields: Collection[Path], name: Path) -> Path:
    """Return the path of the field or group that a name stands for, or else the name as it is.

    A name may be written as it is printed: `obs/top` or `obs['top']`. A field that has that very name
    comes first.
    """
    if any(path[: len(name)] == name for path in fields):
        return name
    prefixes = {path[:depth] for path in fields for depth in range(2, len(path) + 1)}
    found = [prefix for prefix in prefixes if "/".join(name) in ("/".join(prefix), format_path(prefix))]
    return found[0] if len(found) == 1 else name


def flatten(tree: Mapping[str, Any], prefix: Path = (), deepest: int = MAX_DEPTH) -> dict[Path, Any]:
    """The leaves of a nested mapping, by path."""
    leaves: dict[Path, Any] = {}
    for key, value in tree.items():
        if not isinstance(key, str):
            raise ArgumentTypeError(f"a field's name must be text, not {key!r}")
        path = (*prefix, key)
        if not isinstance(value, Mapping):
            leaves[path] = value
        elif is_empty(value):
            raise ArgumentError(f"{format_path(path)} is an empty mapping; give it a field or leave it out")
        elif len(path) == deepest:
            raise ArgumentError(f"{format_path(path)} nests fields more than {MAX_DEPTH} deep; flatten them")
        else:
            leaves.update(flatten(value, path, deepest))
    return leaves


def flatten_batch(batch: Mapping[str, Any]) -> dict[Path, Any]:
    """A batch lies deeper than a step: a view may add a group, and a ragged field is one."""
    return flatten(batch, (), MAX_DEPTH + 2)


def is_empty(tree: Mapping[str, Any]) -> bool:
    """A TensorDict has no truth value, and its length is that of its first axis."""
    return not any(True for _ in tree.items())


def nest(leaves: Iterable[tuple[Path, _T]]) -> dict[str, Any]:
    """The inverse of `flatten`."""
    tree: dict[str, Any] = {}
    for path, value in leaves:
        put(tree, path, value)
    return tree


def put(tree: dict[str, Any], path: Path, value: Any) -> None:
    for key in path[:-1]:
        tree = tree.setdefault(key, {})
    tree[path[-1]] = value


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
