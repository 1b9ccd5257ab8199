"""Mirrors, which are copies of tasks' stored steps on a device.

A mirror is a ring in which a step lies in row `rank % size`. A step's *rank* is its id, less the number of
erased steps before it. The values that a mirror holds change only with the task's revision, so it only has to
catch up with new steps. It does so when a batch needs a step that it lacks. A mirror is only a cache, and can
always be filled again from the disk.

It consists of tables: a `RowRing` for fields that are kept whole, and a `FrameRing` for the frames of
deduplicated fields. They are filled in two stages, so that they all share one transfer. A ring's `load`
reserves its new rows in a `TransferBatch`, and returns a function that stores them once they are sent.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch

from mmreplay._sampling.steps import Frames, Steps
from mmreplay._util import system
from mmreplay._util.arrays import Array, Ids, blocks
from mmreplay._util.retries import StaleRead
from mmreplay._util.trees import Path
from mmreplay.errors import ArgumentError
from mmreplay.integrations.torch._transfer import TORCH_DTYPES, TransferBatch, widest_word

_T = TypeVar("_T")

# A field is wide if a value has at least this many bytes, and else narrow. A wide field gets a table to
# itself. If it is deduplicated, it is sent and mirrored as frames.
WIDE_BYTES = 1024
_ROW_ALIGNMENT = 16  # The size of the widest dtype, complex128, so that a row can be viewed as any dtype.
# The room for frames, until a task turns out to need more. An episode's first step has a few extra frames.
_FRAMES_PER_STEP = 1.125
_LEAST_ROWS = 1024  # The mirror of a task without a capacity has at least this many rows to spare.

Resident = bool | tuple[Path, ...]
"""Which fields are mirrored: all, none, or those under some paths."""
StoreSent = Callable[[Sequence[torch.Tensor]], None]
"""Copies new rows into a ring's table. It takes what `TransferBatch.send` has returned."""


class TableLayout(NamedTuple):
    """How some fields lie side by side in the rows of one table of a mirror."""

    offsets: dict[Path, int]  # In bytes, from the start of a row.
    row_bytes: int


class MirrorLayout(NamedTuple):
    """What a task's mirror holds: tables with a row for each step, and fields that it keeps as frames."""

    tables: list[TableLayout]
    pools: dict[str, dict[Path, Frames]]  # The fields that share their frames, by the name of their pool.


def wide_frames(steps: Steps, path: Path) -> Frames | None:
    """Return a field's frames if it is sent and mirrored as frames, and else None."""
    return steps.frames(path) if steps.fields[path].row_bytes >= WIDE_BYTES else None


def mirror_layout(steps: Steps, resident: Resident) -> MirrorLayout:
    """Lay out the mirror for those fields of a task.

    Mutable fields are left out, since nothing tells which of their rows another process has changed. Text and
    ragged fields are left out too. All narrow fields share one table, so that one lookup serves them all.
    """
    if isinstance(resident, bool):
        named = set(steps.fields if resident else ())
    else:
        named = {path for prefix in resident if prefix != ("ids",) for path in steps.paths_under(prefix)}
    layout = MirrorLayout(tables=[], pools={})
    narrow = []
    for path, field in steps.fields.items():
        if path not in named or field.mutable or not field.form.has_fixed_shape:
            continue
        if field.row_bytes < WIDE_BYTES:
            narrow.append(path)
        elif frames := steps.frames(path):
            layout.pools.setdefault(frames.pool, {})[path] = frames
        else:
            layout.tables.append(TableLayout({path: 0}, field.row_bytes))
    offsets, size = {}, 0
    # The widest dtypes come first, so that each field is aligned.
    for path in sorted(narrow, key=lambda path: (-steps.fields[path].dtype.itemsize, path)):
        offsets[path] = size
        size += steps.fields[path].row_bytes
    if offsets:
        layout.tables.append(TableLayout(offsets, size + -size % _ROW_ALIGNMENT))
    return layout


