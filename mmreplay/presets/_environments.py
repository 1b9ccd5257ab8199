"""A buffer for meta-learning, with one task for each value of an environment's parameters."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

import mmreplay as mr
from mmreplay.presets._base import Array, Location, Preset, float_fields


class Episode:
    """Collects the steps of one episode in memory, for `EnvironmentsReplayBuffer.store`."""

    def __init__(self) -> None:
        self._steps: list[list[Array]] = []

    def append(
        self, obs: ArrayLike, a: ArrayLike, next_obs: ArrayLike, r: ArrayLike, t: ArrayLike, env: ArrayLike
    ) -> None:
        """Copy one step. Each argument has a leading axis of size 1.

        Args:
            obs, a, next_obs, r: The observation, the action, the next observation and the reward.
            t: Whether the step is terminal.
            env: The environment's parameters.
        """
        self._steps.append([np.array(value, np.float32, ndmin=1) for value in (obs, a, next_obs, r, t, env)])

    def __len__(self) -> int:
        return len(self._steps)

    def get_episode_data(self) -> tuple[Array, ...]:
        """Return the six values of `append`, each concatenated over the steps."""
        if not self._steps:
            raise mr.errors.EmptyError("the episode has no steps; append some first")
        return tuple(np.concatenate(values) for values in zip(*self._steps, strict=True))


class EnvironmentsReplayBuffer(Preset):
    """A buffer for meta-learning, with a task "env-<position>" for each environment.

    An environment's position is its index in `env_params`.

    Args:
        path: The buffer's directory. The steps that are stored there are resumed.
        env_params: The environments' parameters, each a float or a tuple. They are compared as float32.
        obs_dim, act_dim: The sizes of an observation and an action.
        size: The most steps to keep in all. Each environment gets an equal share.
        encoding: How a batch labels its environments: "1hot", or None for their parameters.
        seed: Makes the samples repeatable.
    """

    def __init__(
        self,
        path: Location,
        env_params: Iterable[ArrayLike],
        obs_dim: int,
        act_dim: int,
        size: int,
        encoding: str | None = "1hot",
        *,
        seed: int | None = None,
    ) -> None:
        if encoding not in ("1hot", None):
            raise mr.errors.ArgumentError(f'encoding must be "1hot" or None, not {encoding!r}')
        self.env_params = list(env_params)
        keys = [_as_key(param) for param in self.env_params]
        self._positions = {key: position for position, key in enumerate(keys)}
        if len(self._positions) != len(keys) or len(set(map(len, keys))) != 1:
            raise mr.errors.ArgumentError(
                f"env_params must be of one length, and differ as float32, unlike {self.env_params!r:.200}"
            )
        self._labels = np.array(np.eye(len(keys)) if encoding else keys, np.float32)

        fields = float_fields(obs=obs_dim, actions=act_dim, next_obs=obs_dim, rewards=1, terminals=())
        super().__init__(path, seed)
        self._tasks = [
            self.buffer.task(f"env-{i}", capacity=size // len(keys), fields=fields, attrs={"env_param": key})
            for i, key in enumerate(keys)
        ]

    def __len__(self) -> int:
        return sum(map(len, self._tasks))

    def store(self, episode: Episode) -> None:
        """Add an `episode` to the task of its environment. Either all its steps are stored, or none."""
        obs, actions, next_obs, rewards, terminals, params = episode.get_episode_data()
        task = self._tasks[self._position(params)]
        if (params != params[0]).any():
            raise mr.errors.ArgumentError("the episode's parameter changes; store each part by itself")
        task.extend(obs=obs, actions=actions, next_obs=next_obs, rewards=rewards, terminals=terminals)
        task.end_episode()

    def sample_batch(self, batch_size: int, seq_len: int, shuffle: object = None) -> dict[str, Array]:
        """Draw `batch_size` environments that have steps, and then `seq_len` steps of each.

        The arrays have the shape (batch_size, seq_len, ...). The steps are drawn independently of each other,
        so `shuffle` is ignored.
        """
        filled = [position for position, task in enumerate(self._tasks) if len(task)]
        if not filled:
            raise mr.errors.EmptyError("no environment has data yet; store an episode first")
        positions = self._generator().choice(filled, batch_size)
        batch = self.buffer.sample_tasks([self._tasks[position].name for position in positions], seq_len)
        return {
            "observations": batch["obs"],
            "next_observations": batch["next_obs"],
            "actions": batch["actions"],
            "rewards": batch["rewards"],
            "terminals": batch["terminals"],
            "env_params": np.repeat(self._labels[positions, None], seq_len, axis=1),
        }

    def encode_env_idx(self, i: int) -> Array:
        """Return the label of the task at position `i`: one-hot, or without an encoding its parameters."""
        if not 0 <= i < len(self._tasks):
            raise mr.errors.UnknownTaskError(f"there is no task {i}; there are {len(self._tasks)}, from 0")
        return np.array(self._labels[i])

    def encode_env_param(self, env_params: ArrayLike) -> Array:
        """Return the label for the first row of the array `env_params`."""
        return self.encode_env_idx(self._position(env_params))

    def _position(self, env_params: ArrayLike) -> int:
        """Return the position of the environment that has the parameters in the first row."""
        key = _as_key(np.atleast_1d(env_params)[0])
        if key not in self._positions:
            raise mr.errors.UnknownTaskError(
                f"no task has the parameter {list(key)}; they are {self.env_params!r:.200}"
            )
        return self._positions[key]


def _as_key(param: ArrayLike) -> tuple[float, ...]:
    """Round an environment's parameters to float32, and make them hashable."""
    return tuple(np.asarray(param, np.float32).ravel().tolist())
