"""Finding the resets that no flag marks: there, the following step does not start from `next_obs`."""

import numpy as np

from mmreplay._base.arguments import Array, Path
from mmreplay._base.jumps import differing_rows
from mmreplay.formats._conversion.normalise import TERMINALS, TRUNCATIONS, Mask
from mmreplay.formats._conversion.reading import Part, Reading

_STEPS_TO_JUDGE = 200
# With more, it is not resets that part `next_obs` from the following `obs`.
_MOST_RESETS = 0.4


def can_be_found(reading: Reading, part: Part, block_rows: int) -> bool:
    """Whether the part's first steps mostly do follow each other."""
    if not part.may_hide_resets:
        return False
    paths = [path for path in part.columns if path[0] in ("obs", "next_obs", "terminals", "truncations")]
    stop, found = min(part.columns[TERMINALS].shape[0] - 1, _STEPS_TO_JUDGE), 0
    for start in range(0, stop, block_rows):
        end = min(start + block_rows, stop)
        found += int(find(part, {path: part.columns[path][start:end] for path in paths}, end).sum())
    if found <= _MOST_RESETS * np.sum(~(part.columns[TERMINALS][:stop] | part.columns[TRUNCATIONS][:stop])):
        return True
    reading.note("next_obs is mostly not the following obs; if the rows are shuffled, sample no windows")
    return False


def find(part: Part, block: dict[Path, Array], stop: int) -> Mask:
    """Which steps of a block, which ends at the part's row `stop`, are followed by one."""
    jumps = np.zeros(len(block[TERMINALS]), bool)
    for path in (path for path in block if path[0] == "obs"):
        obs, reached = block[path], block.get(("next_obs", *path[1:]))
        if reached is not None and reached.size == obs.size:
            jumps[:-1] |= differing_rows(obs[1:], reached[:-1])
            if len(following := part.columns[path][stop : stop + 1]):
                jumps[-1:] |= differing_rows(following, reached[-1:])
    return np.asarray(jumps & ~(block[TERMINALS] | block[TRUNCATIONS]))
