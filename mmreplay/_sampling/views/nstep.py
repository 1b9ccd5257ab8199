"""The view of transitions over several steps. `agents.py` has what it does for flags by agent."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mmreplay._format.links import MAX_EPISODE_STEPS
from mmreplay._sampling.ambiguities import require_rewards, require_transitions
from mmreplay._sampling.plan import FieldChoice, FieldRows, Plan
from mmreplay._sampling.steps import Random, Steps, WindowRule
from mmreplay._sampling.views.agents import Team, find_agent_ends, plan_team, teams_of
from mmreplay._sampling.views.view import IDS, View, shaping_rewards
from mmreplay._util.arguments import real_number, whole_number
from mmreplay._util.arrays import Ids
from mmreplay._util.trees import Path
from mmreplay.errors import ArgumentError


class _TransitionFields(NamedTuple):
    """Which of a transition's steps each of the chosen fields comes from."""

    of_first_step: FieldRows
    of_last_step: FieldRows
    summed: list[Path]  # The chosen rewards. If there are none, one other gives the discounts their shape.
    has_rewards: bool  # Whether the sums go into the batch.
    of_teams: dict[Team, FieldRows]  # These come from each agent's own last step.


@dataclass(frozen=True)
class NStep(View):
    """A view of transitions over several steps, with their rewards summed.

    A transition has `k` steps: `n`, or fewer if its episode ended or was cut. In the batch, `rewards` is the
    discounted sum over those steps. The next observation, `next_*` and the flags are the last step's. The
    view adds "discounts", which is `gamma ** k`, or 0 after a terminal step. A step whose window is still
    being written is not picked.

    If each agent has its own flags, an agent's rewards are summed up to its own end, and its `next_*` and
    flags are those of that step. Its discount is in "agent_discounts", which is nested like the flags.
    "discounts" is then 0 only after every agent has terminated.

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

    adds = frozenset({"discounts"})
    checks_rule_in_plan = True
    can_plan_twice = True

    def __post_init__(self) -> None:
        n = whole_number("n", self.n, 1, MAX_EPISODE_STEPS)
        self._set(n=n, gamma=real_number("gamma", self.gamma, 0, 1), rule=WindowRule(n, after=n - 1))

    def check(self, steps: Steps, choice: FieldChoice) -> None:
        """Check the task's rewards and outcomes, and cache for `plan` which step each field comes from."""
        if NStep in choice.cache:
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
        teams = {team: FieldRows(steps, team.outcomes) for team in teams_of(steps, choice.paths)}
        of_teams = {path for team in teams for path in team.outcomes}
        first = tuple(path for path in choice.paths if path not in outcomes and path not in rewards)
        last = tuple(path for path in choice.paths if path in outcomes and path not in of_teams)
        choice.cache[NStep] = _TransitionFields(
            FieldRows(steps, first), FieldRows(steps, last), summed, summed[0] in choice.paths, teams
        )

    def field_meanings(self, steps: Steps) -> Mapping[object, object]:
        """Return the task's teams, and which of a transition's steps each field comes from."""
        meanings: dict[object, object] | None = steps.cache.get(NStep)
        if meanings is None:
            meanings = dict.fromkeys(steps.fields, "first")
            meanings.update(dict.fromkeys(steps.roles.outcomes(), "last"))
            meanings.update(dict.fromkeys(steps.roles.rewards, "all"))
            meanings["teams"] = [(team.owner, team.shape) for team in teams_of(steps, ())]
            steps.remember(NStep, meanings)
        return meanings

    def plan(self, steps: Steps, choice: FieldChoice, slots: Ids, random: Random) -> Plan:
        first, last, summed, has_rewards, teams = choice.cache[NStep]
        last_ids, sums, discounts = steps.returns(slots, self.n, self.gamma, summed)
        plan: Plan = list(zip(summed, sums, strict=True)) if has_rewards else []
        plan += (("discounts",), discounts), (IDS, slots), (first, slots), (last, last_ids)
        if teams:
            sums_by_path = dict(zip(summed, sums, strict=True))
            ends = find_agent_ends(steps, list(teams), slots, last_ids, self.gamma, sums_by_path)
            for (team, rows), (end_ids, by_agent) in zip(teams.items(), ends, strict=True):
                plan += plan_team(steps, team, rows, last_ids, end_ids, by_agent.astype(discounts.dtype))
        return plan

    def lack(self) -> str:
        return f"no step whose {self.n}-step window is complete yet"
