"""The check that every format's reading gets: its order, streams and flags, against the data itself."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from mmreplay._util.arrays import Array, Ids, Mask
from mmreplay.errors import ArgumentError, FormatError
from mmreplay.formats._containers.scratch import RowReorderer
from mmreplay.formats._importing import flag_checks as marks
from mmreplay.formats._importing import interleaving
from mmreplay.formats._importing.flag_checks import Marks
from mmreplay.formats._importing.relinking import relinked
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.normalize import (
    LACKS_NEXT_OBS,
    REWARDS,
    count_steps,
    episode_numbers,
    read_flags,
    sum_rewards,
)
from mmreplay.formats._reading.observation_index import ObservationIndex

MOST_JUMPS = 0.4  # With more, it is not resets that part `next_obs` from the following `obs`.
_JUMPS = "of {1} steps inside episodes, {0} have a next_obs that is not the following obs"


@dataclass
class _Verdict:
    """Its masks have the rows in the source's order."""

    marks: dict[str, Mask | None] = field(default_factory=dict)  # Those that change, or go.
    streams: list[Ids] | None = None
    resets: Mask | None = None


def checked(context: ImportContext, part: Segment, number: int) -> Iterator[Segment]:
    """A part for each stream that it holds."""
    count, columns = count_steps(part.columns, part.where), part.columns
    if (context.envs or 1) > 1 and not part.may_hide_resets:
        raise ArgumentError(
            f"--envs is for rows in one run, and {part.where} has its own episodes or streams"
        )
    # What is wrong with the shapes is said when the part is normalised.
    is_regular = all(
        column.shape[0] == count
        and (path[0] not in names.FLAGS or (math.prod(column.shape) == count and not path[1:]))
        for path, column in columns.items()
        if path[0] in names.CORE
    )
    if context.is_export or context.is_shuffled or not count or not is_regular:
        yield part
        return
    verdict = context.memoize(number, lambda: _Check(context, part, count).verdict())
    for name, mask in verdict.marks.items():
        columns = {p: c for p, c in columns.items() if p != (name,)} | (
            {} if mask is None else {(name,): mask}
        )
    if verdict.streams is None:
        yield replace(part, columns=columns, resets=verdict.resets)
        return
    for path in (path for path, column in columns.items() if column.shape[0] != count):
        context.skip(path, "not one row a step")
    scratch = context.source.scratch
    shufflers = {
        path: RowReorderer(column, scratch) for path, column in columns.items() if column.shape[0] == count
    }
    for ids in verdict.streams:
        own = {path: shuffler.reorder(ids) for path, shuffler in shufflers.items()}
        yield replace(part, columns=own, resets=None if verdict.resets is None else verdict.resets[ids])


