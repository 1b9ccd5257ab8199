"""`replay_buffer`, and the subclass of TorchRL's `TensorDictReplayBuffer` that it returns."""

import inspect
import os
import threading
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import ReplayBuffer, TensorDictReplayBuffer

from mmreplay._api.base.source import Selectable
from mmreplay._api.base.task import BaseTask
from mmreplay._api.internal import random_of
from mmreplay._api.mix import Mix
from mmreplay._sampling.picks.pick import Pick
from mmreplay._sampling.picks.prioritized import Prioritized
from mmreplay._sampling.request import SampleRequest
from mmreplay._sampling.views.view import View
from mmreplay.errors import ArgumentError, ArgumentTypeError
from mmreplay.integrations.torch._on_device import OnDevice, source_on_device, unwrap
from mmreplay.integrations.torch._transfer import as_device, to_tensors
from mmreplay.integrations.torchrl._checkpoints import CheckpointOptions, checked_options
from mmreplay.integrations.torchrl._keys import repeat_for_steps
from mmreplay.integrations.torchrl._sampler import TaskSampler, WithoutReplacementSampler, as_task_sampler
from mmreplay.integrations.torchrl._storage import TaskStorage, TaskWriter

# The options of TorchRL's buffers that are obeyed.
_OPTIONS = ("sampler", "generator", "transform", "transform_factory", "prefetch", "priority_key", "shared")
_STOCK_OPTIONS = inspect.signature(ReplayBuffer.__init__).parameters
# What the error advises for an option that is refused.
_INSTEAD = {
    "storage": "the task is the storage: give it a capacity",
    "writer": "a task evicts its oldest steps, unless it is made with a keep=, such as mr.Best(...)",
    "pin_memory": "pass device=, which sends each batch from pinned memory",
    "dim_extend": "the last batch axis of extend is time, and others are environments",
    "sample_unit": "use view=mr.Sequence(length)",
    "consume_after_n_samples": "use task.consumer(name)",
    "collate_fn": "use transform=",
}
_SAMPLER_DECIDES = "this buffer's sampler decides that; call set_sampler(RandomSampler()) first"


def replay_buffer(
    task: Any,
    batch_size: int | None = None,
    *,
    view: View | None = None,
    pick: Pick | None = None,
    device: torch.device | str | None = None,
    keep: int = 3,
    backup: str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    rewind: bool = True,
    **options: Any,
) -> TensorDictReplayBuffer:
    """Return a `TensorDictReplayBuffer` that keeps its steps and priorities in a task, and so can resume.

    The task stores TorchRL's keys under these names:

    - `"observation"`, `"action"`: `obs`, `actions`
    - `"reward"`, `"terminated"`, `"truncated"` under `"next"`: `rewards`, `terminals`, `truncations`;
      `"done"` is derived, by agent if the flags are
    - any other `("next", key)`: `next_<key>`
    - a key that means something else here, such as `"obs"` or `"mask"`: `torchrl.<key>`
    - `"index"`, `"priority_weight"`: a batch's `ids` and `weights`

    So a task that was recorded or imported in another way can be sampled too. To deduplicate images, declare
    the task's fields. Text is sampled as non-tensor data, and a ragged field as `"values"` and `"lengths"`.
    If you have declared a field as ragged, you may also add its values as a nested tensor.

    `state_dict` and `dumps` take a checkpoint of the task's whole buffer, and hold its id. `load_state_dict`
    and `loads` rewind the buffer to it. A buffer in mode "r" has no checkpoints and is never rewound.

    Args:
        task: A local or sharded task; a selection or a `Mix`, which cannot be added to; or an `OnDevice`.
        batch_size: The number of rows in a batch, unless `sample` is given another.
        view, pick: As for `Task.sample`. They take the place of a sampler.
        device: Where the tensors go: by default to that of an `OnDevice`, else to the CPU.
        keep: How many of the newest saved states can be loaded. With 0, saving takes no checkpoint.
        backup: A directory or URL that each checkpoint is sent to, so that another machine can load it.
        storage_options: What fsspec needs to reach the URL, such as credentials.
        rewind: With False, loading a state leaves the steps and the priorities as they are.
        options: Any of TorchRL's `sampler`, `generator`, `transform`, `transform_factory`, `prefetch`,
            `priority_key` and `shared`.

    Raises:
        ArgumentError: Another option is set, or the sampler asks for what a task cannot do.
    """
    target = as_device(device, task.device if isinstance(task, OnDevice) else "cpu")
    source, task = task, unwrap(task)
    if not isinstance(task, (Selectable, Mix)):
        raise ArgumentTypeError(
            f'task must be a task, such as buffer.task("name"), or a selection or Mix, not {task!r:.60}'
        )
    for name in options.keys() - _OPTIONS:
        _refuse_if_set(name, options.pop(name))
    saving = checked_options(keep, backup, storage_options, rewind)
    sampler = options.pop("sampler", None)
    if sampler is not None and (view or pick):
        raise ArgumentError("sampler= takes the place of view= and pick=; pass one or the others")
    SampleRequest(random_of(task), view, pick)  # This checks the view and the pick.
    if isinstance(pick, Prioritized) and isinstance(task, BaseTask) and task.alpha is None:
        task.prioritize()
    source = source_on_device(source, target)
    replay = TaskReplayBuffer(source, target, view, pick, saving, batch_size=batch_size, **options)
    if sampler is not None:
        replay.set_sampler(sampler() if callable(sampler) else sampler)
    return replay


