"""Retrying a call that another process has disturbed, and polling for what another process must do."""

import time
from collections.abc import Iterator

from mmreplay._util.arguments import real_number

_LEAST_ATTEMPTS = 5
_MOST_ATTEMPTS = 1000
_PATIENCE_S = 10
LONGEST_NAP_S = 0.02


class StaleRead(Exception):
    """A task's fields changed, or its steps were evicted, during a call. Look at the task again and retry."""


class Backlog(Exception):
    """Steps are evicted faster than commits delete them. Nothing was stored: commit, and retry."""


class StalledProcess(Exception):
    """A change must wait for a process that seems stopped. Nothing was changed: unlock, and retry."""


def attempts() -> Iterator[None]:
    """Yield once for each attempt that a retry loop may make: many quick ones, or a few slow ones."""
    deadline = time.monotonic() + _PATIENCE_S
    for made in range(_MOST_ATTEMPTS):
        if made >= _LEAST_ATTEMPTS and time.monotonic() > deadline:
            return
        yield


def polls(timeout: float | None, longest_nap_s: float = LONGEST_NAP_S) -> Iterator[None]:
    """Yield at once, and then after ever longer naps, until `timeout` has passed. None means forever."""
    deadline = None if timeout is None else time.monotonic() + real_number("timeout", timeout, 0)
    nap_s = 1e-4
    while True:
        yield
        if deadline is not None and time.monotonic() >= deadline:
            return
        time.sleep(nap_s)
        nap_s = min(2 * nap_s, longest_nap_s)
