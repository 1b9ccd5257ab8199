"""Transfers side by side."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

_T = TypeVar("_T")
_U = TypeVar("_U")


def in_threads(
    work: Callable[[_T], _U], items: Iterable[_T], finished: Callable[[_T, _U], None], most: int = 1
) -> None:
    """`finished(item, work(item))` for each, in any order, with `work` in at most `most` other threads.

    An executor would not do: it takes a lock that a signal handler may have interrupted, and refuses at exit.
    """
    waiting = deque(items)
    count = len(waiting)
    results: SimpleQueue[tuple[_T, Any, BaseException | None]] = SimpleQueue()

    def run() -> None:
        with suppress(IndexError):
            while True:
                item = waiting.popleft()
                try:
                    results.put((item, work(item), None))
                except BaseException as error:
                    waiting.clear()
                    results.put((item, None, error))

    threads = []
    try:
        try:
            for _ in range(min(count, most)):
                (thread := Thread(target=run, name="mmreplay-backup", daemon=True)).start()
                threads.append(thread)
        except RuntimeError:
            run()  # The interpreter is shutting down.
        for _ in range(count):
            item, result, error = results.get()
            if error is not None:
                raise error
            finished(item, result)
    finally:
        waiting.clear()
        for thread in threads:
            thread.join()
