"""RLDS and Open X-Embodiment: TFRecord files with an episode a record, and `features.json`."""

import math
import posixpath
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mmreplay._schema.fields import Field
from mmreplay._schema.forms import object_array
from mmreplay._schema.labels import MAX_CHARACTERS
from mmreplay._util.trees import MAX_DEPTH, Path, nest
from mmreplay.errors import FormatError
from mmreplay.formats._containers import tfrecords
from mmreplay.formats._containers.columns import (
    LazyColumn,
    NotAColumn,
    flatten_tree,
    is_numeric,
    object_dtype_for,
)
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.normalize import REWARDS, count_steps, fold_final_rows

_MARKER = "features.json"
_SHARD = re.compile(r".*-(?P<split>[^-/]+)\.tfrecord(-\d+-of-(?P<total>\d+))?", re.ASCII)


def recognises(context: ImportContext) -> bool:
    return any(".tfrecord" in posixpath.basename(file) for file in context.source.files)


def _features(node: Mapping[str, Any], path: Path = (), axes: int = 0) -> Iterator[tuple[Path, int, Any]]:
    """(path, the number of sequences that it lies in, its description)."""
    if len(path) + axes > MAX_DEPTH:
        raise ValueError(f"its features are nested over {MAX_DEPTH} deep")
    if "featuresDict" in node:
        for name, inner in node["featuresDict"].get("features", {}).items():
            yield from _features(inner, (*path, name), axes)
    elif "sequence" in node:
        yield from _features(node["sequence"]["feature"], path, axes + 1)
    else:
        yield path, axes, node


def _column(values: Any, feature: Mapping[str, Any]) -> Any:
    tensor = feature.get("tensor", {"dtype": "int64"} if "classLabel" in feature else {})
    shape = tuple(map(int, tensor.get("shape", {}).get("dimensions", ())))
    if "image" in feature and feature["image"].get("dtype", "uint8") in ("uint8", "uint16"):
        cells = object_array(values)
        return LazyColumn(cells.shape, cells.dtype, lambda a, b: cells[a:b])
    if "text" in feature or (tensor.get("dtype") == "string" and not shape):
        try:
            cells = object_array([value.decode() for value in values])
        except UnicodeDecodeError:
            return NotAColumn("it is neither numbers nor text")
        return LazyColumn(cells.shape, object_dtype_for(Field((), str)), lambda a, b: cells[a:b])
    if tensor.get("dtype", "string") in ("string", "bfloat16") or min(shape, default=1) < 1:
        return NotAColumn("of varying shape, or of a kind that is not read")
    dtype, encoding = np.dtype(tensor["dtype"]), tensor.get("encoding", "none")
    if encoding == "zlib":
        values = [
            zlib.decompressobj().decompress(value, math.prod(shape) * dtype.itemsize) for value in values
        ]
    flat = np.asarray(values).astype(dtype) if encoding == "none" else np.frombuffer(b"".join(values), dtype)
    return flat.reshape(-1, *shape)


def _files(context: ImportContext, folder: str) -> list[str]:
    splits: dict[str, list[re.Match[str]]] = {}
    for match in filter(None, map(_SHARD.fullmatch, context.source.files)):
        if posixpath.dirname(match[0]) == folder:
            splits.setdefault(match["split"], []).append(match)
    split = context.key or ("train" if "train" in splits or len(splits) != 1 else min(splits))
    if split not in splits:
        raise FormatError(f"{context.source.name} has the splits {list(splits)}; choose one with --key")
    if len(splits) > 1 and not context.key:
        context.note(f"only the split train is taken, of {', '.join(splits)}; --key chooses another")
    if len(shards := splits[split]) != (total := int(shards[0]["total"] or len(shards))):
        context.note(f"the split {split} has {total} files, and {len(shards)} are taken")
    return [match[0] for match in shards]


def _episodes(context: ImportContext) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    """(where, the steps, what describes the whole episode)."""
    source = context.source
    folder = source.folder_with(_MARKER) if source.is_folder else posixpath.dirname(source.root)
    if not folder or (described := source.read_json(f"{folder}/{_MARKER}")) is None:
        raise FormatError(
            f"{source.name} has TFRecord files without their {_MARKER}; import the folder with both"
        )
    features = list(_features(described))
    if not any(path[:1] == ("steps",) for path, _, _ in features):
        raise FormatError(f"{source.name} has no feature steps, so it is not RLDS")
    for file in _files(context, folder):
        with source.open(file) as opened:
            for number, record in enumerate(tfrecords.read_records(opened, source.size(file))):
                values, steps, labels = tfrecords.parse_example(record), {}, {}
                for path, axes, feature in features:
                    own = values.get(name := "/".join(path))
                    column: Any = (
                        NotAColumn("of varying shape") if own is None or axes > 1 else _column(own, feature)
                    )
                    if path[0] == "steps":
                        steps[path[1:]] = column
                    elif getattr(column, "shape", None) == (1,) and _is_label(value := column[:].tolist()[0]):
                        labels[name.removeprefix("episode_metadata/")] = value
                    else:
                        context.skipped.setdefault(name, "not one row a step")
                yield f"{source.name_of(file)}, episode {number}", nest(steps.items()), labels


def _is_label(value: Any) -> bool:
    return isinstance(value, (int, float)) or (isinstance(value, str) and len(value) <= MAX_CHARACTERS)


def _acts_in_last_rows(context: ImportContext) -> bool:
    """By the rules of RLDS a last row has only an observation. Most robots' data has a step there."""
    for _, steps, _ in _episodes(context):
        renamed = names.rename_paths([(key,) for key in steps], context.chosen_names, {})
        acting = [key for (key,), ours in renamed.items() if ours[:1] in (("actions",), REWARDS)]
        arrays = flatten_tree({key: steps[key] for key in steps if key in acting}).values()
        if any(is_numeric(array) and array[-1:].any() for array in arrays):
            return True
    return False


def read(context: ImportContext) -> Iterator[Segment]:
    context.takes_text = True
    if keeps_last := context.memoize("last rows", lambda: _acts_in_last_rows(context)):
        context.note("the episodes' last rows have actions or rewards, so each row is a step")
    else:
        context.note("an episode's last row has no action or reward, so it only gives the last next_obs")
    for where, steps, labels in _episodes(context):
        columns = context.name_columns(steps, {("is_first",): (), ("is_last",): ()})
        if keeps_last:
            yield Segment(columns, where, ends_episode=True, is_one_episode=True, labels=labels)
            continue
        final = np.arange(count := count_steps(columns, where)) == count - 1
        yield Segment(fold_final_rows(columns, final, ("terminals",)), where, labels=labels)
