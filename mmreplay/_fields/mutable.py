"""A task's mutable fields, which are read and written a whole step at a time.

Invariants:
- Every read of a mutable value goes through the update journal, which the kernel implements. The values that
  one call reads for a step are either all from before an update or all from after it.
- Each step's mutable values have one checksum, which is updated with them. It can disagree with them only
  after a power cut, in a copy that was made of a running buffer, or through damage.
- A task from release 1 or 2 has no such checksums until it is first updated, or its mutable fields change.
"""

from collections.abc import Mapping

import numpy as np

from mmreplay._fields.columns import ColumnSet
from mmreplay._format.arrays import ArraySpec
from mmreplay._format.layout import Layout
from mmreplay._format.links import Words
from mmreplay._kernel import core
from mmreplay._util import system
from mmreplay._util.arrays import Array, Ids, Mask
from mmreplay._util.classes import lazy_property
from mmreplay._util.retries import StaleRead, StalledProcess, polls
from mmreplay._util.trees import Path

_UPDATER_PATIENCE_S = 0.05  # An updater that keeps its lock for longer is taken to be stopped.


class MutableValues:
    """Reads, checks and updates a task's mutable fields. It is safe to use from several threads."""

    def __init__(self, layout: Layout, columns: ColumnSet, task_id: int) -> None:
        self._layout, self._columns = layout, columns
        self.arrays = {path: stored.array for path, stored in layout.mutable_fields.items()}
        self.journal = core.UpdateJournal(columns.cursor, layout.update_journal(task_id))
        self.is_prepared = False  # Whether `prepare` has run, so that this process may update.
        for path, array in self.arrays.items():
            self.journal.add_column(columns[array], layout.stored[path].number)
        if layout.mutable_checksums is not None and layout.mutable_number is not None:
            self.journal.add_column(columns[layout.mutable_checksums], layout.mutable_number)

    # Reading

    def read(self, outs: Mapping[ArraySpec, Array], start: int, stop: int) -> None:
        """Read a run of rows from some of the layout's `mutable_arrays`, each into its array in `outs`."""
        columns = tuple(self._columns[array] for array in outs)
        began = self.journal.sequence()
        for array, out in outs.items():
            self._columns.read(array, start, stop, out)
        # If an update has come in between, this copies its steps again.
        self.journal.mend(began, columns, np.arange(start, stop), list(outs.values()))

    def read_all(self, start: int, stop: int) -> dict[ArraySpec, Array]:
        """Return a run of rows from each of the layout's `mutable_arrays`."""
        rows = {array: array.field.form.empty((stop - start,)) for array in self._layout.mutable_arrays}
        self.read(rows, start, stop)
        return rows

    def read_checked(self, start: int, stop: int) -> tuple[dict[Path, Array], Words]:
        """Return the values of a run of steps, and each step's stored checksum minus its computed one."""
        rows = self.read_all(start, stop)
        values = {path: rows[array] for path, array in self.arrays.items()}
        if self._layout.mutable_checksums is None:
            return values, np.zeros(stop - start, np.uint32)
        differences = rows[self._layout.mutable_checksums] - self.checksums(values, start, stop)
        differences[self._columns.erased.mask(start, stop)] = 0
        return values, differences

    def check(self, start: int, stop: int) -> Mask:
        """Return whether each step's values match their checksum."""
        if self._layout.mutable_checksums is None:
            return np.ones(stop - start, bool)
        return self.are_intact(self.read_checked(start, stop)[1])

    def are_intact(self, differences: Words) -> Mask:
        """Return which steps are intact, from the differences that `read_checked` has just returned.

        Raise `StaleRead` if there is a difference and the task has changed, since that may explain it.
        """
        cursor = self._columns.cursor
        if differences.any() and cursor.revision != cursor.known_revision:
            raise StaleRead  # A change of fields may have put other checksums in their place.
        intact: Mask = differences == 0
        return intact

    def checksums(self, values: Mapping[Path, Array], start: int, stop: int) -> Words:
        """Compute the checksums for a run of steps. `values` must have all their mutable fields.

        Each is the step's own checksum, plus the CRC of each mutable value times an odd number for its field.
        """
        checksums: Words = self._columns[self._layout.links].read(start, stop)[:, 0].copy()
        for path in self.arrays:
            core.add_digests(checksums, values[path], 2 * self._layout.stored[path].number + 1)
        return checksums

    # Writing

    @lazy_property
    def _updater(self) -> core.Updater:
        """The kernel's updater. Raise `StaleRead` if this layout has no checksums for mutable values yet."""
        if self._layout.mutable_checksums is None:
            raise StaleRead
        return core.Updater(
            self._columns[self._layout.links],
            self._columns[self._layout.mutable_checksums],
            tuple(self._columns[array] for array in self.arrays.values()),
        )

    def prepare(self) -> None:
        """Give the journal the room that an update of these fields needs.

        The caller holds the metadata lock, and the task must have checksums for its mutable values.
        """
        directory, name, size_bytes = self.journal.directory, self.journal.name, self._updater.journal_bytes
        # A journal that is larger already must not shrink, since other processes have it mapped.
        if directory.has(name, size_bytes, True):  # True allows a larger size.
            size_bytes = system.stat_in(directory, name).st_size
        directory.allocate(name, size_bytes)
        self._updater.open()
        self.is_prepared = True

    def update(self, ids: Ids, values: Mapping[Path, Array]) -> None:
        """Overwrite some fields of these steps. Ids outside the stored range are skipped."""
        columns = tuple([self._columns[self.arrays[path]] for path in values])
        self._updater.update(ids, columns, tuple(values.values()))

    def finish_update(self) -> None:
        """Copy to the chunks what a dead updater has left in the journal."""
        # The sequence number is odd while an update is unfinished.
        if self._layout.mutable_checksums is not None and self.journal.sequence() % 2:
            self._updater.finish()

    def await_updaters(self) -> None:
        """Wait for a running update, or finish a dead updater's. Raise `StalledProcess` if it is stuck."""
        if self._layout.mutable_checksums is None:
            return
        if not any(self._updater.finish() for _ in polls(_UPDATER_PATIENCE_S)):
            raise StalledProcess

    def recover(self) -> None:
        """Repair the journal after a kill or a power cut. No writer may be attached."""
        if self._layout.mutable_checksums is not None:
            self._updater.recover()
