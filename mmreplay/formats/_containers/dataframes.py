"""Rebuilding a pickled DataFrame of pandas from its `PickledObject`, without pandas."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mmreplay._util.arrays import Array
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import DataTable, NotAColumn
from mmreplay.formats._containers.unpickling import PickledObject


def is_dataframe(node: Any) -> bool:
    kind = node.kind if isinstance(node, PickledObject) else ""
    return kind.startswith("pandas.") and kind.endswith(".DataFrame")


def as_table(frame: PickledObject, where: str) -> DataTable:
    """Return a DataFrame's columns by their headings.

    pandas keeps the columns in blocks, one for each dtype. Each block lists the positions of its columns.
    """
    manager = frame.attributes.get("_mgr") or frame.attributes["_data"]
    if manager.arguments:
        blocks = [block.arguments[:2] for block in manager.arguments[0]]
        axes = manager.arguments[1]
    else:  # Older versions of pandas pickled the blocks as the manager's state.
        state = manager.state[3]["0.14.1"]
        blocks = [(block["values"], block["mgr_locs"]) for block in state["blocks"]]
        axes = state["axes"]
    index = axes[0].arguments[1]
    headings: Sequence[Any]
    if "data" in index:
        headings = _read_headings(index["data"])
    elif "stop" in index:
        headings = range(index["start"], index["stop"], index["step"])
    else:
        raise FormatError(f"the DataFrame in {where} has several levels of headings; give it one")
    columns: dict[int, Any] = {}
    for values, listed in blocks:
        is_slice = isinstance(listed, PickledObject)
        positions = range(len(headings))[slice(*listed.arguments)] if is_slice else listed.tolist()
        columns |= zip(positions, _split_block(values, len(positions)), strict=True)
    table = DataTable({str(headings[position]): columns[position] for position in sorted(columns)})
    if len(table) < len(columns):
        raise FormatError(f"{where} has two columns of one name")
    return table


def _split_block(values: Any, count: int) -> list[Any]:
    """Return the `count` columns of one block."""
    if isinstance(values, np.ndarray):
        return list(values.reshape(count, -1))
    parts = values.attributes if isinstance(values, PickledObject) else {}
    gaps = parts.get("_mask")
    if isinstance(gaps, np.ndarray):  # This is one column of numbers, some of which may be missing.
        return [np.where(gaps, None, parts["_data"]) if gaps.any() else parts["_data"]]
    return [NotAColumn("not numbers")] * count


def _read_headings(values: Any) -> list[Any]:
    """Return an index's values, which are in an array, in an object that wraps one, or in Arrow's arrays."""
    if isinstance(values, np.ndarray):
        return list(values)
    strings = values.attributes.get("_pa_array")
    if strings is None:
        return list(next(part for part in values.state if isinstance(part, np.ndarray)))
    chunks = strings.arguments[0] if strings.kind.endswith("chunked_array") else [strings]
    return [text for chunk in chunks for text in _read_arrow_strings(chunk)]


def _read_arrow_strings(array: PickledObject) -> list[str]:
    """Decode a pickled Arrow array of strings, which has a buffer of offsets and a buffer of bytes."""
    kind, count, _, first, buffers, *_ = array.arguments[0]
    edges: Array = np.frombuffer(buffers[1].arguments[0], "<i8" if "large" in kind.arguments[0] else "<i4")
    content = bytes(buffers[2].arguments[0])
    return [content[edges[i] : edges[i + 1]].decode() for i in range(first, first + count)]
