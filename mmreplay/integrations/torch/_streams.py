"""All that has to do with CUDA's streams. On any other device, calls take effect in order."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from mmreplay._sampling.prefetch import Batches
from mmreplay._util.trees import Batch, flatten_batch


def takes_threads(device: torch.device) -> bool:
    """Whether a background thread may use the device. On MPS, a second thread can crash the process."""
    return device.type in ("cpu", "cuda")


class Turns:
    """Keeps the work on some tensors in order, whichever streams its callers have."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_cuda = device, device.type == "cuda"
        self._last: Any = None

    def take(self, tensors: Callable[[], Iterable[torch.Tensor]]) -> None:
        if self._is_cuda:
            stream = torch.cuda.current_stream(self._device)
            if self._last is not None and stream != self._last:
                stream.wait_stream(self._last)
                for tensor in tensors():
                    tensor.record_stream(stream)
            self._last = stream


class _Underway(dict[str, Any]):
    """A batch that another stream is still making."""

    device: torch.device
    made: Any


def on_own_stream(sample: Callable[[], Batch], device: torch.device) -> Callable[[], Batch]:
    """For a background thread, so that its copies run beside the learner's work. See `DeviceBatches`."""
    if device.type != "cuda":
        return sample
    stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def draw() -> Batch:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            batch = _Underway(sample())
            batch.device, batch.made = device, stream.record_event()
        return batch

    return draw


class DeviceBatches(Batches):
    """Hands each batch over to the stream of whoever asks for it."""

    def __next__(self) -> Batch:
        if not isinstance(batch := super().__next__(), _Underway):
            return batch
        stream = torch.cuda.current_stream(batch.device)
        stream.wait_event(batch.made)
        for tensor in flatten_batch(batch).values():
            if isinstance(tensor, torch.Tensor):  # Text stays on the host.
                tensor.record_stream(stream)  # Or the next batch could get its memory while it is read.
        return dict(batch)
