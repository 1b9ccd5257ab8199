"""A view for goal-conditioned and contrastive learning: a step, and one that its episode reached later."""

import math
from dataclasses import dataclass

import numpy as np

from mmreplay._format.links import MAX_EPISODE_STEPS
from mmreplay._sampling.choice import FieldChoice
from mmreplay._sampling.plan import FieldRows, Plan
from mmreplay._sampling.steps import Random, Steps, WindowRule
from mmreplay._sampling.views.view import View
from mmreplay._util.arguments import real_number
from mmreplay._util.arrays import Ids
from mmreplay._util.retries import StaleRead


@dataclass(frozen=True)
class Future(View):
    """A view of the step, and under "future" the one `k` steps later in its episode, with its own "ids".

    It adds `k` as "offsets". Among the stored steps, `k >= 1` has a chance in proportion to
    `gamma ** (k - 1)`. A step that has no successor is not picked.

    Args:
        gamma: From 0, for the next step, to 1, for any later one alike.

    Examples:
        >>> batch = task.sample(32, view=mr.Future(0.9))
        >>> bool((batch["future"]["ids"] == batch["ids"] + batch["offsets"]).all())
        True
    """

    gamma: float

    def __post_init__(self) -> None:
        self._set(gamma=real_number("gamma", self.gamma, 0, 1), rule=WindowRule(2))
        self._set(adds=frozenset({"future", "offsets"}), groups=("future",))

    def plan(self, steps: Steps, choice: FieldChoice, slots: Ids, random: Random) -> Plan:
        if Future not in choice.derived:
            choice.derived[Future] = FieldRows(steps, choice.paths, "future")
        positions = steps.links.positions(slots)
        later = steps.links.seek(slots, np.full(len(slots), MAX_EPISODE_STEPS))[1] - positions
        if (later < 1).any():
            raise StaleRead
        fractions = random.fractions(len(slots))
        if self.gamma == 1:
            skipped = fractions * later
        else:  # The inverse of the cut-off geometric distribution.
            rate = math.log(self.gamma) if self.gamma else -math.inf
            skipped = np.log1p(fractions * np.expm1(later * rate)) / rate
        offsets = np.minimum(skipped.astype(np.int64) + 1, later)
        ids = steps.links.seek(slots, positions + offsets)[0]
        future: Plan = [(choice.derived[Future], ids), (("future", "ids"), ids), (("offsets",), offsets)]
        return super().plan(steps, choice, slots, random) + future

    def lack(self) -> str:
        return "no episode with 2 stored steps"
