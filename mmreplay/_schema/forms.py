"""Text and ragged values while a batch is being made: *cells*, an array with an object for each step.

A cell is a `str`, or an array that is never written to. Once all of a batch's are known, they are finished.
"""

from typing import Any

import numpy as np

from mmreplay._schema.fields import Field, is_variable_length, value_of
from mmreplay._util.arrays import Array
from mmreplay._util.trees import Batch, Path, format_path
from mmreplay.errors import ArgumentError, MissingExtraError

CELLS: np.dtype[Any] = np.dtype(object)


def form_of(field: Field) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and dtype of a step's value in an array that is not finished."""
    return ((), CELLS) if is_variable_length(field) else (field.shape, field.dtype)


def empty_values(field: Field, leading: tuple[int, ...]) -> Array:
    shape, dtype = form_of(field)
    return np.empty(leading + shape, dtype)


def are_cells(array: Any) -> bool:
    return type(array) is np.ndarray and array.dtype.kind == "O"


def object_array(items: list[Any]) -> Array:
    return np.fromiter(items, CELLS, len(items))


def finished(path: Path, cells: Array, field: Field | None = None) -> Any:
    """As a batch has them. Without cells, only the field tells what they would be."""
    items = cells.ravel().tolist()
    if not items and field is None:
        return cells
    first = items[0] if field is None else value_of(field, b"")
    form = None if isinstance(first, str) else (first.dtype, first.shape[1:])
    if field is None and any((None if isinstance(i, str) else (i.dtype, i.shape[1:])) != form for i in items):
        raise ArgumentError(
            f"{format_path(path)} differs between the tasks; name those that they share in fields="
        )
    if form is None:
        if not hasattr(np.dtypes, "StringDType"):
            raise MissingExtraError('reading text needs a newer NumPy: pip install "numpy>=2"')
        return np.array(items, np.dtypes.StringDType()).reshape(cells.shape)
    lengths = np.fromiter(map(len, items), np.int64, len(items))
    values = np.zeros((len(items), lengths.max(initial=0), *form[1]), form[0])
    for row, item in zip(values, items, strict=True):
        row[: len(item)] = item
    return {"values": values.reshape(cells.shape + values.shape[1:]), "lengths": lengths.reshape(cells.shape)}


def finished_batch(batch: Batch, prefix: Path = ()) -> Batch:
    for key, value in batch.items():
        if isinstance(value, dict):
            finished_batch(value, (*prefix, key))
        elif are_cells(value):
            batch[key] = finished((*prefix, key), value)
    return batch


def padded_cells(cells: Array, length: int) -> Array:
    """With that length along axis 1."""
    fitted = np.empty((len(cells), length), CELLS)
    fitted.fill(cells.flat[0][:0])
    fitted[:, : cells.shape[1]] = cells[:, :length]
    return fitted
