"""A view that takes each field at its own distances from the picked step."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from mmreplay._format.links import MAX_EPISODE_STEPS
from mmreplay._sampling.choice import FieldChoice
from mmreplay._sampling.plan import FieldRows, Plan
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

    Past the episode's stored steps, the edge step is repeated. It adds "masks", by name: false where that
    is so. Other fields are the step's own. A step is not picked while one that it needs may yet come.

    Args:
        offsets: For a field or a group, the distances from the picked step. Inside a group, a field is named
            by a tuple, or as in "obs/top".

    Examples:
        >>> batch = task.read([1], view=mr.Offsets({"rewards": [-2, -1, 0, 1]}))
        >>> batch["rewards"].tolist(), batch["masks"]["rewards"].tolist()
        ([[0.0, 0.0, 3.0, 6.0]], [[False, True, True, True]])
    """

    offsets: Mapping[Any, Iterable[int]]

    def __post_init__(self) -> None:
        if not isinstance(self.offsets, Mapping) or not self.offsets:
            raise ArgumentTypeError(
                f'offsets must be a dict such as {{"actions": range(16)}}, not {self.offsets!r:.60}'
            )
        offsets = {name: _checked(field_path(name), own) for name, own in self.offsets.items()}
        _require_apart(list(map(field_path, offsets)))
        if (ahead := max(map(max, offsets.values()))) > 0:
            self._set(rule=WindowRule(ahead + 1, after=ahead))
        self._set(offsets=offsets, adds=frozenset({"masks"}))

    def __hash__(self) -> int:
        return hash(frozenset(self.offsets.items()))

    def check(self, steps: Steps, choice: FieldChoice) -> None:
        paths = [resolve_path(steps.fields, field_path(name)) for name in self.offsets]
        _require_apart(paths)
        for path in paths:
            steps.paths_under(path)

    def time_axes_of(self, path: Path) -> int:
        prefixes = (resolve_path([path], field_path(name)) for name in self.offsets)
        return int(any(path[: len(prefix)] == prefix for prefix in prefixes))

    def plan(self, steps: Steps, choice: FieldChoice, slots: Ids, random: Random) -> Plan:
        if (known := choice.derived.get(Offsets)) is None or known[0] != self:
            known = choice.derived[Offsets] = self, *self._rows(steps, choice)
        plan: Plan = [(known[1], slots)]
        masks: Plan = []
        positions = steps.links.positions(slots)[:, None]
        for path, offsets, rows in known[2]:
            wanted = positions + offsets
            ids, found = steps.links.seek(slots.repeat(len(offsets)), wanted.ravel())
            plan.append((rows, ids.reshape(wanted.shape)))
            masks.append((("masks", *path), found.reshape(wanted.shape) == wanted))
        return [*plan, *masks, (IDS, slots)]

    def _rows(self, steps: Steps, choice: FieldChoice) -> tuple[FieldRows, list[tuple[Path, Ids, FieldRows]]]:
        """(the step's own, the others with their names and offsets)."""
        others, left = [], dict.fromkeys(choice.paths)
        for name, offsets in self.offsets.items():
            prefix = resolve_path(steps.fields, field_path(name))
            if paths := tuple(path for path in choice.paths if path[: len(prefix)] == prefix):
                others.append((prefix, np.array(offsets), FieldRows(steps, paths)))
                left = {path: None for path in left if path not in paths}
        return FieldRows(steps, tuple(left)), others

    def lack(self) -> str:
        return "no step whose later offsets are written yet" if self.rule else "no step"


def _require_apart(paths: list[Path]) -> None:
    for path, following in pairwise(sorted(paths)):
        if following[: len(path)] == path:
            raise ArgumentError(f"offsets names {format_path(following)} twice, once as {format_path(path)}")


def _checked(path: Path, offsets: Any) -> tuple[int, ...]:
    what = f"the offsets of {format_path(path)}"
    if not isinstance(offsets, (range, list, tuple, np.ndarray)) or getattr(offsets, "ndim", 1) != 1:
        raise ArgumentTypeError(f"{what} must be a list or a range, not {offsets!r:.60}")
    whole_number(f"the number of {what}", len(offsets[: _MOST_OFFSETS + 1]), 1, _MOST_OFFSETS)
    return tuple(
        whole_number(f"each of {what}", each, -MAX_EPISODE_STEPS, MAX_EPISODE_STEPS - 1) for each in offsets
    )
