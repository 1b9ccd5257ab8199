"""`ReplayDataset`, which gives a source's batches to a `DataLoader`, its workers and distributed ranks."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from mmreplay._api.base.buffer import BaseBuffer
from mmreplay._api.base.source import Source
from mmreplay._api.internal import draw_from, random_of, require_instance
from mmreplay._format.links import MAX_ID
from mmreplay._sampling.executor import seeded_random
from mmreplay._sampling.mixing import check_mix
from mmreplay._sampling.picks.pick import Pick
from mmreplay._sampling.picks.shuffled import Shuffled
from mmreplay._sampling.plan import FieldNames
from mmreplay._sampling.request import MAX_BATCH, SampleRequest, Size
from mmreplay._sampling.steps import Random
from mmreplay._sampling.views.view import View
from mmreplay._util.arguments import whole_number
from mmreplay._util.classes import PicklesByPublicName
from mmreplay._util.trees import Batch
from mmreplay.errors import ArgumentError
from mmreplay.integrations.torch._on_device import OnDevice, source_on_device, unwrap
from mmreplay.integrations.torch._shared_pass import SharedEpochs
from mmreplay.integrations.torch._transfer import as_device, to_tensors

_MOST_WORKERS = 4096  # The rows of `_next_epochs`, which is made before the number of workers is known.


def _current_rank(default: int) -> int:
    """Return this process's rank in a distributed run, or the default if it has none."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    # torchrun sets it, also for programs that share their gradients in another way.
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else default


