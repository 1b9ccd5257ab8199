"""Whether a task's stored steps would form other episodes under another meaning.

The append decides where episodes begin and end, and the checksums cover that. So a task can take a new
meaning only if no boundary would move. Otherwise `repair` makes a copy, with `copies/recutting.py`.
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
    """Return a phrase on a boundary that would move if the roles changed so, or None if none would."""
    start, stop = log.bounds()
    if start == stop:
        return None
    if before.ending_rule() != after.ending_rule():
        flag_bytes = sum(log.fields[path].row_bytes for path in after.flags.values())
        for block in log.blocks(start, stop, 64 + 4 * flag_bytes):
            ids = np.arange(*block)
            ends = after.ended(log.take, ids)
            if (new := ends & ~stored_ends(log, ids)).any():
                return f"step {ids[new][0]} would end its episode, which is stored as going on"
            if (lost := before.ended(log.take, ids) & ~ends).any():
                return f"step {ids[lost][0]} would not end its episode, which is stored as ended there"
    old_pairs, new_pairs = before.cutting_successions().items(), after.cutting_successions().items()
    if checks_jumps and old_pairs - new_pairs and most_steps_jump(log):
        return "most of the stored steps were cut from the step before, and would stay so"
    if checks_jumps and new_pairs - old_pairs:
        successions = JumpDetector(after)
        for block in log.blocks(*log.bounds()):
            if phrase := describe_uncut_jump(log, successions, np.arange(*block)):
                return phrase
    return None


def stored_ends(log: TaskLog, ids: Ids) -> Mask:
    """Return whether each step has ended its episode, by a flag or by `end_episode`."""
    return LinkRows(0, log.columns.take(log.defined.links, ids)).ends(log.forward_words_at(ids))


def describe_uncut_jump(log: TaskLog, successions: JumpDetector, ids: Ids) -> str | None:
    """Return a phrase on the first of those steps that jumps inside its episode, or None if none does."""
    before = log.links.before(ids, 1)[:, 0]
    ids, before = ids[before >= 0], before[before >= 0]
    jumps = ids[successions.stored_jumps(log.take_as_stored, before, ids)]
    if not len(jumps):
        return None
    obs, next_obs = (format_path(successions.roles.names[role]) for role in ("obs", "next_obs"))
    return (
        f"{obs} of step {jumps[0]} is not the {next_obs} of the step before, but they are stored as one "
        "episode"
    )
