"""The storage and the writer of a TorchRL buffer on a task.

A nested tensordict for a group of agents has more batch axes than its parent. The fields do not show which
of their axes those are, so the writer stores that in the task's attrs, and the storage reads it there.
"""

import json
import math
import os
from collections.abc import Collection
from pathlib import Path as FilePath
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, is_tensor_collection
from torchrl.data import replay_buffers as stock

from mmreplay._api import internal
from mmreplay._api.base.task import BaseTask, BaseWriter
from mmreplay._api.selection import LocalSteps
from mmreplay._sampling.views.view import View
from mmreplay._schema.jumps import CutAtJumps, CutPolicy
from mmreplay._sharding.source import ShardedSource
from mmreplay._util.arguments import MAX_COUNT
from mmreplay._util.arrays import Ids, as_ids
from mmreplay._util.trees import Batch, Path, flatten, nest
from mmreplay.errors import ArgumentError
from mmreplay.integrations.torch import to_tensors
from mmreplay.integrations.torchrl._checkpoints import CheckpointOptions, SourceCheckpoints
from mmreplay.integrations.torchrl._keys import (
    TRAJECTORY,
    first_source,
    to_field_path,
    to_steps,
    to_tensordict,
)

# This lists each group of agents, parents first, as [its nested key, the sizes of its further batch axes].
_GROUPS_ATTR = "torchrl_groups"


def _require_writable(task: Any) -> BaseTask:
    if not isinstance(task, BaseTask):
        raise ArgumentError("a selection or a Mix cannot be written to; write to its task")
    return task


def _capacity_of(task: Any) -> int:
    return getattr(task, "capacity", None) or MAX_COUNT


def _store_agent_groups(task: BaseTask, data: TensorDictBase) -> None:
    """Record in the task's attrs which nested tensordicts of `data` have further batch axes."""
    keys = [(key,) if isinstance(key, str) else key for key in data.keys(include_nested=True)]
    groups = []
    for key in sorted(keys, key=len):
        value = data.get(key)
        if is_tensor_collection(value) and value.ndim > data.ndim:
            groups.append([list(key), list(value.shape[data.ndim :])])
    if groups and groups != task.attrs.get(_GROUPS_ATTR):
        task.update_attrs(**{_GROUPS_ATTR: groups})


class TaskStorage(stock.Storage):
    """Reads the steps of a task, a selection or a `Mix` as tensordicts."""

    _groups: list[list[Any]] | None = None  # The attr `_GROUPS_ATTR`, once it has been read.

    def __init__(self, task: Any, device: torch.device, saving: CheckpointOptions) -> None:
        super().__init__(_capacity_of(task))
        self.task = task
        self.device = device
        self._checkpoints = SourceCheckpoints(task, saving)

    def __len__(self) -> int:
        return len(self.task)

    def _ids_for(self, index: Any) -> Ids:
        """Return the ids of the steps that an index of TorchRL's means.

        A slice or a negative number indexes the stored steps as a list, oldest first. Any other number below
        `len` is a position in a ring, as in TorchRL's own storages, and a larger one is an id. If a position
        is also the id of a stored step, both mean that step. An erased step keeps its position, and reading
        it raises an `IdError`.
        """
        if isinstance(index, slice):
            return internal.ids_at(self._require_local(), index)
        numbers = as_ids(index)
        if isinstance(self.task, ShardedSource) and (numbers >= 0).all():
            return numbers
        task = self._require_local()
        start, stop = internal.step_counts_of(task)
        is_from_end = numbers < 0
        if is_from_end.any():
            numbers[is_from_end] = internal.ids_at(task, numbers[is_from_end])
        in_ring = start + (numbers - start) % max(stop - start, 1)
        return np.where(~is_from_end & (numbers < stop - start), in_ring, numbers)

    def _require_local(self) -> LocalSteps:
        if isinstance(self.task, ShardedSource):
            raise ArgumentError(
                'the steps of a sharded task have no order; use a batch\'s "index", which has ids'
            )
        if not isinstance(self.task, LocalSteps):
            raise ArgumentError("the steps of a Mix have no index; read them from its sources")
        return self.task

    def to_tensordict(self, batch: Batch, view: View | None = None) -> TensorDictBase:
        """Return a batch of tensors as a tensordict, whose groups of agents have their batch axes back."""
        if self._groups is None and batch["ids"].numel():  # The groups are stored before the first step is.
            task = first_source(self.task)
            attrs = internal.attrs_of(task) if isinstance(task, LocalSteps) else getattr(task, "attrs", {})
            self._groups = list(attrs.get(_GROUPS_ATTR, ()))
        data = to_tensordict(batch, self.device, view)
        for key, axes in self._groups or ():
            group = data.get(tuple(key), None)
            if group is not None:
                group.batch_size = [*data.shape, *axes]
        return data

    def get(self, index: Any) -> TensorDictBase:
        return self.to_tensordict(to_tensors(self.task.read(self._ids_for(index)), self.device))

    def set(self, cursor: Any, data: TensorDictBase, *, set_cursor: bool = True) -> None:
        """Overwrite the values of stored steps. That is possible only for mutable fields."""
        _require_writable(self.task).update(self._ids_for(cursor), to_steps(data))

    def contains(self, item: Any) -> Any:
        ids, steps = self._ids_for(item), internal.steps_of(self._require_local())
        start, stop = steps.bounds()
        return torch.as_tensor((ids >= start) & (ids < stop) & ~steps.erased.contains(ids))

    def _empty(self) -> None:
        _require_writable(self.task).clear()

    def state_dict(self) -> dict[str, Any]:
        return self._checkpoints.save()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._checkpoints.load(state_dict)
        self._groups, self.max_size = None, _capacity_of(self.task)  # A rewind may have changed both.

    def dumps(self, path: FilePath) -> None:
        path.mkdir(parents=True, exist_ok=True)
        (path / "task.json").write_text(json.dumps(self.state_dict()))

    def loads(self, path: FilePath) -> None:
        self.load_state_dict(json.loads((path / "task.json").read_text()))

    def __repr__(self) -> str:
        return f"TaskStorage({self.task})"


