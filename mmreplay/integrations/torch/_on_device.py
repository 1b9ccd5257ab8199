"""`OnDevice`, which wraps a source so that its batches arrive as tensors on a device.

For CUDA, batches are prefetched on a stream of their own. Work on two streams runs in no fixed order unless
one waits for the other. Also, PyTorch may reuse a freed tensor's memory while another stream still reads it,
unless `record_stream` has named that stream. On any other device, calls take effect in order.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from mmreplay._api import internal
from mmreplay._api.base.source import Source
from mmreplay._api.base.wrapper import SourceWrapper
from mmreplay._api.selection import LocalSteps
from mmreplay._sampling.plan import check_field_names
from mmreplay._sampling.prefetch import Batches
from mmreplay._sampling.request import SampleRequest
from mmreplay._sharding.source import ShardedSource
from mmreplay._util.trees import Batch, Path, flatten_batch
from mmreplay.errors import ArgumentError
from mmreplay.integrations.torch._executor import DeviceExecutor
from mmreplay.integrations.torch._mirror import Resident
from mmreplay.integrations.torch._transfer import to_tensors


class _InFlightBatch(dict[str, Any]):
    """A batch that another stream is still making."""

    device: torch.device
    done: Any  # The CUDA event that marks the end of that stream's work on it.


class DeviceBatches(Batches):
    """The iterator of `OnDevice.batches`. It hands each prefetched batch over to the caller's stream."""

    def __next__(self) -> Batch:
        batch = super().__next__()
        if not isinstance(batch, _InFlightBatch):
            return batch
        stream = torch.cuda.current_stream(batch.device)
        stream.wait_event(batch.done)
        for tensor in flatten_batch(batch).values():
            if isinstance(tensor, torch.Tensor):  # Text stays on the host.
                tensor.record_stream(stream)  # Or the next batch could get its memory while it is read.
        return dict(batch)


