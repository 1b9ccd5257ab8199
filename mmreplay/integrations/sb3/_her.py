"""The replay buffer for hindsight experience replay.

It stores an environment's `info` as JSON text, since a buffer holds no pickles. JSON would turn a tuple into
a list and a dict's keys into text, and it has no arrays. So each of these is written as an object with one
key, "tuple", "dict" or "array", which says what the value was.
"""

import json
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.her import GoalSelectionStrategy, HerReplayBuffer

from mmreplay._api import internal
from mmreplay._api.selection import Selection
from mmreplay._api.writer import Writer
from mmreplay._sampling.request import MAX_BATCH, SampleRequest
from mmreplay._sampling.steps import Steps, StepSet, steps_at_one_moment
from mmreplay._sampling.views.hindsight import goal_steps
from mmreplay._schema.fields import Field
from mmreplay._util.arguments import real_number, whole_number
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Batch
from mmreplay.errors import ArgumentError, ArgumentTypeError, DataWarning, EmptyError, IdError
from mmreplay.integrations.sb3._buffer import DiskReplayBuffer

_ACHIEVED, _DESIRED = "achieved_goal", "desired_goal"
_MAX_INFO_DEPTH = 32


class _NoEpisodeError(EmptyError, RuntimeError):
    """No episode has ended yet. It is also a `RuntimeError`, which is what the stock buffer raises."""


_NO_EPISODE = (
    "Unable to sample before the end of the first episode; choose a learning_starts above the length of an "
    "episode times the number of environments"
)


class DiskHerReplayBuffer(DiskReplayBuffer, HerReplayBuffer):  # type: ignore[override]
    """A replacement for `HerReplayBuffer` that keeps its steps on the disk.

    Give it a "path" in `replay_buffer_kwargs`. It resumes the steps that are stored there.

    As the stock buffer does, it draws from the episodes that have ended and are wholly stored, and for
    the same seed it gives the same samples.

    Args:
        buffer_size, observation_space, action_space, env, device, n_envs: As for the stock buffer.
        optimize_memory_usage, handle_timeout_termination: As for `DiskReplayBuffer`.
        n_sampled_goal, goal_selection_strategy: As for the stock buffer.
        copy_info_dict: Store each step's info, for `compute_reward`. It may hold numbers, text and arrays, in
            lists and dicts.
        options: `path`, `task`, `codec` and `sync_every`, as for `DiskReplayBuffer`.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space[Any],
        env: VecEnv,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        **options: Any,
    ) -> None:
        flags = optimize_memory_usage, handle_timeout_termination
        super().__init__(buffer_size, observation_space, action_space, device, n_envs, *flags, **options)
        if self.n_steps != 1:
            raise ArgumentError("a step with another goal has no n-step return; leave n_steps out")
        if not {_ACHIEVED, _DESIRED} <= getattr(observation_space, "spaces", {}).keys():
            raise ArgumentError(f"the observations must be a Dict with {_ACHIEVED!r} and {_DESIRED!r}")
        name = str(getattr(goal_selection_strategy, "name", goal_selection_strategy)).upper()
        if name not in GoalSelectionStrategy.__members__:
            raise ArgumentError(
                f'goal_selection_strategy must be "future", "final" or "episode", not {name.lower()!r:.60}'
            )
        self.env = env
        self.goal_selection_strategy = GoalSelectionStrategy[name]
        self.n_sampled_goal = n_sampled_goal
        self.copy_info_dict = copy_info_dict
        self.her_ratio = 1 - 1 / (real_number("n_sampled_goal", n_sampled_goal, 0) + 1)
        if copy_info_dict:
            self._fields["infos"] = Field((), str, default="")
        self._ended: Selection | None = None  # The steps of the whole episodes that have ended.
        # The id of each environment's last step when the buffer was pickled. A new writer goes on from them.
        self._left_at: Ids | None = None

    def close(self) -> None:
        self._ended = None
        super().close()

    def __getstate__(self) -> dict[str, Any]:
        left_at = self._left_at if self._writer is None else self._writer.last_ids
        return super().__getstate__() | {"env": None, "_ended": None, "_left_at": left_at}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Replace the stock buffer's method, which refuses a state that has the key "env"."""
        vars(self).update(state)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        steps = self._converter.steps(obs, next_obs, action, reward, done, infos)
        if self.copy_info_dict:
            steps["infos"] = [_encode_info(info) for info in infos]
        self._store(steps)

    def _new_writer(self, count: int) -> Writer:
        """Return a writer. If it can, it continues the episodes that were open at the last pickling."""
        left_at, self._left_at = self._left_at, None
        if left_at is not None:
            # This fails if the task has gone on without this buffer, or if it is another task.
            with suppress(ArgumentError, IdError):
                return self.task.writer(count, cut_on_jump=True, after=left_at)
        return super()._new_writer(count)

    def truncate_last_trajectory(self) -> None:
        if self.size() and not self.dones[self.pos - 1].all():
            warnings.warn(
                "The last trajectory in the replay buffer will be truncated; if its episode goes on, pass "
                "truncate_last_traj=False",
                DataWarning,
                stacklevel=2,
            )
            self._writer = self._writer or self._new_writer(self.n_envs)
            self._end_episodes()

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        batch_size = whole_number("batch_size", batch_size, 0, MAX_BATCH)
        if self.env is None:
            raise ArgumentError("the rewards for other goals come from an environment; call set_env first")
        if not self.size():
            raise _NoEpisodeError(_NO_EPISODE)
        # The first `real` rows keep their goals. The others get new goals, and rewards to match.
        real = batch_size - int(self.her_ratio * batch_size)
        if self._ended is None:
            self._ended = self.task.select(episodes=True)
        batch, goals = internal.run_on_steps(self._ended, partial(self._draw_with_goals, batch_size, real))
        if len(goals):
            texts = batch["infos"][real:] if self.copy_info_dict else [""] * len(goals)
            infos: Any = [json.loads(text, object_hook=_from_json) if text else {} for text in texts]
            batch["obs"][_DESIRED][real:] = batch["next_obs"][_DESIRED][real:] = goals
            achieved = batch["next_obs"][_ACHIEVED][real:].copy()
            desired = batch["obs"][_DESIRED][real:].copy()
            infos = np.array(infos) if self.copy_info_dict else infos
            (rewards,) = self.env.env_method("compute_reward", achieved, desired, infos, indices=[0])
            batch["rewards"][real:] = rewards
        return self._converter.samples(batch, env)

    def _draw_with_goals(
        self, count: int, real: int, steps: Steps, ended: StepSet | None
    ) -> tuple[Batch, Array]:
        """Return `count` steps from the set `ended`, and new goals for all but the first `real`."""
        step_set, start, stop = steps_at_one_moment(steps, ended)
        if step_set is None or not step_set.step_count.included:
            raise _NoEpisodeError(_NO_EPISODE)
        size = step_set.step_count.included
        # Draw as the stock buffer does. It counts the steps from row 0 of its ring, whose id is `origin`.
        # It gives new goals to the steps that it draws first, and puts those at the end of the batch.
        origin = max(stop - stop % (self.buffer_size * self.n_envs), start)
        positions = (np.random.randint(0, size, count) + step_set.count(start, origin)) % size
        ids = step_set.at(np.roll(positions, real), start, stop)
        strategy = self.goal_selection_strategy.name.lower()
        goal_ids = goal_steps(steps.links, ids[real:], strategy, np.random.randint)
        goals = steps.take(("next_obs", _ACHIEVED), goal_ids)
        request = SampleRequest(internal.random_of(self.task), view=None, fields=list(self._fields))
        return request.executor.execute(request.plan(steps, request.choice(steps), ids)), goals


