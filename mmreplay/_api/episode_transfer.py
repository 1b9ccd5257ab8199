"""The work of `Task.extend_from` with `join`, `transform` or a `keep`, which goes episode by episode."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from mmreplay._api.handles import TaskHandle
from mmreplay._api.offering import OfferSink, Scoring
from mmreplay._api.selection import LocalSteps, handle_of, step_set_of
from mmreplay._api.timeline_guard import TimelineGuard
from mmreplay._api.transfer import SharedDestination, require_other_task
from mmreplay._engine.copies.steps import copier
from mmreplay._engine.copies.steps.episode_source import ChosenEpisodes, CopiedEpisode
from mmreplay._engine.copies.steps.episode_store import checked_episode, store_episode, store_offers
from mmreplay._engine.copies.steps.source import StepsToCopy
from mmreplay._engine.copies.steps.strides import StrideTally, common_stride
from mmreplay._engine.copies.steps.transforms import Transform, TransformResult, transformed_fingerprints
from mmreplay._engine.durability import metadata_writer, task_changes
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.query.identities import StepIndex
from mmreplay._schema.conversion import conform
from mmreplay._schema.element_names import require_same_names
from mmreplay._schema.labels import require_compatible
from mmreplay._schema.roles import Roles
from mmreplay._schema.semantics import RATE, rate_to_adopt, require_same_rate, thinned_rate
from mmreplay._util.arrays import Ids
from mmreplay.errors import ArgumentError, DataWarning, StorageError


def transfer_episodes(
    source: LocalSteps, target: TaskHandle, only_new: bool, join: bool, transform: Transform | None
) -> int:
    """Copy the episodes that the source has now, unless they are evicted first. Return the number of steps.

    The target gets its fields and attrs only once its first episode has passed all checks. As in `transfer`,
    only one copy with `only_new` runs at a time, and a rewind of either buffer stops the copy.
    """
    log = target.refresh(writing=True)  # This refuses a buffer that is open for reading only.
    with target.buffer.store.root.locks.copying(log.id) if only_new else nullcontext():
        return _EpisodeTransfer(source, target, join, transform).run(only_new)


class _EpisodeTransfer:
    """One call of `transfer_episodes`."""

    def __init__(
        self, source: LocalSteps, target: TaskHandle, join: bool, transform: Transform | None
    ) -> None:
        self._source, self._origin, self._target = source, handle_of(source), target
        self._join, self._transform = join, transform
        self._reading = TimelineGuard(self._origin.buffer, "the copy")
        self._dest = SharedDestination(target)
        self._sink = OfferSink(target)
        self._source_attrs = self._origin.log().current_attrs()
        self._selection_stride: Fraction | None = Fraction(1)
        self._strides = StrideTally()  # Those of a transform's results so far, in the source's steps.
        self._is_whole: set[bool] = set()  # What has held of the episodes for a `keep` so far.

    def run(self, only_new: bool) -> int:
        with self._reading, self._dest.guard:
            chosen = self._choose(only_new)
        # A transform gets decoded values. A new target gets the source's fields, and so their encodings.
        fields = (self._dest.log().fields or self._origin.log().fields) if self._transform is None else {}
        episodes = chosen.read(fields, self._join)
        count = 0
        while True:
            with self._reading:
                episode = next(episodes, None)
            if episode is None:
                if self._is_whole == {False}:
                    warnings.warn(
                        f"nothing was copied, since task {self._target.name!r} has a `keep` and takes only "
                        "whole episodes. Pass join=True to make one of what a selection leaves of each",
                        DataWarning,
                        stacklevel=2,
                    )
                return count
            with self._dest.guard:
                with self._naming(episode):
                    ready = self._prepare(episode)
                if ready is not None:
                    count += self._store(ready)

    def _store(self, episode: CopiedEpisode) -> int:
        """Store the episode, or offer it if the target has a `keep`. Return how many steps were stored."""
        log = self._dest.log()
        if log.retention is None:
            store_episode(self._dest, episode)
            return episode.length
        is_whole = not log.has_windows or (episode.has_ended and episode.first_position == 0)
        self._is_whole.add(is_whole)
        if not is_whole:
            return 0
        scoring, values = Scoring(log), conform(episode.values, (episode.length,), log.fields, log.name)
        if log.has_windows:
            with self._naming(episode):
                scoring.require_room(episode.length)
            scores, lengths = np.array([scoring.of_offer(lambda: values)]), np.array([episode.length])
        else:
            scores, lengths = scoring.of_steps(values, episode.length), np.ones(episode.length, np.int64)

        def append(_: TaskLog, chosen: Ids) -> int:
            rows = np.arange(episode.length) if log.has_windows else chosen
            return store_offers(self._dest, episode, values, rows, scores[chosen], lengths[chosen])

        return int(lengths[self._sink.store(log, scores, lengths, append) >= 0].sum())

    def _choose(self, only_new: bool) -> ChosenEpisodes:
        """Refuse a copy that cannot work, and return the episodes to copy."""
        origin, ours = self._origin, self._dest.log()
        require_other_task(origin, self._target)
        require_compatible(ours.labels.now(), origin.log().labels.now())
        origin.run_scan(TaskLog.require_episodes)
        steps = origin.run_scan(lambda log: StepsToCopy.of_step_set(log, step_set_of(self._source)(log)))
        chosen = ChosenEpisodes(origin.run_read, steps)
        if self._join and self._source_attrs.get(RATE) is not None:
            self._selection_stride = common_stride(chosen.positions())
        if self._transform is None:
            self._new_attrs(self._selection_stride)  # This refuses another rate.
            sides = f"task {ours.name!r}", f"the source, task {origin.name!r}"
            require_same_names(
                ours.fields, origin.log().fields, *sides, "pass a transform that reorders them"
            )
            if ours.fields:  # For a task that has fields, this only compares the settings.
                copier.adopt_settings(self._dest, origin.log(), origin.run_scan)
        if only_new:
            as_copied = np.asarray if self._transform is None else partial(transformed_fingerprints, ours)
            chosen.leave_out_copied(self._target.run_scan(StepIndex.of), ours.bounds()[0] > 0, as_copied)
        return chosen

    def _prepare(self, episode: CopiedEpisode) -> CopiedEpisode | None:
        """Return the episode as it is to be stored, or None to leave it out. Get the target ready for it."""
        theirs, stride, result = self._origin.log(), self._selection_stride, None
        if self._transform is not None:
            if theirs.fields.keys() != episode.values.keys():
                raise StorageError(f"the fields of task {theirs.name!r} have changed meanwhile; try again")
            result = TransformResult(self._transform, episode, theirs.roles)
            if not result.length:
                return None
            stride = self._stride_with(result)
        attrs = self._new_attrs(stride)

        def checked_for(roles: Roles) -> CopiedEpisode:
            made = episode if result is None else result.episode_for(roles.fields, self._dest.log())
            return checked_episode(made, roles, self._target.name)

        if not self._dest.log().fields:
            told = self._dest.log().semantics
            if result is None:
                checked_for(Roles(theirs.fields, theirs.semantics.updated(told)))
                copier.adopt_settings(self._dest, theirs, self._origin.run_scan)
            else:
                roles = result.new_roles(told)
                checked_for(roles)
                self._dest.change(task_changes.define_fields, roles.fields, roles.semantics)
        # Even a new task is checked again, since another writer may have defined its fields first.
        ready = checked_for(self._dest.log().roles)
        if attrs:
            self._dest.change(metadata_writer.update_attrs, attrs)
        return ready

    def _stride_with(self, result: TransformResult) -> Fraction | None:
        """Count a transform's result, and return the stride of the selection and the transform together."""
        if self._selection_stride is None or self._source_attrs.get(RATE) is None:
            return None
        stride = result.stride()
        self._strides.add(None if stride is None else stride * self._selection_stride, result.length - 1)
        return self._strides.most_common()

    def _new_attrs(self, stride: Fraction | None) -> dict[str, Any]:
        """Return the attrs that the target is to take. Refuse it if its rate is not that of the copy."""
        log = self._dest.log()
        ours = log.current_attrs()
        theirs = self._source_attrs | {RATE: thinned_rate(self._source_attrs.get(RATE), stride)}
        thinned = "" if stride == 1 else f" at one step in {stride},"
        require_same_rate(
            ours, theirs, f"task {log.name!r}", f"the source, task {self._origin.name!r},{thinned}"
        )
        attrs = rate_to_adopt(ours, theirs)
        if log.bounds()[1] == 0:  # The target has never had steps.
            attrs |= {key: value for key, value in theirs.items() if key not in ours and key != RATE}
        return attrs

    @contextmanager
    def _naming(self, episode: CopiedEpisode) -> Iterator[None]:
        """Put the episode's name in front of the message of an `ArgumentError`."""
        try:
            yield
        except ArgumentError as error:
            name = f"the episode that begins at step {episode.first_id} of task {self._origin.name!r}"
            error.args = (f"cannot copy {name}: {error}",)
            raise
