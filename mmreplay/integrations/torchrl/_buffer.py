"""The buffer that TorchRL's collectors and losses are given."""

import inspect
import threading
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import PrioritizedSampler, ReplayBuffer, TensorDictReplayBuffer

from mmreplay._api.base.private_access import random_of
from mmreplay._api.base.selectable import Selectable
from mmreplay._api.base.source import Source
from mmreplay._api.base.task import BaseTask
from mmreplay._api.mix import Mix
from mmreplay._sampling.picks.pick import Pick
from mmreplay._sampling.picks.prioritized import Prioritized
from mmreplay._sampling.request import SampleRequest
from mmreplay._sampling.views.view import View
from mmreplay.errors import ArgumentError, ArgumentTypeError
from mmreplay.integrations.torch._on_device import OnDevice, placed
from mmreplay.integrations.torch._transfer import device_of, to_tensors
from mmreplay.integrations.torchrl._keys import for_each_step
from mmreplay.integrations.torchrl._parts import TaskStorage, TaskWriter
from mmreplay.integrations.torchrl._sampler import TaskSampler
from mmreplay.integrations.torchrl._sampler_config import SamplerConfig

_OPTIONS = ("sampler", "generator", "transform", "transform_factory", "prefetch", "priority_key", "shared")
_STOCK_OPTIONS = inspect.signature(ReplayBuffer.__init__).parameters
_INSTEAD = {
    "storage": "the task is the storage: give it a capacity",
    "writer": "a task evicts its oldest steps; to leave others out, use task.discard or task.select",
    "pin_memory": "pass device=, which sends each batch from pinned memory",
    "dim_extend": "the last batch axis of extend is time, and others are environments",
    "sample_unit": "use view=mr.Sequence(length)",
    "consume_after_n_samples": "use task.consumer(name)",
    "collate_fn": "use transform=",
}
_DECIDED = "this buffer's sampler decides that; call set_sampler(RandomSampler()) first"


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

    TorchRL's keys are these in the task:

    - `"observation"`, `"action"`: `obs`, `actions`
    - `"reward"`, `"terminated"`, `"truncated"` under `"next"`: `rewards`, `terminals`, `truncations`;
      `"done"` is derived, by agent if the flags are
    - any other `("next", key)`: `next_<key>`
    - a key that means something else here, such as `"obs"` or `"mask"`: `torchrl.<key>`
    - `"index"`, `"priority_weight"`: a batch's `ids` and `weights`

    So a task that was recorded or imported in another way can be sampled too. To deduplicate images, declare
    the task's fields. Text is non-tensor data, and a ragged field has `"values"` and `"lengths"`; a declared
    one also takes a nested tensor.

    Args:
        task: A local or sharded task; a selection or a `Mix`, which cannot be added to; or an `OnDevice`.
        batch_size: The rows of a batch, unless `sample` is told.
        view, pick: As for `Task.sample`, in the place of a sampler.
        device: Where the tensors go: by default to that of an `OnDevice`, else to the CPU.
        options: Any of TorchRL's `sampler`, `generator`, `transform`, `transform_factory`, `prefetch`,
            `priority_key` and `shared`.

    Raises:
        ArgumentError: Another option is set, or the sampler asks for what a task cannot do.
    """
    target = device_of(device, task.device if isinstance(task, OnDevice) else "cpu")
    source, task = task, task.source if isinstance(task, OnDevice) else task
    if not isinstance(task, (Selectable, Mix)):
        raise ArgumentTypeError(
            f'task must be a task, such as buffer.task("name"), or a selection or Mix, not {task!r:.60}'
        )
    for name in options.keys() - _OPTIONS:
        value = options.pop(name)
        is_unset = name in _STOCK_OPTIONS and (value is False or value is _STOCK_OPTIONS[name].default)
        if not is_unset and name != "delayed_init":
            instead = _INSTEAD.get(name, f"use view= and pick=, or one of {', '.join(_OPTIONS)}")
            raise ArgumentError(f"{name}= is not supported; {instead}")
    if (sampler := options.pop("sampler", None)) is not None and (view or pick):
        raise ArgumentError("sampler= takes the place of view= and pick=; pass one or the others")
    SampleRequest(random_of(task), view, pick)
    if isinstance(pick, Prioritized) and isinstance(task, BaseTask) and task.alpha is None:
        task.prioritize()
    replay = TaskReplayBuffer(
        task=task,
        view=view,
        pick=pick,
        device=target,
        source=placed(source, target),
        batch_size=batch_size,
        **options,
    )
    if sampler is not None:
        replay.set_sampler(sampler() if callable(sampler) else sampler)
    return replay


class TaskReplayBuffer(TensorDictReplayBuffer):
    """`view` and `pick` may be set anew, to anneal beta for instance."""

    _on_device: OnDevice | None = None
    _sampler: TaskSampler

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
        self.task = task
        self._on_device = source if isinstance(source, OnDevice) else None
        super().__init__(
            storage=TaskStorage(task, device),
            sampler=TaskSampler(task, view, pick),
            writer=TaskWriter(task),
            collate_fn=_unchanged,
            delayed_init=False,
            **options,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in state.keys() & {"view", "pick"}:  # Where mmreplay 1.0 kept them.
            setattr(self._sampler, name, state[name])

    @property
    def view(self) -> View | None:
        return self._sampler.view

    @view.setter
    def view(self, view: View | None) -> None:
        if self._sampler.habits.slices or self._sampler.habits.passes:
            raise ArgumentError(_DECIDED)
        self._sampler.view = view

    @property
    def pick(self) -> Pick | None:
        return self._sampler.pick

    @pick.setter
    def pick(self, pick: Pick | None) -> None:
        if self._sampler.habits.passes:
            raise ArgumentError(_DECIDED)
        self._sampler.pick = pick

    def set_sampler(self, sampler: Any) -> Any:
        """It takes the place of the view and the pick. What it returns brings those back."""
        if isinstance(sampler, TaskSampler):
            ours, habits = TaskSampler(self.task, sampler.view, sampler.pick), sampler.habits
        else:
            ours = TaskSampler(self.task, None, (habits := SamplerConfig(sampler)).pick)
        ours.habits = habits
        if habits.passes and isinstance(self.task, Mix):
            raise ArgumentError("a Mix has no passes of its own; use pick=mr.Shuffled()")
        if habits.alpha is not None and getattr(self.task, "alpha", None) != habits.alpha:
            if not isinstance(self.task, BaseTask):
                raise ArgumentError("call prioritize(alpha) on the tasks, and use pick=mr.Prioritized(beta)")
            self.task.prioritize(habits.alpha)
        if isinstance(sampler, PrioritizedSampler):
            ours.follow(sampler)
        before = super().set_sampler(ours)
        self._writer.trajectory_keys = habits.slices.trajectory_keys if habits.slices else ()
        self.set_rng(self._rng)
        return before

    def set_storage(self, storage: Any, collate_fn: Any = None) -> Any:
        raise ArgumentError(f"set_storage is not supported; {_INSTEAD['storage']}")

    def set_writer(self, writer: Any) -> Any:
        raise ArgumentError(f"set_writer is not supported; {_INSTEAD['writer']}")

    def _sample(self, batch_size: int) -> tuple[Any, dict[str, Any]]:
        sampler = self._sampler
        batch = sampler.draw(self._on_device or self.task, batch_size)
        batch = batch if self._on_device else to_tensors(batch, self.storage.device)
        weights = batch.pop("weights") if isinstance(sampler.pick, Prioritized) else None
        if isinstance(self.task, Mix):
            batch["sources"] = for_each_step(batch["sources"], batch["ids"])
        data = self.storage.tensordict(batch, sampler.view)
        if weights is not None:
            data["priority_weight"] = for_each_step(weights, data["index"])
        if sampler.habits.slices:
            data = sampler.habits.slices.finished(data)
        elif data.ndim > 1:
            data.names = [None, "time"]
        info = {key: data[key] for key in ("index", "priority_weight")[: 1 + (weights is not None)]}
        return self._transform(data) if len(self._transform) else data, info

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """A step, or a window, gets the largest of its values under `priority_key`, or as a sampler says."""
        priority, habits = data.get(self.priority_key, None), self._sampler.habits
        if (
            priority is None
            or not data.numel()
            or (isinstance(self.task, Mix) and not isinstance(self.pick, Prioritized))
        ):
            return
        index = data.get("index")
        priority = habits.reduced(priority.reshape(*index.shape, -1))
        if index.ndim > 1:
            priority = habits.reduced(priority.masked_fill(index < 0, 0))
        if isinstance(self.task, Mix):
            sources = data.get("sources").reshape(len(index), -1)[:, 0]
            self.task.update_priorities(
                {"ids": index, "sources": sources}, priority.double() + habits.least_priority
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
