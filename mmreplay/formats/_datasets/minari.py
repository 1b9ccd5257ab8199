"""Minari: an HDF5 group for each episode, or a folder with an Arrow or Parquet table for each.

The observations and the infos have one more row than the episode has steps. `metadata.json` describes the
data set, including its Gymnasium spaces.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mmreplay._files import staging
from mmreplay._schema.fields import Field
from mmreplay._util.arrays import Array
from mmreplay._util.imports import importing
from mmreplay._util.trees import Path, nest
from mmreplay.errors import ArgumentError, FormatError
from mmreplay.formats._containers.columns import LazyColumn
from mmreplay.formats._containers.source import ImportSource, natural_sort_key
from mmreplay.formats._containers.values import flatten_tree
from mmreplay.formats._reading.context import DESCRIPTION_KEY, ImportContext, Segment
from mmreplay.formats._reading.names import LACKS_NEXT_OBS, REWARDS, next_path
from mmreplay.formats._reading.segment_columns import SegmentColumns
from mmreplay.formats._reading.selecting import as_mapping
from mmreplay.formats._writing.export import Export

_EPISODE = re.compile(r"episode_\d+", re.ASCII)
_TABLE = re.compile(r".*/\d+/part-\d+\.(arrow|parquet)", re.ASCII)  # Such as "data/7/part-0.arrow".
_DATASET_ID = re.compile(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+", re.ASCII)  # Such as "lab/walker-v0".
_MINARI_NAMES = {"obs": "observations", "terminals": "terminations"}
_HAVE_FINAL_ROW = ("obs", "infos")  # These have one more row, with the values after the last step.


# Reading


def recognises(context: ImportContext) -> bool:
    if context.source.is_folder:
        return _find_folder(context.source) is not None
    tree = as_mapping(context.first_content())
    if _TABLE.fullmatch(context.source.root):
        return {"observations", "terminations"} <= tree.keys()
    first = next(iter(tree), None)
    if not isinstance(first, str) or not _EPISODE.fullmatch(first):
        return False
    return "terminations" in as_mapping(tree[first])


def read(context: ImportContext) -> Iterator[Segment]:
    folder = _find_folder(context.source)
    if folder is None:
        raise FormatError(f"{context.source.name} has neither main_data.hdf5 nor a folder for each episode")
    metadata = context.source.read_json(f"{folder}/metadata.json") or {}
    spaces = {"observations": metadata.get("observation_space"), "actions": metadata.get("action_space")}
    context.attrs |= {key: metadata[key] for key in ("dataset_id", "env_spec") if key in metadata}
    exported_names = context.read_description(metadata.get(DESCRIPTION_KEY))
    count = 0
    for where, episode, is_table in _open_episodes(context.source, folder):
        tree = {key: episode[key] for key in episode}
        tree |= {key: _apply_space(tree[key], space) for key, space in spaces.items() if key in tree}
        columns = context.name_columns(tree, exported_names)
        if is_table:  # A table's last row is padding, in all columns but the observations and the infos.
            columns |= columns.without(*_HAVE_FINAL_ROW).take(range(columns.count_steps(where) - 1))
        count += 1
        columns = _fill_final_rows(context, columns, folder, where)
        yield Segment(columns, where, ends_episode=True, is_one_episode=True)
    if count != metadata.get("total_episodes", count):
        context.note(f"its metadata lists {metadata['total_episodes']} episodes, and {count} are there")


def _find_folder(source: ImportSource) -> str | None:
    """Return the folder that has metadata.json and the episodes, or None if there is none."""
    if not source.is_folder:
        levels_up = 2 if _TABLE.fullmatch(source.root) else 1
        return source.root.rsplit("/", levels_up)[0]
    if folder := source.folder_with("main_data.hdf5"):
        return folder
    return source.folder_with("metadata.json") if any(map(_TABLE.fullmatch, source.files)) else None


def _open_episodes(source: ImportSource, folder: str) -> Iterator[tuple[str, Mapping[str, Any], bool]]:
    """Yield each episode's name for messages, its tree, and whether that is a table."""
    file = f"{folder}/main_data.hdf5" if source.is_folder else source.root
    if file in source.files and not _TABLE.fullmatch(file):
        tree = source.open_tree(file)
        for name in sorted(filter(_EPISODE.fullmatch, as_mapping(tree)), key=natural_sort_key):
            yield f"{source.name_of(file)}, {name}", tree[name], False
    for file in filter(_TABLE.fullmatch, source.files):
        yield source.name_of(file), source.open_tree(file), True


