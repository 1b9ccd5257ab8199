"""Tianshou: a pickled buffer. `_meta` has the arrays, where its sub-buffers lie end to end, each a ring."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import ring, rows
from mmreplay.formats._containers.unpickling import Record
from mmreplay.formats._conversion.reading import Part, Reading, attributes


def recognises(reading: Reading) -> bool:
    return attributes(reading.first()).keys() >= {"_meta", "maxsize", "last_index"}


def _tree(batch: Any, depth: int = 0) -> Any:
    if isinstance(batch, (Record, dict)) and depth < 20:
        return {key: _tree(value, depth + 1) for key, value in attributes(batch).items()}
    return batch


def read(reading: Reading) -> Iterator[Part]:
    for where, content in reading.contents():
        state = attributes(content)
        if not state.keys() >= {"_meta", "maxsize", "last_index"}:
            raise FormatError(f"{where} is no buffer of Tianshou: it lacks _meta")
        columns = reading.named(_tree(state["_meta"]))
        if any(column.shape[0] != state["maxsize"] for column in columns.values()):
            raise FormatError(f"the arrays in {where} do not all have {state['maxsize']} rows")
        offsets, lengths = (
            (state["_offset"], state["_lengths"]) if "_offset" in state else ([0], [state["_size"]])
        )
        for offset, count, last in zip(offsets, lengths, np.ravel(state["last_index"]), strict=True):
            if count:
                order = offset + ring((last - offset + 1) % count, count)
                yield Part({path: rows(c, order) for path, c in columns.items()}, where, may_hide_resets=True)
