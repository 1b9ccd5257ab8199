"""Waiting for other processes to store steps."""

import time
from collections.abc import Callable

from mmreplay._base.arguments import real_number, whole_number
from mmreplay.errors import ArgumentError, WaitTimeoutError


def wait_for_steps(
    name: str,
    look: Callable[[], tuple[int, int | None]],
    min_steps: int,
    timeout: float | None,
    longest_nap_s: float,
) -> None:
    """`look()` gives the task's stored steps and its capacity."""
    min_steps = whole_number("min_steps", min_steps, 0)
    deadline = None if timeout is None else time.monotonic() + real_number("timeout", timeout, 0)
    nap_s = 1e-4
    while True:
        stored, capacity = look()
        if stored >= min_steps:
            return
        if capacity is not None and capacity < min_steps:
            raise ArgumentError(
                f"task {name!r} has a capacity of {capacity}, so it never holds {min_steps} steps"
            )
        if deadline is not None and time.monotonic() >= deadline:
            raise WaitTimeoutError(f"task {name!r} has {stored} of {min_steps} steps after {timeout} seconds")
        time.sleep(nap_s)
        nap_s = min(2 * nap_s, longest_nap_s)
