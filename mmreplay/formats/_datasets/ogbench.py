"""OGBench: an npz file with D4RL's names and without rewards.

A row that `terminals` marks is not a step. It holds only the episode's last observation.
"""

from collections.abc import Iterator

import numpy as np

from mmreplay._schema.spellings import normalize_name
from mmreplay.errors import FormatError
from mmreplay.formats._containers.npz import NpzTree
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext, Segment, roles_in
from mmreplay.formats._reading.segment_columns import read_flags
from mmreplay.formats._refusals import RefusalError, Remedy

_NEEDED = {"observations", "actions", "terminals"}


def recognises(context: ImportContext) -> bool:
    """Refuse a first file that has OGBench's keys, but not whole episodes of one length."""
    tree = context.first_content()
    if not isinstance(tree, NpzTree) or not set(map(normalize_name, tree)) >= _NEEDED:
        return False
    chosen = set(context.layout.map.values()) & set(names.CORE)
    if roles_in(tree) | chosen != {"obs", "actions", "terminals"}:
        return False
    # Flat arrays may have the same keys. But OGBench's episodes all have one length, and the last is whole.
    marks = tree[next(key for key in tree if normalize_name(key) == "terminals")]
    stops = np.flatnonzero(read_flags(marks, "terminals")) + 1
    if len(np.unique(np.diff(stops, prepend=0))) != 1 or stops[-1] != marks.shape[0]:
        raise RefusalError(
            f"{context.source.name} has the keys of OGBench, but not its episodes of one length",
            Remedy("If a row that terminals marks is a step", format="flat"),
            Remedy("If it holds only the last observation", format="ogbench"),
        )
    return True


def read(context: ImportContext) -> Iterator[Segment]:
    context.note("as in OGBench, terminals marks each episode's last observation; if not: --format flat")
    for where, tree in context.contents():
        columns = context.name_columns(tree)
        if names.TERMINALS not in columns:
            raise FormatError(f"{where} has no terminals, so it is not OGBench's")
        if len(columns.lengths) > 1:
            raise Segment(columns, where).length_error()
        yield Segment(columns.to_transitions(read_flags(columns.pop(names.TERMINALS), "terminals")), where)
