"""Tables that have a column for each number of a field: obs_0, obs_1 and so on."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from mmreplay._util.arrays import Array, Mask
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import (
    DataColumn,
    DataTable,
    NotAColumn,
    NullableColumn,
    is_numeric,
    stack_values,
)
from mmreplay.formats._reading import names

_NUMBERED = re.compile(r"(.*?[^\W_]'?)\]?[ _./\[-]*(?<!\d)(\d{1,6})\]?\s*", re.DOTALL)
_INDEX = re.compile(r"column0+|Unnamed: 0|__index_level_\d__")


def gather(table: DataTable, chosen: Mapping[str, str], where: str) -> None:
    """In place. A table whose observations and actions have no such columns is left as it is."""
    indices = [name for name in table if _INDEX.fullmatch(name) and name not in chosen]
    if len(indices) == 1 and not any(re.fullmatch(r"column0*1", name) for name in table):
        table[indices[0]] = NotAColumn("it numbers the rows")
    for axis in range(3):
        groups: dict[str, list[tuple[int, str]]] = {}
        for name in table:
            if (match := _NUMBERED.fullmatch(name)) and name not in chosen and not _INDEX.fullmatch(name):
                groups.setdefault(match[1], []).append((int(match[2]), name))
        groups = {
            stem: sorted(own)
            for stem, own in groups.items()
            if stem not in table and (own[1:] or own[0][0] == 0) and stem != "column"
        }
        roots = {stem: re.sub(r"[\W_\d]+$", "", stem) for stem in groups}
        meant = {stem for stem, root in roots.items() if root in chosen or names.standard_names([root])}
        if not any(_is_one_number(table[groups[stem][0][1]]) or axis for stem in meant):
            return
        for stem, own in groups.items():
            if (column := _joined(table, stem, own, where, stem in meant)) is not None:
                for _, name in own:
                    del table[name]
                table[stem] = column


def _is_one_number(column: Any) -> bool:
    return len(getattr(column, "shape", (0,))) == 1


def _joined(
    table: DataTable, stem: str, own: list[tuple[int, str]], where: str, is_meant: bool
) -> DataColumn | None:
    numbers, columns = [number for number, _ in own], [table[name] for _, name in own]
    columns = [stack_values(each.tolist()) if _holds_objects(each) else each for each in columns]
    fault = None
    if numbers != list(range(first := min(numbers[0], 1), first + len(own))):
        fault = f"their numbers are {str(numbers[:30])[1:-1]}, with one missing or twice"
    for (_, name), column in zip(own, columns, strict=True):
        if not is_numeric(column):
            fault = (
                f"in {name}, {column.explain() if isinstance(column, NotAColumn) else 'not all is numbers'}"
            )
        elif not fault and column.shape != columns[0].shape:
            fault = f"{name} has another shape"
        if fault and is_meant:
            raise FormatError(
                f"the columns {own[0][1]} to {own[-1][1]} in {where} make no field {stem}: {fault}"
            )
        if fault:
            return None

    def with_gaps(start: int, stop: int) -> tuple[Array, Mask]:
        none = np.zeros(stop - start, bool)
        parts = [
            c.with_gaps(start, stop) if isinstance(c, NullableColumn) else (c[start:stop], none)
            for c in columns
        ]
        return np.stack([values for values, _ in parts], 1), np.any([gaps for _, gaps in parts], axis=0)

    return NullableColumn(
        (columns[0].shape[0], len(own), *columns[0].shape[1:]),
        np.result_type(*{column.dtype for column in columns}),
        lambda start, stop: np.stack([column[start:stop] for column in columns], 1),
        with_gaps,
    )


def _holds_objects(column: Any) -> bool:
    return isinstance(column, np.ndarray) and column.dtype.hasobject
