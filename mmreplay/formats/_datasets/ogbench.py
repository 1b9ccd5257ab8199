"""OGBench: D4RL's names without rewards. `terminals` marks the row of an episode's last observation."""

from collections.abc import Iterator

import numpy as np

from mmreplay._schema.spellings import normalize_name
from mmreplay.errors import FormatError
from mmreplay.formats._containers.npz import NpzTree
from mmreplay.formats._conversion import names
from mmreplay.formats._conversion.normalise import TERMINALS, flags, unequal, with_final_rows
from mmreplay.formats._conversion.reading import Part, Reading, roles


def recognises(reading: Reading) -> bool:
    tree, wanted = reading.first(), {"observations", "actions", "terminals"}
    if not isinstance(tree, NpzTree) or not wanted <= set(map(normalize_name, tree)):
        return False
    chosen = set(reading.chosen_names.values()) & set(names.CORE)
    if roles(tree) | chosen != {"obs", "actions", "terminals"}:
        return False
    marks = tree[next(key for key in tree if normalize_name(key) == "terminals")]
    stops = np.flatnonzero(flags(marks, "terminals")) + 1
    if len(np.unique(np.diff(stops, prepend=0))) != 1 or stops[-1] != marks.shape[0]:
        raise FormatError(
            f"{reading.source.name} has the keys of OGBench, but not its episodes of one length. If a row "
            "that terminals marks is a step, pass --format flat; if it holds only the last observation, "
            "--format ogbench"
        )
    return True


def read(reading: Reading) -> Iterator[Part]:
    reading.note("as in OGBench, terminals marks each episode's last observation; if not: --format flat")
    for where, tree in reading.contents():
        columns = reading.named(tree)
        if TERMINALS not in columns:
            raise FormatError(f"{where} has no terminals, so it is not OGBench's")
        if len({column.shape[0] for column in columns.values()}) > 1:
            raise unequal(columns, where)
        yield Part(with_final_rows(columns, flags(columns.pop(TERMINALS), "terminals")), where)
