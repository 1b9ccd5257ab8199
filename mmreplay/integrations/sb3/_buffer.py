"""The replay buffer class."""

import inspect
import os
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.vec_env import VecNormalize

from mmreplay._base.arguments import Ids, real_number, whole_number
from mmreplay._base.public import Public
from mmreplay._base.retries import attempts
from mmreplay._buffer import Buffer, open
from mmreplay._sampling.batches import MAX_BATCH
from mmreplay._sampling.views import Sequence
from mmreplay._selection import handle_of, ids_at, members_of
from mmreplay._sources.inside import totals_of
from mmreplay._task import Task
from mmreplay._writer import Writer
from mmreplay.errors import EmptyError, IdError, NotFoundError, StorageError, StorageWarning
from mmreplay.integrations.sb3._converter import Converter

_FROM_FIRST = ("obs", "actions")
_FROM_LAST = ("next_obs", "terminals", "truncations")


class DiskReplayBuffer(ReplayBuffer, metaclass=Public):
    """Pass it as `replay_buffer_class`, with `replay_buffer_kwargs={"path": ...}`. It resumes what is there.

    Nothing is opened before it is used, and only `add` creates anything. It pickles as a small handle. It
    draws from NumPy's global generator as the stock buffers do, so a model's seed gives the same rows.

    Args:
        buffer_size, observation_space, action_space, device, n_envs: As for the stock buffer.
        optimize_memory_usage, handle_timeout_termination: As for the stock buffer, but they go together.
        path, task: The buffer's directory, and the name of the task in it.
        n_steps, gamma: For n-step returns.
        codec: Compresses the images.
        sync_every: As for `mmreplay.open`.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        path: str | os.PathLike[str],
        task: str = "replay",
        n_steps: int = 1,
        gamma: float = 0.99,
        codec: Any = None,
        sync_every: float | None = 5.0,
    ) -> None:
        # The base classes would allocate the arrays.
        self._converter = Converter(observation_space, action_space, device, handle_timeout_termination)
        self._fields = self._converter.fields(dedupe=optimize_memory_usage, codec=codec)
        self._capacity = whole_number("buffer_size", buffer_size, 1)
        self.observation_space = observation_space
        self.action_space = action_space
        self.obs_shape = self._converter.obs_shape  # type: ignore[assignment]
        self.action_dim = get_action_dim(action_space)
        self.n_envs = whole_number("n_envs", n_envs, 1)
        self.optimize_memory_usage = optimize_memory_usage
        self.n_steps = whole_number("n_steps", n_steps, 1)
        self.gamma = real_number("gamma", gamma, 0, 1)
        self.path = os.path.abspath(os.path.expanduser(path))
        self._task_name = task
        self._sync_every = sync_every
        self._steps_when_saved = 0
        self._opened: tuple[Buffer, Task] | None = None
        self._writer: Writer | None = None

    # The files

    @property
    def buffer(self) -> Buffer:
        """The mmreplay buffer, which is created if need be."""
        return self._open()[0]

    @property
    def task(self) -> Task:
        """Its task, likewise."""
        return self._open()[1]

    def close(self) -> None:
        """Commit, and let go of the files. The next use opens them again."""
        opened, self._opened, self._writer = self._opened, None, None
        if opened is not None:
            opened[0].close()

    def _open(self, buffer: Buffer | None = None) -> tuple[Buffer, Task]:
        if self._opened is None:
            if buffer is None:
                buffer = open(self.path, sync_every=self._sync_every)
            self._opened = buffer, self._converter.task(buffer, self._task_name, self._capacity, self._fields)
        return self._opened

    def _window(self) -> tuple[int, int]:
        """(start, stop), without creating anything."""
        if self._opened is None:
            try:
                buffer = open(self.path, "r+", sync_every=self._sync_every)
            except NotFoundError:
                return 0, 0
            if self._task_name not in buffer:
                buffer.close()
                return 0, 0
            self._open(buffer)
        return totals_of(self.task)

    def __getstate__(self) -> dict[str, Any]:
        state = {**self.__dict__, "_opened": None, "_writer": None}
        if self._opened is not None:
            self.buffer.flush()
            state["_steps_when_saved"] = len(self.task)
        return state

    # What Stable-Baselines3 reads and sets

    @property
    def device(self) -> torch.device:
        """Where the sampled tensors go."""
        return self._converter.device

    @device.setter
    def device(self, device: torch.device) -> None:
        self._converter.device = device

    @property
    def handle_timeout_termination(self) -> bool:
        """Whether a timeout is sampled as no ending."""
        return self._converter.handle_timeout_termination

    @handle_timeout_termination.setter
    def handle_timeout_termination(self, handle: bool) -> None:
        self._converter.handle_timeout_termination = handle

    @property
    def buffer_size(self) -> int:  # type: ignore[override]
        """In steps of all environments together, like `size()` and `pos`."""
        return max(self._capacity // self.n_envs, 1)

    def size(self) -> int:
        start, stop = self._window()
        return min(-((start - stop) // self.n_envs), self.buffer_size)

    @property
    def full(self) -> bool:  # type: ignore[override]
        """Whether the task has reached its capacity."""
        return self.size() == self.buffer_size

    @property
    def pos(self) -> int:  # type: ignore[override]
        """Where the stock buffer's ring would stand."""
        return self._window()[1] // self.n_envs % self.buffer_size if self.full else self.size()

    @property
    def dones(self) -> "_EpisodeEnds":  # type: ignore[override]
        """Stands in for the stock buffer's array. Writing to it ends the open episodes."""
        return _EpisodeEnds(self._cut)

    def _cut(self) -> None:
        if self._writer is not None:
            self._writer.end_episode()

    def reset(self) -> None:
        """Evict every step."""
        if self.size():
            self._cut()
            self.task.clear()

    # Adding

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        steps = self._converter.steps(obs, next_obs, action, reward, done, infos)
        count = len(steps["rewards"])
        if self._writer is None or self._writer.num_envs != count:
            self._warn_if_steps_are_missing(count)
            # The buffer is never told of a reset.
            self._writer = self.task.writer(count, cut_on_jump=True)
            self.n_envs = count
        self._writer.add(steps)

    def _warn_if_steps_are_missing(self, count: int) -> None:
        model = _calling_model(self)
        # SB3 counts its updates nowhere else.
        trained = model is not None and (model.num_timesteps > count or model._n_updates > 0)  # noqa: SLF001
        if (trained or self._steps_when_saved) and self._window()[1] == 0:
            warnings.warn(
                f"TRAINING RESUMES WITH AN EMPTY REPLAY BUFFER: there is no step in task {self._task_name!r} "
                f"at {self.path}. If the run began on another machine or in another directory, stop it, and "
                "bring its buffer here",
                StorageWarning,
                stacklevel=3,
            )

    # Sampling

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        batch_size = whole_number("batch_size", batch_size, 0, MAX_BATCH)
        for _ in attempts():
            start, stop = self._window()
            if start == stop or not (count := len(self.task)):
                raise EmptyError(f"there is no step in task {self._task_name!r} at {self.path} to sample")
            try:
                if handle_of(self.task).reading(members_of(self.task)):  # Some are discarded.
                    ids = ids_at(self.task, np.random.randint(0, count, batch_size))
                else:
                    ids = self._draw(start, stop, batch_size)
                return self.read(ids, env)
            except IdError:
                # Another process has evicted one of them.
                if self._window()[0] == start and len(self.task) >= count:
                    raise
        raise StorageError(f"task {self._task_name!r} turns over faster than a batch can be read from it")

    def _draw(self, start: int, stop: int, count: int) -> Ids:
        """Uniform ids: those of the rows that a ring would hold in the places that the stock buffer draws."""
        size = stop - start
        width = 1 if size % self.n_envs else self.n_envs
        places = np.random.randint(0, size // width, count)
        if width > 1:
            places = places * width + np.random.randint(0, width, count)
        return start + (places - start) % size if start else places

    def read(self, ids: Ids, env: VecNormalize | None = None) -> Any:
        """Return the sample tuple for the steps with those `ids`, normalised by a `VecNormalize` `env`."""
        task, converter = self.task, self._converter
        if self.n_steps == 1:
            return converter.samples(task.read(ids), env)
        # NStep would sum the rewards before they are normalised, and would leave out the newest steps.
        windows = task.read(ids, view=Sequence(self.n_steps, pad=True), fields="rewards")
        mask, rewards = windows["mask"], windows["rewards"].reshape(-1, self.n_steps)
        if env is not None:
            rewards = env.normalize_reward(rewards)
        returns = (rewards * self.gamma ** np.arange(self.n_steps, dtype=np.float32) * mask).sum(axis=1)
        batch = task.read(ids, fields=_FROM_FIRST) | task.read(windows["ids"].max(axis=1), fields=_FROM_LAST)
        discounts = self.gamma ** mask.sum(axis=1, keepdims=True).astype(np.float32)
        return converter.samples(batch, env, rewards=returns, discounts=discounts)


class _EpisodeEnds:
    """With `optimize_memory_usage`, `learn` sets the newest flag before it resets the environments."""

    def __init__(self, cut: Callable[[], None]) -> None:
        self._cut = cut

    def __setitem__(self, position: int, done: bool) -> None:
        self._cut()

    def __getitem__(self, position: Any) -> Any:
        raise TypeError("a DiskReplayBuffer keeps no arrays in memory; use its .task.read()")


def _calling_model(buffer: DiskReplayBuffer) -> OffPolicyAlgorithm | None:
    """A buffer is given no reference to its model, and `load` builds it like a new one."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "collect_rollouts":
            model = frame.f_locals.get("self")
            return model if isinstance(model, OffPolicyAlgorithm) and model.replay_buffer is buffer else None
        frame = frame.f_back
    return None
