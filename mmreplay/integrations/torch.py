"""Batches as PyTorch tensors, and a dataset for `DataLoader`."""

import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

from mmreplay._base.arguments import whole_number
from mmreplay._base.extras import needing
from mmreplay._buffer import Buffer
from mmreplay._kernel import core
from mmreplay._sampling.batches import MAX_BATCH, Request
from mmreplay._sampling.columns import FieldNames
from mmreplay._sampling.picks import Pick
from mmreplay._sampling.shuffled import Shuffled
from mmreplay._sampling.views import View
from mmreplay._task import Task
from mmreplay.errors import ArgumentError, ArgumentTypeError

with needing("torch>=2.3"):
    import torch
    from torch.utils.data import IterableDataset, get_worker_info

__all__ = ["ReplayDataset", "to_tensors"]


def to_tensors(batch: Mapping[str, Any], device: torch.device | str | None = None) -> dict[str, Any]:
    """A batch of arrays or tensors as tensors on `device`, nested alike. On the CPU they share its memory.

    For CUDA they go through pinned memory, and the copy runs in the background on the current stream.
    """
    target = torch.device(device or "cpu")
    return {
        key: to_tensors(value, target)
        if isinstance(value, Mapping)
        else _moved(torch.as_tensor(value), target)
        for key, value in batch.items()
    }


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if device.type == "cuda" and tensor.device.type == "cpu":
        # PyTorch does not reuse a pinned block before the copy from it has ended.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class ReplayDataset(IterableDataset[dict[str, Any]]):
    """Whole batches of `source.sample(n, ...)` as tensors; give its `DataLoader` `batch_size=None`.

    It is endless, or gives `length` batches an epoch, over all workers together. A worker's draws follow
    from PyTorch's seed and the distributed rank; with `Shuffled`, each makes passes of its own.
    `device` is for use without workers.
    """

    def __init__(
        self,
        source: Task | Buffer,
        n: int,
        *,
        mix: Mapping[str, float] | None = None,
        view: View | None = None,
        pick: Pick | None = None,
        fields: FieldNames = None,
        length: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        if not isinstance(source, (Task, Buffer)):
            raise ArgumentTypeError(f"source must be a task or a buffer, not {source!r:.60}")
        if mix is not None and isinstance(source, Task):
            raise ArgumentError("mix shares a batch among tasks; pass the buffer as the source")
        self._source = source
        self._n = whole_number("n", n, 1, MAX_BATCH)
        names = Request(self._random(), view, pick, fields).prefixes
        self._options: dict[str, Any] = {"view": view, "pick": pick, "fields": names}
        if mix is not None:
            self._options["mix"] = dict(mix)
        self._length = None if length is None else whole_number("length", length, 0)
        self._device = torch.device(device or "cpu")
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._rank = torch.distributed.get_rank() if distributed else 0
        self._seeded_in: int | None = None

    def _random(self) -> core.Random:
        source = self._source
        return (source._handle.handle if isinstance(source, Task) else source._handle).random

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("the dataset is endless; give it a length")
        return self._length

    def __iter__(self) -> Iterator[dict[str, Any]]:
        first, stride = 0, 1
        if (worker := get_worker_info()) is not None:
            first, stride = worker.id, worker.num_workers
            self._become_worker(worker.seed)
        for _ in itertools.count() if self._length is None else range(first, self._length, stride):
            yield to_tensors(self._source.sample(self._n, **self._options), self._device)

    def _become_worker(self, seed: int) -> None:
        if self._device.type != "cpu":
            raise ArgumentError(
                f"a loader's workers cannot put batches on {self._device}; leave device out, pass "
                "pin_memory=True to the loader, and call to_tensors(batch, device) on what it gives"
            )
        # A persistent worker has the same seed in every epoch.
        if self._seeded_in != os.getpid():
            self._seeded_in = os.getpid()
            self._random().state = core.Random([seed, self._rank]).state
            if isinstance(self._options["pick"], Shuffled):
                self._options["pick"] = Shuffled()
