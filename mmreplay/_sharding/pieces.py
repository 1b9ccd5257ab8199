"""Planning batches from the pieces that shards send."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from mmreplay._sampling.batches import against_its_group
from mmreplay._sampling.executor import assemble
from mmreplay._sampling.mixing import places_of
from mmreplay._sampling.picks.prioritized import Prioritized
from mmreplay._sampling.plan import PlacedPlan
from mmreplay._sampling.request import SampleRequest
from mmreplay._sampling.slots import Draws
from mmreplay._sampling.views.episode import Episode
from mmreplay._sampling.views.view import IDS, View
from mmreplay._schema.forms import arrays_to_batch, resize_windows
from mmreplay._sharding.drawer import Drawer, Group
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Batch, Path, flatten_batch, format_path, nest
from mmreplay.errors import ArgumentError

_LENGTHS = ("lengths",)


def parts_of(pieces: Sequence[tuple[Batch, Ids]], view: View) -> list[PlacedPlan]:
    """The first rows of each shard's batch go to the places beside it."""
    leaves = [
        {path: rows[: len(places)] for path, rows in flatten_batch(batch).items()} for batch, places in pieces
    ]
    if _has_uneven_rows(view) and leaves:
        longest = max(int(each[_LENGTHS].max()) for each in leaves)
        leaves = [_fitted(each, longest) for each in leaves]
    for path in {path: None for each in leaves for path in each}:
        if len({(each[path].dtype, each[path].shape[1:]) if path in each else None for each in leaves}) > 1:
            raise ArgumentError(
                f"{format_path(path)} differs between the tasks; name those that they share in fields="
            )
    return [([*each.items()], places) for each, (_, places) in zip(leaves, pieces, strict=True)]


def draw_batches(
    drawer: Drawer,
    request: SampleRequest,
    tasks: Sequence[Sequence[str]],
    shares: Callable[[], Sequence[int]],
    leading: tuple[int, ...],
    batches: int,
    task_ids: Mapping[str, int] | None,
) -> list[Batch]:
    """Each has `shares()` rows from each set of tasks in turn. All are fetched in the same calls.

    For a request with leading axes of its own, they make up one batch.
    """
    counts = np.array([shares() for _ in range(batches)]).reshape(batches, len(tasks))
    if not counts.any():
        raise ArgumentError("n must be at least 1 for a sharded buffer, not 0")
    groups = [Group(names, int(count)) for names, count in zip(tasks, counts.sum(axis=0), strict=True)]
    drawer.fill(groups, request)
    rows = places_of(counts)
    placed = [
        (piece, own[piece.places]) for group, own in zip(groups, rows, strict=True) for piece in group.pieces
    ]
    parts = parts_of([(piece.batch, places) for piece, places in placed], request.view)
    if task_ids is not None:
        if "task_ids" in placed[0][0].batch:
            raise ArgumentError("this call adds 'task_ids', which is a field too; leave it out with fields=")
        parts += [([(("task_ids",), np.full(len(at), task_ids[piece.task]))], at) for piece, at in placed]
    if isinstance(request.pick, Prioritized):
        masses, axes = np.empty(counts.sum()), max(group.weight_axes for group in groups)
        for group, own in zip(groups, rows, strict=True):
            masses[own] = _masses(group)
        each_batch = enumerate(masses.reshape(batches, -1))
        parts += [([request.weights(own, axes)], number * len(own)) for number, own in each_batch]
    if batches == 1 or request.leading is not None:
        return [assemble(parts, leading if request.leading is None else request.leading, request.out)]
    arrays = flatten_batch(assemble(parts, (batches, *leading), finish=False))
    found = [{path: array[number] for path, array in arrays.items()} for number in range(batches)]
    if _has_uneven_rows(request.view):
        found = [_fitted(each, int(each[_LENGTHS].max())) for each in found]
    return [arrays_to_batch(nest(each.items())) for each in found]


def _masses(group: Group) -> Array:
    masses = np.empty(group.count)
    for piece in group.pieces:
        masses[piece.places] = piece.masses
    return against_its_group(
        Draws(np.empty(group.count, np.int64), None, masses, group.mean_mass, group.is_thinned)
    )


def _has_uneven_rows(view: View) -> bool:
    """Whether rows are padded to the longest of their own batch."""
    return isinstance(view, Episode) and view.max_length is None


def _fitted(episodes: dict[Path, Array], length: int) -> dict[Path, Array]:
    return {
        path: array if path == _LENGTHS else resize_windows(array, length, filler=-1 if path == IDS else 0)
        for path, array in episodes.items()
    }