def _encode_info(info: Mapping[str, Any]) -> str:
    # Stable-Baselines3 adds "terminal_observation", which is stored as next_obs already.
    kept = {key: value for key, value in info.items() if key != "terminal_observation"}
    return json.dumps(_to_json(kept, "info", 0))


def _to_json(value: Any, name: str, depth: int) -> Any:
    """Return the value as data that JSON keeps as it is. `name` names the value in the error."""
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufU":
        return {"array": [value.dtype.str, value.shape, value.ravel().tolist()]}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, Mapping) and depth < _MAX_INFO_DEPTH:
        pairs = [
            [_to_json(part, f"{name}[{item[0]!r}]", depth + 1) for part in item] for item in value.items()
        ]
        return {"dict": pairs}
    if isinstance(value, (list, tuple)) and depth < _MAX_INFO_DEPTH:
        items = [_to_json(item, name, depth + 1) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    raise ArgumentTypeError(
        f"{name:.200} is a {type(value).__name__}, and copy_info_dict stores only numbers, text and arrays, "
        f"in lists and dicts up to {_MAX_INFO_DEPTH} deep; have the environment leave it out"
    )


def _from_json(tagged: dict[str, Any]) -> Any:
    """Undo `_to_json` for one JSON object. This is the `object_hook` of `json.loads`."""
    ((kind, content),) = tagged.items()
    if kind == "array":
        dtype, shape, values = content
        return np.array(values, dtype).reshape(shape)[()]  # Without axes, it becomes a scalar.
    return dict(content) if kind == "dict" else tuple(content)
