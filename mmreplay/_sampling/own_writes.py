"""`OwnWrites`: tells a prefetching iterator when its own thread has put what it drew ahead out of date.

Whether a batch that was drawn ahead shows a later write depends on timing. So a run can be repeated only if
such a batch is dropped. That costs the overlap of drawing and learning, and so it is not done for a run that
cannot be repeated anyway: one whose random state nobody knows, or one in which others add steps.
"""

import threading
from collections.abc import Callable, Hashable

from mmreplay._sampling.executor import own_writes
from mmreplay._sampling.replay_ratio import StepCounter
from mmreplay._sampling.steps import Random


class OwnWrites:
    """Watches the writes of the iterating thread, to any buffer."""

    def __init__(self, random: Random, count_steps: StepCounter, timeline: Callable[[], Hashable]) -> None:
        self._random, self._count_steps, self._timeline = random, count_steps, timeline
        self._handled = threading.get_ident(), own_writes()[0]  # The thread, and how often it had written.
        # The source's steps minus those that the thread has added, as of its last write. Two such numbers
        # can be compared only if they have the same thread and timeline, which come first.
        self._others_steps: tuple[Hashable, int] = None, 0
        self._has_other_writers = False

    def are_new(self) -> bool:
        """Return whether the run can be repeated, and this thread has written since `mark_handled`."""
        if self._has_other_writers or not self._random.is_repeatable:
            return False
        return (threading.get_ident(), own_writes()[0]) != self._handled

    def mark_handled(self) -> None:
        """Take note of the writes so far, and look whether others have added steps meanwhile."""
        thread, (calls, own_steps) = threading.get_ident(), own_writes()
        last_scope, last_steps = self._others_steps
        scope, steps = self._others_steps = (thread, self._timeline()), self._count_steps()[1] - own_steps
        self._has_other_writers = scope == last_scope and steps > last_steps
        self._handled = thread, calls
