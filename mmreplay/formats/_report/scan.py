"""One pass over a task, in bounded memory, for its statistics and warnings. The task may grow meanwhile."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from mmreplay._api import internal
from mmreplay._api.selection import LocalSteps
from mmreplay._sampling.steps import Steps, StepSet
from mmreplay._schema.fields import Field
from mmreplay._schema.flags import terminated
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.moments import RunningMoments
from mmreplay._util.trees import Path, format_path
from mmreplay.errors import IdError
from mmreplay.formats._reading.observations import LEAP_FACTOR, are_leaps

SHOWN_CHARACTERS = 200
_MOST_TEXTS = 1000
_MOST_ELEMENTS_LISTED = 12
_SAMPLE_SIZE = 200_000  # About this many of a field's values are kept for its histogram.


@dataclass
class Finding:
    """How many steps something is true of, and the first of them."""

    count: int = 0
    first_id: int = -1

    def add(self, ids: Ids) -> None:
        if len(ids) and not self.count:
            self.first_id = int(ids[0])
        self.count += len(ids)

    def __str__(self) -> str:
        first = f"step {self.first_id}"
        return first if self.count == 1 else f"{self.count:,} steps, from {first}"


class FieldFigures:
    """The statistics of one field's finite values. A complex value counts by its magnitude.

    Attributes:
        moments: The statistics of all elements together.
        lows, highs: The extremes of each element.
        samples: Some of the values, drawn evenly from all steps, in an array for each block.
        not_finite: The steps that have NaN or infinity.
        lengths: For text and ragged values, the statistics of their lengths.
        texts: How often each text occurs, by its beginning. Only those that were met first are counted.
    """

    def __init__(self, field: Field, step_count: int) -> None:
        size = math.prod(field.form.item_shape)
        self.field = field
        self.moments = RunningMoments()
        self.lows, self.highs = np.full(size, np.inf), np.full(size, -np.inf)
        self.not_finite = Finding()
        self.lengths = None if field.form.has_fixed_shape else FieldFigures(Field((), "int64"), step_count)
        self.texts: Counter[str] = Counter()
        self._expected_values = max(step_count * size, 1)  # This assumes one item a step.
        self._sampled_share = min(_SAMPLE_SIZE / self._expected_values, 1)
        self.samples = [np.empty(0)]

    def add(self, ids: Ids, rows: Array) -> None:
        """Add the values of one or more steps."""
        if self.lengths is None:
            self._add_items(ids, rows)
            return
        lengths = np.fromiter(map(len, rows), np.int64)
        self.lengths.add(ids, lengths)
        for beginning in (text[: SHOWN_CHARACTERS + 1] for text in rows if isinstance(text, str)):
            if beginning in self.texts or len(self.texts) < _MOST_TEXTS:
                self.texts[beginning] += 1
        if self.field.form.is_numeric and lengths.any():
            expected_values = self._expected_values * max(lengths.mean(), 1)
            self._sampled_share = min(self._sampled_share, _SAMPLE_SIZE / expected_values)
            self._add_items(ids.repeat(lengths), self.field.form.items(rows))

    def _add_items(self, ids: Ids, items: Array) -> None:
        """Add rows of numbers. `ids` has the step that each row belongs to."""
        items = (np.abs(items) if items.dtype.kind == "c" else items).reshape(len(ids), -1)
        values = items.ravel()
        if items.dtype.kind == "f" and not np.isfinite(items).all():
            is_finite = np.isfinite(items)
            self.not_finite.add(np.unique(ids[~is_finite.all(axis=1)]))
            values, items = items[is_finite], np.where(is_finite, items, np.nan)
        self.lows = np.fmin(self.lows, np.fmin.reduce(items, axis=0))
        self.highs = np.fmax(self.highs, np.fmax.reduce(items, axis=0))
        if not len(values):
            return
        self.moments.add(values)
        if self._sampled_share < 1:
            size = math.ceil(len(values) * self._sampled_share)
            values = values[np.random.default_rng(ids[0]).integers(0, len(values), size)]
        self.samples.append(values.astype(float))


class TaskScan:
    """The figures and warnings for up to `most_steps` of a task's newest steps.

    The constructor reads the steps, and calls `advance` with the number in each block.
    """

    def __init__(self, task: LocalSteps, most_steps: int, advance: Callable[[int], None]) -> None:
        steps, count = internal.steps_of(task), len(task)
        start, stop = steps.bounds()
        if most_steps < count:
            with suppress(IdError):  # If steps were evicted meanwhile, all that remain are read.
                start, count = int(internal.ids_at(task, -most_steps)), most_steps
        self.figures = {path: FieldFigures(field, count) for path, field in steps.fields.items()}
        self.step_count = 0
        self._flags = steps.roles.flags.values()
        self._jumps, self._leaps = Finding(), Finding()
        for first, last in internal.id_blocks(task, start, stop):
            with np.errstate(all="ignore"):
                ids, rows, leaps = internal.run_on_steps(task, partial(self._read_block, first, last))
                self._jumps.add(internal.unflagged_jumps(task, ids))
                for path, values in rows.items():
                    self.figures[path].add(ids, values)
            self._leaps.add(leaps)
            self.step_count += len(ids)
            advance(len(ids))

    def _read_block(
        self, first: int, last: int, steps: Steps, step_set: StepSet | None
    ) -> tuple[Ids, dict[Path, Array], Ids]:
        """Return the ids in that range that are still stored, their values, and the ids that leap."""
        ids = np.arange(max(first, steps.bounds()[0]), last)
        if step_set is not None:
            ids = ids[step_set.contains(ids)]
        if not len(ids):
            return ids, {}, ids
        unchanged = [path for path, known in self.figures.items() if steps.fields.get(path) == known.field]
        rows = {path: steps.take(path, ids) for path in unchanged}
        return ids, rows, _find_leaps(steps, ids, rows)

    def warnings(self) -> list[str]:
        found = []
        for path, figures in self.figures.items():
            if figures.not_finite.count:
                found.append(f"{format_path(path)} is NaN or infinite in {figures.not_finite}.")
            if self.step_count > 1 and path not in self._flags and figures.lengths is None:
                found += _constant_warnings(path, figures)
        if self._jumps.count:
            found.append(f"obs jumps away from the next_obs before it, with no flag, in {self._jumps}.")
        if self._leaps.count:
            found.append(
                f"obs jumps inside an episode, by over {LEAP_FACTOR} times its usual move, in {self._leaps}."
            )
        return found


def _constant_warnings(path: Path, figures: FieldFigures) -> list[str]:
    """Return a warning if a field never changes, or if some elements of a vector never do."""
    lows = figures.lows
    constant = np.flatnonzero(lows == figures.highs)
    if len(constant) == len(lows):
        value = f": always {lows[0]:g}" if (lows == lows[0]).all() else ""
        return [f"{format_path(path)} is constant{value}."]
    if len(constant) and len(figures.field.shape) == 1 and not path[0].startswith("next_"):
        names, listed = figures.field.names, constant[:_MOST_ELEMENTS_LISTED]
        elements = ", ".join(f"{index} ({names[index]!r})" if names else str(index) for index in listed)
        more = ", …" if len(constant) > _MOST_ELEMENTS_LISTED else ""
        return [f"{format_path(path)} is constant in its elements {elements}{more}."]
    return []


def _find_leaps(steps: Steps, ids: Ids, rows: dict[Path, Array]) -> Ids:
    """Return the steps whose `obs` is far from their `next_obs`, or else from the previous step's `obs`."""
    roles = steps.roles
    leaps = np.zeros(len(ids), bool)
    before = steps.links.before(ids, 1)[:, 0]
    # A terminal step's next_obs is never used, and is often a stand-in.
    uses_next_obs = ~terminated(roles.read_flags(steps.take, ids), len(ids), roles.semantics.ends)
    for path in roles.parts("obs").values():
        if path not in rows or rows[path].dtype.kind != "f":  # Variable-length values are objects.
            continue
        next_path = roles.successions().get(path)
        if next_path in rows:
            compared = uses_next_obs
            others = rows[next_path][compared]
        else:
            compared = before >= 0
            others = steps.take(path, before[compared])
        if len(others):
            moves = rows[path][compared].reshape(len(others), -1) - others.reshape(len(others), -1)
            leaps[compared] |= are_leaps(np.nan_to_num(np.linalg.norm(moves, axis=1)))
    return ids[leaps]
