"""Sends many arrays to a device in one copy.

The arrays are laid out in one block of bytes on the host. The block is copied to the device, and is split
there into tensors of the arrays' shapes and dtypes.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from mmreplay._util.arrays import Array

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
TORCH_DTYPES: dict[np.dtype[Any], torch.dtype] = {np.dtype(n): getattr(torch, n) for n in _NAMES.split()}

_ALIGNMENT = 64  # Each array begins at a multiple of this many bytes in its block.
# A larger block is not pinned. PyTorch never frees pinned memory, and such a block is rare: it comes from
# reading a whole task, say.
_MOST_PINNED_BYTES = 1 << 30
_CPU = torch.device("cpu")

Shape = tuple[int, ...]
Dtype = np.dtype[Any]
_Fill = Callable[[list[Array]], object]


def contiguous_strides(shape: Shape, step: int = 1) -> Shape:
    """Return the strides of an array in C order, whose last axis has the stride `step`."""
    return tuple(step * prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


def widest_word(row_bytes: int) -> Dtype:
    """Return the widest integer dtype whose size divides `row_bytes`.

    Devices move rows element by element, so the same bytes move faster as wider elements.
    """
    return np.dtype(next(name for name in ("i8", "i4", "i2", "u1") if row_bytes % int(name[1]) == 0))


class ArrayInBlock(NamedTuple):
    """Where an array lies in a block of memory. Its strides and its offset count elements, not bytes."""

    dtype: Dtype
    shape: Shape
    strides: Shape
    offset: int
    for_user: bool = True  # Whether it goes into the user's batch. An index, for example, does not.


class BlockSplitter:
    """Splits a block of memory into tensors of several dtypes.

    `torch.save` refuses memory that is seen as several dtypes. So of the user's tensors, only those of the
    dtype with the most bytes stay views of the block. The others are copied out of it.
    """

    def __init__(self, arrays: Sequence[ArrayInBlock]) -> None:
        user_bytes = Counter[Dtype]()
        for array in arrays:
            user_bytes[array.dtype] += prod(array.shape) * array.dtype.itemsize if array.for_user else 0
        dtypes = list(user_bytes)
        main_dtype = max(dtypes, key=user_bytes.__getitem__, default=None)
        self._dtypes = [TORCH_DTYPES[dtype] for dtype in dtypes]
        self._views = [
            (dtypes.index(dtype), shape, strides, offset, for_user and dtype != main_dtype)
            for dtype, shape, strides, offset, for_user in arrays
        ]

    def split(self, block: torch.Tensor) -> Sequence[torch.Tensor]:
        """Return a tensor for each of the arrays.

        The block must lie at the start of its storage, and the bytes of its last axis must be a multiple of
        every dtype's size.
        """
        typed_blocks = [block.view(dtype) for dtype in self._dtypes]
        tensors = []
        for dtype_number, shape, strides, offset, is_copied in self._views:
            view = typed_blocks[dtype_number].as_strided(shape, strides, offset)
            # Views share a version counter, so autograd would take a change to one for a change to all.
            # `.data` has a counter of its own.
            tensors.append(view.clone(memory_format=torch.contiguous_format) if is_copied else view.data)
        return tensors


class TransferBatch:
    """Collects arrays, and then sends them to a device in one copy. It serves for one `send`.

    Each array gets a number, which is the index of its tensor in what `send` returns. The arrays are filled
    only in `send`, when the size of the block is known. See `ArrayInBlock` for `for_user`.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._specs: list[tuple[Shape, Dtype, bool]] = []  # (shape, dtype, for_user), by number.
        self._added: list[tuple[int, Array]] = []
        self._fills: list[tuple[int, int, _Fill]] = []

    def add(self, array: Array, *, for_user: bool = True) -> int:
        """Add an existing array to what will be sent, and return its number."""
        number = len(self._specs)
        self._added.append((number, array))
        self._specs.append((array.shape, array.dtype, for_user))
        return number

    def reserve(self, specs: Sequence[tuple[Shape, Dtype]], fill: _Fill, *, for_user: bool = True) -> int:
        """Make room for arrays of those (shape, dtype), and return the number of the first.

        `send` calls `fill` with the arrays. It writes straight into the block, which saves a copy.
        """
        first = len(self._specs)
        self._specs += [(shape, dtype, for_user) for shape, dtype in specs]
        self._fills.append((first, len(self._specs), fill))
        return first

    def reserve_internal(self, shape: Shape, dtype: Dtype, fill: Callable[[Array], object]) -> int:
        """Do as `reserve` does, for one array that does not go into the user's batch."""
        return self.reserve([(shape, dtype)], lambda arrays: fill(arrays[0]), for_user=False)

    def send(self) -> Sequence[torch.Tensor]:
        """Return the arrays as tensors. For CUDA the copy runs in the background, on the current stream."""
        size_bytes, layout, splitter = _lay_out_block(tuple(self._specs))
        # Each transfer has a new block, and PyTorch reuses no pinned block before its copy has ended.
        is_pinned = self._device.type == "cuda" and size_bytes <= _MOST_PINNED_BYTES
        block = torch.empty(size_bytes, dtype=torch.uint8, device=_CPU, pin_memory=is_pinned)
        memory = block.numpy()
        arrays: list[Array] = [np.ndarray(shape, dtype, memory, offset) for shape, dtype, offset in layout]
        for number, array in self._added:
            arrays[number][...] = array
        for first, last, fill in self._fills:
            fill(arrays[first:last])
        return splitter.split(block.to(self._device, non_blocking=is_pinned))