class _DeviceRing:
    """A ring of `size` rows, followed by a row of zeros for padding. Only `allocate` takes memory for it."""

    table: torch.Tensor

    def __init__(self, size: int, row_bytes: int) -> None:
        self.size = size
        self.row_bytes = row_bytes
        self._word = widest_word(row_bytes)

    def allocate(self, device: torch.device) -> None:
        shape = (self.size + 1, self.row_bytes // self._word.itemsize)
        self.table = torch.empty(shape, dtype=TORCH_DTYPES[self._word], device=device)
        self.table[self.size].zero_()

    def _reserve_rows(
        self, transfer: TransferBatch, first: int, count: int, fill: Callable[[Array], None]
    ) -> StoreSent:
        """Reserve `count` rows in the transfer, which `fill` writes. They are for row `first % size` on."""
        number = transfer.reserve_internal((count, self.table.shape[1]), self._word, fill)

        def store(sent: Sequence[torch.Tensor]) -> None:
            row = first % self.size
            before_end = min(count, self.size - row)
            self.table[row : row + before_end] = sent[number][:before_end]
            if before_end < count:
                self.table[: count - before_end] = sent[number][before_end:]

        return store


class RowRing(_DeviceRing):
    """Holds some fields of a task side by side. A step lies in row `rank % size`."""

    def __init__(self, steps: Steps, layout: TableLayout, size: int) -> None:
        super().__init__(size, layout.row_bytes)
        self._columns = [(offset, steps.fields[path]) for path, offset in layout.offsets.items()]
        self._gatherer = steps.gatherer(tuple(layout.offsets))

    def load(self, transfer: TransferBatch, ids: Ids, first: int) -> StoreSent:
        """Add steps whose ranks go on from `first` to the transfer, and return what stores them."""

        def fill(rows: Array) -> None:
            arrays = [np.empty((len(ids), *field.shape), field.dtype) for _, field in self._columns]
            self._gatherer.gather(ids, arrays)
            for (offset, field), array in zip(self._columns, arrays, strict=True):
                one_value = np.dtype((np.void, field.row_bytes))
                column: Array = np.ndarray(len(ids), one_value, rows, offset, strides=(self.row_bytes,))
                column[:] = np.frombuffer(array, one_value)

        return self._reserve_rows(transfer, first, len(ids), fill)


class FrameRingFull(Exception):
    """The steps have more frames than their ring was made for. `frames_per_step` is the room to allow."""

    def __init__(self, pool: str, frames_per_step: float) -> None:
        self.pool = pool
        self.frames_per_step = frames_per_step


class FrameRing(_DeviceRing):
    """Holds each frame once, for all the deduplicated fields that share one pool of frames.

    The numbers that a task gives its frames have gaps. So the ring numbers the frames anew as it loads them,
    and the frame with the serial number `s` lies in row `s % size`. The host remembers which serial numbers
    each of the mirror's `step_count` steps needs.
    """

    def __init__(
        self, steps: Steps, fields: dict[Path, Frames], step_count: int, frames_per_step: float
    ) -> None:
        self._fields = fields
        self._step_count = step_count
        first_path, self._frames = next(iter(fields.items()))
        field = steps.fields[first_path]
        self._stack = field.stack
        # One step stores at most `lanes` frames, so this leaves room for the frames of two more steps.
        size = int(step_count * frames_per_step) + 2 * self._frames.lanes
        super().__init__(size, field.row_bytes // field.stack)
        self._next_serial = 0
        self._needed_from = 0  # No step in the mirror needs a lower serial number.
        # The loaded frames that later steps may use too. Row 0 has the task's numbers for them, sorted, and
        # row 1 has their serial numbers.
        self._recent: Ids = np.empty((2, 0), np.int64)

    def allocate(self, device: torch.device) -> None:
        super().allocate(device)
        # The serial numbers, by a step's row in the mirror, the field, and the position in the stack.
        self._serials = np.zeros((self._step_count + 1, len(self._fields), self._stack), np.int64)

    def rows_for(self, path: Path, step_rows: Ids) -> Ids:
        """Return the rows that hold a field's frames, for the steps that are in those rows of the mirror."""
        rows: Ids = self._serials[step_rows, [*self._fields].index(path)] % self.size
        rows[step_rows == self._step_count] = self.size  # Padding gets the row of zeros.
        return rows.ravel()

    def load(self, transfer: TransferBatch, ids: Ids, first: int, start: int) -> StoreSent:
        """Add to the transfer the frames that those steps need and the ring lacks.

        Their ranks go on from `first`. Afterwards the mirror will hold the ranks from `start` on.
        """
        references = np.stack([frames.references(ids) for frames in self._fields.values()], axis=1)
        numbers, inverse = np.unique(references.ravel(), return_inverse=True)
        # Keep only the recent frames that these steps can refer to, and that the ring has not overwritten.
        in_reach = self._recent[0] >= (ids[0] - self._frames.reach) * self._frames.lanes
        in_ring = self._recent[1] >= self._next_serial - self.size
        recent = self._recent[:, in_reach & in_ring]
        # A search may end past the last of the recent frames, so a value is appended for it to find.
        positions = recent[0].searchsorted(numbers)
        is_new = np.append(recent[0], -1)[positions] != numbers
        new_numbers = numbers[is_new]
        first_serial = self._next_serial
        serials = np.where(is_new, first_serial + is_new.cumsum() - 1, np.append(recent[1], 0)[positions])
        self._next_serial += len(new_numbers)
        self._require_room(int(serials.min()), start, first, first + len(ids))
        self._recent = np.insert(recent, positions[is_new], [new_numbers, serials[is_new]], axis=1)
        self._serials[np.arange(first, first + len(ids)) % self._step_count] = serials[inverse].reshape(
            references.shape
        )
        fill = partial(self._frames.gather, new_numbers)
        return self._reserve_rows(transfer, first_serial, len(new_numbers), fill)

    def _require_room(self, lowest_serial: int, start: int, first: int, stop: int) -> None:
        """Raise `FrameRingFull` if the new frames would overwrite some that are still needed, or nearly so.

        The mirror keeps its steps from `start` to before `first`, and is loading those from there to before
        `stop`. Those need no frame below `lowest_serial`.
        """
        self._needed_from = min(self._needed_from, lowest_serial)
        if self._next_serial - self._needed_from <= self.size:
            return
        # The bound may be out of date, so look at the steps that are kept. They may wrap round the ring.
        row = start % self._step_count
        end = row + max(first - start, 0)
        before_wrap = self._serials[row : min(end, self._step_count)]
        after_wrap = self._serials[: max(end - self._step_count, 0)]
        self._needed_from = min(int(kept.min(initial=lowest_serial)) for kept in (before_wrap, after_wrap))
        used = self._next_serial - self._needed_from
        # A sixteenth must be left, or every load would look at all steps again. The new ring gets a quarter
        # more than is used now.
        if used > self.size - self.size // 16:
            raise FrameRingFull(self._frames.pool, 1.25 * used / (stop - start))


class Mirror:
    """The steps of one task whose ranks go from `start` to before `stop`, with its present fields."""

    def __init__(self, steps: Steps, device: torch.device, resident: Resident) -> None:
        self._device, self._erased = device, steps.erased
        self._layout = mirror_layout(steps, resident)
        self._frames_per_step = dict.fromkeys(self._layout.pools, _FRAMES_PER_STEP)
        self._allocate(steps)

    def ranks(self, ids: Ids) -> Ids:
        """Return the ranks of steps that are not erased, and -1 for padding."""
        return ids - self._erased.count_below(ids) if self._erased else ids

    def _ranked_bounds(self, steps: Steps) -> tuple[int, int]:
        start, stop = steps.bounds()
        return start - self._erased.count(0, start), stop - self._erased.count(0, stop)

    def _allocate(self, steps: Steps) -> None:
        """Replace the tables with empty ones. The old ones are freed first, so their memory can be reused."""
        # The task's `revision` when the tables were made. It is None while they are invalid.
        self._revision: int | None = None
        self.rows: list[RowRing] = []
        self.frames: dict[str, FrameRing] = {}
        self.start = self.stop = 0
        start, stop = self._ranked_bounds(steps)
        # The most steps that the mirror has room for.
        self.size = size = steps.capacity or (stop - start) * 3 // 2 + _LEAST_ROWS
        rows = [RowRing(steps, table, size) for table in self._layout.tables]
        frames = {
            pool: FrameRing(steps, fields, size, self._frames_per_step[pool])
            for pool, fields in self._layout.pools.items()
        }
        rings = [*rows, *frames.values()]
        self._step_bytes = sum(ring.row_bytes for ring in rings)
        needed = sum((ring.size + 1) * ring.row_bytes for ring in rings)
        try:
            # On the CPU a huge allocation may succeed, since the system promises more memory than it has.
            if needed > (system.memory_bytes() if self._device.type == "cpu" else 2**62):
                raise MemoryError
            # A tensor that is made in inference mode could not be written to outside it.
            with torch.inference_mode(False):
                for ring in rings:
                    ring.allocate(self._device)
        except (RuntimeError, MemoryError) as error:
            for ring in rings:
                vars(ring).pop("table", None)  # The traceback would keep the table's memory in use.
            cause = f" ({error!s:.200})" if error.args else ""
            raise ArgumentError(
                f"a mirror of {size:,} steps of task {steps.name!r} needs {needed:,} bytes, and "
                f"{self._device} has no such room; name fewer fields in resident=, pass resident=False, or "
                f"give the task a smaller capacity with resize{cause}"
            ) from error
        self.rows, self.frames = rows, frames
        self._revision = steps.revision

    def cover(self, steps: Steps, lowest: int, highest: int) -> bool:
        """Load what is needed for the mirror to hold the ranks from `lowest` to before `highest`.

        Returns False if that is impossible, because some of them have been evicted.
        """
        if self._revision == steps.revision and self.start <= lowest and highest <= self.stop:
            return True
        while True:
            start, stop = self._ranked_bounds(steps)
            fits = stop - start <= self.size and steps.capacity in (None, self.size)
            if self._revision != steps.revision or not fits:
                self._allocate(steps)
            first = min(start, lowest)
            if self.stop < first:  # Every step that the mirror holds is evicted.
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
        """Copy the ranks from `first` to before `last` to the device, over the oldest that are there."""
        # If the load is interrupted, the mirror stays invalid, and is filled anew at its next use.
        revision, self._revision = self._revision, None
        self.start = max(self.start, last - self.size)
        first = max(first, last - self.size)
        ids = self._erased.others_at(np.arange(first, last))
        transfer = TransferBatch(self._device)
        stores = [ring.load(transfer, ids, first) for ring in self.rows]
        stores += [ring.load(transfer, ids, first, self.start) for ring in self.frames.values()]
        sent = transfer.send()
        for store in stores:
            store(sent)
        self.stop = last
        self._revision = revision


class MirrorCache:
    """The mirrors of one `OnDevice` in one process, by task. Threads use them one at a time."""

    def __init__(self, device: torch.device, resident: Resident) -> None:
        self._device = device
        self._resident = resident
        self._mirrors: WeakKeyDictionary[Steps, Mirror] = WeakKeyDictionary()
        self._lock = threading.RLock()
        self._is_busy = False
        self._is_cuda = device.type == "cuda"
        self._last_stream: Any = None  # The CUDA stream of the previous caller.
        self._uses = 0  # The calls of `use` since the last `_drop_retired`.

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
                # `_drop_retired` looks at every mirror, so it runs less often the more mirrors there are.
                if self._uses > 8 * len(self._mirrors):
                    self._drop_retired()
                if self._is_cuda:
                    self._follow_last_stream()
                return function(*arguments)
            finally:
                self._is_busy = False

    def _follow_last_stream(self) -> None:
        """Have the current CUDA stream wait for the previous caller's, before it works on the mirrors."""
        stream = torch.cuda.current_stream(self._device)
        if self._last_stream is not None and stream != self._last_stream:
            stream.wait_stream(self._last_stream)
            for tensor in self._tensors():
                tensor.record_stream(stream)  # Or PyTorch could reuse its memory while this stream reads it.
        self._last_stream = stream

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
        return [ring.table for each in self._mirrors.values() for ring in [*each.rows, *each.frames.values()]]
