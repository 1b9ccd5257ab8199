"""The tables of a mirror. Each is a ring of rows on the device, followed by a row of zeros for padding.

A ring is filled in two stages, so that all rings of a mirror share one transfer. Its `load` reserves the new
rows in a `TransferBatch`, and returns a function that copies them into the table once they are sent.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from mmreplay._sampling.steps import Frames, Steps
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Path
from mmreplay.integrations.torch._routes import TableLayout
from mmreplay.integrations.torch._transfer import TORCH_DTYPES, TransferBatch, widest_word

StoreSent = Callable[[Sequence[torch.Tensor]], None]
"""Copies new rows into a ring's table. It takes what `TransferBatch.send` has returned."""


class _DeviceRing:
    """A ring of `size` rows. It takes no memory on the device until `allocate` is called."""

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
        """Have `count` rows sent, which `fill` writes. They go into the ring from row `first % size` on."""
        spec = (count, self.table.shape[1]), self._word
        number = transfer.reserve([spec], lambda arrays: fill(arrays[0]), for_user=False)

        def store(sent: Sequence[torch.Tensor]) -> None:
            row = first % self.size
            before_end = min(count, self.size - row)
            self.table[row : row + before_end] = sent[number][:before_end]
            if before_end < count:
                self.table[: count - before_end] = sent[number][before_end:]

        return store


class RowRing(_DeviceRing):
    """Holds some fields of a task side by side. The step `id` lies in row `id % size`."""

    def __init__(self, steps: Steps, layout: TableLayout, size: int) -> None:
        super().__init__(size, layout.row_bytes)
        self._columns = [(offset, steps.fields[path]) for path, offset in layout.offsets.items()]
        self._gatherer = steps.gatherer(tuple(layout.offsets))

    def load(self, transfer: TransferBatch, ids: Ids) -> StoreSent:
        """Have the steps with those consecutive ids sent."""

        def fill(rows: Array) -> None:
            arrays = [np.empty((len(ids), *field.shape), field.dtype) for _, field in self._columns]
            self._gatherer.gather(ids, arrays)
            for (offset, field), array in zip(self._columns, arrays, strict=True):
                one_value = np.dtype((np.void, field.row_bytes))
                column: Array = np.ndarray(len(ids), one_value, rows, offset, strides=(self.row_bytes,))
                column[:] = np.frombuffer(array, one_value)

        return self._reserve_rows(transfer, int(ids[0]), len(ids), fill)


class FrameRingFull(Exception):
    """The steps have more frames than their ring was made for. It says how many to allow for each step."""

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
        size = int(step_count * frames_per_step) + 2 * self._frames.lanes
        super().__init__(size, field.row_bytes // field.stack)
        self._next_serial = 0
        self._needed_from = 0  # No step in the mirror needs a lower serial number.
        # The loaded frames that later steps may use too: their sorted numbers, above their serial numbers.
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

    def load(self, transfer: TransferBatch, ids: Ids, start: int) -> StoreSent:
        """Have the frames sent that the steps with those consecutive ids need, and that the ring lacks.

        Afterwards the mirror will hold the steps from `start` to the last of the ids.
        """
        references = np.stack([frames.references(ids) for frames in self._fields.values()], axis=1)
        numbers, inverse = np.unique(references.ravel(), return_inverse=True)
        in_reach = self._recent[0] >= (ids[0] - self._frames.reach) * self._frames.lanes
        in_ring = self._recent[1] >= self._next_serial - self.size
        recent = self._recent[:, in_reach & in_ring]
        # A search may end past the last of the recent frames, so a value is appended for it to find.
        found = recent[0].searchsorted(numbers)
        is_new = np.append(recent[0], -1)[found] != numbers
        new_numbers = numbers[is_new]
        first_serial = self._next_serial
        serials = np.where(is_new, first_serial + is_new.cumsum() - 1, np.append(recent[1], 0)[found])
        self._next_serial += len(new_numbers)
        self._require_room(int(serials.min()), start, int(ids[0]), int(ids[-1]) + 1)
        self._recent = np.insert(recent, found[is_new], [new_numbers, serials[is_new]], axis=1)
        self._serials[ids % self._step_count] = serials[inverse].reshape(references.shape)
        return self._reserve_rows(
            transfer, first_serial, len(new_numbers), lambda rows: self._frames.gather(new_numbers, rows)
        )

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
        # Some room must be left, or every load would look at all steps again.
        if used > self.size - self.size // 16:
            raise FrameRingFull(self._frames.pool, 1.25 * used / (stop - start))
