"""Mirrors, which are copies of tasks' stored steps on a device.

A mirror is a ring in which the step `id` lies in row `id % size`. The values that it holds never change, so
it only has to catch up with new steps. It does so when a batch needs a step that it lacks. A mirror is only a
cache, and can always be filled again from the disk.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch

from mmreplay._sampling.steps import Frames, Steps
from mmreplay._util import system
from mmreplay._util.arrays import blocks
from mmreplay._util.retries import StaleRead
from mmreplay._util.trees import Path
from mmreplay.errors import ArgumentError
from mmreplay.integrations.torch._cuda_streams import CudaStreamOrder
from mmreplay.integrations.torch._rings import FrameRing, FrameRingFull, RowRing
from mmreplay.integrations.torch._routes import Resident, mirror_layout
from mmreplay.integrations.torch._transfer import TransferBatch

_T = TypeVar("_T")

# The room for frames, until a task turns out to need more. An episode's first step has a few extra frames.
_FRAMES_PER_STEP = 1.125
_LEAST_ROWS = 1024  # The mirror of a task without a capacity has at least this many rows to spare.


class Mirror:
    """The steps from `start` to before `stop` of one task, with the fields that the task has at present."""

    start: int
    stop: int
    size: int  # The most steps that it has room for.
    _step_bytes: int
    _revision: int | None  # The task's revision that the tables are of. It is None while they are invalid.

    def __init__(self, steps: Steps, device: torch.device, resident: Resident) -> None:
        self._device = device
        self._layout = mirror_layout(steps, resident)
        self._pools: dict[str, dict[Path, Frames]] = {}
        for path in self._layout.framed:
            frames: Any = steps.frames(path)
            self._pools.setdefault(frames.pool, {})[path] = frames
        self._frames_per_step = dict.fromkeys(self._pools, _FRAMES_PER_STEP)
        self._allocate(steps)

    def tensors(self) -> list[torch.Tensor]:
        return [ring.table for ring in [*self.rows, *self.frames.values()]]

    def cover(self, steps: Steps, lowest: int, highest: int) -> bool:
        """Load what is needed for the mirror to hold the steps from `lowest` to before `highest`.

        Returns False if that is impossible, because some of them have been evicted.
        """
        if self._revision == steps.revision and self.start <= lowest and highest <= self.stop:
            return True
        while True:
            start, stop = steps.bounds()
            if (
                self._revision != steps.revision
                or self.size < stop - start
                or steps.capacity not in (None, self.size)
            ):
                self._allocate(steps)
            first = min(start, lowest)
            if self.stop < first:  # All that it holds is evicted.
                self.start = self.stop = first
            stop = min(stop, lowest + self.size)  # Newer steps would take the rows of the batch's oldest.
            if lowest < self.start or stop < highest:
                return False
            try:
                for block in blocks(self.stop, stop, self._step_bytes):
                    self._load(*block)
            except StaleRead:
                return False
            except FrameRingFull as reason:
                # The next round allocates a larger ring. A step has few frames, so this soon ends.
                self._frames_per_step[reason.pool] = reason.frames_per_step
            else:
                return True

    def _load(self, first: int, last: int) -> None:
        """Copy the steps from `first` to before `last` to the device, over the oldest that are there."""
        # If the load is interrupted, the mirror stays invalid, and is filled anew at its next use.
        revision, self._revision = self._revision, None
        self.start = max(self.start, last - self.size)
        ids = np.arange(max(first, last - self.size), last)
        transfer = TransferBatch(self._device)
        stores = [ring.load(transfer, ids) for ring in self.rows]
        stores += [ring.load(transfer, ids, self.start) for ring in self.frames.values()]
        sent = transfer.send()
        for store in stores:
            store(sent)
        self.stop = last
        self._revision = revision

    def _allocate(self, steps: Steps) -> None:
        """Replace the tables with empty ones. The old ones are freed first, so their memory can be reused."""
        self._revision = None
        self.rows: list[RowRing] = []
        self.frames: dict[str, FrameRing] = {}
        self.start = self.stop = 0
        start, stop = steps.bounds()
        self.size = size = steps.capacity or (stop - start) * 3 // 2 + _LEAST_ROWS
        rows = [RowRing(steps, table, size) for table in self._layout.tables]
        frames = {p: FrameRing(steps, own, size, self._frames_per_step[p]) for p, own in self._pools.items()}
        rings = [*rows, *frames.values()]
        self._step_bytes = sum(ring.row_bytes for ring in rings)
        needed = sum((ring.size + 1) * ring.row_bytes for ring in rings)
        try:
            # On the CPU a huge allocation may succeed, since the system promises more memory than it has.
            if needed > (system.memory_bytes() if self._device.type == "cpu" else 2**62):
                raise MemoryError
            with torch.inference_mode(False):
                for ring in rings:
                    ring.allocate(self._device)
        except (RuntimeError, MemoryError) as error:
            for ring in rings:
                vars(ring).pop("table", None)  # The traceback would keep them.
            cause = f" ({error!s:.200})" if error.args else ""
            raise ArgumentError(
                f"a mirror of {size:,} steps of task {steps.name!r} needs {needed:,} bytes, and "
                f"{self._device} has no such room; name fewer fields in resident=, pass resident=False, or "
                f"give the task a smaller capacity with resize{cause}"
            ) from error
        self.rows, self.frames = rows, frames
        self._revision = steps.revision


class MirrorCache:
    """The mirrors of one `OnDevice` in one process, by task. Threads use them one at a time."""

    def __init__(self, device: torch.device, resident: Resident) -> None:
        self._device = device
        self._resident = resident
        self._mirrors: WeakKeyDictionary[Steps, Mirror] = WeakKeyDictionary()
        self._lock = threading.RLock()
        self._is_busy = False
        self._stream_order = CudaStreamOrder(device)
        self._uses = 0  # Since the last call of `_drop_retired`.

    def use(self, function: Callable[..., _T], *arguments: Any) -> _T | None:
        """Return `function(*arguments)`, which has the mirrors to itself and may call `mirror_of`.

        In a signal handler that has interrupted such a call, it calls nothing and returns None.
        """
        with self._lock:
            if self._is_busy:
                return None
            try:
                self._is_busy = True
                self._uses += 1
                if self._uses > 8 * len(self._mirrors):  # This is so seldom that it costs next to nothing.
                    self._drop_retired()
                self._stream_order.follow_previous(self._tensors)
                return function(*arguments)
            finally:
                self._is_busy = False

    def mirror_of(self, steps: Steps) -> Mirror:
        """Return the task's mirror. The first call allocates it."""
        mirror = self._mirrors.get(steps)
        if mirror is None:
            self._drop_retired()
            mirror = self._mirrors[steps] = Mirror(steps, self._device, self._resident)
        return mirror

    def _drop_retired(self) -> None:
        """Free the mirrors that no later batch will use, such as one from before a change of fields."""
        self._uses = 0
        for retired in [steps for steps in self._mirrors if steps.is_retired]:
            del self._mirrors[retired]

    def _tensors(self) -> list[torch.Tensor]:
        return [tensor for mirror in self._mirrors.values() for tensor in mirror.tensors()]
