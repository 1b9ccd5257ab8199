"""Tianshou: a buffer, pickled or in HDF5. In `_meta`, its sub-buffers lie end to end, as rings."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import NotAColumn, ring_order, take_rows
from mmreplay.formats._containers.unpickling import PickledObject
from mmreplay.formats._reading.context import ImportContext, Segment, as_mapping

_NEEDED = {"_meta", "maxsize", "last_index"}


def _state(content: Any) -> dict[str, Any]:
    """HDF5 has single numbers in its attributes."""
    tree = as_mapping(content)
    return {**getattr(content, "attrs", {}), **tree} if "_meta" in tree else {}


def recognises(context: ImportContext) -> bool:
    return _state(context.first_content()).keys() >= _NEEDED


def _tree(batch: Any, depth: int = 0) -> Any:
    if isinstance(batch, (PickledObject, Mapping)) and depth < 20:
        return {key: _tree(value, depth + 1) for key, value in as_mapping(batch).items()}
    is_pickled = getattr(batch, "attrs", {}).get("__data_type__", "ndarray") not in ("ndarray", "Tensor")
    return NotAColumn("not numbers") if is_pickled else batch


def read(context: ImportContext) -> Iterator[Segment]:
    for where, content in context.contents():
        if not (state := _state(content)).keys() >= _NEEDED:
            raise FormatError(f"{where} is no buffer of Tianshou: it lacks _meta")
        columns = context.name_columns(_tree(state["_meta"]))
        if any(column.shape[0] != state["maxsize"] for column in columns.values()):
            raise FormatError(f"the arrays in {where} do not all have {state['maxsize']} rows")
        oldest = np.ravel(state["last_index"][:]) + 1
        if "_offset" in state:
            offsets, lengths = state["_offset"][:], state["_lengths"][:]
        else:  # `from_data` leaves `last_index` at 0.
            offsets, lengths = [0], [state["_size"]]
            oldest = np.ravel(state.get("_insertion_idx", state.get("_index", oldest)))
        for offset, count, first in zip(offsets, lengths, oldest, strict=True):
            if count:
                order = offset + ring_order((first - offset) % count, count)
                yield Segment(
                    {path: take_rows(c, order) for path, c in columns.items()}, where, may_hide_resets=True
                )
