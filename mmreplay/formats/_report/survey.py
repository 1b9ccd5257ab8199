"""One pass over a task, in bounded memory, for its figures and its warnings. Writers may go on."""

import math
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from mmreplay._api import internal
from mmreplay._api.selection import LocalSteps
from mmreplay._sampling.steps import Steps, StepSet
from mmreplay._schema.fields import Field
from mmreplay._schema.flags import terminated
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Path, format_path
from mmreplay.errors import IdError
from mmreplay.formats._reading.resets import LEAP_FACTOR, are_leaps

SHOWN_CHARACTERS = 200
_MOST_TEXTS = 1000
_KEPT_VALUES = 200_000


@dataclass
class Finding:
    """How many steps something is true of, and the first of them."""

    count: int = 0
    first_id: int = -1

    def add(self, ids: Ids) -> None:
        self.first_id = int(ids[0]) if len(ids) and not self.count else self.first_id
        self.count += len(ids)

    def __str__(self) -> str:
        return (
            f"step {self.first_id}" if self.count == 1 else f"{self.count:,} steps, from step {self.first_id}"
        )


class Figures:
    """Of the finite elements of one field, and the lengths of text or ragged values. Complex ones
    count by their magnitude."""

    def __init__(self, field: Field, steps: int) -> None:
        self.field = field
        self.count, self.mean, self._squares = 0, 0.0, 0.0
        self.not_finite = Finding()
        self.lows = np.full(size := math.prod(field.form.item_shape), np.inf)
        self.highs = np.full(size, -np.inf)
        self._share = min(_KEPT_VALUES / max(steps * size, 1), 1)
        self._kept, self._values = [np.empty(0)], max(steps * size, 1)
        self.lengths = None if field.form.has_fixed_shape else Figures(Field((), "int64"), steps)
        self.texts: Counter[str] = Counter()  # The beginnings of the first that were met.

    def add(self, ids: Ids, rows: Array) -> None:
        if self.lengths is not None:
            self.lengths.add(ids, lengths := np.fromiter(map(len, rows), np.int64))
            for text in (text[: SHOWN_CHARACTERS + 1] for text in rows if isinstance(text, str)):
                if text in self.texts or len(self.texts) < _MOST_TEXTS:
                    self.texts[text] += 1
            if not self.field.form.is_numeric or not lengths.any():
                return
            self._share = min(self._share, _KEPT_VALUES / (self._values * max(lengths.mean(), 1)))
            ids, rows = ids.repeat(lengths), self.field.form.items(rows)
        rows = (np.abs(rows) if rows.dtype.kind == "c" else rows).reshape(len(ids), -1)
        values = rows.ravel()
        if rows.dtype.kind == "f" and not (finite := np.isfinite(rows)).all():
            self.not_finite.add(np.unique(ids[~finite.all(axis=1)]))
            values, rows = rows[finite], np.where(finite, rows, np.nan)
        self.lows = np.fmin(self.lows, np.fmin.reduce(rows, axis=0))
        self.highs = np.fmax(self.highs, np.fmax.reduce(rows, axis=0))
        if not (count := len(values)):
            return
        mean = values.mean(dtype=float)
        shift, total = mean - self.mean, self.count + count
        self._squares += values.var(dtype=float) * count + shift * shift * self.count * count / total
        self.mean, self.count = self.mean + shift * count / total, total
        if self._share < 1:
            values = values[np.random.default_rng(ids[0]).integers(0, count, math.ceil(count * self._share))]
        self._kept.append(values.astype(float))

    @property
    def std(self) -> float:
        return math.sqrt(self._squares / max(self.count, 1))

    @property
    def sample(self) -> Array:
        return np.concatenate(self._kept)


@dataclass
class Survey:
    flags: Collection[Path] = ()
    steps: int = 0
    figures: dict[Path, Figures] = field(default_factory=dict)
    jumps: Finding = field(default_factory=Finding)
    leaps: Finding = field(default_factory=Finding)

    def warnings(self) -> list[str]:
        found = []
        for path, each in self.figures.items():
            constant = np.flatnonzero(each.lows == each.highs)
            if each.not_finite.count:
                found.append(f"{format_path(path)} is NaN or infinite in {each.not_finite}.")
            if self.steps < 2 or path in self.flags or each.lengths is not None:
                continue
            if len(constant) == len(each.lows):
                value = f": always {each.lows[0]:g}" if (each.lows == each.lows[0]).all() else ""
                found.append(f"{format_path(path)} is constant{value}.")
            elif len(constant) and len(each.field.shape) == 1 and not path[0].startswith("next_"):
                places = ", ".join(map(str, constant[:12])) + ", …" * (len(constant) > 12)
                found.append(f"{format_path(path)} is constant in its elements {places}.")
        if self.jumps.count:
            found.append(f"obs jumps away from the next_obs before it, with no flag, in {self.jumps}.")
        if self.leaps.count:
            found.append(
                f"obs jumps inside an episode, by over {LEAP_FACTOR} times its usual move, in {self.leaps}."
            )
        return found


def survey(task: LocalSteps, newest: int | None, advance: Callable[[int], None]) -> Survey:
    log, count = internal.steps_of(task), len(task)
    start, stop = log.bounds()
    if newest is not None and newest < count:
        with suppress(IdError):
            start, count = int(internal.ids_at(task, -newest)), newest
    figures = {path: Figures(field, count) for path, field in log.fields.items()}
    found = Survey(log.roles.flags.values(), figures=figures)
    for first, last in internal.id_blocks(task, start, stop):
        with np.errstate(all="ignore"):
            ids, rows, leaps = internal.run_on_steps(task, partial(_block, first, last, figures))
            jumps = internal.unflagged_jumps(task, ids)
            for path in rows if len(ids) else ():
                figures[path].add(ids, rows[path])
        found.jumps.add(jumps)
        found.leaps.add(leaps)
        found.steps += len(ids)
        advance(len(ids))
    return found


def _block(
    first: int, last: int, figures: dict[Path, Figures], log: Steps, members: StepSet | None
) -> tuple[Ids, dict[Path, Array], Ids]:
    """Return the ids and values that are still stored of some steps, and the ids that leap."""
    ids = np.arange(max(first, log.bounds()[0]), last)
    if members is not None:
        ids = ids[members.contains(ids)]
    paths = [path for path, each in figures.items() if log.fields.get(path) == each.field]
    rows = {path: log.take(path, ids) for path in paths}
    return ids, rows, _leaps(log, ids, rows) if len(ids) else ids


def _leaps(log: Steps, ids: Ids, rows: dict[Path, Array]) -> Ids:
    """Return the steps whose `obs` is far from their `next_obs`, or without one from the `obs` before."""
    found, successions = np.zeros(len(ids), bool), log.roles.successions()
    before = log.links.before(ids, 1)[:, 0]
    # A terminal step's next_obs is never used, and is often a stand-in.
    is_used = ~terminated(log.roles.read_flags(log.take, ids), len(ids), log.roles.meaning.ends)
    for path in log.roles.parts("obs").values():
        if (
            path not in rows
            or log.fields[path].dtype.kind != "f"
            or not log.fields[path].form.has_fixed_shape
        ):
            continue
        has_other = is_used if successions.get(path) in rows else before >= 0
        if successions.get(path) in rows:
            other = rows[successions[path]][has_other]
        else:
            other = log.take(path, before[has_other])
        if len(other):
            moves = rows[path][has_other].reshape(len(other), -1) - other.reshape(len(other), -1)
            found[has_other] |= are_leaps(np.nan_to_num(np.linalg.norm(moves, axis=1)))
    return ids[found]