class _Check:
    """Its arrays have the rows in the order that has been found so far."""

    def __init__(self, context: ImportContext, part: Segment, count: int) -> None:
        self.context, self.part, self.trail = context, part, ObservationIndex(part.columns, count)
        self.given: Marks = {
            name: read_flags(part.columns[name,], f"{name} in {part.where}")
            for name in names.FLAGS
            if (name,) in part.columns
        }
        if LACKS_NEXT_OBS in part.columns:
            self.given[LACKS_NEXT_OBS[0]] = read_flags(part.columns[LACKS_NEXT_OBS], "next_obs")
        self.result = _Verdict()
        self.order: Ids | slice = slice(None)
        self.is_last: Mask = np.zeros(count, bool)  # Of its stream.
        self.is_last[-1] = True

    @property
    def marks(self) -> Marks:
        return {name: mask[self.order] for name, mask in self.given.items()}

    @property
    def ends(self) -> Mask:
        return marks.ending(self.marks, len(self.is_last))

    @property
    def numbers(self) -> Array | None:
        numbers = episode_numbers(self.part.columns)
        return None if numbers is None or len(numbers) != self.trail.count else numbers[self.order]

    @property
    def bounds(self) -> Mask:
        """Where the episode's number changes."""
        if (numbers := self.numbers) is None:
            return np.zeros(len(self.is_last), bool)
        found: Mask = np.append(numbers[1:] != numbers[:-1], False) & ~self.is_last
        return found

    @property
    def goes_on(self) -> Mask:
        if isinstance(self.order, slice):
            return self.trail.goes_on & ~self.is_last
        found: Mask = self.trail.ends[self.order] == np.roll(self.trail.begins[self.order], -1)
        return found & ~self.is_last

    def verdict(self) -> _Verdict:
        context, part, has_successors = self.context, self.part, bool(self.trail.pairs)
        if part.may_hide_resets and (lanes := interleaving.lanes(context, part, self.trail, self.ends)):
            self.order = np.concatenate(lanes)
            self.is_last[np.cumsum([len(lane) for lane in lanes]) - 1] = True
            if self.numbers is not None and not self.ends.any() and not self.bounds.any():
                self._change("episode_ends", self.is_last)
        if has_successors and not part.is_one_episode:
            for name, mask in marks.set_right(context, self.marks, self.goes_on, self.is_last).items():
                self._change(name, mask)
        if not part.is_one_episode:
            self._drop_padding()
        if part.may_hide_resets:
            self._keep_goal_mark(self.goes_on if has_successors else None)
        if has_successors and part.may_hide_resets and context.envs is None:
            self._relink()
        if has_successors:
            self._judge_jumps()
        if not isinstance(self.order, slice):
            self.result.streams = np.split(self.order, np.flatnonzero(self.is_last[:-1]) + 1)
        return self.result

    def _in_source_order(self, mask: Mask) -> Mask:
        found = np.zeros(self.trail.count, bool)
        found[self.order] = mask
        return found

    def _change(self, name: str, mask: Mask) -> None:
        self.given[name] = self.result.marks[name] = self._in_source_order(mask)

    def _take(self, rows: Ids, is_last: Mask) -> None:
        self.order, self.is_last = np.arange(self.trail.count)[self.order][rows], is_last

    def _drop_padding(self) -> None:
        doubled, trail = marks.repeats(ends := self.ends, self.is_last), self.trail
        if not doubled.any() or not trail.observed or any(map(self.context.has_chosen, self.given)):
            return
        begins, reached = trail.begins[self.order], trail.ends[self.order] if trail.pairs else None
        if not marks.is_padding(doubled, ends, begins, reached):
            return
        # Where nothing moves in the other rows either, these are as real as those: a bandit's, perhaps.
        if self.part.may_hide_resets and len(np.unique(begins[~doubled])) == 1:
            return
        rewards = self.part.columns.get(REWARDS)
        if rewards is not None:
            earned = trail.keys([rewards])[self.order]
            if not (marks.repeated(earned) | (earned == 0))[doubled].all():
                return
        self.context.add_counted_note(
            "{} rows only repeat the end of an episode, and are dropped as padding; their rewards add up "
            "to {}",
            doubled.sum(),
            sum_rewards(rewards, self._in_source_order(doubled)),
        )
        kept = np.flatnonzero(~doubled)
        stream: Ids = np.cumsum(self.is_last) - self.is_last
        self._take(kept, np.diff(stream[kept], append=-1) != 0)

    def _keep_goal_mark(self, goes_on: Mask | None) -> None:
        if goes_on is not None and goes_on[:-1].all() and self.trail.is_constant:
            goes_on = None
        if name := marks.goal_mark(
            self.context, self.part.where, self.marks, self.bounds, goes_on, self.is_last
        ):
            self.result.marks |= {name: None, marks.GOAL_MARK: self.given.pop(name)}

    def _relink(self) -> None:
        trail, ends, goes_on = self.trail, self.ends, self.goes_on
        loose = ~ends & ~goes_on
        if isinstance(self.order, slice) and not loose[:-1].any() and not (loose[-1] and trail.goes_on[-1]):
            return
        begins, reached = trail.begins[self.order], trail.ends[self.order]
        if not loose.any() or trail.share_distinct(begins) < (1 if trail.is_discrete else 0.9):
            return
        may_follow = ~self.marks.get("episode_starts", np.zeros(len(ends), bool))
        if (rows := relinked(begins, reached, goes_on & ~ends, loose, may_follow, trail.is_discrete)) is None:
            return
        self.context.note(
            "the rows are put in the order in which next_obs leads to obs; --envs 1 leaves them as they are"
        )
        is_last = (reached[rows] != np.roll(begins[rows], -1)) & ~ends[rows] & ends.any()
        is_last[-1] = True
        self._take(rows, is_last)

    def _require_plausible_flags(self) -> None:
        """Among rows in no order, nothing shows an inverted flag, which plain `sample` would serve."""
        for name in ("terminals", "done") if self.context.envs is None else ():
            if name in self.marks and self.marks[name].mean() > 0.5 and not self.context.has_chosen(name):
                theirs = self.context.their_name(name)
                raise FormatError(
                    f"{theirs} in {self.part.where} is set on most rows, and the others do not lead to the "
                    f"following obs. If it is 1 - done, pass --map {theirs}=not_done; if it does end "
                    f"episodes, --map {theirs}={name}"
                )

    def _judge_jumps(self) -> None:
        context, part, goes_on, ends = self.context, self.part, self.goes_on, self.ends
        inside = ~(ends | self.bounds | self.is_last)
        jumps = inside & ~goes_on
        if not part.may_hide_resets:
            context.memory["inside"] = context.memory.get("inside", 0) + np.array([jumps.sum(), inside.sum()])
        elif jumps.sum() <= MOST_JUMPS * (inside.sum() + 1) or goes_on.mean() > 1 - MOST_JUMPS:
            context.add_counted_note(
                "{} steps are marked as truncated, since the following obs is not their next_obs", jumps.sum()
            )
            self.result.resets = self._in_source_order(jumps) if jumps.any() else None
        else:
            self._require_plausible_flags()
            _jumps_everywhere(context, jumps.sum(), inside.sum())
        if (cut := self.marks.get("truncations", ends & False) & ~self.is_last).sum() > 2 and goes_on[
            cut
        ].all():
            context.add_counted_note(
                "after {} truncated steps, next_obs is the following episode's first obs; if the "
                "environment was "
                "reset there, the real one is lost",
                cut.sum(),
            )


def conclude(context: ImportContext) -> None:
    """Of the parts whose format has fixed their order."""
    jumps, inside = context.memory.get("inside", (0, 0))
    if jumps > MOST_JUMPS * (inside + 1) or (jumps and context.envs):
        _jumps_everywhere(context, jumps, inside)
    else:
        context.add_counted_note(
            f"{_JUMPS}, so those episodes are cut there; --envs 1 keeps them whole", jumps, inside
        )


def _jumps_everywhere(context: ImportContext, jumps: int, inside: int) -> None:
    """The steps are stored all the same. Unless the user has vouched for their order, no view joins them."""
    if context.envs is None:
        context.add_counted_note(
            f"{_JUMPS}, and no other order fits, so no window or episode joins those. If the rows are a "
            "sample of transitions, pass --shuffled; if N environments take turns, --envs N; if they are in "
            "order, with observations that are normalised or noised, --envs 1; and if a name is wrong, --map",
            jumps,
            inside,
        )
    else:
        context.allows_jumps = True
        context.add_counted_note(f"{_JUMPS}, so the task allows jumps", jumps, inside)
