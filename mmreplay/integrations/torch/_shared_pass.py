"""Lets the workers of a `DataLoader` share one pass of a `Shuffled`.

If each worker walked the pass by itself, they would disagree as soon as a step is added, evicted or
discarded. So the pass is kept in a temporary file that all of them have open. Whichever worker gets to a
batch first picks the steps of all batches up to that one, in order, and reserves them in the file. Each batch
is then read by its own worker, with the file unlocked. No worker waits for another to reach a batch. While
the steps stay the same, a batch does not depend on which worker picked it.
"""

import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np

from mmreplay._sampling.picks.shuffled import PassName, Shuffled, pass_name
from mmreplay._sampling.slots import Draws, Slots, which_valid
from mmreplay._sampling.steps import Random
from mmreplay._util import system
from mmreplay._util.arrays import Ids
from mmreplay.errors import ArgumentError

# The file keeps this many epochs. Nothing tells when a loader is done with one, so the one that was least
# recently used is dropped.
_MOST_EPOCHS = 16

_ReservedSteps = dict[PassName, Ids]
"""The steps that were picked for a batch from each pass, as a row of task ids above a row of slots."""

_NO_STEPS: Ids = np.empty((2, 0), np.int64)


@dataclass
class _LoaderEpoch:
    """What the workers of one iteration over a loader share."""

    name: tuple[int, ...]
    pick: Shuffled
    workers: set[int] = field(default_factory=set)  # The ids of the workers that have joined.
    picked: int = 0  # The number of batches whose steps have been picked.
    reserved: dict[int, _ReservedSteps] = field(default_factory=dict)  # By batch, until it is read.


class SharedEpochs:
    """The epochs that the workers of one dataset are in, pickled in a file that they lock.

    The workers inherit the file, whether they are forked or spawned. Any other copy has a file of its own.
    """

    def __init__(self, inherited: Any = None) -> None:
        if inherited is None:
            with tempfile.TemporaryFile() as file:
                self._fd = os.dup(file.fileno())
        else:
            self._fd = inherited.detach()
        weakref.finalize(self, os.close, self._fd)

    def __reduce__(self) -> tuple[Any, ...]:
        is_for_worker = get_spawning_popen() is not None
        return SharedEpochs, ((DupFd(self._fd),) if is_for_worker else ())

    @contextmanager
    def _locked(self) -> Iterator[dict[int, bytes]]:
        """Lock the file, yield its pickled epochs by serial number, and then store the changes to them.

        The most recently used epoch comes last.
        """
        system.lock_for_process(self._fd)  # The system lets go of it if the worker dies.
        try:
            stored = os.pread(self._fd, os.fstat(self._fd).st_size, 0)
            epochs = pickle.loads(stored) if stored else {}
            yield epochs
            with open(self._fd, "wb", closefd=False) as file:
                file.seek(0)
                pickle.dump(epochs, file)  # Any old bytes after the pickle's end are ignored.
        finally:
            system.unlock_for_process(self._fd)

    def join(self, name: tuple[int, ...], worker: int, pick: Shuffled) -> int:
        """Enter a worker in the newest epoch of that name, and return the epoch's serial number.

        If there is no such epoch, or if the worker has joined it before, a new one begins with that `pick`.
        """
        with self._locked() as epochs:
            loaded = {serial: pickle.loads(epochs[serial]) for serial in sorted(epochs)}
            serial = max((serial for serial, epoch in loaded.items() if epoch.name == name), default=None)
            if serial is None or worker in loaded[serial].workers:
                serial = max(loaded, default=0) + 1
                loaded[serial] = _LoaderEpoch(name, pick)
            loaded[serial].workers.add(worker)
            epochs[serial] = pickle.dumps(loaded[serial])
            if len(epochs) > _MOST_EPOCHS:
                del epochs[next(iter(epochs))]
        return serial

    @contextmanager
    def epoch(self, serial: int) -> Iterator[_LoaderEpoch]:
        """Lend that epoch to this process alone. Its changes are stored unless the block raises."""
        with self._locked() as epochs:
            if serial not in epochs:
                raise ArgumentError(
                    f"{_MOST_EPOCHS} epochs of this ReplayDataset have begun since this one was last used, "
                    "so its pass is forgotten; give each DataLoader a dataset of its own"
                )
            epoch = pickle.loads(epochs.pop(serial))
            yield epoch
            epochs[serial] = pickle.dumps(epoch)

    def pick_for_batch(
        self, serial: int, number: int, done: int, rehearse: Callable[[int, Shuffled], object]
    ) -> Shuffled:
        """Return a pick that draws the steps of an epoch's batch of that `number`.

        `rehearse(number, pick)` must draw a batch without reading its fields. The first `done` batches are
        rehearsed too, but no worker reads them, so their steps are not reserved.
        """
        with self.epoch(serial) as epoch:
            while epoch.picked <= number:
                reserving = _ReservingPick(epoch.pick)
                rehearse(epoch.picked, reserving)
                if epoch.picked >= done:
                    epoch.reserved[epoch.picked] = reserving.reserved
                epoch.picked += 1
            return _ReservedStepsPick(self, serial, epoch.reserved.pop(number))


