"""OGBench: D4RL's names without rewards. `terminals` marks the row of an episode's last observation."""

from collections.abc import Iterator

from mmreplay._base.spellings import plain
from mmreplay.errors import FormatError
from mmreplay.formats._containers.npz import Archive
from mmreplay.formats._conversion import names
from mmreplay.formats._conversion.normalise import TERMINALS, flags, unequal, with_final_rows
from mmreplay.formats._conversion.reading import Part, Reading, roles


def recognises(reading: Reading) -> bool:
    tree, wanted = reading.first(), {"observations", "actions", "terminals"}
    if not isinstance(tree, Archive) or not wanted <= set(map(plain, tree)):
        return False
    return roles(tree) | (set(reading.chosen_names.values()) & set(names.CORE)) == {
        "obs",
        "actions",
        "terminals",
    }


def read(reading: Reading) -> Iterator[Part]:
    reading.note("as in OGBench, terminals marks each episode's last observation; if not: --format flat")
    for where, tree in reading.contents():
        columns = reading.named(tree)
        if TERMINALS not in columns:
            raise FormatError(f"{where} has no terminals, so it is not OGBench's")
        if len({column.shape[0] for column in columns.values()}) > 1:
            raise unequal(columns, where)
        yield Part(with_final_rows(columns, flags(columns.pop(TERMINALS), "terminals")), where)
