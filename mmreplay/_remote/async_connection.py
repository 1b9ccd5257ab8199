"""A connection to S3, a web server or the like, whose reads end as soon as their caller gives up.

fsspec's own blocking calls leave a request running on its event loop after Ctrl-C, and another thread that
waits in one cannot be told to stop.
"""

import asyncio
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from mmreplay._remote.connection import Connection
from mmreplay._remote.transfers import POLL_S, check_cancellation


class AsyncConnection(Connection):
    """Reads through the coroutines of an asynchronous file system, which has a `_name` for each method."""

    def call_read_only(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """Run the coroutine on fsspec's event loop, and cancel it if the wait for it is interrupted."""
        loop = self.fs.loop
        function = getattr(self.fs, f"_{method}")
        tasks: list[asyncio.Task[None]] = []
        # Unlike a future, this has no lock that Ctrl-C could leave held.
        outcomes: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

        async def run() -> None:
            try:
                outcomes.put((await function(*arguments, **keywords), None))
            except BaseException as error:
                outcomes.put((None, error))

        def cancel() -> None:
            for task in tasks:
                task.cancel()

        outcome = None
        try:
            loop.call_soon_threadsafe(lambda: tasks.append(loop.create_task(run())))
            while outcome is None:
                check_cancellation()
                with suppress(Empty):
                    outcome = outcomes.get(timeout=POLL_S)
        except BaseException:
            loop.call_soon_threadsafe(cancel)
            raise
        result, error = outcome
        if error is not None:
            raise error
        return result
