"""Checking that an episode is one episode in a destination too, and appending it there.

The kernel does not cut copied steps at jumps, and it ends an episode wherever a flag is set. So an episode
that was joined or transformed must be checked for both before it is stored.
"""

from collections.abc import Mapping
from contextlib import closing

import numpy as np

from mmreplay._engine.copies.steps.copier import Destination, StepCopier, prepare_for_copies
from mmreplay._engine.copies.steps.episode_source import CopiedEpisode
from mmreplay._engine.copies.steps.source import StepBlock
from mmreplay._engine.live.jump_detector import JumpDetector
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.writes import append_offers
from mmreplay._schema.conversion import conform, encode_images, mark_pre_encoded
from mmreplay._schema.fields import have_same_encoding, is_stored_encoded
from mmreplay._schema.jumps import differing_rows
from mmreplay._schema.labels import Label
from mmreplay._schema.roles import Roles
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Path, format_path
from mmreplay.errors import ArgumentError


def store_episode(dest: Destination, episode: CopiedEpisode) -> int:
    """Append the episode as a stream of its own, and return the id that its first step gets.

    It is a single append, so a crash leaves either all the steps with their labels, or none.
    """
    rows = np.arange(episode.length)
    is_last = rows == rows[-1]
    block = StepBlock(
        ids=rows,
        values=episode.values,
        predecessors=rows - 1,
        is_continued=~is_last,
        first_ids=np.zeros_like(rows),
        positions=episode.first_position + rows,
        ends=is_last & episode.has_ended,
        identities=episode.identities,
    )
    with closing(StepCopier(dest)) as copier:
        return copier.store(block, episode.labels)


def store_offers(
    dest: Destination,
    episode: CopiedEpisode,
    values: Mapping[Path, Array],
    rows: Ids,
    scores: Array,
    lengths: Ids,
) -> int:
    """Append those rows of the episode's `values` to a task with a `keep`, and return the first one's id.

    They make up offers of these scores and lengths, each of which gets the episode's labels.
    """
    prepare_for_copies(dest, episode.labels)
    labels = {
        name: label.values.repeat(len(lengths)) for name, label in episode.labels.items() if len(label.values)
    }

    def append(log: TaskLog) -> int:
        chosen = dict(mark_pre_encoded({path: array[rows] for path, array in values.items()}))
        exact = conform(chosen, rows.shape, log.fields, log.name)
        return append_offers(
            log, exact, scores, lengths, cuts_at_jumps=False, identities=episode.identities[rows]
        )

    def labels_from(first_id: int) -> dict[str, Label]:
        return {name: Label(first_id + np.cumsum(lengths) - lengths, each) for name, each in labels.items()}

    return dest.write(append, labels_from if labels else None)


def checked_episode(episode: CopiedEpisode, roles: Roles, task_name: str) -> CopiedEpisode:
    """Return the episode with exact values for a task that has these roles and their fields.

    Raise `ArgumentError` if the values do not fit, if a flag would move the episode's end, or if the episode
    has a jump that the task does not allow.
    """
    rows = conform(episode.values, (episode.length,), roles.fields, task_name)
    ends = np.flatnonzero(roles.ended(lambda path, ids: rows[path][ids], np.arange(episode.length)))
    if len(ends) and ends[0] < episode.length - 1:
        raise ArgumentError(
            f"a flag ends it at step {ends[0]} of its {episode.length}, but only the last step may have one"
        )
    if len(ends) and not episode.has_ended:
        raise ArgumentError(
            "a flag ends it, but these steps do not reach an end in the source. To leave out the episodes "
            "that have not ended, copy source.select(episodes=True); to end trimmed ones, pass join=True"
        )
    if _has_jump(rows, roles, episode):
        obs, next_obs = (format_path(roles.names[role]) for role in ("obs", "next_obs"))
        raise ArgumentError(
            f"in the copy, {obs} would not always be the {next_obs} of the step before, so a window would "
            f"join transitions that do not follow each other. Pass a transform that rebuilds or drops "
            f'{next_obs}. If the jumps do no harm, call buffer.task({task_name!r}, jumps="allow") first, or '
            "give the command --jumps allow"
        )
    return episode._replace(values=dict(mark_pre_encoded(rows)))


def _has_jump(rows: Mapping[Path, Array], roles: Roles, episode: CopiedEpisode) -> bool:
    """Return whether a step's `obs` is not the `next_obs` of the step before, unless jumps are allowed."""
    successions = roles.cutting_successions()
    if not successions:
        return False
    rows = dict(rows)
    for obs, next_obs in successions.items():
        fields = roles.fields[obs], roles.fields[next_obs]
        is_encoded = rows[obs].dtype.hasobject, rows[next_obs].dtype.hasobject
        if have_same_encoding(*fields):
            if is_encoded[0] != is_encoded[1]:
                rows |= encode_images({obs: rows[obs], next_obs: rows[next_obs]}, roles.fields)
        elif any(is_encoded):
            # Files cannot be compared with values of another encoding, so each gap counts as a jump.
            if episode.has_gaps:
                return True
        elif any(map(is_stored_encoded, fields)) and differing_rows(rows[obs][1:], rows[next_obs][:-1]).any():
            return True
    later = np.arange(1, episode.length)
    return bool(JumpDetector(roles).stored_jumps(lambda path, ids: rows[path][ids], later - 1, later).any())
