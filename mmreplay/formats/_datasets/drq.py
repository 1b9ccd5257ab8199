"""DrQ-v2, ExORL and DreamerV2: an npz for each episode. A row's action and reward led to its observation."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mmreplay._schema.spellings import normalize_name
from mmreplay._util.trees import Path
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import DataColumns
from mmreplay.formats._containers.npz import NpzTree
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext, Segment, keys_by_role, roles_in
from mmreplay.formats._reading.normalize import (
    TERMINALS,
    count_steps,
    fold_final_rows,
    length_error,
    read_flags,
)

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
    if not isinstance(tree, NpzTree) or "rewards" not in roles_in(tree):
        return False
    spelled = {normalize_name(key).removesuffix("s") for key in tree}
    if {"done", "next_obs", "truncations"} & roles_in(tree) or {
        "terminal",
        "terminated",
        "termination",
    } & spelled:
        return False
    return not {"discount", "isfirst", "islast"}.isdisjoint(spelled)


def recognises(context: ImportContext) -> bool:
    if not has_its_keys(tree := context.first_content()):
        return False
    keys = keys_by_role(tree)
    if "episode_starts" in keys:
        fits = np.flatnonzero(tree[keys["episode_starts"]][:]).tolist() == [0]
    else:
        fits = not tree[keys["rewards"]][:1].any()
    if not fits:
        raise FormatError(
            f"{context.source.name} has the keys of DrQ and Dreamer, but not one episode after a dummy row. "
            "Which action goes with which observation depends on its writer: --format drq, dreamerv3 or flat"
        )
    return True


def named(context: ImportContext, tree: Mapping[str, Any], where: str) -> DataColumns:
    """Without an "observation", all that the environment gave is one."""
    fixed: dict[Path, Path] = {
        (key,): ("discount",) for key in tree if normalize_name(key) in ("discount", "discounts")
    }
    others = [key for key in tree if (key,) not in fixed and key not in context.chosen_names]
    others = [key for key in others if key.lower() not in _NOT_OBSERVED and not key.startswith("log_")]
    observed = [key for key in others if names.standard_names([key]).get(key, "obs") == "obs"]
    if not any(names.standard_names([key]) and normalize_name(key).startswith("obs") for key in observed):
        fixed |= {(key,): ("obs", key) if observed[1:] else ("obs",) for key in observed}
    columns = context.name_columns(tree, fixed)
    if any(column.shape[0] != count_steps(columns, where) for column in columns.values()):
        raise length_error(columns, where)
    return columns


def read(context: ImportContext) -> Iterator[Segment]:
    context.note("each file's first action and reward are dummies, and are dropped; if not: --format flat")
    for where, tree in context.contents():
        columns = named(context, tree, where)
        final = np.arange(count_steps(columns, where)) == count_steps(columns, where) - 1
        if TERMINALS not in columns and ("discount",) in columns:
            columns[TERMINALS] = columns["discount",][:] == 0
        columns.pop(STARTS, None)
        if ENDS in columns:
            final |= read_flags(columns.pop(ENDS), "is_last")
        yield Segment(fold_final_rows(columns, final, _LATE), where)
