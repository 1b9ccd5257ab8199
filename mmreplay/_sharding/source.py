"""`ShardedSource`: drawing batches from a sharded buffer, task or selection.

`sampler.py` gets rows from the shards in pieces. This module joins the pieces into whole batches.
"""

import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from mmreplay._api.base.source import Source, StepCounter
from mmreplay._sampling.executor import assemble
from mmreplay._sampling.mixing import rows_of_quotas
from mmreplay._sampling.plan import PlacedPlan, names_of_batch
from mmreplay._sampling.request import SampleRequest
from mmreplay._sampling.slots import Draws
from mmreplay._sampling.steps import Random
from mmreplay._sampling.views.view import IDS, LENGTHS, View, require_same_meanings
from mmreplay._schema.forms import arrays_to_batch, resize_windows
from mmreplay._sharding.parts import Bounds
from mmreplay._sharding.sampler import DrawGuesses, ShardedQuota, ShardSampler
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.trees import Batch, Path, flatten_batch, format_path, nest
from mmreplay.errors import ArgumentError

POLL_S = 0.05
"""The seconds between two polls of the shards by a client that waits for steps."""


class ShardedSource(Source):
    """A source whose steps lie on shards. Its iterators fetch many batches with one round of calls."""

    _PREFETCH = 16
    _sampler: ShardSampler

    @abstractmethod
    def _draw_several(self, request: SampleRequest, n: int, batches: int) -> list[Batch]:
        """Draw that many batches of `n` rows with the same round of calls."""

    @abstractmethod
    def _send_own_steps(self) -> None:
        """Send the steps that a task's own `add` is holding back, so that a read finds them."""

    @abstractmethod
    def _bounds_for(self, request: SampleRequest) -> Bounds:
        """Return the stored ranges of the tasks that the request draws from, on the shards that answer."""

    @property
    def _random(self) -> Random:  # type: ignore[override]
        """The sampler's generator. It is looked up each time, since an unpickled copy has a new sampler."""
        return self._sampler.random

    def _timeline(self) -> Hashable:
        return self._sampler.cluster.present_timeline()

    def _draw(self, request: SampleRequest, n: int) -> Batch:
        self._send_own_steps()
        return self._draw_ahead(request, n, 1)[0]

    def _draw_ahead(self, request: SampleRequest, n: int, batches: int) -> list[Batch]:
        """Return a list of `batches` batches of `n` rows, or of one batch if the request has a shape.

        With a shape, each run along its last axis is drawn as a batch of its own, and the runs are stacked.
        """
        if request.leading and n:
            n, batches = request.leading[-1], n // request.leading[-1]
        elif request.leading is not None:
            batches = 1
        return self._sampler.cluster.in_one_timeline(self._draw_several, request, n, batches)

    def _make_sampler(self, request: SampleRequest, n: int, prefetch: int) -> Callable[[], Batch]:
        self._send_own_steps()
        if not prefetch:
            return lambda: self._draw_ahead(request, n, 1)[0]
        sampler, guesses, ready = self._sampler, DrawGuesses(), deque[Batch]()
        # Only independent rows can be drawn together and dealt out to batches afterwards. Any other pick has
        # a position, such as that of a shuffled pass, which must be right after every batch.
        together = prefetch if request.pick.is_independent else 1

        def sample() -> Batch:
            # An iterator that lives through a checkpoint draws its next batch without prefetching. One that
            # is made afterwards must do the same, so that a resumed run draws what the first run did.
            if not ready and request.random.state in sampler.fresh_states:
                return self._draw_ahead(request, n, 1)[0]
            if not ready:
                with sampler.guessing_from(guesses):
                    ready.extend(self._draw_ahead(request, n, together))
            return ready.popleft()

        return sample

    def _step_counter(self, request: SampleRequest) -> StepCounter:
        """Return a counter that asks the shards now and then. A shard that is gone keeps its last counts."""
        bounds: Bounds = {}
        asked_at = -POLL_S

        def count_steps() -> tuple[int, int]:
            nonlocal asked_at
            if time.monotonic() - asked_at >= POLL_S:
                bounds.update(self._sampler.cluster.in_one_timeline(self._bounds_for, request))
                asked_at = time.monotonic()
            return sum(start for start, _ in bounds.values()), sum(stop for _, stop in bounds.values())

        return count_steps


