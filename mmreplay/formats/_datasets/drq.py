"""DrQ-v2, ExORL and DreamerV2: an npz file for each episode.

A row's action and reward are those that led to its observation, so the first row has dummies for them.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mmreplay._schema.spellings import normalize_name
from mmreplay._util.trees import Path
from mmreplay.formats._containers.npz import NpzTree
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext, Segment, keys_by_role, roles_in
from mmreplay.formats._reading.segment_columns import SegmentColumns, read_flags
from mmreplay.formats._refusals import RefusalError, Remedy

STARTS, ENDS = ("episode_starts",), ("episode_ends",)
# A step starts from one row's observation, and has these values in the following row.
_IN_NEXT_ROW = ("actions", "rewards", "terminals", "discount", "logprob")
# These arrays are stored beside the observations, but are not part of them. `dyn`, `enc` and `dec` are states
# of DreamerV3's dynamics model, encoder and decoder. `stepid`, `id` and `consec` are its replay buffer's
# bookkeeping. `physics` is the simulator's state, which ExORL stores.
_NOT_OBSERVED = re.compile("discount|logprob|reset|stepid|id|dyn|enc|dec|consec|log|physics")


def recognises(context: ImportContext) -> bool:
    """Refuse a first file that has this format's keys, but its rows are laid out otherwise."""
    tree = context.first_content()
    if not has_dreamer_keys(tree):
        return False
    keys = keys_by_role(tree)
    if "episode_starts" in keys:
        fits = np.flatnonzero(tree[keys["episode_starts"]][:]).tolist() == [0]
    else:
        fits = not tree[keys["rewards"]][:1].any()
    if not fits:
        raise RefusalError(
            f"{context.source.name} has the keys of DrQ and Dreamer, but is not a single episode that begins "
            "with a dummy row",
            Remedy("If each row is a whole step", format="flat"),
            Remedy("If a row has the action and the reward that led to its observation", format="drq"),
            Remedy("If it has the reward that led to it, and the action that followed", format="dreamerv3"),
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
        yield Segment(columns.to_transitions(final, _IN_NEXT_ROW), where)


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
    renames: dict[Path, Path] = {}
    observed = []
    for key in tree:
        is_bookkeeping = _NOT_OBSERVED.fullmatch(key.lower()) or key.startswith("log_")
        standard_name = names.role_of(key)
        has_other_role = standard_name not in (None, "obs")
        if normalize_name(key) in ("discount", "discounts"):
            renames[key,] = ("discount",)
        elif not (is_bookkeeping or has_other_role or key in context.layout.map):
            observed.append(key)
    # A key such as "observation" is the whole of `obs`. "state" spells `obs` too, but may be only a part.
    has_obs_key = any(
        names.standard_names([key]) and normalize_name(key).startswith("obs") for key in observed
    )
    if not has_obs_key:
        renames |= {(key,): ("obs", key) if len(observed) > 1 else ("obs",) for key in observed}
    columns = context.name_columns(tree, renames)
    if len(columns.lengths) > 1:
        raise Segment(columns, where).length_error()
    return columns
