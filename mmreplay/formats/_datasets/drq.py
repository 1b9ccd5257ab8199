"""DrQ-v2, ExORL and DreamerV2: an npz file for each episode.

A row's action and reward are those that led to its observation, so the first row has dummies for them.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mmreplay._schema.spellings import normalize_name
from mmreplay._util.trees import Path
from mmreplay.errors import FormatError
from mmreplay.formats._containers.npz import NpzTree
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext, Segment, keys_by_role, roles_in
from mmreplay.formats._reading.segment_columns import SegmentColumns, read_flags

STARTS, ENDS = ("episode_starts",), ("episode_ends",)
_IN_NEXT_ROW = ("actions", "rewards", "terminals", "discount", "logprob")
# An agent stores these arrays beside the observations.
_NOT_OBSERVED = re.compile("discount|logprob|reset|stepid|id|dyn|enc|dec|consec|log|physics")


def recognises(context: ImportContext) -> bool:
    tree = context.first_content()
    if not has_dreamer_keys(tree):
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


def read(context: ImportContext) -> Iterator[Segment]:
    context.note("each file's first action and reward are dummies, and are dropped; if not: --format flat")
    for where, tree in context.contents():
        columns = name_dreamer_columns(context, tree, where)
        count = columns.count_steps(where)
        final = np.arange(count) == count - 1
        if names.TERMINALS not in columns and ("discount",) in columns:
            columns[names.TERMINALS] = columns["discount",][:] == 0
        columns.pop(STARTS, None)
        if ENDS in columns:
            final |= read_flags(columns.pop(ENDS), "is_last")
        yield Segment(columns.fold_final_rows(final, _IN_NEXT_ROW), where)


def has_dreamer_keys(tree: Any) -> bool:
    """Return whether an npz has the keys of DrQ and Dreamer, and none that is typical of flat arrays."""
    if not isinstance(tree, NpzTree) or "rewards" not in roles_in(tree):
        return False
    keys = {normalize_name(key).removesuffix("s") for key in tree}
    has_flat_roles = roles_in(tree) & {"done", "next_obs", "truncations"}
    has_flat_keys = keys & {"terminal", "terminated", "termination"}
    return not has_flat_roles and not has_flat_keys and bool(keys & {"discount", "isfirst", "islast"})


def name_dreamer_columns(context: ImportContext, tree: Mapping[str, Any], where: str) -> SegmentColumns:
    """Give a file's arrays our names. If none is named like "obs", all that the environment gave is `obs`."""
    fixed: dict[Path, Path] = {}
    observed = []
    for key in tree:
        is_from_agent = _NOT_OBSERVED.fullmatch(key.lower()) or key.startswith("log_")
        has_other_role = names.standard_names([key]).get(key, "obs") != "obs"
        if normalize_name(key) in ("discount", "discounts"):
            fixed[key,] = ("discount",)
        elif not (is_from_agent or has_other_role or key in context.chosen_names):
            observed.append(key)
    if not any(names.standard_names([key]) and normalize_name(key).startswith("obs") for key in observed):
        fixed |= {(key,): ("obs", key) if len(observed) > 1 else ("obs",) for key in observed}
    columns = context.name_columns(tree, fixed)
    if len(columns.lengths) > 1:
        raise columns.length_error(where)
    return columns
