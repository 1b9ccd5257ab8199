"""A copy of tasks' stored steps on a device. The disk stays the truth."""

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
from mmreplay.integrations.torch._rings import FrameRing, Outgrown, RowRing
from mmreplay.integrations.torch._routes import Resident, contents_of
from mmreplay.integrations.torch._streams import Turns
from mmreplay.integrations.torch._transfer import TransferBatch

_T = TypeVar("_T")

_FRAMES_A_STEP = 1.125  # Until a task turns out to have more. An episode begins with a few extra.
_LEAST_ROWS = 1024  # For a task without a capacity.


class Mirror:
    """Of one task with its present fields: the steps from `start` to `stop`."""

    start: int
    stop: int
    size: int  # The most steps that it has room for.
    _step_bytes: int
    _revision: int | None  # The task's, if the tables can be trusted.

    def __init__(self, steps: Steps, device: torch.device, resident: Resident) -> None:
        self._device = device
        self._contents = contents_of(steps, resident)
        self._pools: dict[str, dict[Path, Frames]] = {}
        for path in self._contents.stacks:
            frames: Any = steps.frames(path)
            self._pools.setdefault(frames.pool, {})[path] = frames
        self._frames_a_step = dict.fromkeys(self._pools, _FRAMES_A_STEP)
        self._allocate(steps)

    def tensors(self) -> list[torch.Tensor]:
        return [ring.table for ring in [*self.rows, *self.frames.values()]]

    def cover(self, steps: Steps, lowest: int, highest: int) -> bool:
        """Have it hold the steps from `lowest` to before `highest`. False if evictions are in the way."""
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
            if self.stop < (first := min(start, lowest)):
                self.start = self.stop = first
            # Newer steps than these would take the place of the batch's oldest.
            if lowest < self.start or (stop := min(stop, lowest + self.size)) < highest:
                return False
            try:
                for block in blocks(self.stop, stop, self._step_bytes):
                    self._load(*block)
            except StaleRead:
                return False
            except Outgrown as reason:  # A step has few frames, so this soon ends.
                self._frames_a_step[reason.pool] = reason.frames_a_step
            else:
                return True

    def _load(self, first: int, last: int) -> None:
        revision, self._revision = self._revision, None  # One that is cut short leaves nothing to be trusted.
        first, self.start = max(first, last - self.size), max(self.start, last - self.size)
        ids, cargo = np.arange(first, last), TransferBatch(self._device)
        arrivals = [ring.load(cargo, ids) for ring in self.rows]
        arrivals += [ring.load(cargo, ids, self.start) for ring in self.frames.values()]
        sent = cargo.send()
        for arrive in arrivals:
            arrive(sent)
        self.stop, self._revision = last, revision

    def _allocate(self, steps: Steps) -> None:
        """Empty, and in the memory that the old tables had."""
        self._revision = None
        self.rows: list[RowRing] = []
        self.frames: dict[str, FrameRing] = {}
        self.start = self.stop = 0
        start, stop = steps.bounds()
        self.size = size = steps.capacity or (stop - start) * 3 // 2 + _LEAST_ROWS
        rows = [RowRing(steps, packing, size) for packing in self._contents.tables]
        frames = {p: FrameRing(steps, own, size, self._frames_a_step[p]) for p, own in self._pools.items()}
        rings = [*rows, *frames.values()]
        self._step_bytes = sum(ring.row_bytes for ring in rings)
        needed = sum((ring.size + 1) * ring.row_bytes for ring in rings)
        try:
            # The host hands out memory that it does not have.
            if needed > (system.memory_bytes() if self._device.type == "cpu" else 2**62):
                raise MemoryError
            with torch.inference_mode(False):
                for ring in rings:
                    ring.allocate(self._device)
        except (RuntimeError, MemoryError) as error:
            for ring in rings:
                vars(ring).pop("table", None)  # The traceback would keep them.
            raise ArgumentError(
                f"a mirror of {size:,} steps of task {steps.name!r} needs {needed:,} bytes, and "
                f"{self._device} has no such room; name fewer fields in resident=, pass resident=False, or "
                "give the task a smaller capacity with resize" + f" ({error!s:.200})" * bool(error.args)
            ) from error
        self.rows, self.frames, self._revision = rows, frames, steps.revision


class Mirrors:
    """Those of one `OnDevice` in one process. Safe between threads, which take turns."""

    def __init__(self, device: torch.device, resident: Resident) -> None:
        self._device, self.resident = device, resident
        self._each: WeakKeyDictionary[Steps, Mirror] = WeakKeyDictionary()
        self._lock, self._is_busy = threading.RLock(), False
        self._turns, self._uses = Turns(device), 0

    def use(self, function: Callable[..., _T], *arguments: Any) -> _T | None:
        """`function(*arguments)`, which may call `of`. None in a signal handler that interrupts one."""
        with self._lock:
            if self._is_busy:
                return None
            try:
                self._is_busy = True
                self._uses += 1
                if self._uses > 8 * len(self._each):  # So seldom that it costs a use next to nothing.
                    self._drop_retired()
                self._turns.take(self._tensors)
                return function(*arguments)
            finally:
                self._is_busy = False

    def of(self, steps: Steps) -> Mirror:
        if (mirror := self._each.get(steps)) is None:
            self._drop_retired()
            mirror = self._each[steps] = Mirror(steps, self._device, self.resident)
        return mirror

    def _drop_retired(self) -> None:
        self._uses = 0
        for retired in [steps for steps in self._each if steps.is_retired]:
            del self._each[retired]

    def _tensors(self) -> list[torch.Tensor]:
        return [tensor for mirror in self._each.values() for tensor in mirror.tensors()]
