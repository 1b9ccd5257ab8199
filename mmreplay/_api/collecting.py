"""Holds a writer's open episodes in memory, for a task that takes an episode only once it has ended."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mmreplay._schema.conversion import encode_images
from mmreplay._schema.fields import Field, is_plain
from mmreplay._util.arrays import Array
from mmreplay._util.trees import Path

Values = dict[Path, Array]
"""Some steps, as `conform` returns them."""


class PackedSteps(NamedTuple):
    """Some steps, in a form that a step can be added to quickly. They are copies of the caller's arrays."""

    plain: list[bytes]  # For each step, its plain fields' values end to end.
    others: list[
        tuple[Array, ...]
    ]  # For each step, one row of each other field. It is empty if there is none.

    has_beginning: bool = True  # It is false for an open episode whose first steps were dropped.

    def cut_to(self, length: int) -> None:
        del self.plain[length:], self.others[length:]


class StepPacker:
    """Converts the steps of a task with these fields from arrays to `PackedSteps`, and back."""

    def __init__(self, fields: Mapping[Path, Field]) -> None:
        self.fields = fields
        self._plain = [path for path, field in fields.items() if is_plain(field)]
        self._others = [path for path in fields if path not in self._plain]
        self._record = np.dtype([("", fields[path].dtype, fields[path].shape) for path in self._plain])

    def pack(self, values: Values, count: int) -> PackedSteps:
        records = np.empty(count, self._record)
        for name, path in zip(self._record.names or (), self._plain, strict=True):
            records[name] = values[path]
        plain = records.view(f"V{self._record.itemsize}").tolist() if self._plain else [b""] * count
        rows = ([values[path][step : step + 1].copy() for step in range(count)] for path in self._others)
        return PackedSteps(plain, list(zip(*rows, strict=True)))

    def unpack(self, steps: PackedSteps) -> Values:
        """Return the steps' values. The arrays of plain fields are not contiguous, and are read-only."""
        values = {}
        if self._plain:
            records = np.frombuffer(b"".join(steps.plain), self._record)
            values = {
                path: records[name] for name, path in zip(self._record.names or (), self._plain, strict=True)
            }
        for path, rows in zip(self._others, zip(*steps.others, strict=True), strict=False):
            values[path] = concatenate_rows(path, self.fields[path], list(rows))
        return values


def concatenate_rows(path: Path, field: Field, parts: list[Array]) -> Array:
    """Join rows of one field. If some images were given as files, those given as pixels become files too."""
    if len({part.dtype for part in parts}) > 1:
        parts = [encode_images({path: part}, {path: field})[path] for part in parts]
    return np.concatenate(parts)
