"""Orders the work of different CUDA streams. On any other device, calls take effect in order anyway.

Work on two streams runs in no fixed order unless one waits for the other. And PyTorch reuses a freed tensor's
memory without regard to other streams than the one that made it, unless `record_stream` has named them.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from mmreplay._sampling.prefetch import Batches
from mmreplay._util.trees import Batch, flatten_batch


def allows_threads(device: torch.device) -> bool:
    """Say whether a background thread may use the device. On MPS, a second thread can crash the process."""
    return device.type in ("cpu", "cuda")


class CudaStreamOrder:
    """Keeps the work on some tensors in order, whichever streams its callers have."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._is_cuda = device.type == "cuda"
        self._last: Any = None  # The stream of the previous caller.

    def follow_previous(self, tensors: Callable[[], Iterable[torch.Tensor]]) -> None:
        """Have the current stream wait for the previous caller's, before it works on the `tensors()`."""
        if self._is_cuda:
            stream = torch.cuda.current_stream(self._device)
            if self._last is not None and stream != self._last:
                stream.wait_stream(self._last)
                for tensor in tensors():
                    tensor.record_stream(stream)
            self._last = stream


class _InFlightBatch(dict[str, Any]):
    """A batch that another stream is still making."""

    device: torch.device
    done: Any  # The CUDA event that marks the end of that stream's work on it.


def on_own_stream(sample: Callable[[], Batch], device: torch.device) -> Callable[[], Batch]:
    """Return a function that calls `sample` on a CUDA stream of its own.

    A prefetching thread uses it, so that its copies run beside the learner's work. Its batches must be
    delivered by `DeviceBatches`.
    """
    if device.type != "cuda":
        return sample
    stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def draw() -> Batch:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            batch = _InFlightBatch(sample())
            batch.device = device
            batch.done = stream.record_event()
        return batch

    return draw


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
