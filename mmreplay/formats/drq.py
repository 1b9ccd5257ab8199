"""DrQ-v2, ExORL and DreamerV2: an npz for each episode. A row's action and reward led to its observation."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mmreplay.errors import FormatError
from mmreplay.formats import names
from mmreplay.formats.columns import Columns
from mmreplay.formats.containers.npz import Archive
from mmreplay.formats.normalise import TERMINALS, flags, length, unequal, with_final_rows
from mmreplay.formats.reading import Part, Reading, roles

_LATE = ("actions", "rewards", "terminals", "discount", "logprob")
# What an agent keeps beside the observations.
_NOT_OBSERVED = (
    "discount",
    "logprob",
    "reset",
    "stepid",
    "id",
    "dyn",
    "enc",
    "dec",
    "consec",
    "log",
    "physics",
)
STARTS, ENDS = ("episode_starts",), ("episode_ends",)


def has_its_keys(tree: Any) -> bool:
    if not isinstance(tree, Archive) or not {"action", "reward"} <= tree.keys():
        return False
    flagged = {"done", "next_obs", "truncations"} & roles(tree) or {"terminal", "terminals"} & tree.keys()
    return not flagged and not {"discount", "is_first", "is_last"}.isdisjoint(tree)


def recognises(reading: Reading) -> bool:
    if not has_its_keys(tree := reading.first()):
        return False
    starts = np.flatnonzero(tree["is_first"][:]).tolist() if "is_first" in tree else [0]
    if starts != [0] or ("is_first" not in tree and tree["reward"][:1].any()):
        raise FormatError(
            f"{reading.source.name} has the keys of DrQ and Dreamer, but not one episode after a dummy row. "
            "Which action goes with which observation depends on its writer: --format drq, dreamerv3 or flat"
        )
    return True


def named(reading: Reading, tree: Mapping[str, Any], where: str) -> Columns:
    """Without an "observation", all that the environment gave is one."""
    observed = [
        k for k in tree if not names.standard([k]) and k not in _NOT_OBSERVED and not k.startswith("log_")
    ]
    if "obs" in roles(tree) and not {"observation", "obs"}.isdisjoint(tree):
        observed = []
    elif "obs" in roles(tree):
        observed += [key for key in tree if names.standard([key]).get(key) == "obs"]
    columns = reading.named(tree, {(key,): ("obs", key) if observed[1:] else ("obs",) for key in observed})
    if any(column.shape[0] != length(columns, where) for column in columns.values()):
        raise unequal(columns, where)
    return columns


def read(reading: Reading) -> Iterator[Part]:
    reading.note("each file's first action and reward are dummies, and are dropped; if not: --format flat")
    for where, tree in reading.contents():
        columns = named(reading, tree, where)
        final = np.arange(length(columns, where)) == length(columns, where) - 1
        if TERMINALS not in columns and ("discount",) in columns:
            columns[TERMINALS] = columns["discount",][:] == 0
        columns.pop(STARTS, None)
        if ENDS in columns:
            final |= flags(columns.pop(ENDS), "is_last")
        yield Part(with_final_rows(columns, final, _LATE), where)
