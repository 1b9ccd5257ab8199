"""The view of transitions over several steps."""

from collections.abc import Sequence as SequenceOf
from dataclasses import dataclass

from mmreplay._format.links import MAX_EPISODE_STEPS
from mmreplay._sampling.ambiguities import require_rewards, require_transitions
from mmreplay._sampling.choice import FieldChoice
from mmreplay._sampling.plan import FieldRows, Plan
from mmreplay._sampling.steps import Random, Steps, WindowRule
from mmreplay._sampling.views.agents import plan_teams, require_alike, team_entries, teams_of
from mmreplay._sampling.views.view import (
    IDS,
    View,
    shaping_rewards,
)
from mmreplay._util.arguments import real_number, whole_number
from mmreplay._util.arrays import Ids
from mmreplay.errors import ArgumentError


@dataclass(frozen=True)
class NStep(View):
    """A view of transitions over several steps, with their rewards summed.

    In the batch, `rewards` is the discounted sum over `k` steps: `n`, or those that were left before the
    episode ended or was cut. The next observation, `next_*` and the flags are the last step's.
    It adds "discounts": `gamma ** k`,
    or 0 after a terminal (of every agent, if they have a flag each). A step whose window is still being
    written is not picked.

    With flags by agent, an agent's rewards are summed up to its own end, its `next_*` and flags are those of
    that step, and "agent_discounts", nested like the flags, has its own discount.

    Args:
        n: The most steps in a transition.
        gamma: The discount, from 0 to 1.

    Examples:
        >>> batch = task.read([0], view=mr.NStep(3, 0.5))
        >>> batch["rewards"].tolist(), batch["discounts"].tolist()
        ([3.0], [0.125])
    """

    n: int
    gamma: float

    def __post_init__(self) -> None:
        self._set(
            n=whole_number("n", self.n, 1, MAX_EPISODE_STEPS), gamma=real_number("gamma", self.gamma, 0, 1)
        )
        self._set(
            rule=WindowRule(self.n, after=self.n - 1), adds=frozenset({"discounts"}), keeps_its_rule=True
        )

    def check(self, steps: Steps, choice: FieldChoice) -> None:
        if NStep in choice.derived:
            return
        require_rewards(steps)
        rewards = steps.roles.rewards
        if not rewards or any(steps.fields[path].dtype.kind == "c" for path in rewards):
            raise ArgumentError(
                f"NStep sums rewards, and task {steps.name!r} has no real-valued field 'rewards'; if another "
                'field holds them, pass roles={"rewards": ...} to buffer.task'
            )
        require_transitions(steps, choice.paths)
        summed, outcomes = shaping_rewards(steps, choice), steps.roles.outcomes()
        last = tuple(p for p in choice.paths if p in outcomes)
        first = tuple(p for p in choice.paths if p not in last and p not in rewards)
        teams = {team: FieldRows(steps, team.outcomes) for team in teams_of(steps, choice.paths)}
        shared = tuple(p for p in last if not any(p in team.outcomes for team in teams))
        choice.derived[NStep] = (
            FieldRows(steps, first),
            FieldRows(steps, shared),
            summed,
            summed[0] not in choice.paths,
            teams,
        )

    def sized(self, picked: SequenceOf[tuple[Steps, Ids]]) -> View:
        if len(picked) > 1:
            require_alike([steps for steps, _ in picked])
        return self

    def plan(self, steps: Steps, choice: FieldChoice, slots: Ids, random: Random) -> Plan:
        first, last, summed, omits_first, teams = choice.derived[NStep]
        last_ids, sums, discounts = steps.returns(slots, self.n, self.gamma, summed)
        plan: Plan = [
            *zip(summed, sums, strict=True),
            (("discounts",), discounts),
            (IDS, slots),
            (first, slots),
            (last, last_ids),
        ]
        if teams:
            found = plan_teams(
                steps, [*teams], slots, last_ids, self.gamma, dict(zip(summed, sums, strict=True))
            )
            for (team, rows), (ids, own) in zip(teams.items(), found, strict=True):
                plan += team_entries(steps, team, rows, last_ids, ids, own.astype(discounts.dtype))
        return plan[1:] if omits_first else plan

    def lack(self) -> str:
        return f"no step whose {self.n}-step window is complete yet"
