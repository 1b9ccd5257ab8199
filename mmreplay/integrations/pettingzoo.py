"""Wrappers that record a PettingZoo environment into a task.

A step has `obs`, `actions`, `rewards`, `next_obs`, `terminals`, `truncations` and `active`, each a group by
agent. An agent that is not `active` did not act: its values are zeros, but for a flag that says it is away.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmreplay._api.base.private_access import declare_fields, require_instance, set_meaning
from mmreplay._api.base.task import BaseTask
from mmreplay._schema.fields import Field, checked_fields, is_text
from mmreplay._schema.meaning import Meaning
from mmreplay._util.imports import needing
from mmreplay._util.trees import flatten, nest
from mmreplay.errors import ArgumentError

with needing("pettingzoo>=1.25"):
    from pettingzoo import AECEnv, ParallelEnv
    from pettingzoo.utils import BaseParallelWrapper, BaseWrapper

from mmreplay.integrations._spaces import copied, space_fields

__all__ = ["ParallelRecord", "TurnRecord"]

_Move = dict[str, Any]  # One agent's part of a step.


class _Recorder:
    """Lays the agents' moves side by side. In turns, the state is part of each move."""

    def __init__(self, env: Any, task: BaseTask, state: bool, codec: Any, in_turns: bool) -> None:
        require_instance("task", task, BaseTask, "a task")
        if not isinstance(env, AECEnv if in_turns else ParallelEnv):
            raise ArgumentError(
                "ParallelRecord takes a parallel environment, and TurnRecord a turn-based one"
            )
        agents = list(getattr(env, "possible_agents", ()))
        self._env, self._names = env, {agent: str(agent) for agent in agents}
        if not agents or len(set(self._names.values())) < len(agents):
            raise ArgumentError(
                "each agent gets fields, so env.possible_agents must list all, with distinct names"
            )
        self._state_space = getattr(env, "state_space", None) if state else None
        shared = {}
        if self._state_space is not None:
            shared = dict.fromkeys(("state", "next_state"), space_fields(self._state_space, codec=codec))
        fields: dict[str, Any] = {} if in_turns else dict(shared)
        self._blanks: dict[Any, _Move] = {}
        for agent, name in self._names.items():
            obs, flag = space_fields(env.observation_space(agent), codec=codec), Field((), "bool")
            own = {
                "obs": obs,
                "actions": space_fields(env.action_space(agent)),
                "rewards": Field((), "float32"),
            }
            own |= {"next_obs": obs, "terminals": flag, "truncations": flag, "active": flag}
            own |= {"turns": Field((), "int64"), **shared} if in_turns else {}
            for key, field in own.items():
                fields.setdefault(key, {})[name] = field
            self._blanks[agent] = nest((path, _zeros(field)) for path, field in flatten(own).items())
        # An agent that joins clears its flag, and its observations begin in the middle of the episode.
        set_meaning(task, Meaning(ends="all", jumps="allow"))
        declare_fields(task, checked_fields(fields))
        self.writer = task.writer()
        self.begin()

    def begin(self) -> None:
        self.writer.end_episode()
        self._away: dict[Any, _Move] = {agent: {"terminals": True} for agent in self._names}

    def _known(self, agent: Any) -> Any:
        if agent not in self._names:
            raise ArgumentError(f"agent {agent!r:.60} is not in env.possible_agents, so it has no fields")
        return agent

    def obs(self, agent: Any, value: Any) -> Any:
        return copied(self._env.observation_space(self._known(agent)), value, ("obs", str(agent)))

    def action(self, agent: Any, value: Any) -> Any:
        return copied(self._env.action_space(self._known(agent)), value, ("actions", str(agent)))

    def state(self, name: str) -> dict[str, Any]:
        return (
            {} if self._state_space is None else {name: copied(self._state_space, self._env.state(), (name,))}
        )

    def write(self, moves: Mapping[Any, _Move], shared: Mapping[str, Any]) -> None:
        step: dict[str, Any] = dict(shared)
        for agent, name in self._names.items():
            move = self._blanks[agent] | moves.get(agent, self._away[agent])
            if move["terminals"] or move["truncations"]:
                self._away[agent] = {flag: move[flag] for flag in ("terminals", "truncations")}
            for key, value in move.items():
                step.setdefault(key, {})[name] = value
        self.writer.add(step)


def _zeros(field: Field) -> Any:
    return "" if is_text(field) else np.zeros([size or 0 for size in field.shape], field.dtype)


