"""The view of whole episodes."""

from collections.abc import Sequence as SequenceOf
from dataclasses import dataclass, replace

import numpy as np

from mmreplay._format.links import MAX_EPISODE_STEPS
from mmreplay._sampling.choice import FieldChoice
from mmreplay._sampling.plan import Plan
from mmreplay._sampling.steps import Random, Steps, WindowRule
from mmreplay._sampling.views.view import IDS, View
from mmreplay._util.arguments import whole_number
from mmreplay._util.arrays import Ids


@dataclass(frozen=True)
class Episode(View):
    """A view of ended, wholly stored episodes, along axis 1, each equally likely. Adds "mask" and "lengths".

    Args:
        max_length: Pad with zeros, or cut, to exactly this length. By default, pad to the batch's longest.

    Examples:
        >>> task.sample(4, view=mr.Episode())["obs"].shape
        (4, 10, 3)
    """

    max_length: int | None = None

    def __post_init__(self) -> None:
        if self.max_length is not None:
            self._set(max_length=whole_number("max_length", self.max_length, 1, MAX_EPISODE_STEPS))
        self._set(rule=WindowRule(episode="complete"), adds=frozenset({"mask", "lengths"}), time_axes=1)

    def sized(self, picked: SequenceOf[tuple[Steps, Ids]]) -> View:
        if self.max_length is not None:
            return self
        spans = (
            (steps.links.seek(ids, np.full(len(ids), MAX_EPISODE_STEPS)), ids)
            for steps, ids in picked
            if len(ids)
        )
        # An episode has no more steps than ids, whatever a damaged index says.
        longest = max((int(np.minimum(ends, last - ids).max()) for (last, ends), ids in spans), default=0)
        return replace(self, max_length=longest + 1)

    def plan(self, steps: Steps, choice: FieldChoice, slots: Ids, random: Random) -> Plan:
        ids, lengths = steps.links.after(slots, self.max_length or 1, False)
        return [(choice.rows, ids), (("mask",), ids >= 0), (("lengths",), lengths), (IDS, ids)]

    def lack(self) -> str:
        return "no episode that has ended and is wholly stored"