class _ReservingPick(Shuffled):
    """Draws one batch with another pick, and keeps the steps that it has picked in `reserved`."""

    def __init__(self, pick: Shuffled) -> None:
        self._pick = pick
        self.reserved: _ReservedSteps = {}

    @contextmanager
    def lock(self) -> Iterator[None]:
        self.reserved = {}
        with self._pick.lock():
            yield

    def draw(self, tasks: Sequence[Slots], random: Random, count: int) -> Draws:
        drawn = self._pick.draw(tasks, random, count)
        _reserve(self.reserved, tasks, drawn)
        return drawn


class _ReservedStepsPick(Shuffled):
    """Draws a batch's reserved steps. The next steps of the shared pass replace those that are gone."""

    def __init__(self, epochs: SharedEpochs, serial: int, reserved: _ReservedSteps) -> None:
        self._epochs = epochs
        self._serial = serial
        self._reserved = reserved
        self._used: dict[PassName, int] = {}  # How many of the reserved steps this batch has gone through.

    @contextmanager
    def lock(self) -> Iterator[None]:
        self._used = {}
        yield

    def draw(self, tasks: Sequence[Slots], random: Random, count: int) -> Draws:
        name = pass_name(tasks)
        picked = self._reserved.get(name, _NO_STEPS)
        first = self._used.get(name, 0)
        drawn, indices = _still_valid(tasks, picked[:, first:])
        if len(indices) > count:
            self._used[name] = first + int(indices[count])
            return drawn.select(slice(count))
        if len(indices) < count:
            with self._epochs.epoch(self._serial) as epoch, epoch.pick.lock():
                more = epoch.pick.draw(tasks, random, count - len(indices))
            _reserve(self._reserved, tasks, more)  # They are needed again if the batch is begun anew.
            drawn = Draws.concatenate([drawn, more])
        self._used[name] = self._reserved.get(name, _NO_STEPS).shape[1]
        return drawn


def _task_ids(tasks: Sequence[Slots]) -> Ids:
    return np.array([task.task_id for task in tasks])


def _reserve(reserved: _ReservedSteps, tasks: Sequence[Slots], drawn: Draws) -> None:
    """Append the steps that were drawn to those that are reserved for their pass."""
    name = pass_name(tasks)
    picked = np.stack([_task_ids(tasks)[drawn.task_of_each()], drawn.slots])
    reserved[name] = np.concatenate([reserved.get(name, _NO_STEPS), picked], axis=1)


def _still_valid(tasks: Sequence[Slots], picked: Ids) -> tuple[Draws, Ids]:
    """Return those of the `picked` steps that can still be drawn, and their indices among them."""
    by_id = {task_id: number for number, task_id in enumerate(_task_ids(tasks).tolist())}
    numbers = np.array([by_id.get(task_id, -1) for task_id in picked[0].tolist()], np.int64)
    indices = np.flatnonzero(numbers >= 0)
    drawn = Draws(picked[1], numbers if len(tasks) > 1 else None).select(indices)
    valid = which_valid(tasks, drawn)
    return (drawn, indices) if valid is None else (drawn.select(valid), indices[valid])
