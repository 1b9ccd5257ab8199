"""Minari: an HDF5 group, or a folder of Arrow or Parquet, for each episode, and spaces in metadata.json."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mmreplay._files import staging
from mmreplay._schema.fields import is_text
from mmreplay._util.arrays import Array
from mmreplay._util.imports import importing
from mmreplay._util.trees import Path, nest
from mmreplay.errors import ArgumentError, FormatError
from mmreplay.formats._containers.columns import DataColumns, LazyColumn, flatten_tree, take_rows
from mmreplay.formats._containers.source import ImportSource, natural_sort_key
from mmreplay.formats._reading.context import DESCRIPTION_KEY, ImportContext, Segment, as_mapping
from mmreplay.formats._reading.descriptions import read_description
from mmreplay.formats._reading.normalize import LACKS_NEXT_OBS, REWARDS, count_steps
from mmreplay.formats._writing.export import Export

_EPISODE = re.compile(r"episode_\d+", re.ASCII)
_TABLE = re.compile(r".*/\d+/part-\d+\.(arrow|parquet)", re.ASCII)
_DATASET_ID = re.compile(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+", re.ASCII)
_NAMES = {"obs": "observations", "terminals": "terminations"}


def _folder(source: ImportSource) -> str | None:
    """The one that has metadata.json and the episodes."""
    if not source.is_folder:
        return source.root.rsplit("/", 1 + bool(_TABLE.fullmatch(source.root)))[0]
    if folder := source.folder_with("main_data.hdf5"):
        return folder
    return source.folder_with("metadata.json") if any(map(_TABLE.fullmatch, source.files)) else None


def recognises(context: ImportContext) -> bool:
    if context.source.is_folder:
        return _folder(context.source) is not None
    tree = as_mapping(context.first_content())
    if _TABLE.fullmatch(context.source.root):
        return {"observations", "terminations"} <= tree.keys()
    first = next(iter(tree), None)
    return (
        isinstance(first, str)
        and bool(_EPISODE.fullmatch(first))
        and "terminations" in as_mapping(tree[first])
    )


def _shaped(node: Any, space: Any) -> Any:
    """Tables flatten boxes, and HDF5 names a tuple's parts "_index_0" and so on."""
    space = json.loads(space) if isinstance(space, str) else space or {}
    if isinstance(node, Mapping):
        parts = space.get("subspaces", {})
        parts = parts if isinstance(parts, dict) else {str(i): part for i, part in enumerate(parts)}
        return {(name := key.removeprefix("_index_")): _shaped(node[key], parts.get(name)) for key in node}
    shape = {"Box": space.get("shape"), "MultiDiscrete": np.shape(space.get("nvec", ()))}.get(
        space.get("type", "")
    )
    if space.get("type") == "MultiBinary":
        shape = np.ravel(space["n"]).tolist()
    if isinstance(node, LazyColumn) and shape is not None and not node.dtype.hasobject:
        return LazyColumn((node.shape[0], *shape), node.dtype, node.read)
    return node


def _episodes(source: ImportSource, folder: str) -> Iterator[tuple[str, Mapping[str, Any], bool]]:
    """(where, tree, whether it is a table)."""
    file = f"{folder}/main_data.hdf5" if source.is_folder else source.root
    if file in source.files and not _TABLE.fullmatch(file):
        tree = source.open_tree(file)
        for name in sorted(filter(_EPISODE.fullmatch, as_mapping(tree)), key=natural_sort_key):
            yield f"{source.name_of(file)}, {name}", tree[name], False
    for file in filter(_TABLE.fullmatch, source.files):
        yield source.name_of(file), source.open_tree(file), True


