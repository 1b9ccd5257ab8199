"""The buffer that TorchRL's collectors and losses are given."""

import threading
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import TensorDictReplayBuffer

from mmreplay._mix import Mix
from mmreplay._sampling.batches import Request
from mmreplay._sampling.picks import Pick, Prioritized
from mmreplay._sampling.views import View
from mmreplay._sources.any_task import AnyTask
from mmreplay._sources.inside import random_of
from mmreplay._sources.selectable import Selectable
from mmreplay._sources.source import Source
from mmreplay.errors import ArgumentError, ArgumentTypeError
from mmreplay.integrations.torch._cargo import device_of, to_tensors
from mmreplay.integrations.torch._on_device import OnDevice, placed
from mmreplay.integrations.torchrl._keys import for_each_step, to_tensordict
from mmreplay.integrations.torchrl._parts import LEAST_PRIORITY, TaskSampler, TaskStorage, TaskWriter

_OPTIONS = ("transform", "prefetch", "priority_key", "shared")


def replay_buffer(
    task: Any,
    batch_size: int | None = None,
    *,
    view: View | None = None,
    pick: Pick | None = None,
    device: torch.device | str | None = None,
    **options: Any,
) -> TensorDictReplayBuffer:
    """Return a `TensorDictReplayBuffer` whose steps, cursor and priorities are a task's, so that it resumes.

    Args:
        task: A local or sharded task; a selection or a `Mix`, which cannot be added to; or an `OnDevice`.
        batch_size: The rows of a batch, unless `sample` is told.
        view, pick: As for `Task.sample`. They take the place of TorchRL's samplers.
        device: Where the tensors go: by default to that of an `OnDevice`, else to the CPU.
        options: Any of TorchRL's `transform`, `prefetch`, `priority_key` and `shared`.

    Raises:
        ArgumentError: Another option is given.
    """
    target = device_of(device, task.device if isinstance(task, OnDevice) else "cpu")
    source, task = task, task.source if isinstance(task, OnDevice) else task
    if not isinstance(task, (Selectable, Mix)):
        raise ArgumentTypeError(
            f'task must be a task, such as buffer.task("name"), or a selection or Mix, not {task!r:.60}'
        )
    for name in options.keys() - _OPTIONS:
        raise ArgumentError(f"{name}= is not supported; use view= and pick=, or one of {', '.join(_OPTIONS)}")
    Request(random_of(task), view, pick)
    if isinstance(pick, Prioritized) and isinstance(task, AnyTask) and task.alpha is None:
        task.prioritize()
    return TaskReplayBuffer(
        task=task,
        view=view,
        pick=pick,
        device=target,
        source=placed(source, target),
        batch_size=batch_size,
        **options,
    )


class TaskReplayBuffer(TensorDictReplayBuffer):
    """`view` and `pick` may be set anew, to anneal beta for instance."""

    _on_device: OnDevice | None = None

    def __init__(
        self,
        *,
        task: Any,
        view: View | None,
        pick: Pick | None,
        device: torch.device,
        source: Source,
        **options: Any,
    ) -> None:
        self.task, self.view, self.pick = task, view, pick
        self._on_device = source if isinstance(source, OnDevice) else None
        super().__init__(
            storage=TaskStorage(task, device),
            sampler=TaskSampler(task),
            writer=TaskWriter(task),
            collate_fn=_unchanged,
            **options,
        )

    def _sample(self, batch_size: int) -> tuple[Any, dict[str, Any]]:
        batch = (self._on_device or self.task).sample(batch_size, view=self.view, pick=self.pick)
        batch = batch if self._on_device else to_tensors(batch, self.storage.device)
        info = {}
        if isinstance(self.pick, Prioritized):
            info["priority_weight"] = for_each_step(batch.pop("weights"), batch["ids"])
        if isinstance(self.task, Mix):
            batch["sources"] = for_each_step(batch["sources"], batch["ids"])
        data = to_tensordict(batch, self.storage.device, self.view)
        info["index"] = data["index"]
        if data.ndim > 1:
            data.names = [None, "time"]
        return self._transform(data) if len(self._transform) else data, info

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """A step, or a window, gets the largest of its values under `priority_key`."""
        priority = data.get(self.priority_key, None)
        if (
            priority is None
            or not data.numel()
            or (isinstance(self.task, Mix) and not isinstance(self.pick, Prioritized))
        ):
            return
        index = data.get("index")
        priority = priority.reshape(*index.shape, -1).amax(-1)
        if index.ndim > 1:
            priority = priority.masked_fill(index < 0, 0).amax(-1)
        if isinstance(self.task, Mix):
            sources = data.get("sources").reshape(len(index), -1)[:, 0]
            self.task.update_priorities(
                {"ids": index, "sources": sources}, priority.double() + LEAST_PRIORITY
            )
        else:
            self.update_priority(index, priority)

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        # Given an event, TorchRL looks again every 0.1 s. Other processes add steps without telling it.
        return bool(super().wait_until_sampleable(min_items, timeout, cancel_event or threading.Event()))


def _unchanged(data: TensorDictBase) -> TensorDictBase:
    return data
