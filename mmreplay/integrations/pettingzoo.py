"""Wrappers that record a PettingZoo environment into a task.

A step has `obs`, `actions`, `rewards`, `next_obs`, `terminals`, `truncations` and `active`. Each of these is
a group with an entry for every agent. An agent that is not `active` did not act in that step, and its values
are zeros. While an agent is absent from the episode, one of its two end flags is set.
"""

from collections.abc import Mapping
from typing import Any

from mmreplay._api.base.task import BaseTask
from mmreplay._api.internal import declare_fields, require_instance, set_semantics
from mmreplay._schema.fields import Field, checked_fields
from mmreplay._schema.semantics import TaskSemantics
from mmreplay._util.imports import needing
from mmreplay._util.trees import flatten, nest
from mmreplay.errors import ArgumentError

with needing("pettingzoo>=1.25"):
    from pettingzoo import AECEnv, ParallelEnv
    from pettingzoo.utils import BaseParallelWrapper, BaseWrapper

from mmreplay.integrations._recorder_state import ResumableRecorder
from mmreplay.integrations._spaces import copy_value, space_fields, transition_fields

__all__ = ["ParallelRecord", "TurnRecord"]

_Move = dict[str, Any]
"""One agent's part of a step, by the names of the step's groups: "obs", "actions" and so on."""


class _MoveRecorder:
    """Declares a task's fields, and stores the moves of all agents side by side, as one step.

    In a parallel environment the agents share one `state`. With `in_turns`, each move has its own.
    """

    def __init__(self, env: Any, task: BaseTask, *, state: bool, codec: Any, in_turns: bool) -> None:
        require_instance("task", task, BaseTask, "a task")
        if not isinstance(env, AECEnv if in_turns else ParallelEnv):
            raise ArgumentError(
                "ParallelRecord takes a parallel environment, and TurnRecord a turn-based one"
            )
        agents = list(getattr(env, "possible_agents", ()))
        self._env = env
        self._names = {agent: str(agent) for agent in agents}
        if not agents or len(set(self._names.values())) < len(agents):
            raise ArgumentError(
                "each agent gets fields, so env.possible_agents must list all, with distinct names"
            )
        self._state_space = getattr(env, "state_space", None) if state else None
        state_fields = {}
        if self._state_space is not None:
            state_fields["state"] = state_fields["next_state"] = space_fields(self._state_space, codec=codec)
        fields: dict[str, Any] = {} if in_turns else dict(state_fields)
        self._blank_moves: dict[Any, _Move] = {}  # By agent. Their zeros fill in whatever a move lacks.
        for agent, name in self._names.items():
            obs = space_fields(env.observation_space(agent), codec=codec)
            move = transition_fields(obs, space_fields(env.action_space(agent)))
            move["active"] = Field((), "bool")
            if in_turns:
                move |= {"turns": Field((), "int64"), **state_fields}
            for key, field in move.items():
                fields.setdefault(key, {})[name] = field
            self._blank_moves[agent] = nest((path, leaf.form.zero()) for path, leaf in flatten(move).items())
        # An absent agent has an end flag set, so an episode ends only when all agents have one. Jumps are
        # allowed, because the observations of an agent that joins begin in the middle of the episode.
        set_semantics(task, TaskSemantics(ends="all", jumps="allow"))
        declare_fields(task, checked_fields(fields))
        self.writer = task.writer()

    def all_absent(self) -> dict[Any, _Move]:
        """Return the flags that each agent gets in a step without its move, as an episode begins."""
        return {agent: {"terminals": True} for agent in self._names}

    def _require_known(self, agent: Any) -> None:
        if agent not in self._names:
            raise ArgumentError(f"agent {agent!r:.60} is not in env.possible_agents, so it has no fields")

    def copy_obs(self, agent: Any, value: Any) -> Any:
        self._require_known(agent)
        return copy_value(self._env.observation_space(agent), value, ("obs", str(agent)))

    def copy_action(self, agent: Any, value: Any) -> Any:
        self._require_known(agent)
        return copy_value(self._env.action_space(agent), value, ("actions", str(agent)))

    def copy_state(self, name: str) -> dict[str, Any]:
        """Return `{name: the environment's state}`, or an empty dict if no state is stored."""
        if self._state_space is None:
            return {}
        return {name: copy_value(self._state_space, self._env.state(), (name,))}

    def write(
        self, moves: Mapping[Any, _Move], shared: Mapping[str, Any], absent_flags: dict[Any, _Move]
    ) -> None:
        """Store one step. `moves` is by agent, and `shared` has the values that belong to no agent.

        An agent without a move gets its `absent_flags`. Those of an agent that is done are updated.
        """
        step: dict[str, Any] = dict(shared)
        for agent, name in self._names.items():
            move = self._blank_moves[agent] | moves.get(agent, absent_flags[agent])
            if move["terminals"] or move["truncations"]:
                absent_flags[agent] = {flag: move[flag] for flag in ("terminals", "truncations")}
            for key, value in move.items():
                step.setdefault(key, {})[name] = value
        self.writer.add(step)


