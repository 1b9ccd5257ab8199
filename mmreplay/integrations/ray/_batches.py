"""Putting the pieces that shards send together, into one batch or several."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mmreplay._base.arguments import Array, Batch, Ids, Path, flatten, label, nest
from mmreplay._kernel import core
from mmreplay._sampling.batches import Request, against_its_group
from mmreplay._sampling.picks import Prioritized
from mmreplay._sampling.sources import Drawn
from mmreplay._sampling.views import Episode, View
from mmreplay.errors import ArgumentError
from mmreplay.integrations.ray._drawing import Drawer, Group, Piece


def gather(placed: Sequence[tuple[Piece, Ids]], count: int, view: View) -> dict[Path, Array]:
    """Arrays of `count` rows, with each piece at the places given beside it."""
    leaves = [flatten(piece.batch) for piece, _ in placed]
    is_ragged = isinstance(view, Episode) and view.max_length is None
    arrays = {}
    for path in {path: None for each in leaves for path in each}:
        axes = 1 + (is_ragged and path != ("lengths",))
        kinds = {(each[path].dtype, each[path].shape[axes:]) if path in each else None for each in leaves}
        if len(kinds) > 1:
            raise ArgumentError(
                f"{label(path)} differs between the tasks; name those that they share in fields="
            )
        model = max((each[path] for each in leaves), key=lambda array: array.shape[1:])
        shape = (count, *model.shape[1:])
        array = np.full(shape, -(path == ("ids",)), model.dtype) if axes > 1 else np.empty(shape, model.dtype)
        for each, (_, places) in zip(leaves, placed, strict=True):
            rows = each[path][: len(places)]
            if axes > 1:
                array[places, : rows.shape[1]] = rows
            else:
                _whole_rows(array)[places] = _whole_rows(rows)
        arrays[path] = array
    return arrays


def _whole_rows(array: Array) -> Array:
    """With one element a row, which NumPy moves several times as fast."""
    flat = np.ascontiguousarray(array).reshape(len(array), -1)
    return flat.view(np.dtype((np.void, flat.shape[1] * flat.itemsize)))[:, 0]


def draw_batches(
    drawer: Drawer,
    request: Request,
    tasks: Sequence[Sequence[str]],
    shares: Callable[[], Sequence[int]],
    batches: int,
    task_ids: Mapping[str, int] | None,
) -> list[Batch]:
    """Each has `shares()` rows from each set of tasks in turn. All are fetched in the same calls."""
    counts = np.array([shares() for _ in range(batches)]).reshape(batches, len(tasks))
    groups = [Group(names, int(count)) for names, count in zip(tasks, counts.sum(axis=0), strict=True)]
    size = int(counts[0].sum())
    drawer.fill(groups, request)
    owners = np.repeat(np.tile(np.arange(len(groups)), batches), counts.ravel())
    rows = [np.flatnonzero(owners == number) for number in range(len(groups))]
    placed = [
        (piece, own[piece.places]) for group, own in zip(groups, rows, strict=True) for piece in group.pieces
    ]
    arrays = gather(placed, len(owners), request.view)
    if task_ids is not None:
        if ("task_ids",) in arrays:
            raise ArgumentError("this call adds 'task_ids', which is a field too; leave it out with fields=")
        arrays["task_ids",] = np.empty(len(owners), np.int64)
        for piece, places in placed:
            arrays["task_ids",][places] = task_ids[piece.task]
    results = [
        {path: array[first : first + size] for path, array in arrays.items()}
        for first in range(0, len(owners), size)
    ]
    if isinstance(request.pick, Prioritized):
        masses = np.empty(len(owners))
        for group, own in zip(groups, rows, strict=True):
            masses[own] = _masses(group, request.view)
        axes = max(group.weight_axes for group in groups)
        for result, each in zip(results, masses.reshape(batches, size), strict=True):
            result["weights",] = core.importance_weights(each, request.pick.beta).reshape(size, *axes)
    return [nest(_trimmed(result, request.view).items()) for result in results]


def _masses(group: Group, view: View) -> Any:
    masses = np.empty(group.count)
    for piece in group.pieces:
        masses[piece.places] = piece.masses
    return against_its_group(Drawn(np.empty(group.count, np.int64), None, masses, group.mean_mass), view)


def _trimmed(arrays: dict[Path, Array], view: View) -> dict[Path, Array]:
    """Episodes are padded to the longest of their own batch."""
    if not isinstance(view, Episode) or view.max_length is not None:
        return arrays
    longest = int(arrays["lengths",].max())
    return {path: np.ascontiguousarray(a[:, :longest]) if a.ndim > 1 else a for path, a in arrays.items()}