class ReplayDataset(IterableDataset[dict[str, Any]], metaclass=PicklesByPublicName):
    """A dataset of whole batches as tensors, for a `DataLoader` with `batch_size=None`.

    Each distributed rank and each worker draws its own batches. A worker's batches follow from PyTorch's seed
    and the rank. Without workers, they follow from the buffer's random state and the rank.

    With `Shuffled`, the workers of a loader begin one pass over the steps in each epoch, and share it. No
    step comes twice in a pass, even if steps are added, evicted or discarded meanwhile. Without workers,
    `Shuffled()` goes on from where it is.

    With a seed in `Shuffled`, each epoch begins a pass, and its batches follow from that seed, the rank, the
    epoch's number and the stored steps, with any number of workers. `set_epoch` then resumes it.

    Workers follow a rewind at their next batch. The `DataLoader` itself keeps the batches that they have made
    before, so begin a new iteration over it after a rewind.

    The rank is that of `torch.distributed`, or else the variable `RANK`.

    Args:
        source: A task, a buffer, a selection, a `Mix` or an `OnDevice`.
        n, mix, view, pick, fields: As for the source's `sample`.
        length: The number of batches in an epoch, over all workers together. By default there is no end.
        device: Where the tensors go. With workers, it must be the CPU.

    Examples:
        >>> from mmreplay.integrations.torch import ReplayDataset
        >>> [tuple(batch["obs"].shape) for batch in ReplayDataset(task, 32, length=2)]
        [(32, 3), (32, 3)]
    """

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
        if mix is not None and not isinstance(unwrap(source), BaseBuffer):
            raise ArgumentError("mix shares a batch among tasks; pass the buffer as the source")
        self._source = source
        request = SampleRequest(random_of(self._source), view, pick, fields)
        count = whole_number("n", request.count(n), 1, MAX_BATCH)
        self._n = count if request.leading is None else request.leading
        self._options: dict[str, Any] = {"view": view, "pick": pick, "fields": request.prefixes}
        if mix is not None:
            self._options["mix"] = dict(mix)
        self._length = None if length is None else whole_number("length", length, 0)
        self._device = as_device(device, source.device if isinstance(source, OnDevice) else "cpu")
        self._rank = _current_rank(default=0)
        self._seeded_in: int | None = None  # The process id of the worker that has seeded the source.
        self._iterations = 0  # How many iterations this copy has begun, if it is a worker's.
        # With a seeded `Shuffled`, this has a row for each worker: its next epoch, and how many batches of
        # that epoch are done. It is in shared memory, since each worker has a copy of the dataset.
        self._next_epochs: torch.Tensor | None = None
        if isinstance(pick, Shuffled):
            self._shared_epochs = SharedEpochs()
            if pick.seed is not None:
                self._next_epochs = torch.zeros(_MOST_WORKERS, 2, dtype=torch.int64, device="cpu")
                self._next_epochs.share_memory_()  # type: ignore[no-untyped-call]

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker is in no process group, so it could not find out the rank by itself.
        return {**vars(self), "_rank": _current_rank(self._rank)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._next_epochs is not None:
            self._next_epochs.share_memory_()  # type: ignore[no-untyped-call]

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("the dataset is endless; give it a length")
        return self._length

    def set_epoch(self, epoch: int, done: int = 0) -> None:
        """Say where the next iteration begins. Otherwise the epochs count from 0.

        Args:
            epoch: The number of the epoch.
            done: How many of its batches this rank has had, which are left out.

        Raises:
            ArgumentError: The pick is not a `Shuffled` with a seed.
        """
        if self._next_epochs is None:
            raise ArgumentError(
                "only seeded passes can be repeated; use pick=mr.Shuffled(seed, rank, world_size)"
            )
        epoch = whole_number("epoch", epoch, 0, MAX_ID)
        done = whole_number("done", done, 0, self._length or MAX_ID)
        self._next_epochs[:] = torch.tensor([epoch, done], device="cpu")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._rank = _current_rank(self._rank)
        worker = get_worker_info()
        if worker is not None:
            self._become_worker(worker.seed)
        worker_id, worker_count = (0, 1) if worker is None else (worker.id, worker.num_workers)
        source = source_on_device(self._source, self._device)
        pick = self._options["pick"]
        numbers = self._batch_numbers(worker_id, worker_count)
        if self._next_epochs is not None:
            epoch, done = _begin_epoch(self._next_epochs, worker_id, worker_count)
            # Ranks that share out one pass need the same seed. Other ranks each make a pass of their own.
            seed = [pick.seed, epoch, self._rank if pick.world_size == 1 else 0]
            batches = self._batches_of_pass(source, seed, worker, done)
        elif worker is not None and isinstance(pick, Shuffled):
            # PyTorch seeds each worker with the loader's seed plus the worker's id.
            seed = [worker.seed - worker.id, self._iterations, self._rank]
            batches = self._batches_of_pass(source, seed, worker, done=0)
        elif worker is None and self._rank:
            batches = (self._sample_for_rank(source) for _ in numbers)
        else:
            batches = (source.sample(self._n, **self._options) for _ in numbers)
        return batches if isinstance(source, OnDevice) else (to_tensors(batch) for batch in batches)

    def _batch_numbers(self, first: int, stride: int) -> range:
        """Return every `stride`-th batch number from `first` to the end of the epoch."""
        return range(first, MAX_ID if self._length is None else self._length, stride)

    def _batches_of_pass(self, source: Source, seed: list[int], worker: Any, done: int) -> Iterator[Batch]:
        """Return this process's batches of a new pass, which follows from `seed`.

        The first `done` batches are left out. They are only rehearsed, which means that their steps are drawn
        but no field is read.
        """
        given, fields = self._options["pick"], self._options["fields"]
        key = int(seeded_random(seed).integers(0, MAX_ID, 1)[0])
        pick = Shuffled(key, given.rank, given.world_size)

        # Each batch has a seed that is the same on all ranks of the pass. So they all share a batch's rows
        # among the tasks of a mix in the same way, and stay in step.
        def rehearse(number: int, pick: Pick) -> None:
            self._sample(self._source, seeded_random([key, number]), pick, ())

        def read(number: int, pick: Pick) -> Batch:
            return self._sample(source, seeded_random([key, number]), pick, fields)

        def read_alone() -> Iterator[Batch]:
            for number in range(done):
                rehearse(number, pick)
            for number in self._batch_numbers(done, 1):
                yield read(number, pick)

        if worker is None or worker.num_workers == 1:
            return read_alone()
        # All workers of one iteration over a loader compute the same name, and so join the same epoch.
        name = (key, done, worker.seed - worker.id, worker.num_workers, self._iterations)
        serial = self._shared_epochs.join(name, worker.id, pick)
        return (
            read(number, self._shared_epochs.pick_for_batch(serial, number, done, rehearse))
            for number in self._batch_numbers(done + worker.id, worker.num_workers)
        )

    def _sample_for_rank(self, source: Source) -> Batch:
        """Draw a batch that differs from those of other ranks, although they usually have the same seed.

        The batch's own seed is drawn from the source's random state, so restoring `rng_state` resumes a rank.
        """
        random = seeded_random([int(random_of(self._source).integers(0, MAX_ID, 1)[0]), self._rank])
        pick = self._options["pick"]
        pick = pick.for_rank(self._rank) if isinstance(pick, Shuffled) else pick
        return self._sample(source, random, pick, self._options["fields"])

    def _sample(self, source: Source, random: Random, pick: Pick | None, fields: FieldNames) -> Batch:
        shares = check_mix(self._options.get("mix"))
        request = SampleRequest(random, self._options["view"], pick, fields, shares=shares)
        return draw_from(source, request, request.count(self._n))

    def _become_worker(self, seed: int) -> None:
        """Begin an iteration in a worker. The first one gives the source the worker's own random state."""
        if self._device.type != "cpu":
            raise ArgumentError(
                f"a loader's workers cannot put batches on {self._device}; leave device out, pass "
                "pin_memory=True to the loader, and call to_tensors(batch, device) on what it gives"
            )
        self._iterations += 1
        # A persistent worker has the same seed in every epoch, so seeding again would repeat its batches.
        if self._seeded_in != os.getpid():
            self._seeded_in = os.getpid()
            random_of(self._source).state = seeded_random([seed, self._rank]).state


def _begin_epoch(next_epochs: torch.Tensor, worker: int, workers: int) -> tuple[int, int]:
    """Return a worker's epoch and the batches of it that are done, and count that epoch as over.

    It is counted at once, so that a worker which is never asked for a batch counts it too. The first worker
    also counts it in the rows that have no worker, in case a later loader has more workers.
    """
    epoch, done = next_epochs[worker].tolist()
    following = torch.tensor([epoch + 1, 0], device="cpu")
    next_epochs[worker] = following
    if worker == 0:
        next_epochs[workers:] = following
    return epoch, done