class ParallelRecord(ResumableRecorder, BaseParallelWrapper):
    """A wrapper that stores every step of a parallel environment. A reset in mid-episode ends that episode.

    Args:
        env: The environment. Its `possible_agents` must list every agent that may take part.
        task: A local or sharded task. One without fields gets those of the environment's spaces.
        state: Store `state` and `next_state` too, if the environment has a `state_space`.
        codec: Compresses the images.
    """

    _REMEMBERED = ("_obs", "_state", "_absent_flags")

    def __init__(self, env: Any, task: BaseTask, *, state: bool = True, codec: Any = None) -> None:
        super().__init__(env)
        self._recorder = _MoveRecorder(env, task, state=state, codec=codec, in_turns=False)
        self._absent_flags = self._recorder.all_absent()
        self._obs: dict[Any, Any] | None = None  # By present agent. It is None while a reset is needed.
        self._state: dict[str, Any] = {}

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._obs = None
        obs, infos = self.env.reset(seed=seed, options=options)
        self._recorder.writer.end_episode()
        self._absent_flags = self._recorder.all_absent()
        self._start_from(obs)
        return obs, infos

    def _start_from(self, obs: Mapping[Any, Any]) -> None:
        """Remember the state and the observations that the next step begins with."""
        self._state = self._recorder.copy_state("state")
        self._obs = {agent: self._recorder.copy_obs(agent, obs[agent]) for agent in self.env.agents}

    def step(self, actions: dict[Any, Any]) -> Any:
        if self._obs is None:
            raise ArgumentError("call reset before step, and after a step that failed")
        if without_action := self._obs.keys() - actions.keys():
            raise ArgumentError(f"agent {without_action.pop()!r:.60} is in env.agents, and has no action")
        recorder = self._recorder
        moves = {
            agent: {"obs": obs, "actions": recorder.copy_action(agent, actions[agent]), "active": True}
            for agent, obs in self._obs.items()
        }
        self._obs = None  # If anything below fails, the environment has moved on and must be reset.
        result = self.env.step(actions)
        obs, rewards, terminations, truncations, _ = result
        if not moves:  # No agent was present, so there is no step to store.
            self._start_from(obs)
            return result
        present = set(self.env.agents)
        for agent in {*moves, *present}:
            move = moves.setdefault(agent, {})
            move |= {"rewards": rewards.get(agent, 0), "terminals": bool(terminations.get(agent))}
            # An agent that has left without a flag counts as truncated.
            move["truncations"] = bool(truncations.get(agent)) or not (agent in present or move["terminals"])
            if agent in obs:
                move["next_obs"] = recorder.copy_obs(agent, obs[agent])
            elif agent in present or not move["terminals"]:
                raise ArgumentError(f"agent {agent!r:.60} is not terminated, and got no observation")
        next_state = recorder.copy_state("next_state")
        recorder.write(moves, self._state | next_state, self._absent_flags)
        self._state = {"state": next_state["next_state"]} if next_state else {}
        self._obs = {agent: moves[agent]["next_obs"] for agent in present}
        return result

    def close(self) -> None:
        self._recorder.writer.close()
        self.env.close()