def _cut_policy(keys: tuple[Any, ...], paths: Collection[Path]) -> CutPolicy:
    """Return where a writer cuts episodes, for steps that have fields at those `paths`.

    `keys` are those by which the sampler tells trajectories apart. If the steps have one of them, only a
    change of its value cuts. Otherwise a jump cuts, and so does a change of the collector's trajectory id.
    """
    for path in map(to_field_path, keys):
        if path in paths:
            return CutPolicy(CutAtJumps.NEVER, path)
    return CutPolicy(CutAtJumps.AS_THE_TASK, TRAJECTORY if TRAJECTORY in paths else None)


class TaskWriter(stock.Writer):
    """Adds tensordicts to a task.

    The last batch axis of `extend` is time. Any other batch axes, and all those of `add`, are environments.
    """

    trajectory_keys: tuple[Any, ...] = ()  # The buffer sets these from its sampler. See `_cut_policy`.
    _was_loaded = False  # If so, a rewind may have taken the attr `_GROUPS_ATTR` away.

    def __init__(self, task: Any) -> None:
        super().__init__()
        self._task = task
        # The task's writers, by (process id, number of environments, trajectory keys).
        self._streams: dict[tuple[int, int, Any], BaseWriter] = {}

    @property
    def _write_count(self) -> int:
        return internal.step_counts_of(self._task)[1]

    def add(self, data: TensorDictBase) -> Any:
        ids = self.extend(data.unsqueeze(-1))[..., 0]
        return ids if ids.ndim else int(ids)

    def extend(self, data: TensorDictBase) -> torch.Tensor:
        if not data.ndim:
            raise ArgumentError("extend takes a tensordict with a time axis; use add for one step")
        envs, steps = math.prod(data.shape[:-1]), data.shape[-1]
        task = _require_writable(self._task)
        key = (os.getpid(), envs, self.trajectory_keys)
        leaves = flatten(to_steps(data, task.fields))
        if key not in self._streams or self._was_loaded:
            _store_agent_groups(task, data)
            self._was_loaded = False
        if key not in self._streams:
            self._streams[key] = internal.new_writer(task, envs, _cut_policy(self.trajectory_keys, leaves))
        # The task's writer takes time first, and then the environments.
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
        self._was_loaded = True

    def dumps(self, path: FilePath) -> None:
        """Do nothing, since the writer has no state beside the task."""

    def loads(self, path: FilePath) -> None:
        self.load_state_dict({})

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_rng": None, "_streams": {}}