def read(context: ImportContext) -> Iterator[Segment]:
    if (folder := _folder(context.source)) is None:
        raise FormatError(f"{context.source.name} has neither main_data.hdf5 nor a folder for each episode")
    meta = context.source.read_json(f"{folder}/metadata.json") or {}
    context.attrs |= {key: meta[key] for key in ("dataset_id", "env_spec") if key in meta}
    context.takes_text = '"Text"' in f"{meta.get('observation_space')} {meta.get('action_space')}"
    fixed, count = read_description(context, meta.get(DESCRIPTION_KEY)), 0
    for where, episode, is_table in _episodes(context.source, folder):
        spaces = {"observations": meta.get("observation_space"), "actions": meta.get("action_space")}
        columns = context.name_columns(
            {k: _shaped(episode[k], spaces[k]) if k in spaces else episode[k] for k in episode}, fixed
        )
        if is_table:
            steps = range(
                count_steps(columns, where) - 1
            )  # Its last row pads all but observations and infos.
            columns = {p: c if p[0] in ("obs", "infos") else take_rows(c, steps) for p, c in columns.items()}
        count += 1
        columns = _with_last_observations(context, columns, where)
        yield Segment(columns, where, ends_episode=True, is_one_episode=True)
    if count != meta.get("total_episodes", count):
        context.note(f"its metadata lists {meta['total_episodes']} episodes, and {count} are there")


def _with_last_observations(context: ImportContext, columns: DataColumns, where: str) -> DataColumns:
    """Some published episodes lack theirs."""
    count = count_steps(columns, where)
    if not count or not any(
        path[0] == "obs" and column.shape[0] == count for path, column in columns.items()
    ):
        return columns
    places = np.minimum(np.arange(count + 1), count - 1)
    has_final = context.memoize("final rows", lambda: _longer_paths(context))
    return {
        path: take_rows(c, places)
        if c.shape[0] == count and (path[0] == "obs" or context.their_name("/".join(path)) in has_final)
        else c
        for path, c in columns.items()
    } | {LACKS_NEXT_OBS: np.arange(count) == count - 1}


def _longer_paths(context: ImportContext) -> set[str]:
    """The arrays that have one more row than steps, in the first episode that is whole."""
    for _, episode, is_table in _episodes(context.source, _folder(context.source) or ""):
        sizes = {
            "/".join(path): c.shape[0]
            for path, c in flatten_tree(episode).items()
            if getattr(c, "shape", None)
        }
        if longer := {name for name, size in sizes.items() if size > sizes["rewards"] - is_table}:
            return longer
    return set()


