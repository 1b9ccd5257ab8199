"""The view of a step together with the steps before it."""

from dataclasses import dataclass

from mmreplay._format.links import MAX_EPISODE_STEPS
from mmreplay._sampling.choice import FieldChoice
from mmreplay._sampling.plan import FieldRows, Plan
from mmreplay._sampling.steps import Random, Steps
from mmreplay._sampling.views.view import View
from mmreplay._util.arguments import whole_number
from mmreplay._util.arrays import Ids


@dataclass(frozen=True)
class History(View):
    """A view of the step, and under "history" the steps before it in its episode.

    Those lie along axis 1, oldest first, padded with zeros on the left. They have their own "mask" and "ids".

    Args:
        k: How many earlier steps.

    Examples:
        >>> task.read([12], view=mr.History(3))["history"]["ids"].tolist()
        [[-1, 10, 11]]
    """

    k: int

    def __post_init__(self) -> None:
        self._set(
            k=whole_number("k", self.k, 1, MAX_EPISODE_STEPS),
            adds=frozenset({"history", "mask"}),
            groups=("history",),
        )

    def plan(self, steps: Steps, choice: FieldChoice, slots: Ids, random: Random) -> Plan:
        if History not in choice.derived:
            choice.derived[History] = FieldRows(steps, choice.paths, "history")
        earlier = steps.links.before(slots, self.k)
        return [
            *super().plan(steps, choice, slots, random),
            (choice.derived[History], earlier),
            (("history", "mask"), earlier >= 0),
            (("history", "ids"), earlier),
        ]