class ParallelRecord(BaseParallelWrapper):
    """A wrapper that stores every step of a parallel environment. A reset in mid-episode ends that episode.

    Args:
        env: The environment. Its `possible_agents` must list all that can come.
        task: A local or sharded task. One without fields gets those of the environment's spaces.
        state: Store `state` and `next_state` too, if the environment has a `state_space`.
        codec: Compresses the images.
    """

    def __init__(self, env: Any, task: BaseTask, *, state: bool = True, codec: Any = None) -> None:
        super().__init__(env)
        self._recorder = _Recorder(env, task, state, codec, in_turns=False)
        self._obs: dict[Any, Any] | None = None
        self._state: dict[str, Any] = {}

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._obs, recorder = None, self._recorder
        obs, infos = self.env.reset(seed=seed, options=options)
        recorder.begin()
        self._state = recorder.state("state")
        self._obs = {agent: recorder.obs(agent, obs[agent]) for agent in self.env.agents}
        return obs, infos

    def step(self, actions: dict[Any, Any]) -> Any:
        if self._obs is None:
            raise ArgumentError("call reset before step, and after a step that failed")
        for agent in self._obs.keys() - actions.keys():
            raise ArgumentError(f"agent {agent!r:.60} is in env.agents, and has no action")
        recorder = self._recorder
        moves = {
            agent: {"obs": obs, "actions": recorder.action(agent, actions[agent]), "active": True}
            for agent, obs in self._obs.items()
        }
        self._obs = None  # If anything below fails, the environment has moved on.
        obs, rewards, terminations, truncations, _ = result = self.env.step(actions)
        if not moves:
            self._obs = {agent: recorder.obs(agent, obs[agent]) for agent in self.env.agents}
            self._state = recorder.state("state")
            return result
        present = set(self.env.agents)
        for agent in {*moves, *present}:
            move = moves.setdefault(agent, {})
            move |= {"rewards": rewards.get(agent, 0), "terminals": bool(terminations.get(agent))}
            move["truncations"] = bool(truncations.get(agent)) or not (agent in present or move["terminals"])
            if agent in obs:
                move["next_obs"] = recorder.obs(agent, obs[agent])
            elif agent in present or not move["terminals"]:
                raise ArgumentError(f"agent {agent!r:.60} is not terminated, and got no observation")
        following = recorder.state("next_state")
        recorder.write(moves, self._state | following)
        self._state = {"state": following["next_state"]} if following else {}
        self._obs = {agent: moves[agent]["next_obs"] for agent in present}
        return result

    def close(self) -> None:
        self._recorder.writer.close()
        self.env.close()


@dataclass
class _Waiting:
    """A move whose outcome comes with the agent's next turn."""

    row: int
    move: _Move


class TurnRecord(BaseWrapper):
    """A wrapper that stores a turn-based (AEC) environment, with each agent's k-th move in the k-th step.

    A move has the rewards until the agent's next turn, the observation at that turn as `next_obs`, and in
    `turns` its number among all moves of the episode. A step is stored once all its moves have their
    outcomes. A reset in mid-episode truncates the agents' last moves.

    Args:
        env: The environment. Its `possible_agents` must list all that can come.
        task: A local or sharded task. One without fields gets those of the environment's spaces.
        state: Store each move's `state` and `next_state` too, if the environment has a `state_space`.
        codec: Compresses the images.
    """

    def __init__(self, env: Any, task: BaseTask, *, state: bool = True, codec: Any = None) -> None:
        super().__init__(env)
        self._recorder = _Recorder(env, task, state, codec, in_turns=True)
        self._begin(is_sound=False)

    def _begin(self, is_sound: bool) -> None:
        self._is_sound, self._turn, self._written = is_sound, 0, 0
        self._rows: dict[int, dict[Any, _Move]] = {}
        self._waiting: dict[Any, _Waiting] = {}
        self._seen: dict[Any, Any] = {}  # Since the last move. Observing again might give other noise.

    def observe(self, agent: Any) -> Any:
        obs = self.env.observe(agent)
        if obs is not None:
            self._seen[agent] = self._recorder.obs(agent, obs)
        return obs

    def _obs(self, agent: Any) -> dict[str, Any]:
        if agent not in self._seen:
            self.observe(agent)
        return {"next_obs": self._seen[agent]} if agent in self._seen else {}

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._finish()
        self.env.reset(seed=seed, options=options)
        self._recorder.begin()
        self._begin(is_sound=True)

    def step(self, action: Any) -> None:
        if not self._is_sound:
            raise ArgumentError("call reset before step, and after a step that failed")
        env, recorder = self.env, self._recorder
        if not env.agents:
            env.step(action)
            return
        agent, move = env.agent_selection, None
        if not (env.terminations[agent] or env.truncations[agent]):
            move = {"obs": self._obs(agent)["next_obs"], "actions": recorder.action(agent, action)}
            move |= {"rewards": 0.0, "active": True, "turns": self._turn, **recorder.state("state")}
        self._is_sound = False
        row = self._settle(agent, is_last=False)
        if move is not None:
            self._waiting[agent], self._turn = _Waiting(row, move), self._turn + 1
        env.step(action)
        self._seen = {}
        for other, waiting in self._waiting.items():
            waiting.move["rewards"] += env.rewards.get(other, 0)
        self._write_complete_rows()
        self._is_sound = True

    def _settle(self, agent: Any, is_last: bool) -> int:
        """Give the agent's waiting move its outcome. Returns the row of its next."""
        if (waiting := self._waiting.pop(agent, None)) is None:
            return max(
                (row + 1 for row, moves in self._rows.items() if agent in moves), default=self._written
            )
        env, move = self.env, waiting.move
        if agent in env.agents:
            move |= self._obs(agent) | self._recorder.state("next_state")
        move["terminals"] = bool(env.terminations.get(agent, True))
        move["truncations"] = bool(env.truncations.get(agent)) or (is_last and not move["terminals"])
        self._rows.setdefault(waiting.row, {})[agent] = move
        return waiting.row + 1

    def _write_complete_rows(self) -> None:
        for agent in self._waiting.keys() - set(self.env.agents):
            self._settle(agent, is_last=True)
        # An agent that has yet to move will do so in the first row that is not written.
        if all(agent in self._waiting for agent in self.env.agents):
            self._write(min((waiting.row for waiting in self._waiting.values()), default=None))

    def _write(self, stop: int | None) -> None:
        while self._written in self._rows and self._written != stop:
            self._recorder.write(self._rows.pop(self._written), {})
            self._written += 1

    def _finish(self) -> None:
        if self._is_sound:
            self._is_sound = False
            for agent in list(self._waiting):
                self._settle(agent, is_last=True)
            self._write(None)

    def close(self) -> None:
        self._finish()
        self._recorder.writer.close()
        self.env.close()