def write(export: Export, path: str) -> None:
    with importing():
        from mmreplay.formats._containers import hdf5

    export.require_known_rewards()
    export.leave_out(lambda _, field: None in field.shape, "Minari holds no ragged values")
    export.require_no_nul("HDF5")
    fields = export.fields
    successors = {
        p: q for p in fields if p[0] in ("obs", "infos") and (q := (f"next_{p[0]}", *p[1:])) in fields
    }
    observed = [p for p in fields if p[0] == "obs"]
    if not observed or not successors.keys() >= set(observed) or not any(p[0] == "actions" for p in fields):
        raise ArgumentError(
            f"Minari needs actions, and obs with next_obs for each episode's last observation; task "
            f"{export.task.name!r} lacks one. Importing with --derive-next-obs gives a next_obs"
        )
    if any(p[:1] == REWARDS and p[1:] for p in fields):
        raise ArgumentError(
            f"Minari has one array of rewards, and task {export.task.name!r} has a group of them; "
            "export it as hdf5, npz or zarr"
        )
    keys = {p: key for p, key in export.array_names(_NAMES, "/").items() if p not in successors.values()}
    if REWARDS not in fields:
        export.notes.append("the task has no rewards, so they are zero")
    ranges: dict[Path, list[int]] = {
        p: [] for p in keys if not fields[p].shape and fields[p].dtype.kind in "iu"
    }
    texts = {p: (set[str](), 1) for p in keys if is_text(fields[p])}  # Their characters, and the longest.
    os.makedirs(folder := os.path.join(path, "data"))
    jumps = False
    with hdf5.create(os.path.join(folder, "main_data.hdf5")) as file:
        for number, (start, stop) in enumerate(
            zip([0, *export.episode_stops[:-1]], export.episode_stops, strict=True)
        ):
            group, count = file.create_group(f"episode_{number}"), int(stop - start)
            group.attrs.update(id=number, total_steps=count)
            arrays = {
                p: hdf5.create_array(
                    group, key, (count + (p in successors), *fields[p].shape), fields[p].dtype
                )
                for p, key in keys.items()
            }
            group.require_dataset(
                "rewards",
                (count, *(fields[REWARDS].shape if REWARDS in fields else ())),
                fields[REWARDS].dtype if REWARDS in fields else "f4",
            )
            for first, block in export.blocks(list(fields), int(start), int(stop)):
                for p, array in arrays.items():
                    values: Array = block[p]
                    if p in successors:
                        jumps |= not np.array_equal(
                            values[1:], block[successors[p]][:-1], equal_nan=not values.dtype.hasobject
                        )
                        values = np.concatenate([values, block[successors[p]][-1:]])
                    array[first - start : first - start + len(values)] = values
                    if p in texts:
                        texts[p] = texts[p][0].union(*values), max(texts[p][1], *map(len, values))
                    if p in ranges:
                        ranges[p] = [int(pick([*ranges[p], pick(values)])) for pick in (np.min, np.max)]
            if stop == export.step_count and not export.is_finished:
                arrays["truncations",][-1] = True
    if jumps:
        export.notes.append("some next_obs differ from the following obs, and Minari keeps only the latter")

    def space(name: str) -> str:
        spaces = {
            p: _space(fields[p].shape, fields[p].dtype, ranges.get(p))
            for p in keys
            if p[0] == name and p not in texts
        }
        for p, (characters, longest) in ((p, own) for p, own in texts.items() if p[0] == name):
            spaces[p] = (
                {
                    "type": "Text",
                    "max_length": longest,
                    "min_length": 0,
                    "charset": "".join(sorted(characters)),
                },
            )
        return json.dumps(
            _nested(nest((tuple(keys[p].split("/")), s) for p, s in spaces.items()).popitem()[1])
        )

    meta = {
        "dataset_id": _dataset_id(export),
        "dataset_size": round(os.path.getsize(os.path.join(folder, "main_data.hdf5")) / 1e6, 1),
        **_env_spec(export),
        "minari_version": "0.5.0",
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": len(export.episode_stops),
        "total_steps": export.step_count,
        "observation_space": space("obs"),
        "action_space": space("actions"),
        DESCRIPTION_KEY: export.describe(keys),
    }
    with open(os.path.join(folder, "metadata.json"), "w") as opened:
        json.dump(meta, opened)


def _dataset_id(export: Export) -> str:
    """Minari finds a data set only if its id is its path in Minari's own folder."""
    home = os.path.realpath(
        os.environ.get("MINARI_DATASETS_PATH") or os.path.expanduser("~/.minari/datasets")
    )
    if staging.is_within(export.dest, home) and export.dest != home:
        if not _DATASET_ID.fullmatch(name := os.path.relpath(export.dest, home)):
            raise ArgumentError(
                f"{name!r} is no id of Minari, whose list it would break; use one like my/data-v0"
            )
        return name
    name = re.sub(r"[^-\w]", "-", export.name, flags=re.ASCII)
    name = name if re.search(r"-v\d+$", name) else f"{name}-v0"
    export.notes.append(f"for minari.load_dataset to find it, export to {home}/{name}, or move it there")
    return name


def _env_spec(export: Export) -> dict[str, str]:
    """From the attr `env_spec`, which an import from Minari leaves, or else `env_id`."""
    attrs = export.attrs
    if isinstance(spec := attrs.get("env_spec"), (str, dict)):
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


def _space(shape: tuple[int, ...], dtype: np.dtype[Any], seen: list[int] | None) -> tuple[dict[str, Any]]:
    """A task knows no bounds. In a tuple, so that `nest` takes it for a leaf."""
    if seen:
        start = min(seen[0], 0)
        return ({"type": "Discrete", "dtype": "int64", "start": start, "n": seen[1] - start + 1},)
    low, high = (-np.inf, np.inf) if dtype.kind in "fc" else (0, 1)
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    bounds = {"low": np.full(shape, low, dtype).tolist(), "high": np.full(shape, high, dtype).tolist()}
    return ({"type": "Box", "dtype": dtype.name, "shape": shape, **bounds},)


def _nested(node: Any) -> Any:
    if isinstance(node, tuple):
        return node[0]
    return {"type": "Dict", "subspaces": {key: _nested(value) for key, value in node.items()}}
