"""A view for goal-conditioned and contrastive learning: a step, and one that its episode reached later."""

import math
from dataclasses import dataclass

import numpy as np

from mmreplay._sampling.plan import FieldChoice, Plan
from mmreplay._sampling.steps import Random, Steps, WindowRule, episode_ends
from mmreplay._sampling.views.view import IDS, View
from mmreplay._util.arguments import real_number
from mmreplay._util.arrays import Ids
from mmreplay._util.retries import StaleRead


@dataclass(frozen=True)
class Future(View):
    """A view of the step, and under "future" the one `k` steps later in its episode, with its own "ids".

    The view adds `k` as "offsets". Among the stored steps, each `k >= 1` has a chance in proportion to
    `gamma ** (k - 1)`. A step that has no successor is not picked.

    Args:
        gamma: With 0 the later step is always the next one, and with 1 all later steps are equally likely.

    Examples:
        >>> batch = task.sample(32, view=mr.Future(0.9))
        >>> bool((batch["future"]["ids"] == batch["ids"] + batch["offsets"]).all())
        True
    """

    gamma: float

    rule = WindowRule(2)
    adds = frozenset({"future", "offsets"})
    groups = ("future",)

    def __post_init__(self) -> None:
        self._set(gamma=real_number("gamma", self.gamma, 0, 1))

    def plan(self, steps: Steps, choice: FieldChoice, slots: Ids, random: Random) -> Plan:
        positions = steps.links.positions(slots)
        steps_left = episode_ends(steps.links, slots)[1] - positions
        if (steps_left < 1).any():
            raise StaleRead
        fractions = random.fractions(len(slots))
        if self.gamma == 1:
            skipped = fractions * steps_left
        else:  # This inverts the geometric distribution that is cut off at the episode's end.
            rate = math.log(self.gamma) if self.gamma else -math.inf
            skipped = np.log1p(fractions * np.expm1(steps_left * rate)) / rate
        offsets = np.minimum(skipped.astype(np.int64) + 1, steps_left)
        later_ids, _ = steps.links.seek(slots, positions + offsets)
        return [
            (choice.rows, slots),
            (IDS, slots),
            (choice.rows_under("future"), later_ids),
            (("future", "ids"), later_ids),
            (("offsets",), offsets),
        ]

    def lack(self) -> str:
        return "no episode with 2 stored steps"
