"""`JobRunner`: runs a shard's slow steps on threads, so that it goes on answering calls.

A client makes the same call again and again until it gets the outcome. A shard that has restarted meanwhile
does not know the job, and begins it anew. So every job must be safe to run twice.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

_FIRST_WAIT_S = 0.005  # A job that takes no longer than this needs only one call.
_MOST_OUTCOMES = 64  # Outcomes are kept, since an answer may get lost.


class JobOutcome(NamedTuple):
    """How a job has ended."""

    result: Any = None
    error: Exception | None = None


class JobRunner:
    """The jobs of one shard, by the keys that their clients have chosen."""

    def __init__(self) -> None:
        self._outcomes: dict[str, JobOutcome | None] = {}

    def poll(self, key: str, job: Callable[[], Any]) -> JobOutcome | None:
        """Start the job unless its key is known. Return its outcome, or None while it runs."""
        if key not in self._outcomes:
            ended = [each for each, outcome in self._outcomes.copy().items() if outcome is not None]
            for old in ended[:-_MOST_OUTCOMES]:
                del self._outcomes[old]
            self._outcomes[key] = None
            thread = threading.Thread(target=self._run, args=(key, job), name="mmreplay-job", daemon=True)
            thread.start()
            thread.join(_FIRST_WAIT_S)
        return self._outcomes[key]

    def _run(self, key: str, job: Callable[[], Any]) -> None:
        try:
            self._outcomes[key] = JobOutcome(job())
        except Exception as error:
            # A traceback would keep the job's open files alive.
            self._outcomes[key] = JobOutcome(error=error.with_traceback(None))
