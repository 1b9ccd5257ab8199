"""Refusing to export a jump that no append has cut: an earlier release stored it, or an update made it."""

import numpy as np

from mmreplay._engine.copies.steps.source import LogAccess
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.query.boundaries import describe_uncut_jump
from mmreplay._engine.query.ordering import EpisodeOrder
from mmreplay._schema.meaning import Meaning
from mmreplay.errors import AmbiguityError


def require_no_jumps(reading: LogAccess, order: EpisodeOrder) -> None:
    """Compare each step's `obs` with the `next_obs` before it in its episode, unless jumps are allowed."""
    if not len(order.ids) or not reading(lambda log: log.roles.cutting_successions()):
        return
    is_later = np.ones(len(order.ids), bool)
    is_later[0] = is_later[order.stops[:-1]] = False
    ids = order.ids[is_later]
    ids.sort()

    def check(log: TaskLog, done: int) -> int:
        done = max(done, int(ids.searchsorted(log.bounds()[0])))  # The export will miss the evicted ones.
        if done == len(ids):
            return done
        stop = int(ids.searchsorted(next(log.blocks(int(ids[done]), int(ids[-1]) + 1))[1]))
        if phrase := describe_uncut_jump(log, log.successions, ids[done:stop]):
            raise AmbiguityError(
                f"task {log.name!r}: {phrase}. If they are one, call buffer.task({log.name!r}, "
                'jumps="allow"). This command makes a copy that is cut at every jump: '
                f"{Meaning(jumps='cut').repair_command(log.buffer_path, log.name)}"
            )
        return stop

    done = 0
    while done < len(ids):
        done = reading(check, done)
