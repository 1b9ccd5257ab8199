"""The library imitation: an npz file with all trajectories end to end.

`indices` lists the steps at which a new trajectory begins, and `terminal` has a flag for each trajectory.
`obs` has one more row for each trajectory, with its last observation.
"""

from collections.abc import Iterator

import numpy as np

from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import take_rows
from mmreplay.formats._reading.context import ImportContext, Segment, as_mapping
from mmreplay.formats._reading.segment_columns import mark_last_rows

_NEEDED = {"obs", "acts", "terminal", "indices"}


def recognises(context: ImportContext) -> bool:
    tree = as_mapping(context.first_content())
    # There is one index fewer than there are trajectories. Flat arrays would have equal shapes.
    return set(tree) >= _NEEDED and np.shape(tree["terminal"]) != np.shape(tree["indices"])


def read(context: ImportContext) -> Iterator[Segment]:
    for where, content in context.contents():
        tree = dict(as_mapping(content))
        if missing := _NEEDED - set(tree):
            raise FormatError(f"{where} is not imitation's: it lacks {min(missing)}")
        count = len(tree["acts"])
        terminal = tree["terminal"][:] != 0
        stops = np.append(tree.pop("indices")[:], count).astype(np.int64)
        lengths = np.diff(stops, prepend=0)
        if (lengths < 1).any() or len(terminal) != len(stops) or len(tree["obs"]) != count + len(stops):
            raise FormatError(
                f"indices in {where} does not part its arrays into {len(terminal)} trajectories"
            )
        obs_rows = np.arange(count) + np.repeat(np.arange(len(stops)), lengths)
        tree["terminal"] = mark_last_rows(stops[terminal], count)
        tree |= {"obs": take_rows(tree["obs"], obs_rows), "next_obs": take_rows(tree["obs"], obs_rows + 1)}
        yield Segment(context.name_columns(tree) | {("episode_ends",): mark_last_rows(stops, count)}, where)
