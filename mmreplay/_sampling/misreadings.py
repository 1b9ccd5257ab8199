"""What a task's views, episodes and exports would get wrong, by its fields' names and forms."""

from collections.abc import Collection, Hashable

import numpy as np

from mmreplay._base import flags
from mmreplay._base.arguments import Path, label
from mmreplay._base.blocks import blocks
from mmreplay._base.near_misses import NearMiss, done_fields, near_misses
from mmreplay._sampling.steps import Steps

ROLES = ("ends", "rewards", "successors")

_STEPS_LOOKED_AT = 1 << 16


def misreadings(steps: Steps, roles: Collection[str]) -> dict[Hashable, str]:
    """A sentence on each, by its key among the task's notices."""
    if (found := steps.cache.get(misreadings)) is None:
        found = [*near_misses(steps.fields)]
        if not any(each.role == "ends" for each in found):
            found += _ends_that_were_passed(steps)
        steps.cache[misreadings] = found
    return {(each.role, each.path): each.text for each in found if each.role in roles}


def warn_of_misreadings(steps: Steps, *roles: str) -> None:
    steps.notices.tell(misreadings(steps, roles))


def _ends_that_were_passed(steps: Steps) -> list[NearMiss]:
    """Where the names leave it open, the oldest steps decide."""
    found = []
    for path in done_fields(steps.fields):
        if (id := _first_passed(steps, {("terminals",): path})) is not None:
            text = (
                f"{label(path)} is set in step {id}, but ends no episode; store time limits as truncations."
            )
            found.append(NearMiss(path, "ends", text))
    paths = flags.flag_paths(steps.fields)
    if any(path[1:] for path in paths) and (id := _first_passed(steps, {p: p for p in paths})) is not None:
        text = (
            f"every agent is done in step {id}, but its episode goes on, since the flags were stored by "
            "mmreplay 1.0 or set afterwards; `mmreplay repair` makes a copy with the right ends."
        )
        found.append(NearMiss(paths[0][:1], "ends", text))
    return found


def _first_passed(steps: Steps, fields_as_flags: dict[Path, Path]) -> int | None:
    """A step that these fields would end an episode with, and that is followed in its episode."""
    start, stop = steps.bounds()
    row_bytes = sum(steps.fields[path].row_bytes for path in fields_as_flags.values())
    ids = np.arange(*next(blocks(start, min(stop, start + _STEPS_LOOKED_AT), row_bytes), (0, 0)))
    rows = {flag: steps.take(path, ids) for flag, path in fields_as_flags.items()}
    ids = ids[flags.ended(rows, len(ids), steps.ends)]
    passed = ids[steps.links.after(ids, 2, False)[1] == 2]
    return int(passed[0]) if len(passed) else None
