"""RLDS and Open X-Embodiment: TFRecord files with an episode in each record.

`features.json` describes the records. The features under `steps` have a value for each step, and the others
describe the whole episode.
"""

import math
import posixpath
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mmreplay._schema.forms import object_array
from mmreplay._schema.labels import MAX_CHARACTERS
from mmreplay._util.trees import MAX_DEPTH, Path, nest
from mmreplay.errors import FormatError
from mmreplay.formats._containers import tfrecords
from mmreplay.formats._containers.columns import LazyColumn, NotAColumn, is_numeric, text_column
from mmreplay.formats._containers.values import flatten_tree
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._refusals import RefusalError, Remedy

_ACTING = (("actions",), names.REWARDS)  # A row in which one of these is not zero is a step.
_MARKER = "features.json"
# This matches names such as "bridge-train.tfrecord-00003-of-01024".
_SHARD = re.compile(r".*-(?P<split>[^-/]+)\.tfrecord(-\d+-of-(?P<total>\d+))?", re.ASCII)

_Feature = tuple[Path, int, Any]  # It has a path, a depth of nested sequences, and a description.


def recognises(context: ImportContext) -> bool:
    return any(".tfrecord" in posixpath.basename(file) for file in context.source.files)


def read(context: ImportContext) -> Iterator[Segment]:
    keeps_last = context.memoize("last rows", lambda: _has_steps_in_last_rows(context))
    if keeps_last:
        context.note("the episodes' last rows have actions or rewards, so each row is a step")
    else:
        context.note("an episode's last row has no action or reward, so it only gives the last next_obs")
    for where, steps, labels in _read_episodes(context):
        columns = context.name_columns(steps, {("is_first",): (), ("is_last",): ()})
        if keeps_last:
            yield Segment(columns, where, ends_episode=True, is_one_episode=True, labels=labels)
        else:
            count = columns.count_steps(where)
            final = np.arange(count) == count - 1
            yield Segment(columns.to_transitions(final, ("terminals",)), where, labels=labels)


def _has_steps_in_last_rows(context: ImportContext) -> bool:
    """Return whether any episode has an action or a reward in its last row.

    By the rules of RLDS, a last row has only an observation. Yet most data from robots has a step there.
    """
    for _, steps, _ in _read_episodes(context):
        renamed = names.rename_paths([(key,) for key in steps], context.layout.map, {})
        acting = {key: steps[key] for (key,), ours in renamed.items() if ours[:1] in _ACTING}
        if any(is_numeric(array) and array[-1:].any() for array in flatten_tree(acting).values()):
            return True
    return False


def _read_episodes(context: ImportContext) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    """Yield each episode's name for messages, the tree of its steps, and its labels."""
    source = context.source
    folder = source.folder_with(_MARKER) if source.is_folder else posixpath.dirname(source.root)
    described = source.read_json(f"{folder}/{_MARKER}") if folder else None
    if not folder or described is None:
        raise FormatError(
            f"{source.name} has TFRecord files without their {_MARKER}; import the folder with both"
        )
    features = list(_flatten_features(described))
    if not any(path[:1] == ("steps",) for path, _, _ in features):
        raise FormatError(f"{source.name} has no feature steps, so it is not RLDS")
    for file in _files_of_split(context, folder):
        with source.open(file) as opened:
            for number, record in enumerate(tfrecords.read_records(opened, source.size(file))):
                steps, labels = _parse_episode(context, tfrecords.parse_example(record), features)
                yield f"{source.name_of(file)}, episode {number}", steps, labels


def _files_of_split(context: ImportContext, folder: str) -> list[str]:
    """Return the files of the split that the user chose. By default it is "train", or the only one."""
    splits: dict[str, list[re.Match[str]]] = {}
    for match in filter(None, map(_SHARD.fullmatch, context.source.files)):
        if posixpath.dirname(match[0]) == folder:
            splits.setdefault(match["split"], []).append(match)
    context.used.add("--key")
    split = context.layout.key or (min(splits) if len(splits) == 1 else "train")
    if split not in splits:
        remedies = (Remedy(f"For the split {name}", key=name) for name in splits)
        raise RefusalError(f"{context.source.name} has the splits {list(splits)}", *remedies)
    if len(splits) > 1 and not context.layout.key:
        context.note(f"only the split train is taken, of {', '.join(splits)}; --key chooses another")
    shards = splits[split]
    total = int(shards[0]["total"] or len(shards))
    if len(shards) != total:
        context.note(f"the split {split} has {total} files, and {len(shards)} are taken")
    return [match[0] for match in shards]


def _flatten_features(node: Mapping[str, Any], path: Path = (), axes: int = 0) -> Iterator[_Feature]:
    """Yield each leaf in a node of `features.json`."""
    if len(path) + axes > MAX_DEPTH:
        raise ValueError(f"its features are nested over {MAX_DEPTH} deep")
    if "featuresDict" in node:
        for name, inner in node["featuresDict"].get("features", {}).items():
            yield from _flatten_features(inner, (*path, name), axes)
    elif "sequence" in node:
        yield from _flatten_features(node["sequence"]["feature"], path, axes + 1)
    else:
        yield path, axes, node


def _parse_episode(
    context: ImportContext, example: dict[str, Any], features: list[_Feature]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the tree of a record's steps, and its other features as labels."""
    steps, labels = {}, {}
    for path, axes, feature in features:
        name = "/".join(path)
        is_readable = name in example and axes <= 1
        column: Any = _as_column(example[name], feature) if is_readable else NotAColumn("of varying shape")
        if path[0] == "steps":
            steps[path[1:]] = column
            continue
        value = column[:].tolist()[0] if getattr(column, "shape", None) == (1,) else None
        if isinstance(value, (int, float)) or (isinstance(value, str) and len(value) <= MAX_CHARACTERS):
            labels[name.removeprefix("episode_metadata/")] = value
        else:
            context.skipped.setdefault(name, "not one row a step")
    return nest(steps.items()), labels


def _as_column(values: Any, feature: Mapping[str, Any]) -> Any:
    """Decode one feature's flat values according to its description."""
    tensor = feature.get("tensor", {"dtype": "int64"} if "classLabel" in feature else {})
    shape = tuple(map(int, tensor.get("shape", {}).get("dimensions", ())))
    if "image" in feature and feature["image"].get("dtype", "uint8") in ("uint8", "uint16"):
        files = object_array(values)
        return LazyColumn(files.shape, files.dtype, lambda a, b: files[a:b])
    if "text" in feature or (tensor.get("dtype") == "string" and not shape):
        try:
            strings = object_array([value.decode() for value in values])
        except UnicodeDecodeError:
            return NotAColumn("it is neither numbers nor text")
        return text_column(len(strings), lambda a, b: strings[a:b])
    if tensor.get("dtype", "string") in ("string", "bfloat16") or min(shape, default=1) < 1:
        return NotAColumn("of varying shape, or of a kind that is not read")
    dtype, encoding = np.dtype(tensor["dtype"]), tensor.get("encoding", "none")
    if encoding == "zlib":
        size_bytes = math.prod(shape) * dtype.itemsize
        values = [zlib.decompressobj().decompress(value, size_bytes) for value in values]
    flat = np.asarray(values).astype(dtype) if encoding == "none" else np.frombuffer(b"".join(values), dtype)
    return flat.reshape(-1, *shape)
