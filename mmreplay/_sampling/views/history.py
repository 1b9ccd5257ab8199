"""The view of a step together with the steps before it."""

from dataclasses import dataclass

from mmreplay._format.links import MAX_EPISODE_STEPS
from mmreplay._sampling.plan import FieldChoice, Plan
from mmreplay._sampling.steps import Random, Steps
from mmreplay._sampling.views.view import IDS, View
from mmreplay._util.arguments import whole_number
from mmreplay._util.arrays import Ids


@dataclass(frozen=True)
class History(View):
    """A view of the step, and under "history" the steps before it in its episode.

    The earlier steps lie along axis 1, oldest first, and are padded with zeros on the left. They have their
    own "mask" and "ids".

    Args:
        k: The number of earlier steps.

    Examples:
        >>> task.read([12], view=mr.History(3))["history"]["ids"].tolist()
        [[-1, 10, 11]]
    """

    k: int

    adds = frozenset({"history", "mask"})
    groups = ("history",)

    def __post_init__(self) -> None:
        self._set(k=whole_number("k", self.k, 1, MAX_EPISODE_STEPS))

    def plan(self, steps: Steps, choice: FieldChoice, slots: Ids, random: Random) -> Plan:
        earlier = steps.links.before(slots, self.k)
        return [
            (choice.rows, slots),
            (IDS, slots),
            (choice.rows_under("history"), earlier),
            (("history", "mask"), earlier >= 0),
            (("history", "ids"), earlier),
        ]
