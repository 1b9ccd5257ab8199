"""Appending steps of one log to another that nobody else writes to, with their streams and episodes."""

from collections.abc import Callable, Iterator

import numpy as np

from mmreplay._base.arguments import Ids, Mask
from mmreplay._base.blocks import true_runs
from mmreplay._base.retries import attempts
from mmreplay._engine.live.appender import DOUBTS
from mmreplay._engine.live.chains import mark_ends
from mmreplay._engine.live.log import Log
from mmreplay._engine.live.streams import Streams
from mmreplay._format.links import is_marked
from mmreplay._kernel import core
from mmreplay.errors import StorageError

_LEAST_ROW_BYTES = 512  # What following the streams takes for each row of a block.


def runs_of(log: Log, intact: Mask) -> Iterator[tuple[int, int, Mask, Ids]]:
    """(first, last, which rows begin an episode, each one's intact predecessor in its stream or -1)."""
    start, stop = log.bounds()
    for first, last in log.blocks(start, stop, max(log.defined.row_bytes, _LEAST_ROW_BYTES)):
        kept = intact[first - start : last - start]
        # Run by run, since what lies between may not be readable.
        for run in true_runs(kept, first):
            before = (links := log.link_rows(*run)).predecessors
            linked = (before >= start) & intact[np.maximum(before - start, 0)]
            yield run[0], run[1], links.positions == 0, np.where(linked, before, -1)


def copy_steps(old: Log, intact: Mask, new: Log, advance: Callable[[int], None]) -> None:
    if new.appender is None or not intact.any():
        return
    new.notices.told.update(DOUBTS)  # They were for whoever recorded the steps.
    start, new_first = old.bounds()[0], new.bounds()[1]
    goes_on = np.zeros(len(intact), bool)
    for _, _, _, before in runs_of(old, intact):
        goes_on[before[before >= 0] - start] = True
    open_count = most_open = 0
    for first, last, _, before in runs_of(old, intact):
        most_open = max(most_open, open_count := open_count + int((before < 0).sum()))
        open_count -= int((~goes_on[first - start : last - start]).sum())

    streams = Streams(most_open)
    free, stream_of = list(range(most_open)), dict[int, int]()  # By the id of each open stream's last step.
    for first, last, begins_episode, before in runs_of(old, intact):
        for id, predecessor in enumerate(before.tolist(), first):
            stream_of[id] = stream_of[predecessor] if predecessor >= 0 else free.pop()
        envs = np.array([stream_of[id] for id in range(first, last)])
        rows = {path: old.values.as_stored(path, first, last) for path in old.fields}
        # The new task's reach may be shorter than a frame's distance, and then a second try succeeds.
        for _ in attempts():
            if streams.append(new, rows, last - first, envs, begins_episode.view(np.uint8)) >= 0:
                break
        else:
            raise StorageError(f"steps {first} to {last - 1} of task {old.name!r} cannot be stored again")

        ended = np.zeros(most_open, np.uint8)
        ended[envs[~goes_on[first - start : last - start]]] = 1
        new.appender.end(streams.tails, ended, True)
        free += np.flatnonzero(ended).tolist()
        for id in (
            *before[before >= 0].tolist(),
            *(first + np.flatnonzero(~goes_on[first - start : last - start])),
        ):
            del stream_of[id]
        advance(last - first)
    _copy_marks_and_priorities(old, intact, new, new_first)


def _copy_marks_and_priorities(old: Log, intact: Mask, new: Log, new_first: int) -> None:
    for first, last, _, _ in runs_of(old, intact):
        ids = np.arange(new_first, new_first := new_first + last - first)
        mark_ends(new, ids[is_marked(old.forward_words(first, last))])
        if old.defined.priorities and new.defined.priorities:
            masses = old.columns[old.defined.priorities].read(first, last)
            sound = (masses >= 0) & np.isfinite(masses) & (masses.view(np.uint32) != 0)
            core.scatter(new.columns[new.defined.priorities], ids[sound], masses[sound])
