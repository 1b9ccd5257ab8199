"""`WriterRegistry`: lets a handle's writers go on with their episodes after a rewind, even in a new process.

A checkpoint holds where each open writer stood. A writer has no name, so it is known by its task, its kind
and its place in the order of creation. After a rewind, the open writers take the saved places in that order,
and writers that are made later take those that are left.
"""

import itertools
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Protocol

import numpy as np

from mmreplay._format.checkpoint import SavedWriter
from mmreplay._util import system
from mmreplay._util.arrays import Ids

_Key = tuple[str, str]  # A task's name and a kind of writer.


class Resumable(Protocol):
    """What the registry needs of a `StreamAppender`."""

    def last_ids(self) -> Ids:
        """Return the id of each stream's newest step, or -1."""

    def go_on_after_rewind(self, ids: Ids, is_restored: bool) -> None:
        """Continue the streams from these steps, where that is right."""

    def cut(self) -> None:
        """Leave every stream's open episode without an end."""


class _Entry(NamedTuple):
    """An open writer. `took` has the ids that the last rewind gave it, if it gave any."""

    key: _Key
    order: int
    took: Ids | None = None


class WriterRegistry:
    """The open writers of one handle, and the saved places that no writer has taken yet."""

    def __init__(self, timeline: Callable[[], int]) -> None:
        """`timeline` returns the buffer's present one."""
        self._timeline = timeline
        self._open: weakref.WeakKeyDictionary[Resumable, _Entry] = weakref.WeakKeyDictionary()
        self._orders = itertools.count()
        self._waiting: dict[_Key, list[Ids]] = {}
        self._is_restored = False  # Whether the user has said that the environments are restored.
        self._restored_in = (0, 0)  # The lineage and the timeline that the saved places are for.

    def add(self, writer: Resumable, task: str, kind: str) -> None:
        """Register a new writer, and give it the next saved place of its kind if there is one."""
        self._open[writer] = _Entry((task, kind), next(self._orders))
        self._give_place(writer)

    def add_resumed(self, writer: Resumable, task: str, kind: str, last_ids: Ids) -> None:
        """Register a writer that was given `after=`. Those steps are taken from any that got them unasked."""

        def overlaps(ids: Ids) -> bool:
            return bool(np.isin(ids[ids >= 0], last_ids).any())

        for other, entry in self._in_order():
            is_unused = entry.took is not None and np.array_equal(entry.took, other.last_ids())
            if entry.key[0] == task and is_unused and overlaps(other.last_ids()):
                other.cut()
        for key, places in self._free_places().items():
            if key[0] == task:
                places[:] = [ids for ids in places if not overlaps(ids)]
        self._open[writer] = _Entry((task, kind), next(self._orders))

    def remove(self, writer: Resumable) -> None:
        self._open.pop(writer, None)

    def save(self) -> list[SavedWriter]:
        """Return where the writers stand. Saved places that none has taken yet are saved again."""
        places: dict[_Key, list[Ids]] = {}
        for writer, entry in self._in_order():
            places.setdefault(entry.key, []).append(writer.last_ids())
        for key, waiting in self._free_places().items():
            places.setdefault(key, []).extend(waiting)
        return [
            SavedWriter(*key, ids.tolist())
            for key, of_key in places.items()
            if any((ids >= 0).any() for ids in of_key)
            for ids in of_key
        ]

    def restore(self, saved: list[SavedWriter], is_restored: bool, timeline: int) -> None:
        """Hand out the places that a checkpoint holds. A rewind to it has just begun that timeline."""
        waiting: dict[_Key, list[Ids]] = {}
        for task, kind, last_ids in saved:
            waiting.setdefault((task, kind), []).append(np.array(last_ids, np.int64))
        self._restored_in = system.lineage(), timeline
        self._waiting, self._is_restored = waiting, is_restored
        for writer, _ in self._in_order():
            self._give_place(writer)

    def _free_places(self) -> dict[_Key, list[Ids]]:
        """Return the places that no writer has taken.

        A forked child must leave them to its parent, and after another's rewind their ids mean other steps.
        """
        if any(self._waiting.values()) and self._restored_in != (system.lineage(), self._timeline()):
            self._waiting = {}
        return self._waiting

    def _in_order(self) -> list[tuple[Resumable, _Entry]]:
        """Return the open writers, oldest first. Other threads may be making and closing some."""
        writers = filter(None, (reference() for reference in self._open.keyrefs()))
        entries = ((writer, self._open.get(writer)) for writer in writers)
        return sorted(((writer, entry) for writer, entry in entries if entry), key=lambda item: item[1].order)

    def _give_place(self, writer: Resumable) -> None:
        with suppress(KeyError, IndexError):  # No place is left, or another thread has closed the writer.
            entry = self._open[writer]
            writer.go_on_after_rewind(self._free_places()[entry.key].pop(0), self._is_restored)
            if self._timeline() != self._restored_in[1]:
                writer.cut()  # Another rewind has come in between, so it may have joined other steps.
            self._open[writer] = entry._replace(took=writer.last_ids())
