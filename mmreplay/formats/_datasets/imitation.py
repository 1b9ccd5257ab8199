"""The library imitation: an npz file with all trajectories end to end.

`indices` lists the steps at which a new trajectory begins, and `terminal` has a flag for each trajectory.
`obs` has one more row for each trajectory, with its last observation.
"""

from collections.abc import Iterator

import numpy as np

from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.selecting import as_mapping

_NEEDED = {"obs", "acts", "terminal", "indices"}


def recognises(context: ImportContext) -> bool:
    tree = as_mapping(context.first_content())
    # There is one index fewer than there are trajectories. Flat arrays would have equal shapes.
    return set(tree) >= _NEEDED and np.shape(tree["terminal"]) != np.shape(tree["indices"])


def read(context: ImportContext) -> Iterator[Segment]:
    layout = context.layout.updated(episodes=("starts=indices",))
    for where, content in context.contents():
        yield Segment(context.name_columns(as_mapping(content)), where, layout=layout)
