"""`DiskReplayBuffer`, which takes the place of Stable-Baselines3's own ("stock") replay buffers.

A stock buffer is a ring of rows, and each row has one step of every environment. A task is a log of single
steps. The class maps the one onto the other, so that it draws the same steps from the same random numbers.
A position in the ring is `row * n_envs + environment`.
"""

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
from mmreplay.integrations.sb3._converter import Converter
from mmreplay.integrations.sb3._ring_array import RingArray


class DiskReplayBuffer(ReplayBuffer, metaclass=PicklesByPublicName):
    """A replay buffer for Stable-Baselines3 that keeps its steps on the disk.

    Pass it as `replay_buffer_class`, with `replay_buffer_kwargs={"path": ...}`. It resumes the steps that are
    stored there. Nothing is opened before it is used, and only `add` creates anything. It pickles as a small
    handle. It draws from NumPy's global generator as the stock buffers do, so a model's seed gives the same
    rows.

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
        optimize_memory_usage, handle_timeout_termination: As for the stock buffer, but you may set both.
        path, task: The buffer's directory, and the name of the task in it.
        n_steps, gamma: The length and the discount of n-step returns.
        codec: Compresses the images.
        sync_every: As for `mmreplay.open`.
    """

    # Whether `reset` has been called, which lets a trained model go on with an empty buffer. The default is
    # on the class, since pickles of releases 1 and 2 lack the attribute.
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
        # The base classes are not initialised, because they would allocate the arrays.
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
        self._steps_when_saved = 0  # How many steps the task had when this buffer was pickled.
        self._opened: tuple[Buffer, Task] | None = None
        self._writer: Writer | None = None

    # The files

    @property
    def buffer(self) -> Buffer:
        """The mmreplay buffer. It is created if it does not exist yet."""
        return self._open()[0]

    @property
    def task(self) -> Task:
        """The task that holds the steps. It is created if it does not exist yet."""
        return self._open()[1]

    def close(self) -> None:
        """Commit the steps, and close the files. The next use opens them again."""
        opened = self._opened
        self._opened = self._writer = None
        if opened is not None:
            opened[0].close()

    def _open(self, buffer: Buffer | None = None) -> tuple[Buffer, Task]:
        """Return the buffer and the task. The first call opens them, and uses `buffer` if one is given."""
        if self._opened is None:
            if buffer is None:
                buffer = open(self.path, sync_every=self._sync_every)
            self._opened = buffer, self._open_task(buffer)
        return self._opened

    def _open_task(self, buffer: Buffer) -> Task:
        """Create or resume the task. It grows to a larger `buffer_size`, but a smaller one is refused."""
        name, wanted = self._task_name, self._capacity
        if name in buffer and buffer[name].keep is not None:
            raise ArgumentError(
                f"task {name!r} at {self.path} has keep={buffer[name].keep}, but a replay buffer of "
                "Stable-Baselines3 is a ring of the newest steps; name another task"
            )
        stored = buffer[name].capacity if name in buffer else wanted
        if stored is None or stored > wanted:
            conflict = "has no capacity" if stored is None else f"was made with buffer_size={stored}"
            alternative = "" if stored is None else f"; to keep all, pass buffer_size={stored}"
            raise ArgumentError(
                f"buffer_size is {wanted}, and task {name!r} at {self.path} {conflict}. To keep only its "
                f"newest {wanted} steps, run mmreplay.open({self.path!r})[{name!r}].resize({wanted}) once"
                f"{alternative}"
            )
        task = self._converter.task(buffer, name, stored, self._fields)
        if stored < wanted:
            task.resize(wanted)
        return task

    def _stored_range(self) -> tuple[int, int]:
        """Return the task's (start, stop), or (0, 0) if there is no task yet. It creates nothing."""
        if self._opened is None:
            try:
                buffer = open(self.path, "r+", sync_every=self._sync_every)
            except NotFoundError:
                return 0, 0
            if self._task_name not in buffer:
                buffer.close()
                return 0, 0
            self._open(buffer)
        return internal.step_counts_of(self.task)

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
        """Whether a step that ended by a timeout is sampled with `dones` at 0."""
        return self._converter.handle_timeout_termination

    @handle_timeout_termination.setter
    def handle_timeout_termination(self, handle: bool) -> None:
        self._converter.handle_timeout_termination = handle

    @property
    def buffer_size(self) -> int:  # type: ignore[override]
        """The capacity in rows. Like `size()` and `pos`, it counts a step of all environments as one."""
        return max(self._capacity // self.n_envs, 1)

    def size(self) -> int:
        start, stop = self._stored_range()
        return min((stop - start + self.n_envs - 1) // self.n_envs, self.buffer_size)

    @property
    def full(self) -> bool:
        """Whether the task is at its capacity."""
        return self.size() == self.buffer_size

    @full.setter
    def full(self, full: bool) -> None:
        _require_unchanged("full", self.full, full)

    @property
    def pos(self) -> int:
        """The row that the stock buffer would write next."""
        rows = self.size()
        _, stop = self._stored_range()
        return rows if rows < self.buffer_size else stop // self.n_envs % rows

    @pos.setter
    def pos(self, pos: int) -> None:
        _require_unchanged("pos", self.pos, pos)

    @property
    def observations(self) -> Any:  # type: ignore[override]
        """The observations. This array and the others act as the stock buffer's, but read from the disk."""
        return self._ring_arrays("obs")

    @property
    def next_observations(self) -> Any:  # type: ignore[override]
        """The next observations. Unlike the stock buffer's, they exist with `optimize_memory_usage` too."""
        return self._ring_arrays("next_obs")

    @property
    def actions(self) -> Any:  # type: ignore[override]
        """The actions, as the model passed them."""
        return self._ring_arrays("actions")

    @property
    def rewards(self) -> Any:  # type: ignore[override]
        """The rewards, which are not normalised."""
        return self._ring_arrays("rewards")

    @property
    def dones(self) -> Any:  # type: ignore[override]
        """Whether each step ended its episode.

        Setting the newest row ends the open episodes as timeouts, as `learn` does before a reset.
        """

        def assign(row: Any, value: Any) -> bool:
            """Carry out `dones[newest row] = True`. Return False for any other assignment."""
            size = self.buffer_size
            is_row = isinstance(row, (int, np.integer)) and -size <= row < size
            if not is_row or row % size != (self.pos - 1) % size or not np.all(value):
                return False
            self._end_episodes()
            return True

        def read(positions: Ids) -> Array:
            return self._values_at(positions, ("terminals",)) | self._timeouts_at(positions)

        return RingArray((self.buffer_size, self.n_envs), np.float32, read, assign)

    @property
    def timeouts(self) -> Any:  # type: ignore[override]
        """Whether each step ended its episode by a timeout. It is 0 without `handle_timeout_termination`."""

        def read(positions: Ids) -> Array:
            return self._timeouts_at(positions) & self.handle_timeout_termination

        return RingArray((self.buffer_size, self.n_envs), np.float32, read)

    def _ring_arrays(self, name: str) -> Any:
        """Return the `RingArray` of a field. For the observations of a Dict space, return one by key."""
        shape = self.buffer_size, self.n_envs
        arrays = {
            path: RingArray((*shape, *field.shape), field.dtype, partial(self._values_at, path=path))
            for path, field in flatten(self._fields).items()
            if path[0] == name
        }
        if (name,) in arrays:
            return arrays[name,]
        return MappingProxyType({key: array for (_, key), array in arrays.items()})

    def _ids_at(self, positions: Ids) -> Ids:
        """Return the ids of the steps that the stock ring would hold there, or -1 where it has none."""
        start, stop = self._stored_range()
        if self.full:  # Each position has the newest step whose id equals it, modulo the ring's size.
            ids = stop - 1 - (stop - 1 - positions) % (self.buffer_size * self.n_envs)
        else:
            ids = start + positions
        return np.where((ids >= start) & (ids < stop), ids, -1)

    def _readable_ids_at(self, positions: Ids) -> Ids:
        """Do as `_ids_at` does, with -1 for the erased steps too."""
        ids = self._ids_at(positions)
        return np.where(internal.steps_of(self.task).erased.contains(ids), -1, ids) if self._opened else ids

    def _values_at(self, positions: Ids, path: Path) -> Array:
        """Return a field's values at those positions of the ring, with zeros where it holds no step."""
        ids = self._readable_ids_at(positions)
        is_stored = ids >= 0
        field = flatten(self._fields)[path]
        values = np.zeros((len(ids), *field.shape), field.dtype)
        if is_stored.any():
            rows = flatten(self.task.read(ids[is_stored], fields=[path]))[path]
            values[is_stored] = rows.reshape(-1, *field.shape)
        return values

    def _timeouts_at(self, positions: Ids) -> Array:
        """Return whether the steps there are truncated, or had their episode ended by `end_episode`."""
        timeouts = self._values_at(positions, ("truncations",))
        ids = self._readable_ids_at(positions)
        is_stored = ids >= 0
        if is_stored.any():
            timeouts[is_stored] |= internal.ended_by_call(self.task, ids[is_stored])
        return timeouts

    def _end_episodes(self) -> None:
        if self._writer is not None:
            self._writer.end_episode()

    def reset(self) -> None:
        """Evict every step. A trained model may then go on with the empty buffer."""
        self._was_reset = True
        if self.size():
            self._end_episodes()
            self.task.clear()

    # Adding

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        writer = self._store(self._converter.steps(obs, next_obs, action, reward, done, infos))
        # The stock buffer's n-step windows also stop at a time limit that came without `done`.
        if self.n_steps > 1 and isinstance(infos, (list, tuple)):
            at_limit = [bool(info.get("TimeLimit.truncated")) for info in infos]
            if any(at_limit):
                writer.end_episode(at_limit)

    def _store(self, steps: dict[str, Any]) -> Writer:
        """Add a step of each environment, and return the writer.

        The first call makes the writer, and so does one with another number of environments. Before that, it
        checks that the calling model, if there is one, fits this buffer.
        """
        count = len(steps["rewards"])
        if self._writer is None or self._writer.num_envs != count:
            model = _calling_model(self)
            self._require_earlier_steps(model, count)
            if model is not None:
                self._require_same_returns(model)
            self._writer = self._new_writer(count)
            self.n_envs = count
        self._writer.add(steps)
        return self._writer

    def _new_writer(self, count: int) -> Writer:
        # The buffer is never told of a reset, so only a jump in the observations shows one.
        return self.task.writer(count, cut_on_jump=True)

    def _require_earlier_steps(self, model: OffPolicyAlgorithm | None, count: int) -> None:
        """Refuse to resume a run whose stored steps are missing, unless `reset` has been called."""
        # A new model has counted only the `count` steps that it is adding now. Stable-Baselines3 has no
        # public count of its updates.
        trained = model is not None and (model.num_timesteps > count or model._n_updates > 0)  # noqa: SLF001
        if (trained or self._steps_when_saved) and not self._was_reset and self._stored_range()[1] == 0:
            raise NotFoundError(
                ENOENT,
                f"training would resume with an empty replay buffer: there is no step in task "
                f"{self._task_name!r} at {self.path}. If the run began on another machine or in another "
                "directory, bring its buffer here. To go on without its steps, call "
                "model.replay_buffer.reset() before learn, this once",
            )

    def _require_same_returns(self, model: OffPolicyAlgorithm) -> None:
        """Refuse n-step returns for which this buffer was not given the model's `n_steps` or `gamma`.

        Stable-Baselines3 passes those two only to its own buffers.
        """
        lacks_n_steps = model.n_steps > 1 and self.n_steps == 1
        has_gamma = self.gamma == model.gamma or "gamma" in model.replay_buffer_kwargs
        if lacks_n_steps or (self.n_steps > 1 and not has_gamma):
            wanted = {"n_steps": model.n_steps if lacks_n_steps else self.n_steps, "gamma": model.gamma}
            raise ArgumentError(
                f"the model has n_steps={model.n_steps} and gamma={model.gamma}, which do not reach its "
                f"buffer: that has n_steps={self.n_steps} and gamma={self.gamma}. Add {wanted} to "
                "replay_buffer_kwargs"
            )

    # Sampling

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        batch_size = whole_number("batch_size", batch_size, 0, MAX_BATCH)
        for _ in attempts():
            start, stop = self._stored_range()
            count = len(self.task) if start < stop else 0
            if not count:
                raise EmptyError(f"there is no step in task {self._task_name!r} at {self.path} to sample")
            try:
                if internal.current_step_set(self.task) is not None:  # Some steps are discarded.
                    ids = internal.ids_at(self.task, np.random.randint(0, count, batch_size))
                else:
                    ids = self._draw_ids(start, stop, batch_size)
                return self.read(ids, env)
            except IdError:
                # Try again only if another process may have evicted or discarded one of the steps.
                if self._stored_range()[0] == start and len(self.task) >= count:
                    raise
        raise StorageError(f"task {self._task_name!r} turns over faster than a batch can be read from it")

    def _draw_ids(self, start: int, stop: int, count: int) -> Ids:
        """Draw uniform ids, with the random numbers that the stock buffer would use for the same steps.

        The stock buffer draws rows, and then an environment for each. If the steps make no whole rows, they
        are drawn one by one.
        """
        size = stop - start
        width = 1 if size % self.n_envs else self.n_envs
        positions = np.random.randint(0, size // width, count)
        if width > 1:
            positions = positions * width + np.random.randint(0, width, count)
        # In a ring that has wrapped, a position holds the step whose id equals it, modulo the ring's size.
        return start + (positions - start) % size if start else positions

    def _get_samples(self, batch_inds: Any, env: VecNormalize | None = None) -> Any:
        """Return samples from those rows of the ring, each of a random environment.

        Subclasses of a stock buffer call this when they choose the rows. The inherited method would know
        nothing of n-step returns or of Dict observations.
        """
        rows = as_ids(batch_inds).ravel()
        if len(rows) and not -self.buffer_size <= rows.min() <= rows.max() < self.buffer_size:
            raise IdError(f"a row is outside the ring of {self.buffer_size}")
        rows %= self.buffer_size
        positions = rows * self.n_envs + np.random.randint(0, self.n_envs, len(rows))
        return self.read(self._ids_at(positions), env)

    def read(self, ids: Ids, env: VecNormalize | None = None) -> Any:
        """Return the tuple of tensors that `sample` would give for the steps with those `ids`.

        If `env` is a `VecNormalize`, it normalises the observations and the rewards.
        """
        task, converter = self.task, self._converter
        if self.n_steps == 1:
            return converter.samples(task.read(ids), env)
        # The view NStep cannot serve here. It would sum the rewards before they are normalised, and leave out
        # the newest steps.
        windows = task.read(ids, view=Sequence(self.n_steps, pad=True), fields="rewards")
        mask, rewards = windows["mask"], windows["rewards"].reshape(-1, self.n_steps)
        if env is not None:
            rewards = env.normalize_reward(rewards)
        returns = (rewards * self.gamma ** np.arange(self.n_steps, dtype=np.float32) * mask).sum(axis=1)
        # The outcome comes from a window's last step, and all else from its first.
        batch = task.read(ids, fields=("obs", "actions"))
        batch |= task.read(windows["ids"].max(axis=1), fields=("next_obs", "terminals", "truncations"))
        discounts = self.gamma ** mask.sum(axis=1, keepdims=True).astype(np.float32)
        return converter.samples(batch, env, rewards=returns, discounts=discounts)


def _require_unchanged(name: str, value: Any, wanted: Any) -> None:
    """Refuse an assignment to `full` or `pos`, unless it assigns the value that they have already."""
    if wanted != value:
        raise ArgumentError(
            f"{name} follows from the stored steps, and is {value}; fill the buffer with add or extend, and "
            "empty it with reset"
        )


def _calling_model(buffer: DiskReplayBuffer) -> OffPolicyAlgorithm | None:
    """Return the model whose `collect_rollouts` is adding to this buffer, if there is one.

    It is looked for on the call stack. A buffer is given no reference to its model, and `load` builds the
    buffer of a trained model just like that of a new one.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "collect_rollouts":
            model = frame.f_locals.get("self")
            return model if isinstance(model, OffPolicyAlgorithm) and model.replay_buffer is buffer else None
        frame = frame.f_back
    return None
