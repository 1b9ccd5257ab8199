"""Bringing a data set into a task. It is built aside, and so is there wholly or not at all."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from errno import EEXIST
from types import ModuleType
from typing import Any

import numpy as np

from mmreplay.arguments import (
    Array,
    Path,
    Progress,
    checked_path,
    checked_progress,
    flag,
    nest,
    squeezed,
    whole_number,
)
from mmreplay.buffer import open
from mmreplay.errors import ArgumentError, ExistsError, FormatError, NotFoundError
from mmreplay.fields import Field
from mmreplay.formats import (
    diffusion_policy,
    dreamer,
    drq,
    flat,
    lerobot,
    lists,
    minari,
    names,
    ogbench,
    robomimic,
    sb3,
    tianshou,
    torchrl,
)
from mmreplay.formats.columns import BLOCK_BYTES
from mmreplay.formats.files import Location, decoding
from mmreplay.formats.normalise import TERMINALS, TRUNCATIONS, normalised
from mmreplay.formats.reading import Part, Reading, attributes
from mmreplay.formats.source import Source
from mmreplay.storage import changes, staging
from mmreplay.storage.names import RUNTIME, escape
from mmreplay.task import Task
from mmreplay.urls import checked_url

# In the order in which they are tried.
READERS: dict[str, ModuleType] = {
    "torchrl": torchrl,
    "lerobot": lerobot,
    "minari": minari,
    "diffusion-policy": diffusion_policy,
    "robomimic": robomimic,
    "sb3": sb3,
    "tianshou": tianshou,
    "dreamerv3": dreamer,
    "drq": drq,
    "ogbench": ogbench,
    "lists": lists,
    "flat": flat,
}
ALIASES = {
    **dict.fromkeys(["d4rl", "d3rlpy", "hdf5", "npz", "zarr"], "flat"),
    **dict.fromkeys(["drqv2", "exorl", "dreamerv2"], "drq"),
    **dict.fromkeys(["libero", "isaac-lab"], "robomimic"),
    "umi": "diffusion-policy",
}
# With more, it is not resets that part `next_obs` from the following `obs`.
_MOST_HIDDEN_RESETS = 0.4


@dataclass(frozen=True)
class Imported:
    """What was understood. `episodes` counts those that end; `is_new` is false if the task was there."""

    task: str
    format: str
    steps: int
    episodes: int
    terminated: int
    mapping: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    is_new: bool = True


def import_data(
    source: Location,
    path: Location,
    *,
    task: str | None = None,
    format: str | None = None,
    map: Mapping[str, str] | None = None,
    derive_next_obs: bool = False,
    key: str | None = None,
    rows: int | None = None,
    second_axis: str | None = None,
    codec: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Imported:
    """Store a file, folder or URL as a new task of the buffer at `path`. The same call again does nothing.

    The options are those of `mmreplay import`. No code from the source runs.
    """
    path, show = checked_path("path", path), checked_progress(progress)
    format = ALIASES.get(format, format) if format else None
    if format is not None and format not in READERS:
        raise ArgumentError(f"format must be one of {', '.join(READERS)}, not {format!r}")
    if second_axis not in (None, "envs", "steps"):
        raise ArgumentError(f'second_axis must be "envs" or "steps", not {second_axis!r}')
    rows = None if rows is None else whole_number("rows", rows, 1)
    derive = flag("derive_next_obs", derive_next_obs)
    Field((), "uint8", codec=codec)
    with Source(checked_url("source", source), storage_options) as opened:
        escape(name := _default_name(opened) if task is None else task)
        reading = Reading(opened, dict(map or {}), key, rows, second_axis)
        with decoding(opened.name, "a data set"):
            format = format or _recognised(reading)
        options = repr((sorted(reading.chosen_names.items()), derive, key, rows, second_axis))
        origin = {
            "from": os.path.basename(opened.root),
            "format": format,
            "stamp": opened.stamp(),
            "options": options,
        }
        if (earlier := _earlier(path, name, origin)) is not None:
            return earlier
        if format != "flat" and (rows or second_axis):
            raise ArgumentError(
                f"--rows and --second-axis are for flat arrays, and {opened.name} is {format}"
            )

        def parts() -> Iterator[Part]:
            with decoding(opened.name, f"a data set of the format {format}"):
                for part in READERS[format].read(reading):
                    if (part := normalised(reading, part, derive)).columns[TERMINALS].shape[0]:
                        yield part

        fields, total = _survey(reading, parts(), codec)
        attrs = {**reading.attrs, "imported": origin}
        counts = _build(path, name, fields, attrs, lambda new: _copy(reading, parts(), new, total, show))
        mapping = {theirs: ours for theirs, ours in reading.mapping.items() if theirs not in reading.skipped}
        return Imported(name, format, total, *counts, mapping, reading.skipped, list(opened.notes))


def _default_name(source: Source) -> str:
    parts = [part for part in source.root.split("/") if part not in ("", "data", "main_data.hdf5", "storage")]
    return (
        re.sub(
            r"(\.(gz|bz2|xz|zip|pkl|pickle|npy|npz|h5|hdf5|zarr|parquet))+$", "", parts[-1] if parts else ""
        )
        or "data"
    )


def _recognised(reading: Reading) -> str:
    for name, reader in READERS.items():
        if reader.recognises(reading):
            return name
    content = reading.first()
    held = f"the keys {list(attributes(content))[:20]}" if attributes(content) else "no named arrays"
    raise FormatError(
        f"{reading.source.name} is no data set of a known format: it has {held}. If those are steps, "
        "name them with --map THEIRS=obs and so on"
    )


def _earlier(path: str, name: str, origin: dict[str, str]) -> Imported | None:
    try:
        buffer = open(path, "r")
    except NotFoundError:
        return None
    with buffer:
        if name not in buffer:
            return None
        if buffer[name].attrs.get("imported") != origin:
            raise ExistsError(EEXIST, f"{path} has another task {name!r} already; choose a name with --task")
        ended = buffer[name].episodes()["terminated"]
        return Imported(name, origin["format"], len(buffer[name]), len(ended), int(ended.sum()), is_new=False)


def _survey(reading: Reading, parts: Iterator[Part], codec: Any) -> tuple[dict[Path, Field], int]:
    """The fields that all parts have, in dtypes that hold them all, and the number of steps."""
    kinds: dict[Path, tuple[tuple[int, ...], np.dtype[Any]]] = {}
    total = 0
    for part in parts:
        kinds = kinds or {path: (column.shape[1:], column.dtype) for path, column in part.columns.items()}
        for path in {**kinds, **part.columns}:
            known, column = kinds.get(path), part.columns.get(path)
            if known and column is not None and squeezed(known[0]) == squeezed(column.shape[1:]):
                kinds[path] = (known[0], np.result_type(known[1], column.dtype))
            elif len(path) == 1 and path[0] in names.CORE:
                shapes = (known and known[0], None if column is None else column.shape[1:])
                raise FormatError(
                    f"{path[0]} has the shape {shapes[1]} in {part.where}, but {shapes[0]} before"
                )
            else:
                kinds.pop(path, None)
                reading.skip(path, "not alike in all episodes or files")
        total += part.columns[TERMINALS].shape[0]
    if unknown := reading.chosen_names.keys() - reading.seen:
        raise ArgumentError(
            f"--map names {min(unknown)!r}, but {reading.source.name} has {list(reading.mapping)}"
        )
    if not total:
        raise FormatError(f"{reading.source.name} holds no steps")
    for path in [path for path in kinds if path[0] == "obs" and ("next_obs", *path[1:]) in kinds]:
        (shape, dtype), (next_shape, next_dtype) = kinds[path], kinds[successor := ("next_obs", *path[1:])]
        if squeezed(shape) == squeezed(next_shape):
            kinds[path] = kinds[successor] = (shape, np.result_type(dtype, next_dtype))
    fields = {path: Field(*kind) for path, kind in kinds.items()}
    for path, each in fields.items():
        if each.is_image:
            paired = kinds.get(("obs", *path[1:])) == kinds.get(("next_obs", *path[1:])) == kinds[path]
            fields[path] = replace(each, codec=codec, dedupe=paired and path[0] in ("obs", "next_obs"))
    return fields, total


def _build(
    path: str,
    name: str,
    fields: dict[Path, Field],
    attrs: dict[str, Any],
    fill: Callable[[Task], tuple[int, int]],
) -> tuple[int, int]:
    """A buffer that does not exist yet is made by renaming, so that a failure leaves none."""
    if exists := os.path.lexists(path):
        open(path).close()
    with staging.stage(os.path.join(path, RUNTIME) if exists else os.path.dirname(path)) as staged:
        with open(staged, "x") as new:
            counts = fill(new.task(name, fields=nest(fields.items()), attrs=attrs))
        try:
            if not exists:
                staging.publish(staged, path)
                return counts
        except ExistsError:
            pass  # Another import has made it meanwhile.
        with open(path) as buffer:
            store = buffer._handle.store
            store.change(lambda: changes.adopt_task(store.root, staged, name))
    return counts


def _copy(reading: Reading, parts: Iterator[Part], task: Task, total: int, show: Progress) -> tuple[int, int]:
    """Returns the numbers of episodes that end, and that terminate."""
    fields = task._handle.log().fields
    step = max(BLOCK_BYTES // sum(field.row_bytes for field in fields.values()), 1)
    writer, is_open = task.writer(), False
    episodes = terminated = resets = 0
    for part in parts:
        if is_open and not part.continues:
            writer.close()
            writer = task.writer()
        count = part.columns[TERMINALS].shape[0]
        for start in range(0, count, step):
            with decoding(part.where, "a data set"):
                block = {path: part.columns[path][start : start + step] for path in fields}
                if part.may_hide_resets:
                    resets += _mark_resets(reading, part, block, start + step)
            writer.extend(nest(block.items()))
            ends = block[TERMINALS] | block[TRUNCATIONS]
            episodes, terminated = episodes + int(ends.sum()), terminated + int(block[TERMINALS].sum())
            is_open = not ends[-1]
            show(task.stop, total)
    writer.close()
    if task.stop != total:
        raise FormatError(f"{reading.source.name} changed while it was read")
    if resets:
        reading.note(f"{resets} steps are marked as truncated, since the following obs is not their next_obs")
    return episodes, terminated


def _mark_resets(reading: Reading, part: Part, block: dict[Path, Array], stop: int) -> int:
    """An episode has ended where the following step does not start from `next_obs`."""
    count = len(block[TERMINALS])
    jumps = np.zeros(count, bool)
    for path in (path for path in block if path[0] == "obs"):
        obs, reached = block[path], block.get(("next_obs", *path[1:]))
        if reached is not None and reached.size == obs.size:
            obs, reached = obs.reshape(count, -1), reached.reshape(count, -1)
            jumps[:-1] |= _differ(obs[1:], reached[:-1])
            if (following := part.columns[path][stop : stop + 1]).size:
                jumps[-1:] |= _differ(following.reshape(1, -1), reached[-1:])
    going_on = ~(block[TERMINALS] | block[TRUNCATIONS])
    jumps &= going_on
    if jumps.sum() > _MOST_HIDDEN_RESETS * (going_on.sum() - going_on[-1]):
        reading.note("next_obs is mostly not the following obs; if the rows are shuffled, sample no windows")
        return 0
    block[TRUNCATIONS] = block[TRUNCATIONS] | jumps
    return int(jumps.sum())


def _differ(these: Array, those: Array) -> Array:
    """By row. Rounding and NaN are no difference."""
    found = np.zeros(len(these), bool)
    rows = np.unique(np.flatnonzero(these != those) // these.shape[1])
    found[rows] = ~np.isclose(these[rows], those[rows], rtol=1e-6, atol=0, equal_nan=True).all(axis=1)
    return found
