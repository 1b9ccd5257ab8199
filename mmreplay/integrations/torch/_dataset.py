"""A dataset for `DataLoader`."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from mmreplay._api.base.buffer import BaseBuffer
from mmreplay._api.base.private_access import draw_from, random_of, require_instance
from mmreplay._api.base.source import Source
from mmreplay._format.links import MAX_ID
from mmreplay._sampling.choice import FieldNames
from mmreplay._sampling.executor import seeded_random
from mmreplay._sampling.mixing import check_mix
from mmreplay._sampling.picks.pick import Pick
from mmreplay._sampling.picks.shuffled import Shuffled
from mmreplay._sampling.request import MAX_BATCH, SampleRequest, Size
from mmreplay._sampling.steps import Random
from mmreplay._sampling.views.view import View
from mmreplay._util.arguments import whole_number
from mmreplay._util.classes import PicklesByPublicName
from mmreplay._util.trees import Batch
from mmreplay.errors import ArgumentError
from mmreplay.integrations.torch._on_device import OnDevice, placed
from mmreplay.integrations.torch._transfer import device_of, to_tensors
from mmreplay.integrations.torch._workers import Ledger, pick_for_batch

_MOST_WORKERS = 4096


def _rank(otherwise: int) -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    # torchrun sets it, also for programs that share their gradients in another way.
    return int(rank) if (rank := os.environ.get("RANK", "")).isdecimal() else otherwise


class ReplayDataset(IterableDataset[dict[str, Any]], metaclass=PicklesByPublicName):
    """Whole batches as tensors, for a `DataLoader` with `batch_size=None`.

    Each distributed rank and each worker draws its own batches. A worker's batches follow from PyTorch's seed
    and the rank; without workers, from the buffer's random state and the rank.

    With `Shuffled`, the workers of a loader begin one pass in each epoch, and share it. No step comes twice
    in it, even if steps are added, evicted or discarded meanwhile. Without workers, `Shuffled()` goes on from
    where it is.

    With a seed in `Shuffled`, each epoch begins a pass, and its batches follow from that seed, the rank, the
    epoch's number and the stored steps, with any number of workers. `set_epoch` then resumes it.

    The rank is that of `torch.distributed`, or else the variable `RANK`.

    Args:
        source: A task, a buffer, a selection, a `Mix` or an `OnDevice`.
        n, mix, view, pick, fields: As for the source's `sample`.
        length: The batches in an epoch, over all workers together. By default it is endless.
        device: Where the tensors go. For use without workers.

    Examples:
        >>> from mmreplay.integrations.torch import ReplayDataset
        >>> [tuple(batch["obs"].shape) for batch in ReplayDataset(task, 32, length=2)]
        [(32, 3), (32, 3)]
    """

    _rank = 0
    _places: torch.Tensor | None = None
    _iterations = 0  # Of a worker's copy.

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
        require_instance("source", source, Source, "a task or a buffer")
        if mix is not None and not isinstance(
            source.source if isinstance(source, OnDevice) else source, BaseBuffer
        ):
            raise ArgumentError("mix shares a batch among tasks; pass the buffer as the source")
        self._source = source
        request = SampleRequest(random_of(self._source), view, pick, fields)
        count = whole_number("n", request.count(n), 1, MAX_BATCH)
        self._n, names = count if request.leading is None else request.leading, request.prefixes
        if isinstance(pick, Shuffled) and pick.seed is not None:
            # Shared, since a worker is a copy: (the epoch, its batches that are done) for each.
            self._places = torch.zeros(_MOST_WORKERS, 2, dtype=torch.int64, device="cpu").share_memory_()  # type: ignore[no-untyped-call]
        self._options: dict[str, Any] = {"view": view, "pick": pick, "fields": names}
        if mix is not None:
            self._options["mix"] = dict(mix)
        self._length = None if length is None else whole_number("length", length, 0)
        self._device = device_of(device, source.device if isinstance(source, OnDevice) else "cpu")
        self._rank = _rank(0)
        self._seeded_in: int | None = None
        if isinstance(pick, Shuffled):
            self._ledger = Ledger()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_rank": _rank(self._rank)}  # A spawned worker is in no process group.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(self._options["pick"], Shuffled) and "_ledger" not in state:
            self._ledger = Ledger()
        if self._places is not None:
            self._places.share_memory_()  # type: ignore[no-untyped-call]

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("the dataset is endless; give it a length")
        return self._length

    def set_epoch(self, epoch: int, done: int = 0) -> None:
        """Say where the next iteration begins. Otherwise the epochs count from 0.

        Args:
            epoch: Its number.
            done: How many of its batches this rank has had, which are left out.

        Raises:
            ArgumentError: The pick is no `Shuffled` with a seed.
        """
        if self._places is None:
            raise ArgumentError(
                "only seeded passes can be repeated; use pick=mr.Shuffled(seed, rank, world_size)"
            )
        place = whole_number("epoch", epoch, 0, MAX_ID), whole_number("done", done, 0, self._length or MAX_ID)
        self._places[:] = torch.tensor(place, device="cpu")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        first, stride, self._rank = 0, 1, _rank(self._rank)
        worker = get_worker_info()
        if worker is not None:
            first, stride = worker.id, worker.num_workers
            self._become_worker(worker.seed)
        source, given = placed(self._source, self._device), self._options["pick"]
        batches: Iterator[Batch]
        if self._places is not None:
            epoch, done = _begin_epoch(self._places, first, stride)
            seed = [given.seed, epoch, self._rank if given.world_size == 1 else 0]
            batches = self._epoch(source, seed, done, worker)
        elif worker is not None and isinstance(given, Shuffled):
            batches = self._epoch(source, [worker.seed - worker.id, self._iterations, self._rank], 0, worker)
        elif worker is None and self._rank:
            batches = (self._sample_for_rank(source) for _ in self._numbers(0, 1))
        else:
            batches = (source.sample(self._n, **self._options) for _ in self._numbers(first, stride))
        return batches if isinstance(source, OnDevice) else (to_tensors(batch) for batch in batches)

    def _numbers(self, first: int, stride: int) -> range:
        return range(first, MAX_ID if self._length is None else self._length, stride)

    def _epoch(self, source: Source, seed: list[int], done: int, worker: Any) -> Iterator[Batch]:
        """Return this process's batches of a new pass, which follows from `seed`, less the first `done`."""
        given, fields = self._options["pick"], self._options["fields"]
        key = int(seeded_random(seed).integers(0, MAX_ID, 1)[0])
        pick = Shuffled(key, given.rank, given.world_size)

        # The ranks of one pass draw a mix's remainders alike, or they would not keep step.
        def rehearse(number: int, pick: Pick) -> None:
            self._sample(self._source, seeded_random([key, number]), pick, ())

        def read(number: int, pick: Pick) -> Batch:
            return self._sample(source, seeded_random([key, number]), pick, fields)

        def alone() -> Iterator[Batch]:
            for number in range(done):
                rehearse(number, pick)
            for number in self._numbers(done, 1):
                yield read(number, pick)

        if worker is None or worker.num_workers == 1:
            return alone()
        # The workers of one iteration have one name for it.
        name = (key, done, worker.seed - worker.id, worker.num_workers, self._iterations)
        serial = self._ledger.join(name, worker.id, pick)
        return (
            read(number, pick_for_batch(self._ledger, serial, number, done, rehearse))
            for number in self._numbers(done + worker.id, worker.num_workers)
        )

    def _sample_for_rank(self, source: Source) -> Batch:
        """Ranks mostly share a seed. Each batch's seed is drawn from it, so `rng_state` resumes them."""
        random = seeded_random([int(random_of(self._source).integers(0, MAX_ID, 1)[0]), self._rank])
        pick = self._options["pick"]
        pick = pick.for_rank(self._rank) if isinstance(pick, Shuffled) else pick
        return self._sample(source, random, pick, self._options["fields"])

    def _sample(self, source: Source, random: Random, pick: Pick | None, fields: FieldNames) -> Batch:
        request = SampleRequest(
            random, self._options["view"], pick, fields, None, check_mix(self._options.get("mix"))
        )
        return draw_from(source, request, request.count(self._n))

    def _become_worker(self, seed: int) -> None:
        if self._device.type != "cpu":
            raise ArgumentError(
                f"a loader's workers cannot put batches on {self._device}; leave device out, pass "
                "pin_memory=True to the loader, and call to_tensors(batch, device) on what it gives"
            )
        # A persistent worker has the same seed in every epoch.
        self._iterations += 1
        if self._seeded_in != os.getpid():
            self._seeded_in = os.getpid()
            random_of(self._source).state = seeded_random([seed, self._rank]).state


def _begin_epoch(places: torch.Tensor, worker: int, workers: int) -> tuple[int, int]:
    """Return a worker's epoch and the batches of it that are done, and count that epoch as over.

    It is counted at once, so that a worker which is never asked for a batch counts it too. The first worker
    also counts it for those that this iteration lacks.
    """
    epoch, done = places[worker].tolist()
    following = torch.tensor([epoch + 1, 0], device="cpu")
    places[worker] = following
    if worker == 0:
        places[workers:] = following
    return epoch, done
