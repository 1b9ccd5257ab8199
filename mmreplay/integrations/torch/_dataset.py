"""A dataset for `DataLoader`."""

import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from mmreplay._base.arguments import Batch, whole_number
from mmreplay._base.public import Public
from mmreplay._format.links import MAX_ID
from mmreplay._sampling.batches import MAX_BATCH, Request, Size
from mmreplay._sampling.choice import FieldNames
from mmreplay._sampling.executor import seeded
from mmreplay._sampling.mixing import checked_mix
from mmreplay._sampling.picks import Pick
from mmreplay._sampling.shuffled import Shuffled
from mmreplay._sampling.views import View
from mmreplay._sources.any_buffer import AnyBuffer
from mmreplay._sources.inside import checked, draw_from, random_of
from mmreplay._sources.source import Source
from mmreplay.errors import ArgumentError
from mmreplay.integrations.torch._cargo import device_of, to_tensors
from mmreplay.integrations.torch._on_device import OnDevice, placed

_MOST_WORKERS = 4096


def _rank(otherwise: int) -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    # torchrun sets it, also for programs that share their gradients in another way.
    return int(rank) if (rank := os.environ.get("RANK", "")).isdecimal() else otherwise


class ReplayDataset(IterableDataset[dict[str, Any]], metaclass=Public):
    """Whole batches as tensors, for a `DataLoader` with `batch_size=None`.

    Each distributed rank and each worker draws its own batches, and with `Shuffled` makes passes of its own.
    With a seed in that, a rank's workers share out each pass.
    A worker's batches follow from PyTorch's seed and the rank; without workers, from the buffer's random
    state and the rank.

    Args:
        source: A task, a buffer, a selection, a `Mix` or an `OnDevice`.
        n, mix, view, pick, fields: As for the source's `sample`.
        length: The batches in an epoch, over all workers together. By default it is endless.
        device: Where the tensors go. For use without workers.

    Example:
        >>> from mmreplay.integrations.torch import ReplayDataset
        >>> [tuple(batch["obs"].shape) for batch in ReplayDataset(task, 32, length=2)]
        [(32, 3), (32, 3)]
    """

    _rank = 0
    _epochs: torch.Tensor | None = None

    def __init__(
        self,
        source: Source,
        n: Size,
        *,
        mix: Mapping[str, float] | None = None,
        view: View | None = None,
        pick: Pick | None = None,
        fields: FieldNames = None,
        length: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        checked("source", source, Source, "a task or a buffer")
        if mix is not None and not isinstance(
            source.source if isinstance(source, OnDevice) else source, AnyBuffer
        ):
            raise ArgumentError("mix shares a batch among tasks; pass the buffer as the source")
        self._source = source
        request = Request(random_of(self._source), view, pick, fields)
        count = whole_number("n", request.count(n), 1, MAX_BATCH)
        self._n, names = count if request.leading is None else request.leading, request.prefixes
        if isinstance(pick, Shuffled) and pick.seed is not None:
            # A worker is a copy, made anew for each epoch. Here each finds how many came before it.
            self._epochs = torch.zeros(_MOST_WORKERS, dtype=torch.int64, device="cpu").share_memory_()  # type: ignore[no-untyped-call]
        self._options: dict[str, Any] = {"view": view, "pick": pick, "fields": names}
        if mix is not None:
            self._options["mix"] = dict(mix)
        self._length = None if length is None else whole_number("length", length, 0)
        self._device = device_of(device, source.device if isinstance(source, OnDevice) else "cpu")
        self._rank = _rank(0)
        self._seeded_in: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_rank": _rank(self._rank)}  # A spawned worker is in no process group.

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("the dataset is endless; give it a length")
        return self._length

    def __iter__(self) -> Iterator[dict[str, Any]]:
        first, stride, self._rank = 0, 1, _rank(self._rank)
        if (worker := get_worker_info()) is not None:
            first, stride = worker.id, worker.num_workers
            self._become_worker(worker.seed, first, stride)
        source = placed(self._source, self._device)
        for _ in itertools.count() if self._length is None else range(first, self._length, stride):
            is_ranked = self._rank and worker is None
            batch = self._sample_for_rank(source) if is_ranked else source.sample(self._n, **self._options)
            yield batch if isinstance(source, OnDevice) else to_tensors(batch)

    def _sample_for_rank(self, source: Source) -> Batch:
        """Ranks mostly share a seed. Each batch's seed is drawn from it, so `rng_state` resumes them."""
        random = seeded([int(random_of(self._source).integers(0, MAX_ID, 1)[0]), self._rank])
        options = self._options
        pick = (
            options["pick"].for_rank(self._rank) if isinstance(options["pick"], Shuffled) else options["pick"]
        )
        shares = checked_mix(options.get("mix"))
        request = Request(random, options["view"], pick, options["fields"], None, shares)
        return draw_from(source, request, request.count(self._n))

    def _become_worker(self, seed: int, number: int, workers: int) -> None:
        if self._device.type != "cpu":
            raise ArgumentError(
                f"a loader's workers cannot put batches on {self._device}; leave device out, pass "
                "pin_memory=True to the loader, and call to_tensors(batch, device) on what it gives"
            )
        # A persistent worker has the same seed in every epoch.
        if self._seeded_in != os.getpid():
            self._seeded_in = os.getpid()
            random_of(self._source).state = seeded([seed, self._rank]).state
            if isinstance(pick := self._options["pick"], Shuffled):
                epoch = 0 if self._epochs is None else int(self._epochs[number].add_(1)) - 1
                self._options["pick"] = pick.for_worker(number, workers, self._rank, epoch)