def sample_batches(
    sampler: ShardSampler,
    request: SampleRequest,
    tasks: Sequence[Sequence[str]],
    counts: Ids,
    leading: tuple[int, ...],
    task_ids: Mapping[str, int] | None = None,
) -> list[Batch]:
    """Draw several batches with the same round of calls.

    Batch `b` has `counts[b, q]` rows from the steps of the tasks in `tasks[q]` together. Its leading axes are
    `leading`. If the request has a shape, the batches are stacked into one batch of that shape. With
    `task_ids`, which gives each task's id by its name, the batches get an entry "task_ids".
    """
    if not counts.any():
        raise ArgumentError("n must be at least 1 for a sharded buffer, not 0")
    quotas = [ShardedQuota(*pair) for pair in zip(tasks, counts.sum(axis=0).tolist(), strict=True)]
    sampler.fill(quotas, request)
    quota_rows = list(zip(quotas, rows_of_quotas(counts), strict=True))
    pieces = [
        piece._replace(places=rows[piece.places]) for quota, rows in quota_rows for piece in quota.pieces
    ]
    require_same_meanings([(str(piece.task), piece.offer.field_meanings) for piece in pieces])
    known_names = names_of_batch()
    for piece in pieces:
        known_names.add(piece.offer.element_names, f"task {piece.task!r}")
    plans = plan_pieces([(piece.offer.batch, piece.places) for piece in pieces], request.view)
    if task_ids is not None:
        if "task_ids" in pieces[0].offer.batch:
            raise ArgumentError("this call adds 'task_ids', which is a field too; leave it out with fields=")
        for piece in pieces:
            plans.append(([(("task_ids",), np.full(len(piece.places), task_ids[piece.task]))], piece.places))
    if "weights" in request.pick.adds:
        masses, axes = np.empty(counts.sum()), max(piece.offer.weight_axes for piece in pieces)
        for quota, rows in quota_rows:
            masses[rows] = _relative_masses(quota)
        for number, batch_masses in enumerate(masses.reshape(len(counts), -1)):
            plans.append(([request.weights_entry(batch_masses, axes)], number * len(batch_masses)))
    if len(counts) == 1 or request.leading is not None:
        return [assemble(plans, leading if request.leading is None else request.leading, request.out)]
    arrays = flatten_batch(assemble(plans, (len(counts), *leading), pad=False))
    batches = [{path: array[number] for path, array in arrays.items()} for number in range(len(counts))]
    if request.view.pads_to_batch:
        batches = [_resize(batch, request.view, int(batch[LENGTHS].max())) for batch in batches]
    return [arrays_to_batch(nest(batch.items())) for batch in batches]


def plan_pieces(pieces: Sequence[tuple[Batch, Ids]], view: View) -> list[PlacedPlan]:
    """Return the plans that join the shards' batches into one.

    Each piece is (a shard's batch, the indices that its first rows get in the joined batch). Raise an
    `ArgumentError` if the pieces differ in their fields.
    """
    batches = [
        {path: rows[: len(places)] for path, rows in flatten_batch(batch).items()} for batch, places in pieces
    ]
    if view.pads_to_batch:
        longest = max(int(batch[LENGTHS].max()) for batch in batches)
        batches = [_resize(batch, view, longest) for batch in batches]
    for path in dict.fromkeys(path for batch in batches for path in batch):
        forms = {(batch[path].dtype, batch[path].shape[1:]) if path in batch else None for batch in batches}
        if len(forms) > 1:
            raise ArgumentError(
                f"{format_path(path)} differs between the tasks; name those that they share in fields="
            )
    return [([*batch.items()], places) for batch, (_, places) in zip(batches, pieces, strict=True)]


def _relative_masses(quota: ShardedQuota) -> Array:
    """Return the mass of each of the quota's rows, divided by the mean mass of the valid slots."""
    masses = np.ones(quota.size)
    for piece in quota.pieces:
        if piece.masses is not None:
            masses[piece.places] = piece.masses
    draws = Draws(np.empty(quota.size, np.int64), None, masses, quota.mean_mass, quota.may_be_invalid)
    return draws.relative_masses()


def _resize(batch: dict[Path, Array], view: View, length: int) -> dict[Path, Array]:
    """Pad or cut a batch's time axis to `length`. This is for a view that `pads_to_batch`."""
    ids = {IDS, *((group, *IDS) for group in view.groups)}
    resized = dict(batch)
    for path, array in batch.items():
        if path not in (LENGTHS, ("task_ids",), ("weights",)) and view.time_axes_of(path):
            resized[path] = resize_windows(array, length, filler=-1 if path in ids else 0)
    return resized
