"""Importing a library on first use: safely beside forks, and with advice on installing it if it is missing.

Python holds a lock on a module while it is imported. A child that is forked meanwhile inherits that lock
without the thread that would release it, and could hang. So a fork waits for these imports to end.
"""

# Before a fork, a hook of `logging` takes a lock that an import may need. Our hook must therefore wait for
# imports before that hook runs. Such hooks run in reverse order of registration, so `logging` is imported
# here, to register its hook before ours.
import logging  # noqa: F401
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from mmreplay._util import system
from mmreplay.errors import MissingExtraError

# A fork waits no longer than this, since the import may itself be waiting for the thread that forks.
_LONGEST_WAIT_S = 60

_lock = threading.RLock()
_forking = threading.local()  # Its attribute `holds` says whether this thread got the lock for its fork.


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


def _release_if_held() -> None:
    # `holds` is False if the wait timed out. It is missing if Ctrl-C interrupted `_before_fork`, or if these
    # hooks were registered while the fork was under way. It is removed, so that no later fork can see it.
    if vars(_forking).pop("holds", False):
        _lock.release()


def _after_fork_in_child() -> None:
    global _lock
    _release_if_held()
    _lock = threading.RLock()  # If the wait timed out, the old one is held by a thread that the child lacks.


system.on_fork(before=_before_fork, after_in_parent=_release_if_held, after_in_child=_after_fork_in_child)
