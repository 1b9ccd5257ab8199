"""`OfferWriter`: collects a writer's episodes for a task that has a `keep`, and offers each at its end."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmreplay._api.collecting import PackedSteps, StepPacker, Values, concatenate_rows
from mmreplay._api.handles import TaskHandle
from mmreplay._api.offering import OfferSink, Scoring
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.writes import append_offers
from mmreplay._sampling.executor import own_writes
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
    """Does for one writer's streams what `StreamAppender` does in other tasks. Threads may share it."""

    def __init__(self, task: TaskHandle, stream_count: int, cuts: CutAtJumps) -> None:
        self._task, self._cuts = task, cuts
        self._sink = OfferSink(task)
        self._open = [PackedSteps([], []) for _ in range(stream_count)]
        self._packer = StepPacker({})
        self._scoring: Scoring | None = None
        self._locks: system.LocksByProcess = {}
        self._collected_in = system.lineage(), 0  # The lineage and the timeline of the open episodes.

    def add_one(self, values: dict[str, Any]) -> int | None:
        """Take a step that needs no converting, and return its id or -1. Return None for any other step."""
        with system.own_lock(self._locks):
            scoring, log = self._scoring, self._task.last_log
            packed = log.appender.pack(values) if log.appender else None
            if packed is None or scoring is None or scoring.log is not log:
                return None
            row, has_ended = packed
            if not log.has_windows:
                return self._offer_one_step(scoring, PackedSteps([row], []))
            steps = self._open[0]
            if len(steps.plain) >= scoring.retention.capacity:
                scoring.require_room(len(steps.plain) + 1)
            if not has_ended:
                steps.plain.append(row)
                return -1
            with self._all_or_nothing():
                steps.plain.append(row)
                return int(self._offer(scoring, [self._close(0, row=0)])[0][0])

    def add(
        self, log: TaskLog, values: Values, count: int, envs: Ids | None, begins: NDArray[np.uint8] | None
    ) -> Ids:
        """Take some steps, and return the id that each has got, or -1. See `WriterStreams.append`."""
        streams = np.zeros(count, np.int64) if envs is None else envs
        with system.own_lock(self._locks):
            scoring = self._follow(log)
            if not log.has_windows:
                return self._offer_steps(scoring, values, scoring.of_steps(values, count))
            with self._all_or_nothing():
                ended = self._collect(scoring, values, streams, begins)
                last_ids, lengths = self._offer(scoring, ended)
        return _ids_of_rows(streams, ended, last_ids, lengths)

    def end(self, log: TaskLog, where: Mask | None) -> Ids:
        """End and offer the open episodes of the streams in the mask `where`, or of all streams.

        Return for each stream the id that its episode's last step has got, or -1.
        """
        last_ids = np.full(len(self._open), -1)
        if log.fields:
            with system.own_lock(self._locks):
                scoring = self._follow(log)
                with self._all_or_nothing():
                    streams = range(len(self._open)) if where is None else np.flatnonzero(where).tolist()
                    last_ids[streams] = self._offer(scoring, [self._close(each, row=0) for each in streams])[
                        0
                    ]
        return last_ids

    def forget(self) -> None:
        """Drop the open episodes, so that each stream's next step begins one. They are never offered."""
        with system.own_lock(self._locks):
            self._open = [PackedSteps([], []) for _ in self._open]

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """If the block fails before it has stored anything, put the open episodes back as they were."""
        before = [(steps, len(steps.plain)) for steps in self._open]
        _, appended = own_writes()  # The kernel counts this thread's rows as it publishes them.
        try:
            yield
        except BaseException:
            if own_writes()[1] == appended:
                self._open = [steps for steps, _ in before]
                for steps, length in before:
                    steps.cut_to(length)
            raise

    def _close(self, stream: int, row: int) -> _Ended:
        """Return the stream's open episode, and begin a new one."""
        steps, self._open[stream] = self._open[stream], PackedSteps([], [])
        return _Ended(steps, stream, row)

    def _follow(self, log: TaskLog) -> Scoring:
        """Return the scoring for the present log, and bring the open episodes in line with that log."""
        if self._scoring is None or self._scoring.log is not log:
            if self._collected_in[0] != system.lineage():
                self.forget()
            elif self._collected_in[1] != log.timeline:
                self._open = [_beheaded(steps) for steps in self._open]
            self._collected_in = system.lineage(), log.timeline
            if self._packer.fields != log.fields:
                old, packer = self._packer, StepPacker(log.fields)
                self._open, self._packer = (
                    [_repacked(steps, old, packer, log) for steps in self._open],
                    packer,
                )
            self._scoring = Scoring(log, self._cuts)
        return self._scoring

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
                ended.append(self._close(stream, row))
        return ended

    def _offer(self, scoring: Scoring, ended: Sequence[_Ended]) -> tuple[Ids, Ids]:
        """Offer the whole episodes. Return the id of each one's last step or -1, and its stored length."""
        packer = self._packer
        whole = [index for index, (steps, _, _) in enumerate(ended) if steps.plain and steps.has_beginning]
        episodes = [ended[index].steps for index in whole]
        if not scoring.is_random:
            episodes = [self._since_last_jump(scoring, steps) for steps in episodes]
        scores = np.array([scoring.of_offer(partial(packer.unpack, steps)) for steps in episodes])
        lengths = np.array([len(steps.plain) for steps in episodes], np.int64)

        def append(log: TaskLog, chosen: Ids) -> int:
            parts = [packer.unpack(episodes[index]) for index in chosen]
            values = {
                path: concatenate_rows(path, field, [part[path] for part in parts])
                for path, field in packer.fields.items()
            }
            values = _fit_to(log, values, int(lengths[chosen].sum()))
            return append_offers(log, values, scores[chosen], lengths[chosen], scoring.cuts_at_jumps)

        first_ids = self._sink.store(scoring.log, scores, lengths, append)
        last_ids, all_lengths = np.full((2, len(ended)), -1)
        last_ids[whole], all_lengths[whole] = np.where(first_ids >= 0, first_ids + lengths - 1, -1), lengths
        return last_ids, all_lengths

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

    def _offer_one_step(self, scoring: Scoring, step: PackedSteps) -> int:
        score = scoring.of_offer(partial(self._packer.unpack, step))
        if not self._sink.may_take(scoring.log, score):
            return -1
        return int(self._offer_steps(scoring, self._packer.unpack(step), np.array([score]))[0])

    def _offer_steps(self, scoring: Scoring, values: Values, scores: Array) -> Ids:
        lengths = np.ones(len(scores), np.int64)

        def append(log: TaskLog, chosen: Ids) -> int:
            rows = _fit_to(log, {path: array[chosen] for path, array in values.items()}, len(chosen))
            return append_offers(log, rows, scores[chosen], lengths[chosen], cuts_at_jumps=False)

        return self._sink.store(scoring.log, scores, lengths, append)


