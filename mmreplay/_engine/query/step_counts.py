"""`LocalStepCounter`: counts the steps that were added to some local tasks, for an iterator."""

from collections.abc import Callable, Iterable

from mmreplay._engine.live.log import TaskLog
from mmreplay._kernel import core


class LocalStepCounter:
    """A `StepCounter` that forgets no step that it has met. It is safe between threads.

    The steps of a dropped task still count, and so do those that a rewind has taken back. A task counts
    once, even if `current_logs` gives it several times.
    """

    def __init__(self, current_logs: Callable[[], Iterable[TaskLog]]) -> None:
        self._current_logs = current_logs
        # A cursor outlasts its log, with the last stored range that the task had in that timeline.
        self._cursors: dict[tuple[str, int, int], core.Cursor] = {}

    def __call__(self) -> tuple[int, int]:
        for log in self._current_logs():
            self._cursors[log.buffer_path, log.timeline, log.id] = log.cursor
        cursors = self._cursors.copy()
        newest = {path: timeline for path, timeline, _ in sorted(cursors)}
        evicted = added = 0
        for (path, timeline, _), cursor in cursors.items():
            start, stop = cursor.bounds()
            if timeline == newest[path]:
                evicted, added = evicted + start, added + stop
            elif cursor.abandoned_from is not None:
                added += max(stop - cursor.abandoned_from, 0)
        return evicted, added
