"""d3rlpy 2: an HDF5 file with `num_episodes`, and arrays such as `observations_0` for each episode.

If the observation is a tuple, its parts have a second number, as in `observations_0_1`.
"""

from collections.abc import Iterator
from itertools import count, takewhile
from typing import Any

import numpy as np

from mmreplay._schema.fields import Field
from mmreplay._util.imports import importing
from mmreplay.errors import ArgumentError, FormatError
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.names import REWARDS, TERMINALS, TRUNCATIONS
from mmreplay.formats._reading.selecting import as_mapping
from mmreplay.formats._writing.export import Export

_COLUMNS = ("observations", "actions", "rewards", "terminated")
_ACTIONS = ("actions",)


def recognises(context: ImportContext) -> bool:
    tree = as_mapping(context.first_content())
    return "num_episodes" in tree and "actions_0" in tree


def read(context: ImportContext) -> Iterator[Segment]:
    for where, content in context.contents():
        tree = as_mapping(content)
        if "num_episodes" not in tree:
            raise FormatError(f"{where} has no num_episodes, so it is not d3rlpy's")
        names = [name.decode() for name in tree["columns"][:]] if "columns" in tree else _COLUMNS
        for number in range(int(tree["num_episodes"])):
            episode = {name: _array_or_tuple(tree, f"{name}_{number}", where) for name in names}
            episode["terminated"] = np.array([bool(episode["terminated"])])  # It is the whole episode's.
            columns = context.name_columns(episode)
            yield Segment(columns, f"{where}, episode {number}", ends_episode=True, is_one_episode=True)


def _array_or_tuple(tree: Any, key: str, where: str) -> Any:
    """Return the array under a key, or else a tuple's parts as a dict with the keys "0", "1" and so on."""
    if key in tree:
        return tree[key]
    numbers = takewhile(lambda i: f"{key}_{i}" in tree, count())
    if parts := {str(i): tree[f"{key}_{i}"] for i in numbers}:
        return parts
    raise FormatError(f"{where} lacks {key}")


def write(export: Export, dest: str) -> None:
    with importing():
        from mmreplay.formats._containers import hdf5

    export.require_known_rewards()
    fields = export.fields
    others = [p for p in fields if p[0] != "obs" and p not in (_ACTIONS, REWARDS, TERMINALS, TRUNCATIONS)]
    reason = "d3rlpy holds only observations, actions and rewards of a fixed shape"
    export.leave_out(others + export.text_paths + export.ragged_paths, reason)
    observed = [path for path in fields if path[0] == "obs"]
    if not observed or _ACTIONS not in fields or REWARDS not in fields or np.prod(fields[REWARDS].shape) > 1:
        raise ArgumentError(
            f"d3rlpy needs obs, one array of actions and one reward; task {export.task.name!r} lacks one"
        )
    names = {observed[0]: "observations_{}"}  # The episode's number goes into the braces.
    if len(observed) > 1:
        names = {path: f"observations_{{}}_{i}" for i, path in enumerate(observed)}
        export.notes.append(f"the observation is the tuple ({', '.join('/'.join(p[1:]) for p in observed)})")
    names |= {_ACTIONS: "actions_{}", REWARDS: "rewards_{}"}
    written = fields | {REWARDS: Field((), "float32")}
    with hdf5.create(dest) as file:
        file.update(columns=list(_COLUMNS), num_episodes=len(export.episode_stops), version="2.1")
        for number, (start, stop) in enumerate(export.episode_bounds()):
            arrays = {}
            for path, name in names.items():
                shape = (stop - start, *(written[path].shape or (1,)))  # In d3rlpy, no row is a scalar.
                arrays[path] = hdf5.create_array(file, name.format(number), shape, written[path].dtype)
            for first, block in export.blocks(list(fields), start, stop):
                for path, array in arrays.items():
                    values = block[path].reshape(-1, *array.shape[1:])
                    array[first - start : first - start + len(values)] = values
            file[f"terminated_{number}"] = bool(block[TERMINALS][-1])
