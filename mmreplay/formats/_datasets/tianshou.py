"""Tianshou: a replay buffer, pickled or in HDF5.

The arrays are under `_meta`. In them, the sub-buffers lie end to end, and each sub-buffer is a ring.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import NotAColumn
from mmreplay.formats._containers.unpickling import PickledObject
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.segment_columns import ring_order
from mmreplay.formats._reading.selecting import as_mapping

_NEEDED = {"_meta", "maxsize", "last_index"}


def recognises(context: ImportContext) -> bool:
    return _buffer_state(context.first_content()).keys() >= _NEEDED


def read(context: ImportContext) -> Iterator[Segment]:
    for where, content in context.contents():
        state = _buffer_state(content)
        if _NEEDED - state.keys():
            raise FormatError(f"{where} is no buffer of Tianshou: it lacks _meta")
        columns = context.name_columns(_batch_as_tree(state["_meta"]))
        if any(column.shape[0] != state["maxsize"] for column in columns.values()):
            raise FormatError(f"the arrays in {where} do not all have {state['maxsize']} rows")
        oldest = np.ravel(state["last_index"][:]) + 1
        if "_offset" in state:
            offsets, lengths = state["_offset"][:], state["_lengths"][:]
        else:  # There is a single ring. Its own cursor is preferred, as `from_data` leaves `last_index` at 0.
            offsets, lengths = [0], [state["_size"]]
            oldest = np.ravel(state.get("_insertion_idx", state.get("_index", oldest)))
        for offset, count, first in zip(offsets, lengths, oldest, strict=True):
            if count:
                order = offset + ring_order((first - offset) % count, count)
                yield Segment(columns.take(order), where, may_hide_resets=True)


def _buffer_state(content: Any) -> dict[str, Any]:
    """Return the buffer's attributes. In HDF5, those that are single numbers are in the group's `attrs`."""
    tree = as_mapping(content)
    return {**getattr(content, "attrs", {}), **tree} if "_meta" in tree else {}


def _batch_as_tree(batch: Any, depth: int = 0) -> Any:
    """Turn nested `Batch` objects into nested dicts. In HDF5, an array that holds a pickle is left out."""
    if isinstance(batch, (PickledObject, Mapping)) and depth < 20:
        return {key: _batch_as_tree(value, depth + 1) for key, value in as_mapping(batch).items()}
    is_pickled = getattr(batch, "attrs", {}).get("__data_type__", "ndarray") not in ("ndarray", "Tensor")
    return NotAColumn("not numbers") if is_pickled else batch
