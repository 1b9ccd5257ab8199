"""d3rlpy 2: HDF5 with `num_episodes`, and an array such as `observations_0` for each episode and column."""

from collections.abc import Iterator
from itertools import count, takewhile
from typing import Any

import numpy as np

from mmreplay._util.imports import importing
from mmreplay._util.trees import Path
from mmreplay.errors import ArgumentError, FormatError
from mmreplay.formats._datasets.lists import episode_columns
from mmreplay.formats._reading.context import ImportContext, Segment, as_mapping
from mmreplay.formats._reading.normalize import REWARDS, TERMINALS, TRUNCATIONS
from mmreplay.formats._writing.export import Export

_COLUMNS = ("observations", "actions", "rewards", "terminated")


def recognises(context: ImportContext) -> bool:
    tree = as_mapping(context.first_content())
    return "num_episodes" in tree and "actions_0" in tree


def read(context: ImportContext) -> Iterator[Segment]:
    for where, content in context.contents():
        if "num_episodes" not in (tree := as_mapping(content)):
            raise FormatError(f"{where} has no num_episodes, so it is not d3rlpy's")
        names = [name.decode() for name in tree["columns"][:]] if "columns" in tree else _COLUMNS
        for number in range(int(tree["num_episodes"])):
            episode = {name: _value(tree, f"{name}_{number}", where) for name in names}
            episode["terminated"] = bool(episode["terminated"])
            yield Segment(episode_columns(context, episode), f"{where}, episode {number}", True, True)


def _value(tree: Any, key: str, where: str) -> Any:
    """The parts of a tuple have a second number."""
    if key in tree:
        return tree[key]
    if not (
        parts := {str(i): tree[f"{key}_{i}"] for i in takewhile(lambda i: f"{key}_{i}" in tree, count())}
    ):
        raise FormatError(f"{where} lacks {key}")
    return parts


def write(export: Export, path: str) -> None:
    with importing():
        from mmreplay.formats._containers import hdf5

    export.require_known_rewards()
    export.leave_out(
        lambda p, field: (
            not field.form.has_fixed_shape
            or (p[0] != "obs" and p not in (("actions",), REWARDS, TERMINALS, TRUNCATIONS))
        ),
        "d3rlpy holds only observations, actions and rewards of a fixed shape",
    )
    fields = export.fields
    observed = [p for p in fields if p[0] == "obs"]
    if (
        not observed
        or ("actions",) not in fields
        or REWARDS not in fields
        or np.prod(fields[REWARDS].shape) > 1
    ):
        raise ArgumentError(
            f"d3rlpy needs obs, one array of actions and one reward; task {export.task.name!r} lacks one"
        )
    if observed[1:]:
        export.notes.append(f"the observation is the tuple ({', '.join('/'.join(p[1:]) for p in observed)})")
    with hdf5.create(path) as file:
        file.update(columns=list(_COLUMNS), num_episodes=len(export.episode_stops), version="2.1")
        for number, (start, stop) in enumerate(
            zip([0, *export.episode_stops[:-1].tolist()], export.episode_stops.tolist(), strict=True)
        ):
            keys: dict[Path, str] = {
                p: f"observations_{number}" + f"_{i}" * (len(observed) > 1) for i, p in enumerate(observed)
            }
            keys |= {(name,): f"{name}_{number}" for name in ("actions", "rewards")}
            arrays = {
                p: hdf5.create_array(
                    file,
                    key,
                    (stop - start, *((1,) if p == REWARDS else fields[p].shape or (1,))),
                    np.dtype("f4") if p == REWARDS else fields[p].dtype,
                )
                for p, key in keys.items()
            }
            for first, block in export.blocks(list(fields), start, stop):
                for p, array in arrays.items():
                    array[first - start : first - start + len(block[p])] = block[p].reshape(
                        -1, *array.shape[1:]
                    )
            file[f"terminated_{number}"] = bool(block[TERMINALS][-1])