def _apply_space(node: Any, space: Any) -> Any:
    """Give a tree the shapes and names of its space, which is a dict or its JSON.

    Tables store each array flat, and HDF5 names the parts of a tuple "_index_0" and so on.
    """
    space = json.loads(space) if isinstance(space, str) else space or {}
    if isinstance(node, Mapping):
        parts = space.get("subspaces", {})
        parts = parts if isinstance(parts, dict) else {str(i): part for i, part in enumerate(parts)}
        children = {key.removeprefix("_index_"): child for key, child in node.items()}
        return {name: _apply_space(child, parts.get(name)) for name, child in children.items()}
    shape = space.get("shape") if space.get("type") == "Box" else None
    if space.get("type") == "MultiDiscrete":
        shape = np.shape(space.get("nvec", ()))
    elif space.get("type") == "MultiBinary":
        shape = np.ravel(space["n"]).tolist()
    if isinstance(node, LazyColumn) and shape is not None and not node.dtype.hasobject:
        return node.with_row_shape(shape)
    return node


def _fill_final_rows(
    context: ImportContext, columns: SegmentColumns, folder: str, where: str
) -> SegmentColumns:
    """Repeat the last row in an episode that lacks its final observation, as some published ones do.

    The episode's last step is then marked as having no `next_obs` of its own.
    """
    count = columns.count_steps(where)
    short = columns.with_length(count)
    if not count or not short.has("obs"):
        return columns
    longer = context.memoize("final rows", lambda: _arrays_with_final_row(context.source, folder))
    kept = {p: c for p, c in short.items() if p[0] == "obs" or context.their_name("/".join(p)) in longer}
    filled = SegmentColumns(kept).take(np.minimum(np.arange(count + 1), count - 1))
    return columns | filled | {LACKS_NEXT_OBS: np.arange(count) == count - 1}


def _arrays_with_final_row(source: ImportSource, folder: str) -> set[str]:
    """Return the arrays that have more rows than steps, in the first episode that has any such."""
    for _, episode, is_table in _open_episodes(source, folder):
        leaves = flatten_tree(episode).items()
        sizes = {"/".join(path): leaf.shape[0] for path, leaf in leaves if getattr(leaf, "shape", None)}
        padding = 1 if is_table else 0
        if longer := {name for name, size in sizes.items() if size > sizes["rewards"] - padding}:
            return longer
    return set()


# Writing


def write(export: Export, dest: str) -> None:
    export.require_known_rewards()
    export.leave_out(export.ragged_paths, "Minari holds no ragged values")
    export.leave_out_text_with_nul("HDF5")
    next_paths = _find_next_paths(export)
    keys = export.array_names(_MINARI_NAMES, "/")
    keys = {path: key for path, key in keys.items() if path not in next_paths.values()}
    if REWARDS not in export.fields:
        export.notes.append("the task has no rewards, so they are zero")
    folder = os.path.join(dest, "data")
    os.makedirs(folder)
    main_file = os.path.join(folder, "main_data.hdf5")
    spaces = _write_episodes(export, main_file, keys, next_paths)

    def describe_space(name: str) -> str:
        paths = sorted((path for path in keys if path[0] == name), key=lambda p: p in export.text_paths)
        (root,) = nest((tuple(keys[path].split("/")), spaces[path]) for path in paths).values()
        return json.dumps(_describe_space(root))

    metadata = {
        "dataset_id": _dataset_id(export),
        "dataset_size": round(os.path.getsize(main_file) / 1e6, 1),
        **_env_spec(export),
        "minari_version": "0.5.0",
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": len(export.episode_stops),
        "total_steps": export.step_count,
        "observation_space": describe_space("obs"),
        "action_space": describe_space("actions"),
        DESCRIPTION_KEY: export.describe(keys),
    }
    with open(os.path.join(folder, "metadata.json"), "w") as file:
        json.dump(metadata, file)


def _find_next_paths(export: Export) -> dict[Path, Path]:
    """Return the `next_` field of each observation or info that has one. Refuse what Minari cannot hold."""
    fields = export.fields
    next_paths = {p: next_path(p) for p in fields if p[0] in _HAVE_FINAL_ROW and next_path(p) in fields}
    observed = {path for path in fields if path[0] == "obs"}
    if not observed or observed - next_paths.keys() or not any(path[0] == "actions" for path in fields):
        raise ArgumentError(
            f"Minari needs actions, and obs with next_obs for each episode's last observation; task "
            f"{export.task.name!r} lacks one. Importing with --derive-next-obs gives a next_obs"
        )
    if any(path[:1] == REWARDS and path[1:] for path in fields):
        raise ArgumentError(
            f"Minari has one array of rewards, and task {export.task.name!r} has a group of them; "
            "export it as hdf5, npz or zarr"
        )
    return next_paths


