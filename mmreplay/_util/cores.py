"""How many threads one call may use."""

import os

from mmreplay._util import system
from mmreplay.errors import ArgumentError

MOST_THREADS = 64
_USUAL_THREADS = 8  # Copying is bound by the memory, which a few cores keep busy.


def thread_limit() -> int:
    """With the caller's own. The settings are read at each call, since launchers change them late."""
    if own := os.environ.get("MMREPLAY_NUM_THREADS", "").strip():
        if not 1 <= _number(own) <= MOST_THREADS:
            raise ArgumentError(f"MMREPLAY_NUM_THREADS must be from 1 to {MOST_THREADS}, not {own!r:.60}")
        return int(own)
    # OpenMP takes a list, by depth of nesting. Whether it is well formed is OpenMP's concern.
    shared = _number(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip())
    return min(shared or _USUAL_THREADS, _USUAL_THREADS, system.usable_cores())


def _number(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) < 9 else 0
