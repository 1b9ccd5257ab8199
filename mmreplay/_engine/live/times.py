"""The modification times by which copying tools tell that a file has changed.

A store through a map does not reliably move a file's time, and a chunk's size never changes. rsync, moreover,
compares whole seconds. So a commit gives its files a second that they have not had: one after the present,
and after the last commit's. Commits that come faster than that would run ever further ahead of the clock.
They stop at `_LONGEST_LEAD_S`, and then only a full chunk is sure of a new second.
"""

import time

from mmreplay._kernel import core
from mmreplay._util import system

SECOND_NS = 10**9
_LONGEST_LEAD_S = 60


def next_after(directory: core.Directory, name: str) -> int:
    """A time in a later second than the present and than that file's, in nanoseconds."""
    now_s, fraction_ns = divmod(int(time.time_ns()), SECOND_NS)
    try:
        last_s = system.stat_in(directory, name).st_mtime_ns // SECOND_NS
    except OSError:
        last_s = now_s
    return min(max(now_s, last_s) + 1, now_s + _LONGEST_LEAD_S) * SECOND_NS + fraction_ns
