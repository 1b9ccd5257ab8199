"""For multi-task Stable-Baselines3 code."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

import mmreplay as mr
from mmreplay.integrations.sb3 import Converter
from mmreplay.presets._base import Location, Preset


class MultipleReplayBuffer(Preset):
    """A buffer for multi-task Stable-Baselines3 code, with the tasks "task-0" and so on.

    Args:
        path: The buffer's directory. What is there is resumed.
        buffer_size: The most steps to keep of each task.
        observation_space, action_space, device, handle_timeout_termination: As for the stock buffer.
        n_task: The number of tasks.
        optimize_memory_usage: Store each observation once, as images always are. Nothing is lost by that, so
            it goes together with `handle_timeout_termination`.
        seed: Fixes the draws.
    """

    def __init__(
        self,
        path: Location,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: Any = "auto",
        n_task: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = False,
        *,
        seed: int | None = None,
    ) -> None:
        if n_task < 1:
            raise mr.errors.ArgumentError(f"n_task must be at least 1, not {n_task}")
        self._converter = Converter(observation_space, action_space, device, handle_timeout_termination)
        self.device = self._converter.device
        self.n_task = n_task
        super().__init__(path, seed)
        fields = self._converter.fields(dedupe=optimize_memory_usage)
        self._tasks = [
            self._converter.task(self.buffer, f"task-{i}", buffer_size, fields) for i in range(n_task)
        ]

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: ArrayLike,
        reward: ArrayLike,
        done: ArrayLike,
        infos: Sequence[Mapping[str, Any]],
        task_id: int,
    ) -> None:
        """Store one step under `task_id`: `obs`, `next_obs`, `action`, `reward`, `done` and `infos`.

        They may have the leading axis of one environment.
        """
        steps = self._converter.steps(obs, next_obs, action, reward, done, infos)
        if (count := len(steps["rewards"])) != 1:
            raise mr.errors.ArgumentError(f"add takes the step of one environment, not of {count}")
        self._task(task_id).extend(steps)

    def sample(self, batch_size: int, task_id: int, env: Any = None) -> Any:
        """Return the stock tuple of `batch_size` rows of `task_id`, normalised by a `VecNormalize` `env`."""
        return self._converter.samples(self._task(task_id).sample(batch_size), env)

    def size(self, task_id: int) -> int:
        """Return the number of steps that are stored under `task_id`."""
        return len(self._task(task_id))

    def _task(self, task_id: int) -> mr.Task:
        if task_id not in range(self.n_task):
            raise mr.errors.UnknownTaskError(f"there is no task {task_id!r}; there are {self.n_task}, from 0")
        return self._tasks[int(task_id)]


class HistorySamples(NamedTuple):
    """Of tensors."""

    observations: Any
    actions: Any
    next_observations: Any
    dones: Any
    rewards: Any
    history: Any
    discounts: None = None


class HistoryMultipleReplayBuffer(MultipleReplayBuffer):
    """A `MultipleReplayBuffer` whose samples also have `history`, (batch, history_window, obs + action + 1).

    That is the observation, action and reward of the steps before the sampled one in its episode, oldest
    first, with zeros on the left.

    Args:
        path: The buffer's directory. What is there is resumed.
        history_window: The number of earlier steps.
        arguments, options: The rest of those of `MultipleReplayBuffer`.
    """

    def __init__(self, path: Location, history_window: int, *arguments: Any, **options: Any) -> None:
        self._view = mr.History(history_window)
        self.history_window = history_window
        super().__init__(path, *arguments, **options)

    def sample(self, batch_size: int, task_id: int, env: Any = None) -> HistorySamples:
        batch = self._task(task_id).sample(batch_size, view=self._view)
        earlier = batch["history"]
        obs, rewards, mask = earlier["obs"], earlier["rewards"], earlier["mask"]
        if env is not None:
            obs, rewards = env.normalize_obs(obs), env.normalize_reward(rewards)
        parts = [*(obs.values() if isinstance(obs, dict) else [obs]), earlier["actions"], rewards]
        columns = [part.reshape(*mask.shape, np.prod(part.shape[2:], dtype=int)) for part in parts]
        history = np.concatenate(columns, axis=2, dtype=np.float32)
        history[~mask] = 0  # Normalising has moved the padding.
        return HistorySamples(
            **self._converter.samples(batch, env)._asdict(), history=self._converter.tensor(history)
        )
