"""The tables of a mirror: rings of rows on the device, each with a row of zeros after it for padding."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from mmreplay._sampling.steps import Frames, Steps
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Path
from mmreplay.integrations.torch._cuts import DTYPES, word_for
from mmreplay.integrations.torch._routes import Packing
from mmreplay.integrations.torch._transfer import TransferBatch

Arrival = Callable[[Sequence[torch.Tensor]], None]
"""To be called with the cargo, once that is sent."""


class _Ring:
    table: torch.Tensor

    def __init__(self, size: int, row_bytes: int) -> None:
        self.size, self.row_bytes = size, row_bytes
        self._word = word_for(row_bytes)

    def allocate(self, device: torch.device) -> None:
        shape = (self.size + 1, self.row_bytes // self._word.itemsize)
        self.table = torch.empty(shape, dtype=DTYPES[self._word], device=device)
        self.table[self.size].zero_()

    def _book(self, cargo: TransferBatch, first: int, count: int, fill: Callable[[Array], None]) -> Arrival:
        form = (count, self.table.shape[1]), self._word
        number = cargo.book([form], lambda arrays: fill(arrays[0]), False)

        def arrive(sent: Sequence[torch.Tensor]) -> None:
            place = first % self.size
            part = min(count, self.size - place)
            self.table[place : place + part] = sent[number][:part]
            if part < count:
                self.table[: count - part] = sent[number][part:]

        return arrive


class RowRing(_Ring):
    """Step `id` lies in row `id % size`."""

    def __init__(self, steps: Steps, packing: Packing, size: int) -> None:
        super().__init__(size, packing.row_bytes)
        self._places = [(offset, steps.fields[path]) for path, offset in packing.offsets.items()]
        self._gatherer = steps.gatherer(tuple(packing.offsets))

    def load(self, cargo: TransferBatch, ids: Ids) -> Arrival:
        def fill(rows: Array) -> None:
            arrays = [np.empty((len(ids), *field.shape), field.dtype) for _, field in self._places]
            self._gatherer.gather(ids, arrays)
            for (offset, field), array in zip(self._places, arrays, strict=True):
                whole = np.dtype((np.void, field.row_bytes))
                np.ndarray(len(ids), whole, rows, offset, (self.row_bytes,))[:] = np.frombuffer(array, whole)

        return self._book(cargo, int(ids[0]), len(ids), fill)


class Outgrown(Exception):
    """The steps have more frames than their ring was made for."""

    def __init__(self, pool: str, frames_a_step: float) -> None:
        self.pool, self.frames_a_step = pool, frames_a_step


class FrameRing(_Ring):
    """The frames of the fields that share them, each once. They get serial numbers as they are loaded."""

    def __init__(
        self, steps: Steps, fields: dict[Path, Frames], step_count: int, frames_a_step: float
    ) -> None:
        self._fields, self._step_count = fields, step_count
        self._frames = next(iter(fields.values()))
        field = steps.fields[next(iter(fields))]
        self._stack = field.stack
        super().__init__(
            int(step_count * frames_a_step) + 2 * self._frames.lanes, field.row_bytes // field.stack
        )
        self._loaded = self._needed_from = 0  # No step in the mirror needs a lower serial number.
        self._recent: Ids = np.empty(
            (2, 0), np.int64
        )  # Frames within reach: their numbers in order, and serials.

    def allocate(self, device: torch.device) -> None:
        super().allocate(device)
        # By the step's row in the mirror.
        self._serials = np.zeros((self._step_count + 1, len(self._fields), self._stack), np.int64)

    def rows_for(self, path: Path, places: Ids) -> Ids:
        """Those that hold the frames of the steps in these rows of the mirror."""
        rows: Ids = self._serials[places, [*self._fields].index(path)] % self.size
        rows[places == self._step_count] = self.size
        return rows.ravel()

    def load(self, cargo: TransferBatch, ids: Ids, start: int) -> Arrival:
        """The mirror will hold the steps from `start` to the last of these."""
        references = np.stack([frames.references(ids) for frames in self._fields.values()], axis=1)
        numbers, inverse = np.unique(references.ravel(), return_inverse=True)
        in_reach = self._recent[0] >= (ids[0] - self._frames.reach) * self._frames.lanes
        recent = self._recent[:, in_reach & (self._recent[1] >= self._loaded - self.size)]
        found = recent[0].searchsorted(numbers)
        is_new = np.append(recent[0], -1)[found] != numbers
        serials = np.where(is_new, self._loaded + is_new.cumsum() - 1, np.append(recent[1], 0)[found])
        first, new = self._loaded, numbers[is_new]
        self._loaded += len(new)
        self._require_room(int(serials.min()), start, int(ids[0]), int(ids[-1]) + 1)
        self._recent = np.insert(recent, found[is_new], [new, serials[is_new]], axis=1)
        self._serials[ids % self._step_count] = serials[inverse].reshape(references.shape)
        return self._book(cargo, first, len(new), lambda rows: self._frames.gather(new, rows))

    def _require_room(self, lowest: int, start: int, first: int, stop: int) -> None:
        self._needed_from = min(self._needed_from, lowest)
        if self._loaded - self._needed_from <= self.size:
            return
        place = start % self._step_count
        end = place + max(first - start, 0)
        kept = (
            self._serials[place : min(end, self._step_count)],
            self._serials[: max(end - self._step_count, 0)],
        )
        self._needed_from = min(int(serials.min(initial=lowest)) for serials in kept)
        # Some room must be left, or every load would look at all steps again.
        if (used := self._loaded - self._needed_from) > self.size - self.size // 16:
            raise Outgrown(self._frames.pool, 1.25 * used / (stop - start))
