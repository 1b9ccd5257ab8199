"""Sending many arrays to a device in one copy."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any

import numpy as np
import torch

from mmreplay._util.arrays import Array
from mmreplay.integrations.torch._cuts import DTYPES, Cutter, Piece, Shape, strides_of

_ALIGNMENT = 64
_MOST_PINNED_BYTES = 1 << 30  # PyTorch keeps pinned memory for good, and a read of a whole task is rare.
_CPU = torch.device("cpu")

Form = tuple[Shape, np.dtype[Any]]


class TransferBatch:
    """Arrays are numbered as they are booked, and filled when the block's size is known. For one use."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._forms: list[tuple[Shape, np.dtype[Any], bool]] = []
        self._ready: list[tuple[int, Array]] = []
        self._fills: list[tuple[int, int, Callable[[list[Array]], object]]] = []

    def put(self, array: Array, is_kept: bool = True) -> int:
        """Returns its number. One that is not kept never reaches the user."""
        self._ready.append((number := len(self._forms), array))
        self._forms.append((array.shape, array.dtype, is_kept))
        return number

    def book(self, forms: Sequence[Form], fill: Callable[[list[Array]], object], is_kept: bool = True) -> int:
        """Room for arrays that `fill` will write straight into. Returns the first one's number."""
        first = len(self._forms)
        self._forms += [(shape, dtype, is_kept) for shape, dtype in forms]
        self._fills.append((first, len(self._forms), fill))
        return first

    def send(self) -> Sequence[torch.Tensor]:
        """By number. For CUDA the copy runs in the background, on the current stream."""
        size_bytes, places, cutter = _layout(tuple(self._forms))
        # Each cargo has a new block, and PyTorch hands out no pinned one again before its copy has ended.
        is_pinned = self._device.type == "cuda" and size_bytes <= _MOST_PINNED_BYTES
        block = torch.empty(size_bytes, dtype=torch.uint8, device=_CPU, pin_memory=is_pinned)
        memory = block.numpy()
        arrays: list[Array] = [np.ndarray(shape, dtype, memory, offset) for shape, dtype, offset in places]
        for number, array in self._ready:
            arrays[number][...] = array
        for first, last, fill in self._fills:
            fill(arrays[first:last])
        return cutter.cut(block.to(self._device, non_blocking=is_pinned))


@lru_cache(maxsize=256)
def _layout(forms: tuple[tuple[Shape, np.dtype[Any], bool], ...]) -> tuple[int, list[Any], Cutter]:
    offset, places, pieces = 0, [], []
    for shape, dtype, is_kept in forms:
        places.append((shape, dtype, offset))
        pieces.append(Piece(dtype, shape, strides_of(shape), offset // dtype.itemsize, is_kept))
        offset += -(-prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    return max(offset, _ALIGNMENT), places, Cutter(pieces)


def to_tensors(batch: Mapping[str, Any], device: torch.device | str | None = None) -> dict[str, Any]:
    """Return a batch as tensors, nested alike. Text stays as it is.

    Args:
        batch: Arrays or tensors.
        device: By default the CPU, where the tensors share the batch's memory. To any other, the arrays go
            in one copy. For CUDA that is from pinned memory, in the background, on the current stream.

    Examples:
        >>> from mmreplay.integrations.torch import to_tensors
        >>> to_tensors(task.sample(32))["obs"].shape
        torch.Size([32, 3])
    """
    target = device_of(device, "cpu")
    if target.type == "cpu":
        return mapped(batch, partial(_moved, device=target))
    cargo = TransferBatch(target)

    def load(value: Any) -> int | torch.Tensor:
        is_plain = type(value) is np.ndarray and value.dtype in DTYPES
        return cargo.put(value) if is_plain else _moved(value, target)

    loaded = mapped(batch, load)
    sent = cargo.send()
    return mapped(loaded, lambda value: sent[value] if isinstance(value, int) else value)


def device_of(device: Any, otherwise: torch.device | str) -> torch.device:
    """The number 0 is a device too."""
    return torch.device(otherwise if device is None or device == "" else device)


def mapped(batch: Mapping[str, Any], function: Callable[[Any], Any]) -> dict[str, Any]:
    return {k: mapped(v, function) if isinstance(v, Mapping) else function(v) for k, v in batch.items()}


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "UT":
        return value
    # Without a device, `as_tensor` would send the value to PyTorch's default device.
    tensor = value if isinstance(value, torch.Tensor) else torch.as_tensor(value, device=_CPU)
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
