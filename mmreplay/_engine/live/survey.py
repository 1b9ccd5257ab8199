"""Reads the live cursors of many tasks at once, so that a buffer with thousands of tasks stays fast.

One kernel call reads the cursors of all *attached* tasks, which are those that this handle has a log of. A
draw from all tasks uses that call, and so does the background thread. Python then looks only at the tasks
that were drawn, or that have changed.
"""

import os
from collections.abc import Iterable, Mapping

import numpy as np

from mmreplay._engine.live.log import TaskLog
from mmreplay._format.names import cursor_name
from mmreplay._kernel import core
from mmreplay._util.arrays import Ids, Mask


class CursorSurvey:
    """Reads the live cursors of some open logs. Threads may share it."""

    def __init__(self, logs: Iterable[TaskLog]) -> None:
        self.logs = list(logs)
        self.replacing = [log for log in self.logs if log.edition]  # Those whose chunks may be replaced.
        self._cursors = tuple(log.cursor for log in self.logs)
        # The tasks' starts as the last two calls of `recently_evicting` saw them, the older first.
        self._starts = [np.full(len(self.logs), -1)] * 2

    def bounds(self) -> tuple[Ids, Ids, Mask | None] | None:
        """Return (starts, stops, which tasks may have discards), or None if a log is stale.

        The third item is None if no task has discards.
        """
        starts, stops, states = core.survey_cursors(self._cursors, with_commits=False)
        if not states.any():
            return starts, stops, None
        return None if (states & core.SURVEY_STALE).any() else (starts, stops, states != 0)

    def unsettled(self) -> list[TaskLog]:
        """Return the logs that are stale, or have changes that are not committed."""
        return self._where(core.survey_cursors(self._cursors, with_commits=True)[2] != 0)

    def recently_evicting(self) -> list[TaskLog]:
        """Return the logs that are stale, or have evicted steps since the call before the last.

        Two calls in a row thus return such a log, and the caller unmaps its evicted chunks twice. That is
        needed, because a batch that was being drawn the first time may have mapped one of them again.
        """
        starts, _, states = core.survey_cursors(self._cursors, with_commits=False)
        before, last = self._starts
        self._starts = [last, starts]
        return self._where((states & core.SURVEY_STALE != 0) | (starts != before))

    def _where(self, mask: Mask) -> list[TaskLog]:
        return [self.logs[i] for i in np.flatnonzero(mask).tolist()]


class CursorFileSurvey:
    """Reads the live cursors of the tasks in `task_ids` that are not `attached`, from their files.

    It keeps no map or descriptor for them.
    """

    def __init__(self, task_ids: Mapping[str, int], attached: CursorSurvey) -> None:
        self.task_ids, self.attached = task_ids, attached
        attached_ids = {log.id for log in attached.logs}
        self._tasks = [(name, task_id) for name, task_id in task_ids.items() if task_id not in attached_ids]
        self._files = tuple(os.fsencode(cursor_name(task_id)) for _, task_id in self._tasks)

    def unsettled(self, directory: core.Directory) -> list[tuple[str, int]]:
        """Return (name, id) of each task that may have changes that are not committed."""
        return [self._tasks[i] for i in np.flatnonzero(directory.cursors_ahead(self._files)).tolist()]
