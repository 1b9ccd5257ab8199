"""Importing a library on first use, without the risk of hanging a forked child.

Python holds a lock on a module while it is imported. A child that is forked meanwhile inherits that lock
without the thread that would release it. So a fork waits for these imports to end.
"""

# `logging` has a fork hook that takes a lock which imports need. Hooks that precede a fork run in reverse
# order of registration, and ours must run first. So `logging` must register its hook before we do.
import logging  # noqa: F401
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from mmreplay._util import system
from mmreplay.errors import MissingExtraError

# A fork waits no longer than this, since the import may itself be waiting for the thread that forks.
_LONGEST_WAIT_S = 60

_lock = threading.RLock()
_forking = threading.local()


def importing() -> threading.RLock:
    """Return the lock to hold around every import inside a function: `with importing(): import zarr`."""
    return _lock


@contextmanager
def needing(requirement: str, purpose: str = "this") -> Iterator[None]:
    """Turn an `ImportError` into advice on installing an extra. `requirement` is what pip takes."""
    try:
        yield
    except ImportError as error:
        raise MissingExtraError(f'{purpose} needs an extra ({error}): pip install "{requirement}"') from error


def _before_fork() -> None:
    _forking.holds = _lock.acquire(timeout=_LONGEST_WAIT_S)


def _after_fork_in_parent() -> None:
    if vars(_forking).pop("holds", False):
        _lock.release()


def _after_fork_in_child() -> None:
    global _lock
    _after_fork_in_parent()
    _lock = threading.RLock()


system.on_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
