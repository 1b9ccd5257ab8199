"""Chooses the modification times by which copying tools, such as rsync, tell that a file has changed.

A store through a memory map does not reliably move a file's time, and a chunk's size never changes. Moreover,
rsync compares whole seconds. So a commit gives its files a time in a second that they have not had before:
later than the present, and later than the last commit's.

If commits come more often than once a second, those times would run ever further ahead of the clock. They
stop at `_LONGEST_LEAD_S`. From then on, only a chunk that has become full is sure to get a new second.
"""

import time

from mmreplay._kernel import core
from mmreplay._util import system

SECOND_NS = 10**9
_LONGEST_LEAD_S = 60


def next_after(directory: core.Directory, name: str) -> int:
    """Return a time in a later second than both the present and that file's time, in nanoseconds."""
    now_s, fraction_ns = divmod(int(time.time_ns()), SECOND_NS)
    try:
        last_s = system.stat_in(directory, name).st_mtime_ns // SECOND_NS
    except OSError:
        last_s = now_s
    return min(max(now_s, last_s) + 1, now_s + _LONGEST_LEAD_S) * SECOND_NS + fraction_ns
