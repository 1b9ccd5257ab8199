"""The replay buffer class."""

import inspect
import os
from errno import ENOENT
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.vec_env import VecNormalize

from mmreplay._api import internal
from mmreplay._api.base.private_access import step_counts_of
from mmreplay._api.buffer import Buffer, open
from mmreplay._api.task import Task
from mmreplay._api.writer import Writer
from mmreplay._sampling.request import MAX_BATCH
from mmreplay._sampling.views.sequence import Sequence
from mmreplay._util.arguments import real_number, whole_number
from mmreplay._util.arrays import Array, Ids, as_ids
from mmreplay._util.classes import PicklesByPublicName
from mmreplay._util.retries import attempts
from mmreplay._util.trees import Path, flatten
from mmreplay.errors import ArgumentError, EmptyError, IdError, NotFoundError, StorageError
from mmreplay.integrations.sb3._arrays import RingArray
from mmreplay.integrations.sb3._converter import Converter

_FROM_FIRST = ("obs", "actions")
_FROM_LAST = ("next_obs", "terminals", "truncations")


class DiskReplayBuffer(ReplayBuffer, metaclass=PicklesByPublicName):
    """Pass it as `replay_buffer_class`, with `replay_buffer_kwargs={"path": ...}`. It resumes what is there.

    Nothing is opened before it is used, and only `add` creates anything. It pickles as a small handle. It
    draws from NumPy's global generator as the stock buffers do, so a model's seed gives the same rows.

    - `model.load` opens and creates nothing, so it works on any machine. To use another path, pass
      `replay_buffer_kwargs=` to `load`.
    - A model that has been trained and finds no steps raises `NotFoundError` at its first new one. To go on
      without the old steps, call `model.replay_buffer.reset()` first.
    - `save_replay_buffer` commits, and stores a handle of a few kilobytes, not the steps.
    - A new model on an old path goes on with the old steps. `model.replay_buffer.reset()` evicts them.
    - Box actions are stored as the model passes them, scaled to [-1, 1]. Scale the actions that you add from
      elsewhere.
    - An n-step window also stops where `obs` is not the last `next_obs`, as after a reset in mid-episode. The
      stock buffer's would run on.

    Args:
        buffer_size, observation_space, action_space, device, n_envs: As for the stock buffer.
        optimize_memory_usage, handle_timeout_termination: As for the stock buffer, but they go together.
        path, task: The buffer's directory, and the name of the task in it.
        n_steps, gamma: For n-step returns.
        codec: Compresses the images.
        sync_every: As for `mmreplay.open`.
    """

    _was_reset = False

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
            name, wanted = self._task_name, self._capacity
            stored = buffer[name].capacity if name in buffer else wanted
            if stored is None or stored > wanted:
                found = "has no capacity" if stored is None else f"was made with buffer_size={stored}"
                raise ArgumentError(
                    f"buffer_size is {wanted}, and task {name!r} at {self.path} {found}. To keep only its "
                    f"newest {wanted} steps, run mmreplay.open({self.path!r})[{name!r}].resize({wanted}) once"
                    + f"; to keep all, pass buffer_size={stored}"
                    * (stored is not None)
                )
            task = self._converter.task(buffer, name, stored, self._fields)
            if stored < wanted:
                task.resize(wanted)
            self._opened = buffer, task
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
        return step_counts_of(self.task)

    def __getstate__(self) -> dict[str, Any]:
        state = {**self.__dict__, "_opened": None, "_writer": None, "_was_reset": False}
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
    def full(self) -> bool:
        """Whether the task is at its capacity."""
        return self.size() == self.buffer_size

    @full.setter
    def full(self, full: bool) -> None:
        _require_unchanged("full", self.full, full)

    @property
    def pos(self) -> int:
        """Where the stock buffer's ring would stand."""
        rows = self.size()
        return rows if rows < self.buffer_size else self._window()[1] // self.n_envs % rows

    @pos.setter
    def pos(self, pos: int) -> None:
        _require_unchanged("pos", self.pos, pos)

    @property
    def observations(self) -> Any:  # type: ignore[override]
        """Like the five below, it reads as the stock buffer's array does, from the disk."""
        return self._arrays("obs")

    @property
    def next_observations(self) -> Any:  # type: ignore[override]
        """With `optimize_memory_usage` too."""
        return self._arrays("next_obs")

    @property
    def actions(self) -> Any:  # type: ignore[override]
        """As the model passed them."""
        return self._arrays("actions")

    @property
    def rewards(self) -> Any:  # type: ignore[override]
        """Not normalised."""
        return self._arrays("rewards")

    @property
    def dones(self) -> Any:  # type: ignore[override]
        """Setting the newest row ends the open episodes as timeouts, as `learn` does before a reset."""

        def assign(key: Any, value: Any) -> bool:
            is_row = isinstance(key, (int, np.integer)) and -self.buffer_size <= key < self.buffer_size
            if is_done := is_row and (key + 1 - self.pos) % self.buffer_size == 0 and bool(np.all(value)):
                self._cut()
            return bool(is_done)

        def read(places: Ids) -> Array:
            return self._at(places, ("terminals",)) | self._timeouts_at(places)

        return RingArray((self.buffer_size, self.n_envs), np.float32, read, assign)

    @property
    def timeouts(self) -> Any:  # type: ignore[override]
        """Zeros without `handle_timeout_termination`."""

        def read(places: Ids) -> Array:
            return self._timeouts_at(places) & self.handle_timeout_termination

        return RingArray((self.buffer_size, self.n_envs), np.float32, read)

    def _arrays(self, name: str) -> Any:
        shape = self.buffer_size, self.n_envs
        arrays = {
            path: RingArray((*shape, *field.shape), field.dtype, partial(self._at, path=path))
            for path, field in flatten(self._fields).items()
            if path[0] == name
        }
        return arrays[name,] if (name,) in arrays else MappingProxyType({p[1]: arrays[p] for p in arrays})

    def _ids_at(self, places: Ids) -> Ids:
        """The steps that the stock buffer's ring would hold there; -1 where it has had none yet."""
        (start, stop), room = self._window(), self.buffer_size * self.n_envs
        ids = stop - 1 - (stop - 1 - places) % room if self.size() == self.buffer_size else start + places
        return np.where((ids >= start) & (ids < stop), ids, -1)

    def _at(self, places: Ids, path: Path) -> Array:
        ids, field = self._ids_at(places), flatten(self._fields)[path]
        values = np.zeros((len(ids), *field.shape), field.dtype)
        if (is_stored := ids >= 0).any():
            rows = flatten(self.task.read(ids[is_stored], fields=[path]))[path]
            values[is_stored] = rows.reshape(-1, *field.shape)
        return values

    def _timeouts_at(self, places: Ids) -> Array:
        """With the ends that no flag tells of."""
        timeouts, ids = self._at(places, ("truncations",)), self._ids_at(places)
        if (is_stored := ids >= 0).any():
            timeouts[is_stored] |= internal.ended_by_call(self.task, ids[is_stored])
        return timeouts

    def _cut(self) -> None:
        if self._writer is not None:
            self._writer.end_episode()

    def reset(self) -> None:
        """Evict every step. A trained model may then go on with the empty buffer."""
        self._was_reset = True
        if self.size():
            self._cut()
            self.task.clear()

    # Adding

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        writer = self._store(self._converter.steps(obs, next_obs, action, reward, done, infos))
        # The stock buffer's windows also stop at a time limit that came without `done`.
        each = infos if self.n_steps > 1 and isinstance(infos, (list, tuple)) else ()
        if any(limits := [bool(info.get("TimeLimit.truncated")) for info in each]):
            writer.end_episode(limits)

    def _store(self, steps: dict[str, Any]) -> Writer:
        count = len(steps["rewards"])
        if self._writer is None or self._writer.num_envs != count:
            model = _calling_model(self)
            self._require_earlier_steps(model, count)
            if model is not None:
                self._require_same_returns(model)
            self._writer, self.n_envs = self._new_writer(count), count
        self._writer.add(steps)
        return self._writer

    def _new_writer(self, count: int) -> Writer:
        return self.task.writer(count, cut_on_jump=True)  # The buffer is never told of a reset.

    def _require_earlier_steps(self, model: OffPolicyAlgorithm | None, count: int) -> None:
        """Refuse to go on with a run whose steps are missing, unless `reset` has said that none is wanted."""
        # SB3 counts its updates nowhere else.
        trained = model is not None and (model.num_timesteps > count or model._n_updates > 0)  # noqa: SLF001
        if (trained or self._steps_when_saved) and not self._was_reset and self._window()[1] == 0:
            raise NotFoundError(
                ENOENT,
                f"training would resume with an empty replay buffer: there is no step in task "
                f"{self._task_name!r} at {self.path}. If the run began on another machine or in another "
                "directory, bring its buffer here. To go on without its steps, call "
                "model.replay_buffer.reset() before learn, this once",
            )

    def _require_same_returns(self, model: OffPolicyAlgorithm) -> None:
        """Stable-Baselines3 passes its `n_steps` and `gamma` only to its own buffers."""
        lacks_steps = model.n_steps > 1 and self.n_steps == 1
        lacks_gamma = (
            self.n_steps > 1 and self.gamma != model.gamma and "gamma" not in model.replay_buffer_kwargs
        )
        if lacks_steps or lacks_gamma:
            wanted = {"n_steps": model.n_steps if lacks_steps else self.n_steps, "gamma": model.gamma}
            raise ArgumentError(
                f"the model has n_steps={model.n_steps} and gamma={model.gamma}, which do not reach its "
                f"buffer: that has n_steps={self.n_steps} and gamma={self.gamma}. Add {wanted} to "
                "replay_buffer_kwargs"
            )

    # Sampling

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        batch_size = whole_number("batch_size", batch_size, 0, MAX_BATCH)
        for _ in attempts():
            start, stop = self._window()
            if start == stop or not (count := len(self.task)):
                raise EmptyError(f"there is no step in task {self._task_name!r} at {self.path} to sample")
            try:
                if internal.current_step_set(self.task) is not None:  # Some are discarded.
                    ids = internal.ids_at(self.task, np.random.randint(0, count, batch_size))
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

    def _get_samples(self, batch_inds: Any, env: VecNormalize | None = None) -> Any:
        """For subclasses that choose rows of the ring themselves. Each row's environment is random."""
        rows = as_ids(batch_inds).ravel()
        if len(rows) and not -self.buffer_size <= rows.min() <= rows.max() < self.buffer_size:
            raise IdError(f"a row is outside the ring of {self.buffer_size}")
        rows %= self.buffer_size
        places = rows * self.n_envs + np.random.randint(0, self.n_envs, len(rows))
        return self.read(self._ids_at(places), env)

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


def _require_unchanged(name: str, value: Any, wished: Any) -> None:
    if wished != value:
        raise ArgumentError(
            f"{name} follows from the stored steps, and is {value}; fill the buffer with add or extend, and "
            "empty it with reset"
        )


def _calling_model(buffer: DiskReplayBuffer) -> OffPolicyAlgorithm | None:
    """A buffer is given no reference to its model, and `load` builds it like a new one."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "collect_rollouts":
            model = frame.f_locals.get("self")
            return model if isinstance(model, OffPolicyAlgorithm) and model.replay_buffer is buffer else None
        frame = frame.f_back
    return None
