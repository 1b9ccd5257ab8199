"""Reading the chosen steps of a task one episode at a time, however its streams interleave.

Only an episode that is whole in the source can be *joined*, which makes one ended episode of its chosen
steps. Of any other episode, each run of consecutive chosen steps is read by itself, and keeps its position.
So what is not whole in the source is never whole in the copy.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mmreplay._engine.copies.steps.source import LogAccess, StepsToCopy, for_fields, read_checked
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.query.identities import StepIndex, identity_rows
from mmreplay._sampling.steps import WindowRule, episode_ends
from mmreplay._schema.fields import Field, image_codec
from mmreplay._schema.labels import DISCARDED, NO_IDS, Label, move_labels
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.runs import find
from mmreplay._util.trees import Path

_ROWS_AT_ONCE = 1 << 16  # How many steps are sorted into episodes together.


class CopiedEpisode(NamedTuple):
    """One episode on its way to another task, or a run of steps from one that is not joined.

    Attributes:
        first_id: The id of the episode's first step in the source. Errors name the episode by it.
        values: The steps' values by field, as `conform` takes them.
        files: The stored files of each of the source's image fields.
        labels: Every label that the source has, with this episode's value, if it has one, under the id 0.
        identities: Each step's row for the destination's array `identities`.
        first_position: The position that the first step gets in the copy.
        has_ended: Whether the episode ends at the last step.
        has_gaps: Whether steps were left out between the first and the last.
    """

    first_id: int
    values: dict[Path, Any]
    files: dict[Path, Array]
    labels: dict[str, Label]
    identities: Ids
    first_position: int
    has_ended: bool
    has_gaps: bool

    @property
    def length(self) -> int:
        return len(self.identities)


class _StoredEpisode(NamedTuple):
    """The steps that the source has of one episode, apart from those that came after the choice."""

    first_id: int
    ids: Ids
    first_position: int  # That of `ids[0]`.
    has_ended: bool


class ChosenEpisodes:
    """The episodes that have a chosen step, in the order of their first ids. It takes 16 bytes for each."""

    def __init__(self, access: LogAccess, steps: StepsToCopy) -> None:
        self._access, self._steps = access, steps
        first_ids, last_ids = [NO_IDS], [NO_IDS]
        for ids, firsts in steps.scan(access, lambda log, ids: log.links.first_ids(ids), _ROWS_AT_ONCE):
            firsts, lasts = _last_of_each(firsts, ids)
            first_ids.append(firsts)
            last_ids.append(lasts)
        # An episode is found by its last chosen step, since that one is evicted last.
        _, self._last_ids = _last_of_each(np.concatenate(first_ids), np.concatenate(last_ids))
        # For each episode, the id of the last step that an earlier copy has dealt with, or -1.
        self._copied_up_to = np.full(len(self._last_ids), -1)

    def positions(self) -> Iterator[Ids]:
        """Yield the positions that the chosen steps have in each episode. Only the index is read."""
        for last_id in self._last_ids.tolist():
            stored = self._access(self._stored_episode, last_id)
            if stored is not None:
                yield stored.first_position + np.flatnonzero(self._steps.ids.contains(stored.ids))

    def leave_out_copied(self, copied: StepIndex, has_evicted: bool, as_copied: Callable[[Ids], Ids]) -> None:
        """Leave out what the destination has already, and the episodes that a writer may still add to.

        `as_copied` turns the fingerprints of the source's steps into those that their copies would have. If
        the destination `has_evicted` steps, the episodes before the oldest one that it has are left out too.
        Otherwise each call would copy them again, and evict the newer ones.
        """

        def look_up(log: TaskLog, last_id: int) -> tuple[int, bool]:
            stored = self._stored_episode(log, last_id)
            if stored is None:
                return -1, False
            _, is_copied = find(copied.fingerprints, as_copied(identity_rows(log, stored.ids)[:, 1]))
            return int(stored.ids[is_copied].max(initial=-1)), stored.has_ended or _is_cut(log, stored.ids)

        is_kept = np.zeros(len(self._last_ids), bool)
        for row, last_id in enumerate(self._last_ids.tolist()):
            self._copied_up_to[row], is_kept[row] = self._access(look_up, last_id)
        if has_evicted and len(is_kept):
            is_kept[: (self._copied_up_to >= 0).argmax()] = False
        is_kept &= self._copied_up_to < self._last_ids
        self._last_ids, self._copied_up_to = self._last_ids[is_kept], self._copied_up_to[is_kept]

    def read(self, fields: Mapping[Path, Field], join: bool) -> Iterator[CopiedEpisode]:
        """Yield the episodes, unless they are evicted first. Each step is checked against its checksum.

        `fields` are the destination's. Values stay encoded only for those that have the same encoding.
        """
        for last_id, copied_up_to in zip(self._last_ids.tolist(), self._copied_up_to.tolist(), strict=True):
            yield from self._access(self._read_episode, last_id, copied_up_to, fields, join)

    def _read_episode(
        self, log: TaskLog, last_id: int, copied_up_to: int, fields: Mapping[Path, Field], join: bool
    ) -> list[CopiedEpisode]:
        # The labels are read first. Afterwards the steps may be evicted, and their labels gone.
        known = {name: label for name, label in log.labels.now().items() if name != DISCARDED}
        stored = self._stored_episode(log, last_id)
        if stored is None:
            return []
        labels = move_labels(known, np.array([stored.first_id]), np.zeros(1, np.int64))
        rows = np.flatnonzero(self._steps.ids.contains(stored.ids) & (stored.ids > copied_up_to))
        is_joined = join and stored.has_ended and stored.first_position == 0 and copied_up_to < 0
        episodes = []
        for run in [rows] if is_joined else np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1):
            ids = stored.ids[run]
            as_stored = read_checked(log, ids)
            episodes.append(
                CopiedEpisode(
                    first_id=stored.first_id,
                    values=for_fields(log, ids, as_stored, fields),
                    files={path: as_stored[path] for path, field in log.fields.items() if image_codec(field)},
                    labels=labels,
                    identities=identity_rows(log, ids),
                    first_position=0 if is_joined else stored.first_position + int(run[0]),
                    has_ended=is_joined or bool(stored.has_ended and ids[-1] == stored.ids[-1]),
                    has_gaps=bool(run[-1] - run[0] >= len(run)),
                )
            )
        return episodes

    def _stored_episode(self, log: TaskLog, id: int) -> _StoredEpisode | None:
        """Follow the index through the episode of a step. Return None if that step is evicted or erased."""
        if id < log.bounds()[0] or log.erased.count(id, id + 1):
            return None
        step = np.array([id])
        oldest, first_position = log.links.seek(step, np.zeros(1, np.int64))
        _, last_position = episode_ends(log.links, step)
        windows, counts = log.links.after(oldest, int(last_position[0] - first_position[0]) + 1, cross=False)
        ids = windows[0, : counts[0]]
        # An end that came after the choice does not count, since the selection has not seen those steps.
        ids = ids[ids < self._steps.stop]
        first_id = int(log.links.first_ids(step)[0])
        return _StoredEpisode(first_id, ids, int(first_position[0]), bool(log.ends_episode(ids[-1:])[0]))


def _last_of_each(first_ids: Ids, ids: Ids) -> tuple[Ids, Ids]:
    """Return the distinct first ids in ascending order, and the last of the `ids` that goes with each."""
    distinct, rows = np.unique(first_ids[::-1], return_index=True)
    return distinct, ids[::-1][rows]


def _is_cut(log: TaskLog, ids: Ids) -> bool:
    """Return whether an episode that has not ended stops at the last of these steps, and has no writer."""
    is_settled = log.which_valid(WindowRule(episode="settled"), ids[-1:], *log.bounds())
    last_ids, _ = episode_ends(log.links, ids[-1:])
    return bool((is_settled is None or is_settled[0]) and last_ids[0] == ids[-1])
