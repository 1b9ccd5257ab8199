"""Timelines: how clients and shards agree on which rewinds have happened.

Each rewind of a sharded buffer begins a new timeline. A call names the timeline that its client is in, and a
shard that is in another answers with its own instead of making the call. So the answers to one round of calls
never come from both sides of a rewind. Whichever side is behind then catches up, as `Cluster.call_in` says.
"""

from typing import NamedTuple


class Timeline(NamedTuple):
    """The time from one rewind to the next. It is the decision for that rewind, too.

    Attributes:
        number: How many rewinds have been decided.
        undo_id: The id of the last one's undo, which also tells it from rewinds that were only prepared.
    """

    number: int = 0
    undo_id: str = ""


class TimelineEnded(Exception):
    """The buffer has been rewound, so the call was not made. The cluster is in the new timeline now."""
