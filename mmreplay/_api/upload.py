"""Sending checkpoints to their backup in the background, and keeping the failures for the user."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mmreplay._util import system
from mmreplay._util.retries import polls
from mmreplay.errors import Error, WaitTimeoutError


class Upload:
    """Runs a function on a thread of its own. The interpreter waits for that thread before it exits."""

    def __init__(self, checkpoint_id: str, send: Callable[[], None]) -> None:
        self.checkpoint_id = checkpoint_id
        self._failure: Exception | None = None
        self._is_over = False
        self._is_reported = False
        self._lineage = system.lineage()
        self._thread = threading.Thread(target=self._run, args=(send,), name="mmreplay-upload", daemon=False)
        self._thread.start()

    def _run(self, send: Callable[[], None]) -> None:
        try:
            send()
        except Exception as error:
            # It is logged too, since the program may end without another call.
            logging.getLogger("mmreplay").error("checkpoint %s was not sent: %s", self.checkpoint_id, error)
            self._failure = error
        finally:
            self._is_over = True

    @property
    def is_running(self) -> bool:
        return not self._is_over and self._lineage == system.lineage()

    def wait(self, timeout: float | None) -> None:
        """Wait for the end, and raise the failure if there was one. In a forked child, do nothing."""
        if self._lineage != system.lineage() or self._thread is threading.current_thread():
            return
        # Before Python 3.13, a `join` that Ctrl-C interrupts marks the thread as ended although it runs on.
        if not any(self._is_over for _ in polls(timeout)):
            raise WaitTimeoutError(
                f"checkpoint {self.checkpoint_id} is still being sent after {timeout} seconds"
            )
        if self._failure is not None:
            self._is_reported = True
            raise self._failure

    def finish(self) -> None:
        """Wait for the end, and raise the failure unless it has been raised before."""
        if not self._is_reported:
            self.wait(None)


class Uploads:
    """The uploads that one buffer object has begun and not yet finished. A pickled copy has none."""

    def __init__(self) -> None:
        self._begun: set[Upload] = set()  # There are several only if calls of `checkpoint` have overlapped.

    def start(self, checkpoint_id: str, send: Callable[[], None]) -> Upload:
        upload = Upload(checkpoint_id, send)
        self._begun.add(upload)
        return upload

    def running_ids(self) -> set[str]:
        """Return the ids of the checkpoints that are being sent."""
        return {upload.checkpoint_id for upload in list(self._begun) if upload.is_running}

    def finish(self) -> None:
        """Wait for all of them, and raise a failure that has not been raised yet."""
        failures = []
        for upload in list(self._begun):
            try:
                upload.finish()
            except Error as error:
                failures.append(error)
            self._begun.discard(upload)
        if failures:
            raise failures[0]

    @contextmanager
    def next_in_line(self, checkpoint_id: str) -> Iterator[None]:
        """Wait for all of them, run the block that sends this checkpoint, and then raise their failure."""
        failure = None
        try:
            self.finish()
        except Error as error:
            failure = error
        yield
        if failure is not None:
            failure.add_note(f"This call has taken checkpoint {checkpoint_id} all the same.")
            raise failure

    def __reduce__(self) -> tuple[Any, ...]:
        return Uploads, ()
