"""`JobRunner`: runs a shard's slow steps on threads, so that it goes on answering calls.

A client makes the same call again and again until it gets the outcome. A shard that has restarted meanwhile
does not know the job, and begins it anew. So every job must be safe to run twice.
"""

import os
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mmreplay._sharding.cluster import Call
from mmreplay._util.retries import polls

_FIRST_WAIT_S = 0.005  # A job that takes no longer than this needs only one call.
_LONGEST_NAP_S = 0.05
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


def run_jobs(
    ask: Callable[[Mapping[int, Call]], dict[int, Any]], method: str, arguments: Mapping[int, Call]
) -> list[Any]:
    """Have shards run a job each, and return the results in order. An error is raised once all have ended.

    This is the client's side. `ask` calls the shards' `method`, which takes a key and then the `arguments`.
    """
    key, running = os.urandom(8).hex(), dict(arguments)
    outcomes: dict[int, Any] = {}
    for _ in polls(None, _LONGEST_NAP_S):
        answers = ask({shard: (method, key, *call) for shard, call in running.items()})
        outcomes |= {shard: outcome for shard, outcome in answers.items() if outcome is not None}
        running = {shard: call for shard, call in running.items() if shard not in outcomes}
        if not running:
            break
    for shard in arguments:
        if outcomes[shard].error is not None:
            raise outcomes[shard].error
    return [outcomes[shard].result for shard in arguments]