class OnDevice(SourceWrapper):
    """Gives the batches that its source would, bit for bit, as tensors on a device.

    The host chooses the steps, from the source's random state. Steps that you add go to the disk as usual. A
    batch belongs to the caller, and is ready for work on the current CUDA stream. Threads may share the
    object.

    By default each batch is streamed: the host gathers it, and sends it in one copy. With `resident`, the
    device keeps a mirror, which is a copy of the stored steps.

    - A mirror takes the task's capacity times a step's size, decoded. Deduplicated fields take about one
      frame a step, and more with short episodes. Without a capacity it takes up to one and a half times the
      stored steps. If the mirror does not fit, an `ArgumentError` says how many bytes it needs. The error
      comes when the `OnDevice` is made if its task has fields, and else at the first batch.
    - The first batch fills the mirror from the disk. So does the first after a restart of the process, a
      change of fields or capacity, or the mirror's growth.
    - Mutable fields are never mirrored, since nothing tells which rows another process has changed. They
      travel with each batch.
    - Ragged values are never mirrored either, and text stays on the host.
    - Deduplicated values under 1 kB are sent and mirrored whole.
    - A batch is streamed after all if a writer has evicted its steps from the mirror meanwhile, if its tasks
      keep a field in different ways, or if it has a few rows each from more than 16 tasks.
    - A task must have the fields that `resident` names; a buffer's tasks are checked when they are first
      drawn from. A mirror's memory is freed with its `OnDevice`, not by `close`.
    - A sharded source can only be streamed.
    - `batches` draws ahead only for the CPU and CUDA. Other devices, such as MPS, are used only from the
      caller's thread.

    Which calls an `OnDevice` has depends on its source:

    - any: `sample` (without `out=`), `batches`, `update_priorities`, `source`, `device`
    - a task: `read`, `add`, `extend`, `end_episode`, `writer`, `update`, `fields`, `len`
    - a selection: `read`, `len`. Its mirror holds the whole task.
    - a buffer: `mix=`, `sample_tasks`

    For all else, use `source`. An `OnDevice` pickles without its mirror, and the copy makes one at its first
    batch. `ReplayDataset`, TorchRL's `replay_buffer` and the Gymnasium wrappers take it.

    Args:
        source: A task, a buffer or a selection, local or sharded; or a `Mix`.
        device: Such as "cuda" or "cuda:1".
        resident: With False, each batch is sent in one copy. With True, or the names of some fields, the
            device keeps a mirror of the stored steps, and only new steps and the plan are sent. Mutable
            fields are always sent. Mirrored fields under 1 kB may not be contiguous: use `reshape`.

    Raises:
        ArgumentError: The device is not there, the mirror does not fit on it, or a sharded source is to
            be resident. A mirror that is made or grows later is refused by the call that needs it.

    Examples:
        >>> from mmreplay.integrations.torch import OnDevice
        >>> replay = OnDevice(task, "cpu", resident=True)
        >>> replay.sample(32, view=mr.NStep(3, 0.99))["obs"].shape
        torch.Size([32, 3])
    """

    _ITERATOR = DeviceBatches

    def __init__(
        self,
        source: Source,
        device: torch.device | str,
        *,
        resident: bool | str | Iterable[str | Path] = False,
    ) -> None:
        internal.require_instance("source", source, Source, "a task or a buffer")
        source = unwrap(source)
        mirrored = bool(resident) if isinstance(resident, (bool, np.bool_)) else check_field_names(resident)
        if mirrored and isinstance(source, ShardedSource):
            raise ArgumentError("resident= mirrors a local task or buffer; for a sharded one, leave it out")
        try:
            # This finds the device's index, since plain "cuda" may mean another device in each thread.
            device = torch.empty(0, device=torch.device(device)).device
        except (RuntimeError, AssertionError, TypeError, ImportError) as error:
            raise ArgumentError(
                f"PyTorch cannot use the device {device!r:.60} here: {error!s:.300}"
            ) from error
        self.__setstate__((source, device, mirrored))
        if isinstance(source, LocalSteps):
            self._executor.prepare(internal.steps_of(source))

    def __getstate__(self) -> tuple[Source, torch.device, Resident]:
        return self._source, self._device, self._resident

    def __setstate__(self, state: tuple[Source, torch.device, Resident]) -> None:
        """Take the state without touching the device, since many copies go to workers that only add steps."""
        source, self._device, self._resident = state
        super().__init__(source)
        self._is_sharded = isinstance(source, ShardedSource)
        self._executor = DeviceExecutor(self._device, self._resident)

    @property
    def device(self) -> torch.device:
        """Where the batches arrive."""
        return self._device

    def _prepare_request(self, request: SampleRequest) -> SampleRequest:
        if request.out is not None:
            raise ArgumentError("out= fills arrays on the host; OnDevice makes new tensors, so leave it out")
        request.executor = self._executor
        return request

    def _finish_batch(self, batch: Batch) -> Batch:
        return to_tensors(batch, self._device) if self._is_sharded else batch

    def _make_sampler(self, request: SampleRequest, n: int, prefetch: int) -> Callable[[], Batch]:
        sample = super()._make_sampler(request, n, prefetch)
        device = self._device
        if not prefetch or device.type != "cuda":
            return sample
        # The prefetching thread has a stream of its own, so that its copies run beside the learner's work.
        stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

        def draw() -> Batch:
            with torch.cuda.device(device), torch.cuda.stream(stream):
                batch = _InFlightBatch(sample())
                batch.device = device
                batch.done = stream.record_event()
            return batch

        return draw

    def _check_prefetch(self, prefetch: int | None) -> int:
        prefetch = super()._check_prefetch(prefetch)
        # On MPS, a second thread can crash the process.
        return prefetch if self._device.type in ("cpu", "cuda") else 0

    def __repr__(self) -> str:
        resident = ", resident" if self._resident else ""
        return f"<mmreplay.OnDevice of {self._source!r} on {self._device}{resident}>"


def unwrap(source: Any) -> Any:
    """Return the source of an `OnDevice`, or any other source as it is."""
    return source.source if isinstance(source, OnDevice) else source


def source_on_device(source: Source, device: torch.device) -> Source:
    """Return a source whose batches are on that device. For the CPU, they may be NumPy arrays."""
    if isinstance(source, OnDevice):
        is_there = source.device.type == device.type and device.index in (None, source.device.index)
        return source if is_there else OnDevice(source, device)
    return source if device.type == "cpu" else OnDevice(source, device)
