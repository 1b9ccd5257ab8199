"""Hindsight experience replay: goals that the episode did reach, in the place of the one that was set."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from mmreplay._base.arguments import Array, Ids, Path, label, real_number
from mmreplay._base.conversion import conform_value
from mmreplay._engine.live.log import Log
from mmreplay._kernel import core
from mmreplay._sampling.columns import Columns
from mmreplay._sampling.output import Output
from mmreplay._sampling.views import LONGEST, View
from mmreplay.errors import ArgumentError, ArgumentTypeError

_REWARDS = ("rewards",)


@dataclass(frozen=True)
class Hindsight(View):
    """Steps of which a share `ratio` get another desired goal, in `obs` and `next_obs`, and its reward.

    The goal is one that a step of the same episode achieved: this or a later one ("future"), any
    ("episode"), or the last ("final", which picks only from episodes that are over). `reward_fn(achieved,
    desired)` takes (rows, *goal) arrays and gives a reward for each row. The flags stay as they are stored.
    """

    reward_fn: Callable[[Array, Array], Any]
    strategy: Literal["future", "episode", "final"] = "future"
    ratio: float = 0.8
    achieved_key: str = field(default="achieved_goal", kw_only=True)
    desired_key: str = field(default="desired_goal", kw_only=True)

    def __post_init__(self) -> None:
        if not callable(self.reward_fn):
            raise ArgumentTypeError(
                f"reward_fn must be a function of (achieved, desired), not {self.reward_fn!r:.60}"
            )
        if self.strategy not in ("future", "episode", "final"):
            raise ArgumentError(f'strategy must be "future", "episode" or "final", not {self.strategy!r}')
        if not (isinstance(self.achieved_key, str) and isinstance(self.desired_key, str)):
            raise ArgumentTypeError("achieved_key and desired_key must be the names of fields in obs")
        rule = core.Rule(episode=core.EPISODE_SETTLED) if self.strategy == "final" else None
        self._set(ratio=real_number("ratio", self.ratio, 0, 1), _rule=rule)

    @property
    def _achieved(self) -> Path:
        return ("next_obs", self.achieved_key)

    @property
    def _desired(self) -> tuple[Path, Path]:
        return ("obs", self.desired_key), ("next_obs", self.desired_key)

    def _check(self, log: Log, columns: Columns) -> None:
        if _REWARDS not in log.fields:
            raise ArgumentError(
                f"Hindsight needs a field rewards that is no group, which task {log.name!r} lacks"
            )
        for path in (self._achieved, *self._desired):
            if path not in log.fields:
                raise ArgumentError(
                    f"Hindsight needs a field {label(path)}, which task {log.name!r} lacks; "
                    "achieved_key= and desired_key= name the goals"
                )
        if any(log.fields[path].shape != log.fields[self._achieved].shape for path in self._desired):
            raise ArgumentError(f"the achieved and desired goals of task {log.name!r} differ in shape")
        super()._check(log, columns)

    def _build(self, log: Log, columns: Columns, slots: Ids, output: Output, random: core.Random) -> None:
        chosen = np.flatnonzero(random.fractions(len(slots)) < self.ratio)
        goals = log.take_field(self._achieved, self._goal_steps(log, slots[chosen], random))
        replaced = dict.fromkeys(self._desired, goals)
        if _REWARDS in columns.paths and len(chosen):
            replaced[_REWARDS] = self.reward_fn(log.take_field(self._achieved, slots[chosen]), goals.copy())
        for path in (*self._desired, _REWARDS):
            if path in columns.paths:
                values = log.take_field(path, slots)
                if path in replaced:
                    stored = log.fields[path]
                    new = conform_value(path, replaced[path], chosen.shape, stored, log.notices)
                    values[chosen] = new.reshape(len(chosen), *stored.shape)
                output.put(path, values)
        key = (Hindsight, self.desired_key)
        if key not in columns.derived:
            columns.derived[key] = log.select(
                tuple(p for p in columns.paths if p not in (*self._desired, _REWARDS))
            )
        output.gather(columns.derived[key], slots)
        output.put(("ids",), slots)

    def _goal_steps(self, log: Log, ids: Ids, random: core.Random) -> Ids:
        last_ids, last = log.links.seek(ids, np.full(len(ids), LONGEST))
        if self.strategy == "final":
            return last_ids
        first = (
            log.links.positions(ids)
            if self.strategy == "future"
            else log.links.seek(ids, np.zeros_like(ids))[1]
        )
        offsets = (random.fractions(len(ids)) * (last - first + 1)).astype(np.int64)
        return log.links.seek(ids, first + offsets)[0]

    def _lack(self) -> str:
        return "no episode that is over"
