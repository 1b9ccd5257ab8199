"""Finding jumps among the stored steps.

An append cuts the episode at a jump. A jump inside an episode was stored by an earlier release, or made by an
update.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.query.boundaries import describe_uncut_jump, stored_ends
from mmreplay._engine.query.ordering import EpisodeOrder
from mmreplay._schema.meaning import Meaning
from mmreplay._util.arrays import Ids
from mmreplay.errors import AmbiguityError


def require_no_jumps(run_read: Callable[..., Any], order: EpisodeOrder) -> None:
    """Compare each step's `obs` with the `next_obs` before it in its episode, unless jumps are allowed.

    `run_read(function, *arguments)` calls the function on the task's log, and retries after a `StaleRead`.
    """
    if not len(order.ids) or not run_read(lambda log: log.roles.cutting_successions()):
        return
    has_predecessor = np.ones(len(order.ids), bool)
    has_predecessor[0] = has_predecessor[order.stops[:-1]] = False
    ids = order.ids[has_predecessor]
    ids.sort()
    done = 0
    while done < len(ids):
        done = run_read(_check_next_block, ids, done)


def _check_next_block(log: TaskLog, ids: Ids, done: int) -> int:
    """Check a block of the steps from `ids[done]` on, and return how many of the ids are done then."""
    done = max(done, int(ids.searchsorted(log.bounds()[0])))  # The caller will miss the evicted ones.
    if done == len(ids):
        return done
    _, block_stop = next(log.blocks(int(ids[done]), int(ids[-1]) + 1))
    stop = int(ids.searchsorted(block_stop))
    if phrase := describe_uncut_jump(log, log.jump_detector, ids[done:stop]):
        raise AmbiguityError(
            f"task {log.name!r}: {phrase}. If they are one, call buffer.task({log.name!r}, "
            'jumps="allow"). This command makes a copy that is cut at every jump: '
            f"{Meaning(jumps='cut').repair_command(log.buffer_path, log.name)}"
        )
    return stop


def unflagged_jumps(log: TaskLog, ids: Ids) -> Ids:
    """Return the stored steps that do not go on from the one before in their stream, which ended no episode.

    The ids must ascend. A task that allows jumps has none to report.
    """
    start = log.bounds()[0]
    ids = ids[ids >= start]
    if not len(ids) or not log.roles.cutting_successions():
        return ids[:0]
    before = log.link_rows(int(ids[0]), int(ids[-1]) + 1).predecessors[ids - ids[0]]
    is_stored = before >= start
    ids, before = ids[is_stored], before[is_stored]
    goes_on = ~stored_ends(log, before)
    ids, before = ids[goes_on], before[goes_on]
    found: Ids = ids[log.jump_detector.stored_jumps(log.take_as_stored, before, ids)]
    return found
