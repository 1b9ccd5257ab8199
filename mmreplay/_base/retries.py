"""Beginning a call again when another process has got in its way, but not for ever."""

import time
from collections.abc import Iterator

_LEAST_ATTEMPTS = 5
_MOST_ATTEMPTS = 1000
_PATIENCE_S = 10


class Moved(Exception):
    """The task changed under a call (its fields, or a chunk was evicted): look again and retry."""


class Backlog(Exception):
    """Steps are evicted faster than commits delete them. Nothing was stored: commit, and retry."""


def attempts() -> Iterator[None]:
    """To loop over: it allows many quick attempts, or a few slow ones."""
    deadline = time.monotonic() + _PATIENCE_S
    for made in range(_MOST_ATTEMPTS):
        if made >= _LEAST_ATTEMPTS and time.monotonic() > deadline:
            return
        yield
