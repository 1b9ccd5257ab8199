"""`Upload`: sends a checkpoint to its backup in the background, and keeps the failure for the user."""

import logging
import threading
from collections.abc import Callable

from mmreplay._util import system
from mmreplay._util.retries import polls
from mmreplay.errors import WaitTimeoutError


class Upload:
    """Runs a function on a thread of its own. The interpreter waits for that thread before it exits."""

    def __init__(self, checkpoint_id: str, send: Callable[[], None]) -> None:
        self._checkpoint_id = checkpoint_id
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
            logging.getLogger("mmreplay").error("checkpoint %s was not sent: %s", self._checkpoint_id, error)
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
                f"checkpoint {self._checkpoint_id} is still being sent after {timeout} seconds"
            )
        if self._failure is not None:
            self._is_reported = True
            raise self._failure

    def finish(self) -> None:
        """Wait for the end, and raise the failure unless it has been raised before."""
        if not self._is_reported:
            self.wait(None)
