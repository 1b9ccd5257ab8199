"""Tables that have a column for each element of a field: obs_0, obs_1 and so on. "obs" is their *stem*."""

import re
from collections.abc import Mapping
from typing import Any

from mmreplay.formats._containers.columns import (
    NotAColumn,
    find_stray_text,
    is_numeric,
    is_text,
    stack_columns,
)
from mmreplay.formats._containers.values import stack_values
from mmreplay.formats._reading import names
from mmreplay.formats._refusals import RefusalError, Remedy

# This splits a heading into its stem and its last number, as in "obs_0", "obs[12]", "obs.3", "a1" or "s'2".
_NUMBERED = re.compile(r"(.*?[^\W_]'?)\]?[ _./\[-]*(?<!\d)(\d{1,6})\]?\s*", re.DOTALL)
# The headings that pandas and others give to a column of row numbers.
_INDEX = re.compile(r"column0+|Unnamed: 0|__index_level_\d__")
_MOST_AXES = 3

# The number and the heading of each column that has one stem, in order.
_Group = list[tuple[int, str]]


def join_numbered_columns(table: dict[str, Any], chosen: Mapping[str, str], where: str) -> None:
    """Replace each group of numbered columns in the table by one column, under their stem.

    Nothing is joined unless some group has a standard name, or one that the user has `chosen`. Refuse
    such a group if it cannot be joined. A column that only numbers the rows is marked as left out.
    """
    indices = [name for name in table if _INDEX.fullmatch(name) and name not in chosen]
    if len(indices) == 1:
        table[indices[0]] = NotAColumn("it numbers the rows")
    for axis in range(_MOST_AXES):  # Each round joins the last number: obs_0_0 becomes obs_0, and then obs.
        groups = _find_groups(table, chosen)
        roots = {stem: re.sub(r"[\W_\d]+$", "", stem) for stem in groups}
        needed = {stem for stem, root in roots.items() if root in chosen or names.standard_names([root])}
        first_shapes = [getattr(table[groups[stem][0][1]], "shape", (0,)) for stem in needed]
        if not needed or (axis == 0 and all(len(shape) != 1 for shape in first_shapes)):
            return
        for stem, group in groups.items():
            columns = [stack_values(table[name]) for _, name in group]
            fault = _find_fault(group, columns)
            if fault is None:
                for _, name in group:
                    del table[name]
                table[stem] = stack_columns(columns)
            elif stem in needed:
                cause = (
                    f"the columns {group[0][1]} to {group[-1][1]} in {where} make no field {stem}: {fault}"
                )
                apart = {name: f"{stem}/{number}" for number, name in group}
                raise RefusalError(cause, Remedy("To keep each as a field of its own", map=apart))


def _find_groups(table: dict[str, Any], chosen: Mapping[str, str]) -> dict[str, _Group]:
    """Return the groups by their stems. A single column makes a group only if its number is 0."""
    groups: dict[str, _Group] = {}
    for name in table:
        match = _NUMBERED.fullmatch(name)
        if match and not any(name in entry.split(",") for entry in chosen) and not _INDEX.fullmatch(name):
            groups.setdefault(match[1], []).append((int(match[2]), name))
    return {
        stem: sorted(group)
        for stem, group in groups.items()
        if stem not in table and stem != "column" and (len(group) > 1 or group[0][0] == 0)
    }


def _find_fault(group: _Group, columns: list[Any]) -> str | None:
    """Say why a group's columns make no field, or return None if they make one."""
    numbers = [number for number, _ in group]
    first = min(numbers[0], 1)  # They may count from 0 or from 1.
    are_consecutive = numbers == list(range(first, first + len(group)))
    for (_, name), column in zip(group, columns, strict=True):
        if not is_numeric(column):
            reason = find_stray_text(column) if is_text(column) else getattr(column, "reason", None)
            return f"in {name}, {reason or 'not all is numbers'}"
        if not are_consecutive:
            return f"their numbers are {str(numbers[:30])[1:-1]}, with one missing or twice"
        if column.shape != columns[0].shape:
            return f"{name} has another shape"
    return None
