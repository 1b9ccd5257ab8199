"""Pickled DataFrames of pandas, rebuilt from their inert records."""

from typing import Any

import numpy as np

from mmreplay._util.arrays import Array
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import DataTable, NotAColumn
from mmreplay.formats._containers.unpickling import PickledObject


def is_dataframe(node: Any) -> bool:
    return (
        isinstance(node, PickledObject)
        and node.kind.startswith("pandas.")
        and node.kind.endswith(".DataFrame")
    )


def as_table(frame: PickledObject, where: str) -> DataTable:
    """A frame keeps its columns in blocks, one for each dtype, with the places of their headings."""
    manager = frame.attributes.get("_mgr") or frame.attributes["_data"]
    if manager.arguments:
        blocks, axes = [block.arguments[:2] for block in manager.arguments[0]], manager.arguments[1]
    else:
        state = manager.state[3]["0.14.1"]
        blocks, axes = [(block["values"], block["mgr_locs"]) for block in state["blocks"]], state["axes"]
    about = axes[0].arguments[1]
    if "data" not in about and "stop" not in about:
        raise FormatError(f"the DataFrame in {where} has several levels of headings; give it one")
    headings = (
        _headings(about["data"]) if "data" in about else range(about["start"], about["stop"], about["step"])
    )
    columns: dict[int, Any] = {}
    for values, places in blocks:
        places = (
            range(len(headings))[slice(*places.arguments)]
            if isinstance(places, PickledObject)
            else places.tolist()
        )
        columns |= zip(places, _columns(values, len(places)), strict=True)
    table = DataTable({str(headings[place]): columns[place] for place in sorted(columns)})
    if len(table) < len(columns):
        raise FormatError(f"{where} has two columns of one name")
    return table


def _columns(values: Any, count: int) -> list[Any]:
    if isinstance(values, np.ndarray):
        return list(values.reshape(count, -1))
    parts = values.attributes if isinstance(values, PickledObject) else {}
    if isinstance(gaps := parts.get("_mask"), np.ndarray):  # Numbers that may be missing.
        data = parts["_data"]
        return [np.where(gaps, None, data) if gaps.any() else data]
    return [NotAColumn("not numbers")] * count


def _headings(values: Any) -> list[Any]:
    """Text is in an array of objects, perhaps inside another object, or in the two buffers of Arrow."""
    if isinstance(values, np.ndarray):
        return list(values)
    if (strings := values.attributes.get("_pa_array")) is None:
        return list(next(part for part in values.state if isinstance(part, np.ndarray)))
    if strings.kind.endswith("chunked_array"):
        return [text for chunk in strings.arguments[0] for text in _strings(chunk)]
    return _strings(strings)


def _strings(array: PickledObject) -> list[str]:
    kind, count, _, first, buffers, *_ = array.arguments[0]
    edges: Array = np.frombuffer(buffers[1].arguments[0], "<i8" if "large" in kind.arguments[0] else "<i4")
    content = bytes(buffers[2].arguments[0])
    return [content[edges[i] : edges[i + 1]].decode() for i in range(first, first + count)]
