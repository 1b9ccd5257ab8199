"""`OfferWriter`: collects a writer's episodes for a task that has a `keep`, and offers each at its end."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmreplay._api.collecting import PackedSteps, StepPacker, Values, concatenate_rows
from mmreplay._api.handles import TaskHandle
from mmreplay._api.offering import OfferSink, Scoring
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.writes import append_offers
from mmreplay._schema.conversion import conform, mark_pre_encoded
from mmreplay._schema.jumps import CutAtJumps
from mmreplay._util import system
from mmreplay._util.arrays import Array, Ids, Mask
from mmreplay.errors import AmbiguityError, ArgumentError


class _Ended(NamedTuple):
    """An episode that is to be offered."""

    steps: PackedSteps
    stream: int
    row: int  # The row of its last step in the call that has ended it.


class OfferWriter:
    """Does for one writer's streams what `StreamAppender` does in other tasks."""

    def __init__(self, task: TaskHandle, stream_count: int, cuts: CutAtJumps) -> None:
        self._task, self._cuts = task, cuts
        self._sink = OfferSink(task)
        self._open = [PackedSteps([], []) for _ in range(stream_count)]
        self._packer = StepPacker({})
        self._scoring: Scoring | None = None
        self._collected_in = 0, 0  # The lineage and the timeline of the open episodes.

    def add_one(self, values: dict[str, Any]) -> int | None:
        """Take a step that needs no converting, and return its id or -1. Return None for any other step."""
        scoring, log = self._scoring, self._task.last_log
        if scoring is None or scoring.log is not log or log.appender is None:
            return None
        packed = log.appender.pack(values)
        if packed is None:
            return None
        row, has_ended = packed
        if not log.has_windows:
            step = PackedSteps([row], [])
            score = scoring.of_episode(partial(self._packer.unpack, step))
            if not self._sink.may_take(log, score):
                return -1
            return int(self._offer_steps(scoring, self._packer.unpack(step), np.array([score]))[0])
        steps = self._open[0]
        if len(steps.plain) >= scoring.retention.capacity:
            scoring.require_room(len(steps.plain) + 1)
        steps.plain.append(row)
        if not has_ended:
            return -1
        self._open[0] = PackedSteps([], [])
        try:
            return int(self._offer(scoring, [_Ended(steps, 0, 0)])[0][0])
        except Exception:
            self._open[0] = steps
            steps.cut_to(len(steps.plain) - 1)
            raise

    def add(
        self, log: TaskLog, values: Values, count: int, envs: Ids | None, begins: NDArray[np.uint8] | None
    ) -> Ids:
        """Take some steps, and return the id that each has got, or -1. See `WriterStreams.append`."""
        scoring = self._follow(log)
        if not log.has_windows:
            return self._offer_steps(scoring, values, scoring.of_steps(values, count))
        streams = np.zeros(count, np.int64) if envs is None else envs
        before = [(steps, len(steps.plain)) for steps in self._open]
        try:
            ended = self._collect(scoring, values, streams, begins)
            last_ids, lengths = self._offer(scoring, ended)
        except Exception:  # Nothing was stored, so the caller may give these steps again.
            for stream, (steps, length) in enumerate(before):
                self._open[stream] = steps
                steps.cut_to(length)
            raise
        ids = np.full(count, -1)
        if (last_ids >= 0).any():
            order = np.argsort(streams, kind="stable")
            places, firsts = np.argsort(order), streams[order].searchsorted(np.arange(len(self._open)))
            for episode, last_id, length in zip(ended, last_ids.tolist(), lengths.tolist(), strict=True):
                stop = places[episode.row] + 1
                rows = order[max(stop - length, firsts[episode.stream]) : stop]
                if last_id >= 0:
                    ids[rows] = np.arange(last_id + 1 - len(rows), last_id + 1)
        return ids

    def end(self, log: TaskLog, where: Mask | None) -> None:
        """End and offer the open episodes of the streams in the mask `where`, or of all streams."""
        if not log.fields:
            return
        scoring, before = self._follow(log), list(self._open)
        ended = [
            _Ended(steps, stream, 0)
            for stream, steps in enumerate(before)
            if steps.plain and (where is None or where[stream])
        ]
        for episode in ended:
            self._open[episode.stream] = PackedSteps([], [])
        try:
            self._offer(scoring, ended)
        except Exception:
            self._open = before
            raise

    def forget(self) -> None:
        """Drop the open episodes. An episode that never ends is not offered."""
        self._open = [PackedSteps([], []) for _ in self._open]

    def _follow(self, log: TaskLog) -> Scoring:
        """Return the scoring for the present log, and bring the open episodes in line with that log."""
        if self._scoring is None or self._scoring.log is not log:
            if self._collected_in != (system.lineage(), log.timeline):
                self.forget()
                self._collected_in = system.lineage(), log.timeline
            if self._packer.fields != log.fields:
                old, self._packer = self._packer, StepPacker(log.fields)
                self._open = [self._repack(old, steps, log) for steps in self._open]
            self._scoring = Scoring(log, self._cuts)
        return self._scoring

    def _repack(self, old: StepPacker, steps: PackedSteps, log: TaskLog) -> PackedSteps:
        """Convert an open episode to new fields. It is dropped if one of those has no default."""
        with suppress(ArgumentError):
            if steps.plain:
                return self._packer.pack(fit_to(log, old.unpack(steps), len(steps.plain)), len(steps.plain))
        return PackedSteps([], [])

    def _collect(
        self, scoring: Scoring, values: Values, streams: Ids, begins: NDArray[np.uint8] | None
    ) -> list[_Ended]:
        """Add the steps to their streams' open episodes, and return the episodes that they end."""
        rows = np.arange(len(streams))
        ends = scoring.log.roles.ended(lambda path, _: values[path], rows).tolist()
        packed, ended, capacity = self._packer.pack(values, len(rows)), [], scoring.retention.capacity
        for row, stream in enumerate(streams.tolist()):
            if begins is not None and begins[row]:
                self._open[stream] = PackedSteps([], [])
            steps = self._open[stream]
            if len(steps.plain) >= capacity:
                scoring.require_room(len(steps.plain) + 1)
            steps.plain.append(packed.plain[row])
            if packed.others:
                steps.others.append(packed.others[row])
            if ends[row]:
                ended.append(_Ended(steps, stream, row))
                self._open[stream] = PackedSteps([], [])
        return ended

    def _offer(self, scoring: Scoring, ended: Sequence[_Ended]) -> tuple[Ids, Ids]:
        """Offer these episodes. Return the id of each one's last step or -1, and how many steps it stores."""
        packer = self._packer
        episodes = [
            each.steps if scoring.is_random else self._since_last_jump(scoring, each.steps) for each in ended
        ]
        scores = np.array([scoring.of_episode(partial(packer.unpack, steps)) for steps in episodes])
        lengths = np.array([len(steps.plain) for steps in episodes], np.int64)

        def append(log: TaskLog, chosen: Ids) -> int:
            parts = [packer.unpack(episodes[index]) for index in chosen]
            values = {
                path: concatenate_rows(path, field, [part[path] for part in parts])
                for path, field in packer.fields.items()
            }
            values = fit_to(log, values, int(lengths[chosen].sum()))
            return append_offers(log, values, scores[chosen], lengths[chosen], scoring.cuts_at_jumps)

        first_ids = self._sink.store(scoring.log, scores, lengths, append)
        return np.where(first_ids >= 0, first_ids + lengths - 1, -1), lengths

    def _since_last_jump(self, scoring: Scoring, steps: PackedSteps) -> PackedSteps:
        """Return the episode that has ended. What a jump has cut from it never ended, and so has no score."""
        if not scoring.cuts_at_jumps:
            return steps
        jumps = np.flatnonzero(scoring.log.jump_detector.jumps_within(self._packer.unpack(steps)))
        if len(jumps) > max(len(steps.plain) // 2, 1):
            raise AmbiguityError(
                f"task {scoring.log.name!r}: in most steps of an episode, the observation is not the next "
                "observation of the step before, so it has no score. Give several environments a "
                'task.writer(num_envs=k), or pass jumps="allow" to buffer.task if observations are noised'
            )
        first = int(jumps[-1]) + 1 if len(jumps) else 0
        return PackedSteps(steps.plain[first:], steps.others[first:])

    def _offer_steps(self, scoring: Scoring, values: Values, scores: Array) -> Ids:
        lengths = np.ones(len(scores), np.int64)

        def append(log: TaskLog, chosen: Ids) -> int:
            rows = fit_to(log, {path: array[chosen] for path, array in values.items()}, len(chosen))
            return append_offers(log, rows, scores[chosen], lengths[chosen], cuts_at_jumps=False)

        return self._sink.store(scoring.log, scores, lengths, append)


def fit_to(log: TaskLog, values: Values, count: int) -> Values:
    """Return the values for the log's fields, which may have changed since they were converted."""
    kept = {path: array for path, array in values.items() if path in log.fields}
    return conform(dict(mark_pre_encoded(kept)), (count,), log.fields, log.name)
