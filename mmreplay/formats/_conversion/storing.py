"""Storing normalised parts as a task. It is built aside, and so is there wholly or not at all."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from mmreplay._base.arguments import Path, Progress, flatten, label, nest, squeezed
from mmreplay._base.fields import Field, is_image, is_varied
from mmreplay._buffer import open, store_of
from mmreplay._engine.durability import changes
from mmreplay._engine.live import staging
from mmreplay._format.names import RUNTIME
from mmreplay._task import Task
from mmreplay.errors import ArgumentError, ExistsError, FormatError
from mmreplay.formats._containers.columns import BLOCK_BYTES, field_of
from mmreplay.formats._containers.files import decoding
from mmreplay.formats._containers.images import KEEP
from mmreplay.formats._conversion import names, resets
from mmreplay.formats._conversion.normalise import TERMINALS, TRUNCATIONS
from mmreplay.formats._conversion.reading import Part, Reading

_MOST_VARIED_ROWS = 128  # Their size is not known before they are read.


def survey(reading: Reading, parts: Iterator[Part]) -> tuple[dict[Path, Field], int]:
    """The fields that all parts have, in dtypes that hold them all, and the number of steps."""
    kinds: dict[Path, tuple[tuple[int, ...], np.dtype[Any]]] = {}
    special: dict[Path, Field | None] = {}
    total = 0
    for part in parts:
        kinds = kinds or {path: (column.shape[1:], column.dtype) for path, column in part.columns.items()}
        for path in {**kinds, **part.columns}:
            known, column = kinds.get(path), part.columns.get(path)
            is_alike = special.setdefault(path, field_of(column)) == field_of(column)
            if known and column is not None and is_alike and squeezed(known[0]) == squeezed(column.shape[1:]):
                kinds[path] = (known[0], np.result_type(known[1], column.dtype))
            elif path[0] in names.CORE and not any(p[0] == path[0] and p != path for p in kinds):
                shapes = (known and known[0], None if column is None else column.shape[1:])
                raise FormatError(
                    f"{label(path)} has the shape {shapes[1]} in {part.where}, but {shapes[0]} before"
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
    fields = {path: special.get(path) or Field(*kind) for path, kind in kinds.items()}
    return {path: _packed(reading, path, fields) for path in fields}, total


def _packed(reading: Reading, path: Path, fields: dict[Path, Field]) -> Field:
    """With the codec that was asked for, if it is an image."""
    field, codec = fields[path], None if reading.codec == KEEP else reading.codec
    is_depth = (
        str(codec).startswith(("png", "jpeg"))
        and field.dtype == np.uint16
        and len(field.shape) > 1
        and not is_varied(field)
    )
    if not (is_image(field) or is_depth or field.codec or path in reading.lossy):
        return field
    paired = fields.get(("obs", *path[1:])) == fields.get(("next_obs", *path[1:])) == field
    field = replace(field, dedupe=paired and path[0] in ("obs", "next_obs"))
    is_video = ("obs", *path[1:]) in reading.lossy if path[0] == "next_obs" else path in reading.lossy
    try:
        return replace(field, codec=field.codec or codec or ("jpeg" if is_video else None))
    except ArgumentError:
        reading.note(f"{label(path)} is no image that {codec} can hold, so it has zstd")
        return replace(field, codec="zstd")


def build(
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
            store = store_of(buffer)
            store.change(lambda: changes.adopt_task(store.root, staged, name))
    return counts


def copy(reading: Reading, parts: Iterator[Part], task: Task, total: int, show: Progress) -> tuple[int, int]:
    """Returns the numbers of episodes that end, and that terminate."""
    fields = flatten(task.fields)
    step = max(BLOCK_BYTES // sum(field.row_bytes for field in fields.values()), 1)
    step = min(step, _MOST_VARIED_ROWS) if any(map(is_varied, fields.values())) else step
    writer, is_open = task.writer(), False
    episodes = terminated = marked = 0
    for part in parts:
        if is_open and not part.continues:
            writer.close()
            writer = task.writer()
        count = part.columns[TERMINALS].shape[0]
        with decoding(part.where, "a data set"):
            finds_resets = resets.can_be_found(reading, part, step)
        for start in range(0, count, step):
            with decoding(part.where, "a data set"):
                block = {path: part.columns[path][start : start + step] for path in fields}
                if finds_resets:
                    found = resets.find(part, block, start + step)
                    block[TRUNCATIONS], marked = block[TRUNCATIONS] | found, marked + int(found.sum())
            writer.extend(nest(block.items()))
            ends = block[TERMINALS] | block[TRUNCATIONS]
            episodes, terminated = episodes + int(ends.sum()), terminated + int(block[TERMINALS].sum())
            is_open = not ends[-1]
            show(task.stop, total)
    writer.close()
    if task.stop != total:
        raise FormatError(f"{reading.source.name} changed while it was read")
    for name, (rows, values) in reading.labels.items():
        if reading.loses_rows or (rows >= total).any():
            reading.note("the labels are left out, since the steps are not those that were exported")
            break
        task.label(rows, **{name: values})
    if marked:
        reading.note(f"{marked} steps are marked as truncated, since the following obs is not their next_obs")
    return episodes, terminated