class TurnRecord(ResumableRecorder, BaseWrapper):
    """A wrapper that stores a turn-based (AEC) environment, with each agent's k-th move in the k-th step.

    A move's reward is the sum of the agent's rewards until its next turn, and `next_obs` is its observation
    at that turn. `turns` numbers the moves of all agents within the episode. A step is stored once all its
    moves have their outcomes. A reset in mid-episode truncates the agents' last moves.

    Args:
        env: The environment. Its `possible_agents` must list every agent that may take part.
        task: A local or sharded task. One without fields gets those of the environment's spaces.
        state: Store each move's `state` and `next_state` too, if the environment has a `state_space`.
        codec: Compresses the images.
    """

    _REMEMBERED = (
        "_needs_reset",
        "_turn",
        "_rows_written",
        "_rows",
        "_pending",
        "_observed",
        "_absent_flags",
    )

    def __init__(self, env: Any, task: BaseTask, *, state: bool = True, codec: Any = None) -> None:
        super().__init__(env)
        self._recorder = _MoveRecorder(env, task, state=state, codec=codec, in_turns=True)
        self._needs_reset = True
        self._forget_episode()

    def _forget_episode(self) -> None:
        self._turn = self._rows_written = 0
        self._absent_flags = self._recorder.all_absent()
        # A row is a step that is not yet stored. It holds the moves by agent.
        self._rows: dict[int, dict[Any, _Move]] = {}
        # The row of each agent's move that still lacks its outcome, which comes with the agent's next turn.
        self._pending: dict[Any, int] = {}
        # What the agents have observed since the last move. Observing again might give other noise.
        self._observed: dict[Any, Any] = {}

    def observe(self, agent: Any) -> Any:
        obs = self.env.observe(agent)
        if obs is not None:
            self._observed[agent] = self._recorder.copy_obs(agent, obs)
        return obs

    def _observe_once(self, agent: Any) -> None:
        """Put the agent's observation into `_observed`, unless it is there already."""
        if agent not in self._observed:
            self.observe(agent)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._finish_episode()
        self.env.reset(seed=seed, options=options)
        self._recorder.writer.end_episode()
        self._forget_episode()
        self._needs_reset = False

    def step(self, action: Any) -> None:
        if self._needs_reset:
            raise ArgumentError("call reset before step, and after a step that failed")
        env, recorder = self.env, self._recorder
        if not env.agents:
            env.step(action)
            return
        agent = env.agent_selection
        move = None  # An agent that is done takes a last turn, in which it makes no move.
        if not (env.terminations[agent] or env.truncations[agent]):
            self._observe_once(agent)
            move = {"obs": self._observed[agent], "actions": recorder.copy_action(agent, action)}
            move |= {"rewards": 0.0, "active": True, "turns": self._turn, **recorder.copy_state("state")}
        self._needs_reset = True  # It stays so if anything below fails.
        row = self._complete_move(agent, is_last=False)
        if move is not None:
            self._rows.setdefault(row, {})[agent] = move
            self._pending[agent] = row
            self._turn += 1
        env.step(action)
        self._observed = {}
        for other, row in self._pending.items():
            self._rows[row][other]["rewards"] += env.rewards.get(other, 0)
        self._write_complete_rows()
        self._needs_reset = False

    def _complete_move(self, agent: Any, is_last: bool) -> int:
        """Give the agent's pending move, if it has one, its outcome. Return the row of its next move.

        `is_last` says that the agent will not move again, so the move is truncated unless it is terminal.
        """
        if agent not in self._pending:
            following = (row + 1 for row, moves in self._rows.items() if agent in moves)
            return max(following, default=self._rows_written)
        row = self._pending.pop(agent)
        env, move = self.env, self._rows[row][agent]
        if agent in env.agents:
            self._observe_once(agent)
            if agent in self._observed:
                move["next_obs"] = self._observed[agent]
            move |= self._recorder.copy_state("next_state")
        move["terminals"] = bool(env.terminations.get(agent, True))
        move["truncations"] = bool(env.truncations.get(agent)) or (is_last and not move["terminals"])
        return row + 1

    def _write_complete_rows(self) -> None:
        """Store the rows that can get no further move."""
        for agent in self._pending.keys() - set(self.env.agents):
            self._complete_move(agent, is_last=True)
        # An agent without a pending move may yet move in the first unwritten row, so that row must wait.
        if all(agent in self._pending for agent in self.env.agents):
            self._write_rows(stop=min(self._pending.values(), default=None))

    def _write_rows(self, stop: int | None = None) -> None:
        """Store the rows before `stop`, or else all of them."""
        while self._rows_written in self._rows and self._rows_written != stop:
            self._recorder.write(self._rows.pop(self._rows_written), {}, self._absent_flags)
            self._rows_written += 1

    def _finish_episode(self) -> None:
        """Store the moves that are left of an episode, as its last ones."""
        if not self._needs_reset:
            self._needs_reset = True
            for agent in list(self._pending):
                self._complete_move(agent, is_last=True)
            self._write_rows()

    def close(self) -> None:
        self._finish_episode()
        self._recorder.writer.close()
        self.env.close()
