"""Checks of the numbers, flags and paths that users pass. `name` is the argument's name, for the message."""

import math
import numbers
import operator
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from mmreplay._util.urls import redact_url, refuse_collapsed_url
from mmreplay.errors import ArgumentError, ArgumentTypeError

Progress = Callable[[int, int], None]
"""A user's callback. It is called with the work done so far, and the total."""

MAX_COUNT = 2**62 - 1


def whole_number(name: str, value: Any, least: int, most: int = MAX_COUNT) -> int:
    """Return `value` as an int in that range. A float that is whole will do, since people write 1e6."""
    if type(value) is not int:
        if isinstance(value, (float, np.floating)) and float(value).is_integer():
            value = int(value)
        elif isinstance(value, (bool, np.bool_)) or not isinstance(value, numbers.Integral):
            raise ArgumentTypeError(f"{name} must be a whole number, not {value!r}")
        value = operator.index(value)
    if not least <= value <= most:
        limit = f"at least {least}" if value < least else f"at most {most}"
        raise ArgumentError(f"{name} must be {limit}, not {value}")
    return int(value)


def real_number(name: str, value: Any, least: float, most: float = math.inf) -> float:
    """Return `value` as a float in that range."""
    if isinstance(value, (bool, np.bool_)) or not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"{name} must be a number, not {value!r}")
    if not least <= float(value) <= most:
        limit = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise ArgumentError(f"{name} must be {limit}, not {value}")
    return float(value)


def checked_flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def checked_seed(seed: Any) -> int | None:
    return None if seed is None else whole_number("seed", seed, 0, 2**128 - 1)


def checked_sync_every(sync_every: Any) -> float | None:
    return None if sync_every is None else real_number("sync_every", sync_every, 0.001)


def checked_path(name: str, path: Any) -> str:
    """Return the real path of a local file or directory. Refuse a URL."""
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise ArgumentTypeError(f"{name} must be the path of a directory, not {redact_url(repr(path)):.60}")
    text = os.fsdecode(path)
    if not text or "\0" in text or "://" in text:
        raise ArgumentError(
            f"{redact_url(text)!r} is not a path; a buffer is a directory on a local file system"
        )
    refuse_collapsed_url(name, text)
    return os.path.realpath(os.path.expanduser(text))


def checked_progress(progress: Progress | None) -> Progress:
    """Return the user's callback, or one that does nothing."""
    if progress is not None and not callable(progress):
        raise ArgumentTypeError(f"progress must be a function of (done, total), not {progress!r:.60}")
    return progress or (lambda done, total: None)


def progress_counter(progress: Progress, total: int) -> Callable[[int], None]:
    """Return a function that takes the amount of work just done, and reports the sum so far."""
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        progress(done, max(done, total))

    return advance
