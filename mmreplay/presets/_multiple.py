"""Buffers for multi-task code that is built on Stable-Baselines3."""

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
        path: The buffer's directory. The steps that are stored there are resumed.
        buffer_size: The most steps to keep of each task.
        observation_space, action_space, device, handle_timeout_termination: As for Stable-Baselines3's
            `ReplayBuffer`.
        n_task: The number of tasks.
        optimize_memory_usage: Store each observation only once, which is always done for images. No
            `next_obs` is lost by it, so you may combine it with `handle_timeout_termination`.
        seed: Makes the samples repeatable.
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
        """Store one step of one environment.

        Args:
            obs, next_obs, action, reward, done, infos: As for `ReplayBuffer.add`. They may have a leading
                axis of size 1.
            task_id: The task that gets the step.
        """
        steps = self._converter.steps(obs, next_obs, action, reward, done, infos)
        count = len(steps["rewards"])
        if count != 1:
            raise mr.errors.ArgumentError(f"add takes the step of one environment, not of {count}")
        self._task(task_id).extend(steps)

    def sample(self, batch_size: int, task_id: int, env: Any = None) -> Any:
        """Return `batch_size` rows of the task `task_id`, as Stable-Baselines3's tuple of tensors.

        If `env` is a `VecNormalize`, it normalises the observations and the rewards.
        """
        return self._converter.samples(self._task(task_id).sample(batch_size), env)

    def size(self, task_id: int) -> int:
        """Return the number of steps that are stored under `task_id`."""
        return len(self._task(task_id))

    def _task(self, task_id: int) -> mr.Task:
        if task_id not in range(self.n_task):
            raise mr.errors.UnknownTaskError(f"there is no task {task_id!r}; there are {self.n_task}, from 0")
        return self._tasks[int(task_id)]


class HistorySamples(NamedTuple):
    """The tensors of Stable-Baselines3's `ReplayBufferSamples`, and `history`."""

    observations: Any
    actions: Any
    next_observations: Any
    dones: Any
    rewards: Any
    history: Any
    discounts: None = None


class HistoryMultipleReplayBuffer(MultipleReplayBuffer):
    """A `MultipleReplayBuffer` whose samples also have the `history` of each step.

    The history holds the observation, the action and the reward of the steps before the sampled one in its
    episode, oldest first. It is padded with zeros on the left, and has the shape
    (batch, history_window, obs + action + 1).

    Args:
        path: The buffer's directory. The steps that are stored there are resumed.
        history_window: The number of earlier steps.
        arguments, options: The other arguments of `MultipleReplayBuffer`.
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
        obs_parts = obs.values() if isinstance(obs, dict) else [obs]
        parts = [*obs_parts, earlier["actions"], rewards]
        columns = [part.reshape(*mask.shape, np.prod(part.shape[2:], dtype=int)) for part in parts]
        history = np.concatenate(columns, axis=2, dtype=np.float32)
        history[~mask] = 0  # Normalising has changed the padding too.
        samples = self._converter.samples(batch, env)
        return HistorySamples(**samples._asdict(), history=self._converter.tensor(history))
