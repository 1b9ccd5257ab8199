"""A view that takes each field at its own distances from the picked step."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from mmreplay._format.links import MAX_EPISODE_STEPS
from mmreplay._sampling.plan import FieldChoice, FieldRows, Plan
from mmreplay._sampling.steps import Random, Steps, WindowRule
from mmreplay._sampling.views.view import IDS, View
from mmreplay._util.arguments import whole_number
from mmreplay._util.arrays import Ids
from mmreplay._util.trees import Path, field_path, format_path, resolve_path
from mmreplay.errors import ArgumentError, ArgumentTypeError

_MOST_OFFSETS = 1 << 16


@dataclass(frozen=True)
class Offsets(View):
    """A view in which each named field comes from several steps of the episode, along a new axis 1.

    Where an offset leads past the episode's stored steps, the edge step is repeated. The view adds "masks",
    with a mask for each name that is false there. Other fields come from the picked step. A step is not
    picked while a later one that it needs may still be written.

    Args:
        offsets: For a field or a group, the distances from the picked step. Inside a group, a field is named
            by a tuple, or as in "obs/top".

    Examples:
        >>> batch = task.read([1], view=mr.Offsets({"rewards": [-2, -1, 0, 1]}))
        >>> batch["rewards"].tolist(), batch["masks"]["rewards"].tolist()
        ([[0.0, 0.0, 3.0, 6.0]], [[False, True, True, True]])
    """

    offsets: Mapping[Any, Iterable[int]]

    adds = frozenset({"masks"})

    def __post_init__(self) -> None:
        if not isinstance(self.offsets, Mapping) or not self.offsets:
            raise ArgumentTypeError(
                f'offsets must be a dict such as {{"actions": range(16)}}, not {self.offsets!r:.60}'
            )
        offsets = {name: _check_offsets(field_path(name), given) for name, given in self.offsets.items()}
        _require_disjoint(list(map(field_path, offsets)))
        ahead = max(map(max, offsets.values()))
        self._set(offsets=offsets, rule=WindowRule(ahead + 1, after=ahead) if ahead > 0 else None)

    def __hash__(self) -> int:
        return hash(frozenset(self.offsets.items()))

    def check(self, steps: Steps, choice: FieldChoice) -> None:
        paths = [resolve_path(steps.fields, field_path(name)) for name in self.offsets]
        _require_disjoint(paths)
        for path in paths:
            steps.paths_under(path)  # It raises an error for a name that the task lacks.

    def time_axes_of(self, path: Path) -> int:
        prefixes = (resolve_path([path], field_path(name)) for name in self.offsets)
        return int(any(path[: len(prefix)] == prefix for prefix in prefixes))

    def plan(self, steps: Steps, choice: FieldChoice, slots: Ids, random: Random) -> Plan:
        cached = choice.cache.get(Offsets)
        if cached is None or cached[0] != self:
            cached = choice.cache[Offsets] = self, *self._split_fields(steps, choice)
        _, unshifted, shifted = cached
        plan: Plan = [(unshifted, slots)]
        masks: Plan = []
        positions = steps.links.positions(slots)[:, None]
        for path, offsets, rows in shifted:
            wanted = positions + offsets
            ids, reached = steps.links.seek(slots.repeat(len(offsets)), wanted.ravel())
            plan.append((rows, ids.reshape(wanted.shape)))
            masks.append((("masks", *path), reached.reshape(wanted.shape) == wanted))
        return [*plan, *masks, (IDS, slots)]

    def _split_fields(
        self, steps: Steps, choice: FieldChoice
    ) -> tuple[FieldRows, list[tuple[Path, Ids, FieldRows]]]:
        """Return the fields that have no offsets; and for each name, its path, its offsets and its fields."""
        shifted, unshifted = [], choice.paths
        for name, offsets in self.offsets.items():
            prefix = resolve_path(steps.fields, field_path(name))
            paths = tuple(path for path in choice.paths if path[: len(prefix)] == prefix)
            if paths:
                shifted.append((prefix, np.array(offsets), FieldRows(steps, paths)))
                unshifted = tuple(path for path in unshifted if path not in paths)
        return FieldRows(steps, unshifted), shifted

    def lack(self) -> str:
        return "no step whose later offsets are written yet" if self.rule else "no step"


def _require_disjoint(paths: list[Path]) -> None:
    for path, following in pairwise(sorted(paths)):
        if following[: len(path)] == path:
            raise ArgumentError(f"offsets names {format_path(following)} twice, once as {format_path(path)}")


def _check_offsets(path: Path, offsets: Any) -> tuple[int, ...]:
    what, limit = f"the offsets of {format_path(path)}", MAX_EPISODE_STEPS
    if not isinstance(offsets, (range, list, tuple, np.ndarray)) or getattr(offsets, "ndim", 1) != 1:
        raise ArgumentTypeError(f"{what} must be a list or a range, not {offsets!r:.60}")
    # The slice is there because `len` of a huge range overflows.
    whole_number(f"the number of {what}", len(offsets[: _MOST_OFFSETS + 1]), 1, _MOST_OFFSETS)
    return tuple(whole_number(f"each of {what}", each, -limit, limit - 1) for each in offsets)