class _InferredSpace:
    """Infers a field's Gymnasium space from its values, since a task stores no bounds."""

    def __init__(self, field: Field, *, is_text: bool) -> None:
        self._field, self._is_text = field, is_text
        self._characters: set[str] = set()
        self._max_length = 1
        self._extremes: list[int] = []  # For single integers, it has the lowest and the highest so far.

    def add(self, values: Array) -> None:
        if self._is_text:
            self._characters.update(*values)
            self._max_length = max(self._max_length, *map(len, values))
        elif not self._field.shape and self._field.dtype.kind in "iu":
            seen = [*self._extremes, int(values.min()), int(values.max())]
            self._extremes = [min(seen), max(seen)]

    def describe(self) -> dict[str, Any]:
        """Return the space as Minari serializes it: a `Text`, a `Discrete`, or a `Box` of the whole dtype."""
        shape, dtype = self._field.shape, self._field.dtype
        if self._is_text:
            charset = "".join(sorted(self._characters))
            return {"type": "Text", "max_length": self._max_length, "min_length": 0, "charset": charset}
        if self._extremes:
            start = min(self._extremes[0], 0)
            return {"type": "Discrete", "dtype": "int64", "start": start, "n": self._extremes[1] - start + 1}
        low, high = (-np.inf, np.inf) if dtype.kind in "fc" else (0, 1)
        if dtype.kind in "iu":
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        bounds = {"low": np.full(shape, low, dtype).tolist(), "high": np.full(shape, high, dtype).tolist()}
        return {"type": "Box", "dtype": dtype.name, "shape": shape, **bounds}


def _describe_space(node: Any) -> dict[str, Any]:
    """Describe one `_InferredSpace`, or a nested dict of them."""
    if isinstance(node, _InferredSpace):
        return node.describe()
    return {"type": "Dict", "subspaces": {key: _describe_space(child) for key, child in node.items()}}


def _write_episodes(
    export: Export, dest: str, keys: dict[Path, str], next_paths: dict[Path, Path]
) -> dict[Path, _InferredSpace]:
    """Write the HDF5 file, and return each field's space. `next_paths` give the episodes' final rows."""
    with importing():
        from mmreplay.formats._containers import hdf5

    fields = export.fields
    spaces = {path: _InferredSpace(fields[path], is_text=path in export.text_paths) for path in keys}
    has_jumps = False
    with hdf5.create(dest) as file:
        for number, (start, stop) in enumerate(export.episode_bounds()):
            count = stop - start
            group = file.create_group(f"episode_{number}")
            group.attrs.update(id=number, total_steps=count)
            arrays = {}
            for path, key in keys.items():
                shape = (count + 1 if path in next_paths else count, *fields[path].shape)
                arrays[path] = hdf5.create_array(group, key, shape, fields[path].dtype)
            if REWARDS not in fields:
                group.create_dataset("rewards", (count,), "f4")
            for first, block in export.blocks(list(fields), start, stop):
                for path, array in arrays.items():
                    values = block[path]
                    if path in next_paths:
                        following = block[next_paths[path]]
                        equal_nan = not values.dtype.hasobject
                        has_jumps |= not np.array_equal(values[1:], following[:-1], equal_nan=equal_nan)
                        values = np.concatenate([values, following[-1:]])
                    array[first - start : first - start + len(values)] = values
                    spaces[path].add(values)
            if stop == export.step_count and not export.is_finished:  # Minari has no unfinished episodes.
                arrays["truncations",][-1] = True
    if has_jumps:
        export.notes.append("some next_obs differ from the following obs, and Minari keeps only the latter")
    return spaces


def _dataset_id(export: Export) -> str:
    """Return the data set's id. Minari only finds a data set whose id is its path in Minari's own folder."""
    home = os.environ.get("MINARI_DATASETS_PATH") or os.path.expanduser("~/.minari/datasets")
    home = os.path.realpath(home)
    if staging.is_within(export.dest, home) and export.dest != home:
        name = os.path.relpath(export.dest, home)
        if not _DATASET_ID.fullmatch(name):
            raise ArgumentError(
                f"{name!r} is no id of Minari, whose list it would break; use one like my/data-v0"
            )
        return name
    name = re.sub(r"[^-\w]", "-", os.path.basename(export.dest), flags=re.ASCII)
    name = name if re.search(r"-v\d+$", name) else f"{name}-v0"
    export.notes.append(f"for minari.load_dataset to find it, export to {home}/{name}, or move it there")
    return name


def _env_spec(export: Export) -> dict[str, str]:
    """Return the entry `env_spec` of the metadata, or an empty dict if the environment is unknown.

    It comes from the attr `env_spec`, which an import from Minari stores, or else from the attr `env_id`.
    """
    attrs = export.attrs
    spec = attrs.get("env_spec")
    if isinstance(spec, (str, dict)):
        return {"env_spec": spec if isinstance(spec, str) else json.dumps(spec)}
    try:
        with importing():
            import gymnasium

        return {"env_spec": gymnasium.registry[attrs["env_id"]].to_json()}
    except (ImportError, KeyError, TypeError, ValueError):
        export.notes.append(
            "it has no env_spec, since the attr env_id names no environment that Gymnasium knows"
        )
        return {}