def _ids_of_rows(streams: Ids, ended: Sequence[_Ended], last_ids: Ids, lengths: Ids) -> Ids:
    """Return the id of each row of a call, or -1, given what `OfferWriter._offer` has returned."""
    ids = np.full(len(streams), -1)
    stored = np.flatnonzero(last_ids >= 0).tolist()
    if stored:
        order = np.argsort(streams, kind="stable")
        places, ordered = np.argsort(order), streams[order]
        for index in stored:
            stop = places[ended[index].row] + 1
            rows = order[max(stop - lengths[index], ordered.searchsorted(ended[index].stream)) : stop]
            ids[rows] = last_ids[index] + 1 - np.arange(len(rows), 0, -1)
    return ids


def _beheaded(steps: PackedSteps) -> PackedSteps:
    """Drop the steps of an open episode. What follows them is no whole episode, and is not offered."""
    return PackedSteps([], [], has_beginning=steps.has_beginning and not steps.plain)


def _repacked(steps: PackedSteps, old: StepPacker, new: StepPacker, log: TaskLog) -> PackedSteps:
    """Convert an open episode to the log's new fields. It is dropped if one of those has no default."""
    with suppress(ArgumentError):
        if steps.plain and steps.has_beginning:
            return new.pack(_fit_to(log, old.unpack(steps), len(steps.plain)), len(steps.plain))
    return _beheaded(steps)


def _fit_to(log: TaskLog, values: Values, count: int) -> Values:
    """Return the values for the log's fields, which may have changed since they were converted."""
    kept = {path: array for path, array in values.items() if path in log.fields}
    return conform(dict(mark_pre_encoded(kept)), (count,), log.fields, log.name)
