"""Planning a view so that a row never mixes a step's values from before and after an update.

One gather reads each step's mutable values together. But a view may read a step more than once: `NStep` sums
its reward, and copies its other fields later. So in a task with mutable fields, a view plans on `_HeldSteps`.
That wrapper reads each step's mutable values once and *holds* them: it gives the same ones to the view, and
then to the executor.
"""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from mmreplay._sampling.plan import FieldChoice, FieldRows, Plan
from mmreplay._sampling.steps import Gatherer, Random, Steps
from mmreplay._sampling.views.view import STEP, View
from mmreplay._schema.labels import NO_IDS
from mmreplay._util.arrays import Array, Ids, blocks
from mmreplay._util.runs import find
from mmreplay._util.trees import Batch, Path, set_leaf


def plan_with_held_values(view: View, steps: Steps, choice: FieldChoice, slots: Ids, random: Random) -> Plan:
    """Return the view's plan for those slots, in which no update can come between two reads of a step."""
    if not steps.mutable_paths or view is STEP:
        return view.plan(steps, choice, slots, random)
    held = _HeldSteps(steps, [path for path in steps.mutable_paths if path in choice.paths])
    plan = view.plan(cast(Steps, held), choice, slots, random)
    gathers = {target.mutable_paths for target, _ in plan if isinstance(target, FieldRows)} - {()}
    if not held.has_read and len(gathers) <= 1:
        return plan  # One gather reads all the mutable values, so nothing needs to be held.
    return [
        (target.through(held.gatherer_for) if isinstance(target, FieldRows) else target, array)
        for target, array in plan
    ]


def quiet_sequence(view: View, steps: Steps) -> int | None:
    """Return the task's `update_sequence`, if no update is under way and the view can be planned twice.

    If the number is the same after the batch has been made, no values needed to be held.
    """
    if not view.can_plan_twice:
        return None
    sequence = steps.update_sequence()
    return None if sequence % 2 else sequence


class _HeldSteps:
    """A task as one batch sees it: the values of some mutable fields stay as they were first read."""

    def __init__(self, steps: Steps, paths: list[Path]) -> None:
        self._steps, self._paths = steps, paths
        self._ids = self._places = NO_IDS  # The sorted ids that were read, and their rows in `_values`.
        self._values: dict[Path, Array] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._steps, name)

    @property
    def has_read(self) -> bool:
        return bool(self._values)

    def take(self, path: Path, ids: Ids) -> Array:
        """Do as `Steps.take` does, but give the held values of a mutable field.

        A field that is not in the batch is held too, but only if it is asked for before any step is read.
        """
        if path not in self._steps.mutable_paths:
            return self._steps.take(path, ids)
        if path not in self._paths:  # The batch does not have this field, but depends on it.
            if self.has_read:
                return self._steps.take(path, ids)
            self._paths.append(path)
        return self.values([path], ids)[0]

    def values(self, paths: Sequence[Path], ids: Ids) -> list[Array]:
        """Return the held values of those fields at those steps."""
        places = self.places_of(ids)
        return [self._values[path][places] for path in paths]

    def places_of(self, ids: Ids) -> Ids:
        """Return the rows of those steps in `_values`, after reading the steps that are not there yet."""
        new = ids.ravel()
        if len(self._ids):
            at, is_known = find(self._ids, ids)
            if is_known.all():
                return self._places[at]
            new = ids[~is_known]
        self._read(np.unique(new))
        return self._places[self._ids.searchsorted(ids)]

    def _read(self, ids: Ids) -> None:
        fields = [self._steps.fields[path] for path in self._paths]
        arrays = [np.empty((len(ids), *field.shape), field.dtype) for field in fields]
        self._steps.gatherer(tuple(self._paths)).gather(ids, arrays)
        for path, array in zip(self._paths, arrays, strict=True):
            self._values[path] = np.concatenate([self._values[path], array]) if len(self._ids) else array
        places = np.concatenate([self._places, np.arange(len(self._ids), len(self._ids) + len(ids))])
        ids = np.concatenate([self._ids, ids])
        order = ids.argsort(kind="stable")
        self._ids, self._places = ids[order], places[order]

    def returns(
        self, ids: Ids, n: int, gamma: float, rewards: Sequence[Path]
    ) -> tuple[Ids, list[Array], Array]:
        """Do as `Steps.returns` does.

        If an update came while the kernel summed, sum the held values instead.
        """
        mutable = [path for path in rewards if path in self._paths]
        if not mutable:
            return self._steps.returns(ids, n, gamma, rewards)
        sequence = self._steps.update_sequence()
        last_ids, sums, discounts = self._steps.returns(ids, n, gamma, rewards)
        if len(mutable) < len(self._paths):
            # Read the other mutable fields now, so that the check below covers them as well as the sums.
            self.places_of(np.concatenate([ids, last_ids]))
        if sequence % 2 == 0 and sequence == self._steps.update_sequence():
            return last_ids, sums, discounts
        links = self._steps.links
        lengths = links.positions(last_ids) - links.positions(ids) + 1
        width = int(lengths.max(initial=1))
        powers = np.cumprod(np.r_[1.0, np.full(width - 1, gamma)])
        step_bytes = 32 + sum(16 * int(np.prod(self._steps.fields[path].shape)) for path in mutable)
        for first, last in blocks(0, len(ids), width * step_bytes):
            windows = links.after(ids[first:last], width, cross=False)[0]
            windows = np.where(np.arange(width) < lengths[first:last, None], windows, -1)
            for path, values in zip(mutable, self.values(mutable, windows), strict=True):
                sums[rewards.index(path)][first:last] = _discounted_sums(values, powers)
        return last_ids, sums, discounts

    def gatherer_for(self, paths: tuple[Path, ...]) -> Gatherer:
        return _HeldGatherer(self, self._steps, paths)


def _discounted_sums(rewards: Array, powers: Array) -> Array:
    """Sum along axis 1 in the kernel's order, so that the result is exactly what the kernel's would be."""
    with np.errstate(invalid="ignore", over="ignore"):
        terms = rewards * powers.reshape(-1, *[1] * (rewards.ndim - 2))
        # Adding 0.0 turns -0.0 into 0.0, as in a sum that begins at zero.
        return np.asarray(terms.cumsum(axis=1)[:, -1] + 0.0)


class _HeldGatherer:
    """A `Gatherer` that takes the mutable fields from `_HeldSteps`, and the others from the task."""

    def __init__(self, held: _HeldSteps, steps: Steps, paths: tuple[Path, ...]) -> None:
        self._held, self._steps, self._paths = held, steps, paths
        self._mutable = [path for path in paths if path in steps.mutable_paths]
        self._others = tuple(path for path in paths if path not in self._mutable)

    def fill(self, batch: Batch, ids: Ids) -> None:
        for path in self._paths:
            set_leaf(batch, path, None)  # So that the batch has the fields in their order.
        self._steps.gatherer(self._others).fill(batch, ids)
        for path, values in zip(self._mutable, self._held.values(self._mutable, ids), strict=True):
            set_leaf(batch, path, values)

    def gather(self, ids: Ids, arrays: list[Array], offset: int = 0, places: Ids | None = None) -> None:
        by_path = dict(zip(self._paths, arrays, strict=True))
        self._steps.gatherer(self._others).gather(ids, [by_path[p] for p in self._others], offset, places)
        rows = slice(offset, offset + ids.size) if places is None else places.ravel()
        for path, values in zip(self._mutable, self._held.values(self._mutable, ids.ravel()), strict=True):
            by_path[path].reshape(-1, *values.shape[1:])[rows] = values
