"""The storage and the writer of a TorchRL buffer. Steps and priorities are in the task."""

import json
import math
import os
from collections.abc import Collection
from pathlib import Path as FilePath
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data.replay_buffers import Storage
from torchrl.data.replay_buffers import Writer as TorchRLWriter

from mmreplay._api import internal
from mmreplay._api.base.private_access import commit, new_writer, step_counts_of
from mmreplay._api.base.sink import BaseWriter
from mmreplay._api.base.task import BaseTask
from mmreplay._api.selection import LocalSteps
from mmreplay._sampling.views.view import View
from mmreplay._schema.jumps import CutAtJumps, CutPolicy
from mmreplay._sharding.source import ShardedSource
from mmreplay._util.arguments import MAX_COUNT
from mmreplay._util.arrays import Ids, as_ids
from mmreplay._util.trees import Batch, Path, flatten, nest
from mmreplay.errors import ArgumentError
from mmreplay.integrations.torch import to_tensors
from mmreplay.integrations.torchrl._groups import Groups, groups_of, note_groups, with_groups
from mmreplay.integrations.torchrl._keys import field_path, to_steps, to_tensordict
from mmreplay.integrations.torchrl._sampler import TaskSampler  # noqa: F401 (1.0's pickles look for it here)

_TRAJECTORY = ("collector", "traj_ids")


def _writable(task: Any) -> BaseTask:
    if not isinstance(task, BaseTask):
        raise ArgumentError("a selection or a Mix cannot be written to; write to its task")
    return task


class TaskStorage(Storage):
    _groups: Groups | None = None

    def __init__(self, task: Any, device: torch.device) -> None:
        super().__init__(getattr(task, "capacity", None) or MAX_COUNT)
        self.task = task
        self.device = device

    def __len__(self) -> int:
        return len(self.task)

    def ids(self, index: Any) -> Ids:
        """A slice or a negative number counts stored steps. Any other number is an id, or below `len` a
        place in a ring: the two agree wherever both could be meant."""
        if isinstance(index, slice):
            return internal.ids_at(self._local(), index)
        numbers = as_ids(index)
        if isinstance(self.task, ShardedSource) and (numbers >= 0).all():
            return numbers
        start, stop = step_counts_of(task := self._local())
        if (is_from_end := numbers < 0).any():
            numbers[is_from_end] = internal.ids_at(task, numbers[is_from_end])
        in_ring = start + (numbers - start) % max(stop - start, 1)
        return np.where(~is_from_end & (numbers < stop - start), in_ring, numbers)

    def _local(self) -> LocalSteps:
        if isinstance(self.task, ShardedSource):
            raise ArgumentError(
                'the steps of a sharded task have no order; use a batch\'s "index", which has ids'
            )
        if not isinstance(self.task, LocalSteps):
            raise ArgumentError("the steps of a Mix have no index; read them from its sources")
        return self.task

    def tensordict(self, batch: Batch, view: View | None = None) -> TensorDictBase:
        if self._groups is None and batch["ids"].numel():  # They are noted before the first step.
            self._groups = groups_of(self.task)
        return with_groups(to_tensordict(batch, self.device, view), self._groups or [])

    def get(self, index: Any) -> TensorDictBase:
        return self.tensordict(to_tensors(self.task.read(self.ids(index)), self.device))

    def set(self, cursor: Any, data: TensorDictBase, *, set_cursor: bool = True) -> None:
        """Only mutable fields can be written to."""
        _writable(self.task).update(self.ids(cursor), to_steps(data))

    def contains(self, item: Any) -> Any:
        ids, (start, stop) = torch.as_tensor(self.ids(item)), step_counts_of(self._local())
        return (ids >= start) & (ids < stop)

    def _empty(self) -> None:
        _writable(self.task).clear()

    def state_dict(self) -> dict[str, Any]:
        if isinstance(self.task, BaseTask):
            commit(self.task)
        return {"stop": step_counts_of(self.task)[1]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (added := step_counts_of(self.task)[1]) < state_dict["stop"]:
            raise ArgumentError(
                f"the checkpoint was made after {state_dict['stop']} steps, but {self.task} has had only "
                f"{added}. A checkpoint does not hold the steps: bring their buffer here. To go on without "
                "them, do not load the replay buffer's checkpoint"
            )

    def dumps(self, path: FilePath) -> None:
        path.mkdir(parents=True, exist_ok=True)
        (path / "task.json").write_text(json.dumps(self.state_dict()))

    def loads(self, path: FilePath) -> None:
        self.load_state_dict(json.loads((path / "task.json").read_text()))

    def __repr__(self) -> str:
        return f"TaskStorage({self.task})"


def _cutting(keys: tuple[Any, ...], paths: Collection[Path]) -> CutPolicy:
    """A sampler's key says what a trajectory is. Without one, jumps cut, and so do the collector's ids."""
    for path in map(field_path, keys):
        if path in paths:
            return CutPolicy(CutAtJumps.NEVER, path)
    return CutPolicy(CutAtJumps.AS_THE_TASK, _TRAJECTORY if _TRAJECTORY in paths else None)


class TaskWriter(TorchRLWriter):
    """The last batch axis of `extend` is time; any others, and those of `add`, are environments."""

    trajectory_keys: tuple[Any, ...] = ()

    def __init__(self, task: Any) -> None:
        super().__init__()
        self._task = task
        self._streams: dict[tuple[int, int, Any], BaseWriter] = {}  # By process, environments and keys.

    @property
    def _write_count(self) -> int:
        return step_counts_of(self._task)[1]

    def add(self, data: TensorDictBase) -> Any:
        ids = self.extend(data.unsqueeze(-1))[..., 0]
        return ids if ids.ndim else int(ids)

    def extend(self, data: TensorDictBase) -> torch.Tensor:
        if not data.ndim:
            raise ArgumentError("extend takes a tensordict with a time axis; use add for one step")
        envs, steps = math.prod(data.shape[:-1]), data.shape[-1]
        key, task = (os.getpid(), envs, self.trajectory_keys), _writable(self._task)
        leaves = flatten(to_steps(data, task.fields))
        if key not in self._streams:
            note_groups(task, data)
            self._streams[key] = new_writer(task, envs, _cutting(self.trajectory_keys, leaves))
        values = nest(
            (path, array.reshape(envs, steps, *array.shape[data.ndim :]).swapaxes(0, 1))
            for path, array in leaves.items()
        )
        return torch.from_numpy(self._streams[key].extend(values).T.reshape(data.shape))

    def _empty(self, empty_write_count: bool = True) -> None:
        self._streams = {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The task has it all."""

    def dumps(self, path: FilePath) -> None:
        """The task has it all."""

    def loads(self, path: FilePath) -> None:
        """The task has it all."""

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_rng": None, "_streams": {}}
