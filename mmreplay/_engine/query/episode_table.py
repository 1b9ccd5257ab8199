"""The table that a task's `episodes()` shows."""

from mmreplay._conditions.columns import EpisodeColumns
from mmreplay._engine.live.episodes import EpisodeList
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.ranking import DisplacedEpisodes
from mmreplay._schema.labels import ALL_FALSE, DISCARDED, discards_in


def episode_columns(log: TaskLog, with_discarded: bool, id_offset: int = 0) -> EpisodeColumns:
    """Scan the task, and return its ended episodes with their labels."""
    state, labels = log.labels.read_along_with(log.cursor.state)
    _, start, stop, *_ = state
    _, rows, _ = EpisodeList.empty(log).caught_up(log, state)
    hidden = {} if with_discarded else labels
    if log.retention:
        hidden = DisplacedEpisodes(log.retention).add_to(hidden, log, start, stop)
    if discards_in(hidden).true_count:
        rows = rows.only(~discards_in(hidden).of(rows.first_ids))
    log.cursor.raise_if_changed()  # An erasure takes its episodes' discards away.
    return rows.columns({DISCARDED: ALL_FALSE} | labels if with_discarded else labels, id_offset)
