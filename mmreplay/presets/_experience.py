"""A buffer for transfer between tasks that have states of different sizes and share action embeddings."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

import mmreplay as mr
from mmreplay.presets._base import Array, Location, Preset

# The fields, in the order of `store` and `sample`. Only `finish` ends a trajectory, so the tasks are told
# that "dones" does not have the role of "terminals".
_STEP = ("obs", "actions", "action_embeddings", "next_obs", "rewards", "dones")


class Experience(Preset):
    """A buffer for transfer between tasks, which keeps each in an mmreplay task named "task-<id>".

    Args:
        path: The buffer's directory. The steps that are stored there are resumed.
        state_dims: The size of a state in each task, indexed by the task's id. If it is a list that is too
            short for those ids, it is taken to be in the order of `task_ids`.
        embed_dim: The size of an action's embedding.
        seq_len: A sampled trajectory has `seq_len + 1` steps.
        task_ids: The tasks' ids.
        mem_size: The most steps to keep of each task.
        seed: Makes the samples repeatable.
    """

    def __init__(
        self,
        path: Location,
        state_dims: Sequence[int] | Mapping[int, int],
        embed_dim: int,
        seq_len: int,
        task_ids: Iterable[int],
        mem_size: int,
        *,
        seed: int | None = None,
    ) -> None:
        sizes = _state_dims_by_id(state_dims, list(task_ids))
        self._trajectory = mr.Episode(seq_len + 1)
        super().__init__(path, seed)
        self._tasks: dict[int, mr.Task] = {}
        for task_id, size in sizes.items():
            fields = _fields(size, embed_dim)
            self._tasks[task_id] = self.buffer.task(
                f"task-{task_id}", capacity=mem_size, fields=fields, roles={"terminals": None}
            )

    def store(
        self,
        state: ArrayLike,
        action: int,
        action_embedding: ArrayLike,
        next_state: ArrayLike,
        reward: float,
        done: int,
        task_id: int,
    ) -> None:
        """Store one step. Only `finish` ends a trajectory, whatever `done` says.

        Args:
            state, action_embedding, next_state, reward: These are stored as float32.
            action, done: These are stored as integers.
            task_id: The task that gets the step.
        """
        values = (state, action, action_embedding, next_state, reward, done)
        self._task(task_id).add(dict(zip(_STEP, values, strict=True)))

    def sample(self, n: int, task_id: int) -> tuple[Array, ...]:
        """Return `n` (states, actions, action_embeddings, next_states, rewards, dones) of `task_id`."""
        batch = self._task(task_id).sample(n)
        return tuple(batch[name] for name in _STEP)

    def finish(self, task_id: int) -> None:
        """End the trajectory of the steps that were stored under `task_id` since the last one ended."""
        self._task(task_id).end_episode()

    def sample_traj(self, n: int, task_id: int) -> tuple[Array, Array, Array]:
        """Return (states, actions, lengths) of up to `n` different trajectories from `task_id`.

        Each trajectory is padded or cut to `seq_len + 1` steps.
        """
        task = self._task(task_id)
        # A new `Shuffled` gives every trajectory once before it repeats one. The repeats are dropped below.
        batch = task.sample(
            min(n, len(task)), view=self._trajectory, pick=mr.Shuffled(), fields=["obs", "actions"]
        )
        _, first_occurrences = np.unique(batch["ids"][:, 0], return_index=True)
        rows = np.sort(first_occurrences)
        return batch["obs"][rows], batch["actions"][rows], batch["lengths"][rows]

    def get_size(self, task_id: int) -> int:
        """Return the number of steps that are stored under `task_id`."""
        return len(self._task(task_id))

    def get_traj_size(self, task_id: int) -> int:
        """Return the number of finished trajectories that are wholly stored under `task_id`."""
        return len(self._task(task_id).episodes()["lengths"])

    def _task(self, task_id: int) -> mr.Task:
        if task_id not in self._tasks:
            raise mr.errors.UnknownTaskError(f"there is no task {task_id!r}; the ids are {list(self._tasks)}")
        return self._tasks[task_id]


def _state_dims_by_id(state_dims: Sequence[int] | Mapping[int, int], task_ids: list[int]) -> dict[int, int]:
    """Return each task's state size by its id, from either form of `state_dims` that `Experience` takes."""
    valid_ids = state_dims if isinstance(state_dims, Mapping) else range(len(state_dims))
    if all(task_id in valid_ids for task_id in task_ids):
        return {task_id: state_dims[task_id] for task_id in task_ids}
    if isinstance(state_dims, Mapping) or len(state_dims) != len(task_ids):
        raise mr.errors.ArgumentError(
            f"state_dims is {state_dims}, and must give a size to each of {task_ids}"
        )
    return dict(zip(task_ids, state_dims, strict=True))


def _fields(state_dim: int, embed_dim: int) -> dict[str, mr.Field]:
    state, integer = mr.Field(state_dim, "float32"), mr.Field((), "int64")
    fields = (state, integer, mr.Field(embed_dim, "float32"), state, mr.Field((), "float32"), integer)
    return dict(zip(_STEP, fields, strict=True))