@lru_cache(maxsize=256)
def _lay_out_block(specs: tuple[tuple[Shape, Dtype, bool], ...]) -> tuple[int, list[Any], BlockSplitter]:
    """Return the block's size in bytes, each array's (shape, dtype, offset in bytes), and the splitter."""
    offset = 0
    layout, arrays = [], []
    for shape, dtype, for_user in specs:
        layout.append((shape, dtype, offset))
        strides = contiguous_strides(shape)
        arrays.append(ArrayInBlock(dtype, shape, strides, offset // dtype.itemsize, for_user))
        offset += prod(shape) * dtype.itemsize
        offset += -offset % _ALIGNMENT
    return max(offset, _ALIGNMENT), layout, BlockSplitter(arrays)


def to_tensors(batch: Mapping[str, Any], device: torch.device | str | None = None) -> dict[str, Any]:
    """Return a batch as tensors, with the same nesting. Text stays as it is.

    Args:
        batch: A nested dict of arrays or tensors.
        device: By default the CPU, where the tensors share the batch's memory. To any other, the arrays go
            in one copy. For CUDA that is from pinned memory, in the background, on the current stream.

    Examples:
        >>> from mmreplay.integrations.torch import to_tensors
        >>> to_tensors(task.sample(32))["obs"].shape
        torch.Size([32, 3])
    """
    target = as_device(device, "cpu")
    if target.type == "cpu":
        return map_values(batch, partial(_to_tensor, device=target))
    transfer = TransferBatch(target)

    def add_or_move(value: Any) -> int | torch.Tensor:
        """Return the value's number in the transfer, or else the value after sending it by itself."""
        fits_block = type(value) is np.ndarray and value.dtype in TORCH_DTYPES
        return transfer.add(value) if fits_block else _to_tensor(value, target)

    numbered = map_values(batch, add_or_move)
    sent = transfer.send()
    return map_values(numbered, lambda value: sent[value] if isinstance(value, int) else value)


def as_device(device: Any, default: torch.device | str) -> torch.device:
    """Return the device that the argument names, or the default for None or "". The number 0 is a device."""
    return torch.device(default if device is None or device == "" else device)


def map_values(batch: Mapping[str, Any], function: Callable[[Any], Any]) -> dict[str, Any]:
    """Return a nested dict with the function applied to each value."""
    return {k: map_values(v, function) if isinstance(v, Mapping) else function(v) for k, v in batch.items()}


def _to_tensor(value: Any, device: torch.device) -> Any:
    """Send one value to the device by itself. Text stays on the host."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "UT":
        return value
    # Without a device, `as_tensor` would send the value to PyTorch's default device.
    tensor = value if isinstance(value, torch.Tensor) else torch.as_tensor(value, device=_CPU)
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
