"""The view of whole episodes."""

from dataclasses import dataclass

import numpy as np

from mmreplay._format.links import MAX_EPISODE_STEPS
from mmreplay._sampling.plan import FieldChoice, Plan
from mmreplay._sampling.steps import Random, Steps, WindowRule, episode_ends
from mmreplay._sampling.views.view import IDS, LENGTHS, View
from mmreplay._util.arguments import whole_number
from mmreplay._util.arrays import Ids


@dataclass(frozen=True)
class Episode(View):
    """A view of episodes that have ended and are wholly stored. Each is equally likely.

    The steps lie along axis 1. The view adds a "mask" of the real steps, and the episodes' "lengths".

    Args:
        max_length: Pad with zeros, or cut, to exactly this length. By default, pad to the batch's longest.

    Examples:
        >>> task.sample(4, view=mr.Episode())["obs"].shape
        (4, 10, 3)
    """

    max_length: int | None = None

    rule = WindowRule(episode="complete")
    adds = frozenset({"mask", "lengths"})
    time_axes = 1

    def __post_init__(self) -> None:
        if self.max_length is not None:
            self._set(max_length=whole_number("max_length", self.max_length, 1, MAX_EPISODE_STEPS))

    @property
    def pads_to_batch(self) -> bool:
        return self.max_length is None

    def row_lengths(self, steps: Steps, slots: Ids) -> Ids:
        last_ids, last_positions = episode_ends(steps.links, slots)
        # An episode cannot be longer than its range of ids. The limit guards against a damaged index.
        return np.asarray(np.minimum(last_positions, last_ids - slots) + 1)

    def padded_to(self, length: int) -> View:
        return Episode(length)

    def plan(self, steps: Steps, choice: FieldChoice, slots: Ids, random: Random) -> Plan:
        ids, lengths = steps.links.after(slots, self.max_length or 1, cross=False)
        return [(choice.rows, ids), (("mask",), ids >= 0), (LENGTHS, lengths), (IDS, ids)]

    def lack(self) -> str:
        return "no episode that has ended and is wholly stored"
