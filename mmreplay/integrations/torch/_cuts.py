"""Cutting tensors of several dtypes out of one block of memory."""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
DTYPES: dict[np.dtype[Any], torch.dtype] = {np.dtype(name): getattr(torch, name) for name in _NAMES.split()}

Shape = tuple[int, ...]


class Piece(NamedTuple):
    """An array inside a block. Its strides and offset count elements."""

    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape
    offset: int
    is_kept: bool = True  # Whether the caller gets it.


def strides_of(shape: Shape, step: int = 1) -> Shape:
    """Those of a contiguous array whose last axis has that step."""
    return tuple(step * prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


def word_for(row_bytes: int) -> np.dtype[Any]:
    """The widest integer that makes up such a row. Devices move rows element by element."""
    return np.dtype(next(name for name in ("i8", "i4", "i2", "u1") if row_bytes % int(name[1]) == 0))


class Cutter:
    """Of the pieces that are kept, those of the dtype with most bytes stay in the block, and the others are
    copied out, since `torch.save` refuses memory that is seen as several dtypes."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        pieces = list(pieces)
        sizes = Counter[np.dtype[Any]]()
        for piece in pieces:
            sizes[piece.dtype] += piece.is_kept * prod(piece.shape) * piece.dtype.itemsize
        main = max(sizes, key=sizes.__getitem__, default=None)
        self._dtypes = [DTYPES[dtype] for dtype in sizes]
        self._cuts = [
            ([*sizes].index(p.dtype), p.shape, p.strides, p.offset, p.is_kept and p.dtype != main)
            for p in pieces
        ]

    def cut(self, block: torch.Tensor) -> Sequence[torch.Tensor]:
        """The block must begin its storage, and its last axis must divide by every element's size."""
        typed = [block.view(dtype) for dtype in self._dtypes]
        tensors = []
        for number, shape, strides, offset, is_copied in self._cuts:
            view = typed[number].as_strided(shape, strides, offset)
            # Views share a version, so autograd would take a change to one for a change to all.
            tensors.append(view.clone(memory_format=torch.contiguous_format) if is_copied else view.data)
        return tensors