def _refuse_if_set(name: str, value: Any) -> None:
    """Refuse an option that is not obeyed, unless it is one of TorchRL's and is off or at its default."""
    is_unset = name in _STOCK_OPTIONS and (value is False or value is _STOCK_OPTIONS[name].default)
    # Any `delayed_init` is accepted, since a task allocates nothing before its first step anyway.
    if not is_unset and name != "delayed_init":
        instead = _INSTEAD.get(name, f"use view= and pick=, or one of {', '.join(_OPTIONS)}")
        raise ArgumentError(f"{name}= is not supported; {instead}")


class TaskReplayBuffer(TensorDictReplayBuffer):
    """A TorchRL buffer whose storage, writer and sampler all work on one task.

    You may assign to `view` and `pick`, for instance to anneal beta.
    """

    _sampler: TaskSampler

    def __init__(
        self,
        source: Any,
        device: torch.device,
        view: View | None,
        pick: Pick | None,
        saving: CheckpointOptions,
        **options: Any,
    ) -> None:
        self._on_device = source if isinstance(source, OnDevice) else None
        self.task = task = unwrap(source)
        super().__init__(
            storage=TaskStorage(task, device, saving),
            sampler=TaskSampler(task, view, pick),
            writer=TaskWriter(task),
            collate_fn=_unchanged,
            delayed_init=False,
            **options,
        )

    @property
    def view(self) -> View | None:
        return self._sampler.view

    @view.setter
    def view(self, view: View | None) -> None:
        if self._sampler.slices or isinstance(self._sampler, WithoutReplacementSampler):
            raise ArgumentError(_SAMPLER_DECIDES)
        self._sampler.view = view

    @property
    def pick(self) -> Pick | None:
        return self._sampler.pick

    @pick.setter
    def pick(self, pick: Pick | None) -> None:
        if isinstance(self._sampler, WithoutReplacementSampler):
            raise ArgumentError(_SAMPLER_DECIDES)
        self._sampler.pick = pick

    def set_sampler(self, sampler: Any) -> Any:
        """Draw as that sampler does, in the place of the view and the pick.

        Returns the previous sampler. Passing that back restores its view and pick.
        """
        ours = as_task_sampler(self.task, sampler)
        previous = super().set_sampler(ours)
        self._writer.trajectory_keys = ours.slices.trajectory_keys if ours.slices else ()
        self.set_rng(self._rng)  # This hands the buffer's generator on to the new sampler.
        return previous

    def set_storage(self, storage: Any, collate_fn: Any = None) -> Any:
        raise ArgumentError(f"set_storage is not supported; {_INSTEAD['storage']}")

    def set_writer(self, writer: Any) -> Any:
        raise ArgumentError(f"set_writer is not supported; {_INSTEAD['writer']}")

    def _sample(self, batch_size: int) -> tuple[Any, dict[str, Any]]:
        """Draw and read a batch in one call, where TorchRL would ask the sampler and then the storage."""
        sampler = self._sampler
        batch = sampler.draw(self._on_device or self.task, batch_size)
        if self._on_device is None:
            batch = to_tensors(batch, self.storage.device)
        has_weights = sampler.pick is not None and "weights" in sampler.pick.adds
        weights = batch.pop("weights") if has_weights else None
        if isinstance(self.task, Mix):
            batch["sources"] = repeat_for_steps(batch["sources"], batch["ids"])
        data = self.storage.to_tensordict(batch, sampler.view)
        if weights is not None:
            data["priority_weight"] = repeat_for_steps(weights, data["index"])
        if sampler.slices:
            data = sampler.slices.mark_and_reshape(data)
        elif data.ndim > 1:
            data.names = [None, "time"]
        info = {"index": data["index"]}
        if weights is not None:
            info["priority_weight"] = data["priority_weight"]
        if len(self._transform):
            data = self._transform(data)
        return data, info

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Set the priority of each step or window in a batch from its values under `priority_key`.

        The priority is the largest of those values, unless a `PrioritizedSampler` names another reduction.
        """
        priority = data.get(self.priority_key, None)
        if priority is None or not data.numel():
            return
        if isinstance(self.task, Mix) and not isinstance(self.pick, Prioritized):
            return
        index = data.get("index")
        priority = self._sampler.reduce_priorities(priority.reshape(*index.shape, -1))
        if index.ndim > 1:  # The batch has windows, whose padding has the index -1.
            priority = self._sampler.reduce_priorities(priority.masked_fill(index < 0, 0))
        if isinstance(self.task, Mix):
            batch = {"ids": index, "sources": data.get("sources").reshape(len(index), -1)[:, 0]}
            self.task.update_priorities(batch, priority.double() + self._sampler.least_priority)
        else:
            self.update_priority(index, priority)

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        # Other processes add steps without notifying TorchRL. If it is given an event, it polls every 0.1 s.
        return bool(super().wait_until_sampleable(min_items, timeout, cancel_event or threading.Event()))


def _unchanged(data: TensorDictBase) -> TensorDictBase:
    return data
