"""imitation: an npz with all trajectories end to end, `indices` where they part, and `terminal` for each."""

from collections.abc import Iterator

import numpy as np

from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import take_rows
from mmreplay.formats._reading.context import ImportContext, Segment, as_mapping

_NEEDED = {"obs", "acts", "terminal", "indices"}


def recognises(context: ImportContext) -> bool:
    tree = as_mapping(context.first_content())
    return set(tree) >= _NEEDED and np.shape(tree["terminal"]) != np.shape(tree["indices"])


def read(context: ImportContext) -> Iterator[Segment]:
    for where, content in context.contents():
        if missing := _NEEDED - set(tree := dict(as_mapping(content))):
            raise FormatError(f"{where} is not imitation's: it lacks {min(missing)}")
        count, is_terminal = len(tree["acts"]), tree["terminal"][:] != 0
        stops = np.append(tree.pop("indices")[:], count).astype(np.int64)
        lengths = np.diff(stops, prepend=0)
        if (lengths < 1).any() or len(is_terminal) != len(stops) or len(tree["obs"]) != count + len(stops):
            raise FormatError(
                f"indices in {where} does not part its arrays into {len(is_terminal)} trajectories"
            )
        places = np.arange(count) + np.repeat(np.arange(len(stops)), lengths)
        tree["terminal"] = np.isin(np.arange(1, count + 1), stops[is_terminal])
        tree |= {"obs": take_rows(tree["obs"], places), "next_obs": take_rows(tree["obs"], places + 1)}
        columns = context.name_columns(tree)
        yield Segment(columns | {("episode_ends",): np.isin(np.arange(1, count + 1), stops)}, where)
