"""The pick of prioritized experience replay."""

from dataclasses import dataclass
from typing import ClassVar

from mmreplay._sampling.executor import importance_weights
from mmreplay._sampling.picks.independent import IndependentPick
from mmreplay._sampling.slots import TaskSlots
from mmreplay._sampling.steps import Random, Reals, Steps
from mmreplay._sampling.views.view import View
from mmreplay._util.arguments import real_number
from mmreplay._util.arrays import Array, Ids
from mmreplay.errors import ArgumentError


@dataclass(frozen=True)
class Prioritized(IndependentPick):
    """A pick that draws steps in proportion to `priority ** alpha`. Call `task.prioritize(alpha)` first.

    It adds "weights" to the batch: the importance weights, divided by the batch's largest. A window or an
    episode has the priority of its first step.

    Args:
        beta: The exponent of the weights. With 0 they correct nothing, and with 1 they correct fully.

    Examples:
        >>> task.prioritize()
        >>> task.sample(32, pick=mr.Prioritized(0.4))["weights"].shape
        (32,)
    """

    beta: float = 0.4

    adds: ClassVar[frozenset[str]] = frozenset({"weights"})
    zero_masses_reason: ClassVar[str] = (
        "a priority of zero on all that could be drawn; add a small constant to the priorities"
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "beta", real_number("beta", self.beta, 0, 100))

    def check(self, view: View) -> None:
        """Refuse a view in which several windows begin with one stored step, and would share its priority."""
        rule = view.rule
        if rule is not None and rule.before >= rule.stride:
            raise ArgumentError(
                f"Prioritized cannot draw {view}: {rule.before // rule.stride + 1} windows begin with each "
                "episode's first step, which has only one priority. Make the padding before less than the "
                f"stride, as in pad=({rule.stride - 1}, {rule.after}), or use another pick"
            )

    def masses(self, steps: Steps, ids: Ids) -> Reals:
        return steps.priorities.masses(ids)

    def total_mass(self, task: TaskSlots) -> float:
        return task.steps.priorities.total()

    def propose(self, task: TaskSlots, random: Random, count: int) -> tuple[Ids, Reals, float]:
        """Propose from the task's sum tree, which also holds the steps that are discarded or not selected."""
        return task.steps.priorities.draw(random, count)

    def weights(self, masses: Reals) -> Array:
        return importance_weights(masses, self.beta)
