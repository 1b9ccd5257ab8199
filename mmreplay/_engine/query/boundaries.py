"""Sorts steps by their stored episodes, and checks the boundaries against flags and observations.

Where episodes begin and end is decided when steps are appended, and the checksums cover it. So a task can
take new roles or rules only if no boundary would move. Otherwise `repair` must make a copy, which
`repair/rebuild.py` cuts anew.

An append cuts the episode at a jump. A jump inside an episode was stored by an earlier release, or made by an
update.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mmreplay._engine.live.jump_detector import JumpDetector
from mmreplay._engine.live.log import TaskLog
from mmreplay._format.links import LinkRows
from mmreplay._sampling.ambiguities import most_steps_jump
from mmreplay._sampling.steps import StepSet, step_set_blocks, steps_at_one_moment
from mmreplay._schema.labels import NO_IDS
from mmreplay._schema.roles import Roles
from mmreplay._schema.semantics import TaskSemantics
from mmreplay._util.arrays import Ids, Mask
from mmreplay._util.trees import format_path
from mmreplay.errors import AmbiguityError


class EpisodeOrder(NamedTuple):
    """Steps that are sorted by episode.

    If steps are missing from the middle of an episode, each run of consecutive steps counts as an episode.
    """

    ids: Ids
    stops: Ids  # For each episode, the index in `ids` after its last step.
    first_ids: Ids  # The id of each episode's first step, even if that is evicted or not in the set.
    is_finished: bool  # Whether the last episode has ended, or goes on with a step that is not in the set.
    is_whole: Mask  # Whether each episode is complete, from its first step to its end.


def order_by_episode(log: TaskLog, step_set: StepSet | None) -> EpisodeOrder:
    """Sort the steps of the set, or with None all stored steps, so that each episode's are together."""
    step_set, start, stop = steps_at_one_moment(log, step_set)
    parts = []
    for first, last, mask in step_set_blocks(step_set, start, stop, row_bytes=64):
        kept = slice(None) if mask is None else mask
        links = log.link_rows(first, last)
        ends = links.ends(log.forward_words(first, last))
        columns = links.ids, links.first_ids, links.positions.astype(np.int32), ends
        parts.append([column[kept] for column in columns])
    if not parts:
        return EpisodeOrder(NO_IDS, NO_IDS, NO_IDS, is_finished=False, is_whole=np.zeros(0, bool))
    ids, first_ids, positions, ends = map(np.concatenate, zip(*parts, strict=True))
    del parts
    order = np.argsort(first_ids, kind="stable")
    first_ids = first_ids[order]
    stops = np.flatnonzero((np.diff(first_ids) != 0) | (np.diff(positions[order]) != 1)) + 1
    stops = np.append(stops, len(order))
    has_ended = ends[order[stops - 1]]
    is_whole = has_ended & (positions[order[np.append(0, stops[:-1])]] == 0)
    # The count includes the last step itself, so it is 2 if that step's episode goes on.
    _, steps_from_last = log.links.after(ids[order[-1:]], 2, cross=False)
    is_finished = bool(has_ended[-1] or (step_set is not None and steps_from_last[0] > 1))
    return EpisodeOrder(ids[order], stops, first_ids[stops - 1], is_finished, is_whole)


def describe_moved_boundary(
    log: TaskLog, before: Roles, after: Roles, checks_jumps: bool = True
) -> str | None:
    """Describe one episode boundary that would move if the roles changed from `before` to `after`.

    The phrase is for an error message. Return None if no boundary would move. Without `checks_jumps`, only
    the flags are looked at.
    """
    start, stop = log.bounds()
    if start == stop:
        return None
    if before.ending_rule() != after.ending_rule():
        flag_bytes = sum(log.fields[path].row_bytes for path in after.flags.values())
        for block in log.blocks(start, stop, 64 + 4 * flag_bytes):
            ids = log.erased.gaps(*block).members()
            ends = after.ended(log.take, ids)
            gained = ends & ~stored_ends(log, ids)
            if gained.any():
                return f"step {ids[gained][0]} would end its episode, which is stored as going on"
            lost = before.ended(log.take, ids) & ~ends
            if lost.any():
                return f"step {ids[lost][0]} would not end its episode, which is stored as ended there"
    # The pairs of a part of `obs` and a part of `next_obs` whose difference cuts an episode.
    old_pairs, new_pairs = before.cutting_successions().items(), after.cutting_successions().items()
    if checks_jumps and old_pairs - new_pairs and most_steps_jump(log):
        return "most of the stored steps were cut from the step before, and would stay so"
    if checks_jumps and new_pairs - old_pairs:
        detector = JumpDetector(after)
        for block in log.blocks(*log.bounds()):
            if phrase := describe_uncut_jump(log, detector, log.erased.gaps(*block).members()):
                return phrase
    return None


def stored_ends(log: TaskLog, ids: Ids) -> Mask:
    """Return whether each step has ended its episode, by a flag or by `end_episode`."""
    return LinkRows(0, log.columns.take(log.known_layout.links, ids)).ends(log.forward_words_at(ids))


def describe_uncut_jump(log: TaskLog, detector: JumpDetector, ids: Ids) -> str | None:
    """Describe the first of these steps that is a jump inside its episode, or return None if none is."""
    before = log.without_erased(log.links.before(ids, 1)[:, 0])
    ids, before = ids[before >= 0], before[before >= 0]
    jumps = ids[detector.stored_jumps(log.take_as_stored, before, ids)]
    if not len(jumps):
        return None
    obs, next_obs = (format_path(detector.roles.names[role]) for role in ("obs", "next_obs"))
    jump = f"{obs} of step {jumps[0]} is not the {next_obs} of the step before"
    return f"{jump}, but they are stored as one episode"


def require_no_jumps(run_read: Callable[..., Any], order: EpisodeOrder) -> None:
    """Raise `AmbiguityError` if one of the steps is a jump inside its episode, unless jumps are allowed.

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
    done = max(done, int(ids.searchsorted(log.bounds()[0])))  # Evicted steps are skipped.
    if done == len(ids):
        return done
    _, block_stop = next(log.blocks(int(ids[done]), int(ids[-1]) + 1))
    stop = int(ids.searchsorted(block_stop))
    if phrase := describe_uncut_jump(log, log.jump_detector, ids[done:stop]):
        raise AmbiguityError(
            f"task {log.name!r}: {phrase}. If they are one, call buffer.task({log.name!r}, "
            'jumps="allow"). This command makes a copy that is cut at every jump: '
            f"{TaskSemantics(jumps='cut').repair_command(log.buffer_path, log.name)}"
        )
    return stop


def unflagged_jumps(log: TaskLog, ids: Ids) -> Ids:
    """Return those of the steps that are jumps, although the step before them did not end its episode.

    The ids must ascend. A task that allows jumps has none to report.
    """
    start = log.bounds()[0]
    ids = ids[ids >= start]
    if not len(ids) or not log.roles.cutting_successions():
        return ids[:0]
    before = log.link_rows(int(ids[0]), int(ids[-1]) + 1).predecessors[ids - ids[0]]
    before = log.without_erased(before)
    ids, before = ids[before >= start], before[before >= start]
    goes_on = ~stored_ends(log, before)
    ids, before = ids[goes_on], before[goes_on]
    jumps: Ids = ids[log.jump_detector.stored_jumps(log.take_as_stored, before, ids)]
    return jumps
