"""Looking at the live cursors of many tasks at once.

One kernel call surveys the live cursors of all attached tasks, for a draw from all of them and for the
background thread. Python then looks only at those that were drawn, or have changed. While nothing is written,
the thread looks for large writes less often, by 50 µs a task; `sync_every` is kept regardless. The catalog's
text is extended, not encoded anew, and is parsed only when its bytes differ.
"""

import os
from collections.abc import Iterable, Mapping

import numpy as np

from mmreplay._engine.live.log import TaskLog
from mmreplay._format.names import cursor_name
from mmreplay._kernel import core
from mmreplay._util.arrays import Ids, Mask


class CursorSurvey:
    """Of some logs. Safe between threads."""

    def __init__(self, logs: Iterable[TaskLog]) -> None:
        self.logs = list(logs)
        self._cursors = tuple(log.cursor for log in self.logs)
        self._starts = [np.full(len(self.logs), -1)] * 2

    def bounds(self) -> tuple[Ids, Ids, Mask | None] | None:
        """(the starts, the stops, which logs may have discards if any may); None if a log is stale."""
        starts, stops, states = core.survey_cursors(self._cursors, False)
        if not states.any():
            return starts, stops, None
        return None if (states & core.SURVEY_STALE).any() else (starts, stops, states != 0)

    def unsettled(self) -> list[TaskLog]:
        """Those that are stale, or ahead of their last commit."""
        return self._where(core.survey_cursors(self._cursors, True)[2] != 0)

    def recently_evicting(self) -> list[TaskLog]:
        """Those that are stale, or have evicted steps since the last call but one.

        Two calls name such a log, since a batch that was under way at the first may map an evicted chunk.
        """
        starts, _, states = core.survey_cursors(self._cursors, False)
        before, self._starts = self._starts[0], [self._starts[1], starts]
        return self._where((states & core.SURVEY_STALE != 0) | (starts != before))

    def _where(self, mask: Mask) -> list[TaskLog]:
        return [self.logs[i] for i in np.flatnonzero(mask).tolist()]


class CursorFileSurvey:
    """Of the tasks in `task_ids` that are not `attached`. It keeps no map or descriptor for them."""

    def __init__(self, task_ids: Mapping[str, int], attached: CursorSurvey) -> None:
        self.task_ids, self.attached = task_ids, attached
        known = {log.id for log in attached.logs}
        self._tasks = [task for task in task_ids.items() if task[1] not in known]
        self._files = tuple(os.fsencode(cursor_name(task_id)) for _, task_id in self._tasks)

    def unsettled(self, directory: core.Directory) -> list[tuple[str, int]]:
        """(name, id) of those that may be ahead of their last commit."""
        return [self._tasks[i] for i in np.flatnonzero(directory.cursors_ahead(self._files)).tolist()]
