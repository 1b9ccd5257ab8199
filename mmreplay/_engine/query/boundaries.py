"""Tells whether a task's stored steps would form other episodes if its roles or its rules changed.

Where episodes begin and end is decided when steps are appended, and the checksums cover it. So a task can
take a new meaning only if no episode boundary would move. Otherwise `repair` must make a copy, which
`repair/episodes.py` cuts anew.
"""

import numpy as np

from mmreplay._engine.live.jump_detector import JumpDetector
from mmreplay._engine.live.log import TaskLog
from mmreplay._format.links import LinkRows
from mmreplay._sampling.ambiguities import most_steps_jump
from mmreplay._schema.roles import Roles
from mmreplay._util.arrays import Ids, Mask
from mmreplay._util.trees import format_path


def describe_moved_boundary(
    log: TaskLog, before: Roles, after: Roles, checks_jumps: bool = True
) -> str | None:
    """Return a phrase on one boundary that would move with the new roles, or None if none would."""
    start, stop = log.bounds()
    if start == stop:
        return None
    if before.ending_rule() != after.ending_rule():
        flag_bytes = sum(log.fields[path].row_bytes for path in after.flags.values())
        for block in log.blocks(start, stop, 64 + 4 * flag_bytes):
            ids = np.arange(*block)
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
            if phrase := describe_uncut_jump(log, detector, np.arange(*block)):
                return phrase
    return None


def stored_ends(log: TaskLog, ids: Ids) -> Mask:
    """Return whether each step has ended its episode, by a flag or by `end_episode`."""
    return LinkRows(0, log.columns.take(log.defined.links, ids)).ends(log.forward_words_at(ids))


def describe_uncut_jump(log: TaskLog, detector: JumpDetector, ids: Ids) -> str | None:
    """Return a phrase on the first of these steps that is a jump inside its episode, or else None."""
    before = log.links.before(ids, 1)[:, 0]
    ids, before = ids[before >= 0], before[before >= 0]
    jumps = ids[detector.stored_jumps(log.take_as_stored, before, ids)]
    if not len(jumps):
        return None
    obs, next_obs = (format_path(detector.roles.names[role]) for role in ("obs", "next_obs"))
    return (
        f"{obs} of step {jumps[0]} is not the {next_obs} of the step before, but they are stored as one "
        "episode"
    )
