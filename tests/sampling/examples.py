"""Picks and a view that exist only here. They work through every source by what they declare alone."""

from dataclasses import dataclass

import numpy as np

from mmreplay._sampling.picks.independent import IndependentPick
from mmreplay._sampling.picks.pick import NothingToDraw, Pick
from mmreplay._sampling.slots import Draws
from mmreplay._sampling.views.view import IDS, LENGTHS, View


@dataclass(frozen=True)
class ByField(IndependentPick):
    """This draws in proportion to a field's values, and has weights of its own kind."""

    name: str

    adds = frozenset({"weights"})

    def masses(self, steps, ids):
        return steps.take((self.name,), ids).astype(float)

    def weights(self, masses):
        return np.sqrt(masses / masses.max())


class ByAge(IndependentPick):
    """This prefers newer steps, and has its own way to propose them."""

    adds = frozenset({"weights"})

    def masses(self, steps, ids):
        return 1 / (steps.bounds()[1] - ids)

    def total_mass(self, task):
        return self.masses(task.steps, np.arange(task.start, task.stop)).sum()

    def propose(self, task, random, count):
        stored = np.arange(task.start, task.stop)  # It takes no notice of selections and discards.
        sums = self.masses(task.steps, stored).cumsum()
        ids = stored[sums.searchsorted(random.fractions(count) * sums[-1])]
        return ids, self.masses(task.steps, ids), sums[-1]


class EvenIds(Pick):
    """This draws by itself, from a list: each task's ten newest steps, as far as their ids are even."""

    adds = frozenset({"weights"})
    newest = 10

    def draw(self, tasks, random, count):
        lists = [task.valid_among(task.shortlist()) for task in tasks]
        listed = Draws.from_lists([slots[slots % 2 == 0] for slots in lists])
        if not len(listed.slots):
            raise NothingToDraw
        return listed.select(random.integers(0, len(listed.slots), count))


@dataclass(frozen=True)
class SoFar(View):
    """This gives the step, and under "past" its episode up to that step, padded to the batch's longest."""

    length: int | None = None

    adds = frozenset({"past", "lengths"})
    groups = ("past",)

    @property
    def pads_to_batch(self):
        return self.length is None

    def row_lengths(self, steps, slots):
        return steps.links.positions(slots) + 1

    def padded_to(self, length):
        return SoFar(length)

    def time_axes_of(self, path):
        return int(path[:1] == ("past",))

    def plan(self, steps, choice, slots, random):
        lengths = self.row_lengths(steps, slots)
        ids, _ = steps.links.after(steps.links.first_ids(slots), self.length, cross=False)
        ids = np.where(np.arange(self.length) < lengths[:, None], ids, -1)
        past = [(choice.rows_under("past"), ids), (("past", *IDS), ids)]
        return [(choice.rows, slots), (IDS, slots), *past, (LENGTHS, lengths)]
