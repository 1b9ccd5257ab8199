"""Making the columns that are stored: one length, two flags, float rewards, and `next_obs` where it is known.

This carries out the options `last_obs` and `derive_next_obs`.
"""

from dataclasses import replace

import numpy as np

from mmreplay._schema.conversion import float_dtype_for
from mmreplay._util.arrays import Ids, Mask
from mmreplay.formats._containers import columns as kinds
from mmreplay.formats._containers.scratch import RowReorderer
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import Segment
from mmreplay.formats._reading.flattening import FlatRows
from mmreplay.formats._reading.layout import FINAL_ROW
from mmreplay.formats._reading.names import GAPS, LACKS_NEXT_OBS, REWARDS, TERMINALS, TRUNCATIONS
from mmreplay.formats._reading.ordering import StepPlan
from mmreplay.formats._reading.segment_columns import (
    SegmentColumns,
    in_next_row,
    is_wide,
    mark_last_rows,
    number_runs,
    read_flags,
)
from mmreplay.formats._refusals import RefusalError, Remedy, leaving_out


class Finisher:
    """Builds one segment's final columns. `run` returns the segment, which may then have no steps."""

    def __init__(self, flat: FlatRows, plan: StepPlan) -> None:
        self._flat, self._plan, self._context, self._segment = flat, plan, flat.context, flat.segment
        self._terminals, self._truncations = plan.terminals, plan.truncations
        self._is_last = mark_last_rows(plan.stream_stops, len(plan.terminals))
        self._columns = flat.columns.without(*flat.segment.flag_names)
        if plan.rows is not None:
            is_ascending, scratch = (np.diff(plan.rows) > 0).all(), self._context.source.scratch
            copied = {
                path: RowReorderer(column, scratch).reorder(plan.rows)
                for path, column in self._columns.items()
            }
            self._columns = self._columns.take(plan.rows) if is_ascending else SegmentColumns(copied)
        self._columns |= plan.kept_marks

    @property
    def _ends(self) -> Mask:
        return self._terminals | self._truncations

    def run(self) -> Segment:
        layout, context = self._plan.layout, self._context
        if self._flat.others or layout.last_obs:
            self._fit_other_lengths()
        inner_ends = self._ends & ~self._is_last
        if self._flat.shares_obs and inner_ends.any():  # After those, `obs` is the next episode's.
            self._columns[LACKS_NEXT_OBS] = inner_ends
        lacks_all = self._columns.has("obs") and not self._columns.has("next_obs")
        if lacks_all and (layout.derive_next_obs or layout.last_obs == FINAL_ROW):
            context.used.add("--last-obs" if layout.last_obs else "--derive-next-obs")
            self._refuse_gaps("obs")
            self._drop_last_rows(are_steps=not layout.last_obs)
        elif LACKS_NEXT_OBS in self._columns:
            self._drop_steps_without_next_obs()
        elif lacks_all:
            context.note("no next_obs is stored, as the last observations are missing; see --derive-next-obs")
        self._refuse_gaps()
        columns = self._columns.without(GAPS) | {TERMINALS: self._terminals, TRUNCATIONS: self._truncations}
        if REWARDS in columns:
            columns[REWARDS] = self._as_float_rewards(columns[REWARDS])
        cuts = np.append(False, (self._is_last & ~self._ends)[:-1]) | layout.shuffled
        return replace(self._segment, columns=columns, cuts=cuts if cuts.any() else None)

    def _fit_other_lengths(self) -> None:
        """Place the arrays that have a row for each episode, or one more than steps for each."""
        flat, segment, last_obs = self._flat, self._segment, self._plan.layout.last_obs
        last_rows = self._ends | self._is_last
        episodes, numbers = int(last_rows.sum()), number_runs(last_rows)
        is_in_order = self._plan.rows is None and self._plan.layout.oldest is None
        longer = flat.count + episodes if is_in_order else None
        others = SegmentColumns(flat.others)
        if last_obs not in (None, FINAL_ROW) and not self._columns.has("next_obs"):
            self._context.used.add("--last-obs")
            path = segment.path_of(last_obs)
            self._add_next_obs((others if path in others else self._columns).pop(path, None), last_obs)
        for path, column in others.items():
            if path[0] in names.ENDING and column.shape[0] == episodes and not is_wide(column):
                name = segment.their_name(path)
                marked = (
                    read_flags(column, name, segment.where)[self._listed_rows(last_rows, name)] & last_rows
                )
                if path[0] == "truncations":
                    self._truncations = self._truncations | marked
                else:
                    self._terminals, self._truncations = self._terminals | marked, self._truncations & ~marked
            elif column.shape[0] == longer and path[0] not in names.CORE_BUT_OBS:
                rows = np.arange(flat.count) + numbers
                self._columns[path] = kinds.take_rows(column, rows)
                if names.next_path(path) not in flat.columns:
                    self._columns[names.next_path(path)] = kinds.take_rows(column, rows + 1)
            elif path[0] in names.CORE:
                raise segment.length_error()
            elif path[0] != GAPS:
                self._context.skipped.setdefault(segment.their_name(path), "not one row a step")

    def _listed_rows(self, ends: Mask, name: str) -> Ids:
        """Return each step's row in an array that lists the episodes by where they end in the file."""
        flat, plan = self._flat, self._plan
        rows = np.flatnonzero(ends) if plan.rows is None else plan.rows[ends]
        listed = np.argsort(np.argsort((rows + flat.first_row) % flat.count))
        if len(listed) == len(plan.stream_stops) and (np.diff(listed) < 0).any() and plan.rows is not None:
            cause = f"{name} in {self._segment.where} may have a row for each environment, or for each end"
            remedy = Remedy(f"If you do not need {name}", last_obs=None, map={name: ""})
            raise RefusalError(cause, remedy)
        return listed[np.minimum(number_runs(ends), len(listed) - 1)]

    def _add_next_obs(self, last: kinds.DataColumn | None, name: str) -> None:
        """Make `next_obs` from the following row, and from an array of the episodes' last observations.

        That array has a row for each episode or for each step, or is the only episode's observation.
        """
        obs, ends, count = self._columns.get(("obs",)), self._ends, self._ends.sum()
        if last is not None and obs is not None and last.shape == obs.shape[1:]:
            last = np.asarray(last[:])[None]
        if last is None or obs is None or last.shape[1:] != obs.shape[1:] or not 0 < count <= last.shape[0]:
            cause = f"{name} in {self._segment.where} does not fit obs, and the {count} ends that are known"
            raise RefusalError(cause, Remedy("If you do not need it", last_obs=None, map={name: ""}))
        if self._segment.path_of(name) not in self._flat.columns or last.shape != obs.shape:
            last = kinds.take_rows(last, self._listed_rows(ends, name))
        following = kinds.take_rows(obs, np.minimum(np.arange(len(ends)) + 1, len(ends) - 1))
        self._columns["next_obs",] = kinds.choose_rows(ends, last, following)
        self._columns[LACKS_NEXT_OBS] = self._is_last & ~ends
        self._context.mapping[name] = "next_obs"

    def _drop_last_rows(self, *, are_steps: bool) -> None:
        """Take `next_obs` from the following row, and drop each episode's last row, which has none.

        If those rows are no steps, an episode's flag may lie in its last row or in the step before that.
        """
        columns, terminals, final = self._columns, self._terminals, self._ends
        if not are_steps:
            final = final & (self._is_last | ~in_next_row(final))
        dropped = final | self._is_last
        if self._context.is_first_pass:  # The sums cost a pass over the rewards.
            rows = "next_obs is derived, so each episode's last step is dropped: {} steps"
            rows = rows if are_steps else "{} rows give only their episode's last next_obs"
            figures = (dropped.sum(), terminals.sum(), columns.sum_rewards(dropped), columns.sum_rewards())
            note = rows + ", {} of them terminal, with rewards of {} out of {} in all"
            self._context.add_counted_note(note, *figures)
        following = columns.select("obs").take(np.flatnonzero(~dropped) + 1)
        self._terminals = (terminals | in_next_row(terminals & final)) & (not are_steps)
        self._truncations = in_next_row(final) & ~self._terminals
        self._drop(dropped)
        self._columns |= {names.next_path(path): obs for path, obs in following.items()}

    def _drop(self, dropped: Mask) -> None:
        kept, streams = np.flatnonzero(~dropped), number_runs(self._is_last)
        self._columns, self._is_last = self._columns.take(kept), np.diff(streams[kept], append=-1) != 0
        self._terminals, self._truncations = self._terminals[kept], self._truncations[kept]

    def _drop_steps_without_next_obs(self) -> None:
        """Keep a terminal step that lacks `next_obs`, since it needs none, and drop any other last step."""
        lacks = np.ravel(self._columns.pop(LACKS_NEXT_OBS)[:])
        lost = lacks & ~self._terminals
        stray = lost & ~self._truncations & ~self._is_last
        if stray.any():
            theirs = self._segment.their_name(("next_obs",))
            row = stray.argmax() if self._plan.rows is None else self._plan.rows[stray.argmax()]
            cause = f"{theirs!r} in {self._segment.where} is empty in row {row + 1}, which ends no episode"
            raise RefusalError(cause, leaving_out(theirs))
        note = "{} terminal steps have no next_obs of their own, so a stored obs stands in for it"
        self._context.add_counted_note(note, (lacks & self._terminals).sum())
        if lost.any():
            note = "{} last steps have no next_obs and no terminal, so they are dropped, with rewards of {}"
            self._context.add_counted_note(note, lost.sum(), self._columns.sum_rewards(lost))
            self._truncations = self._truncations | (in_next_row(lost & self._truncations) & ~self._terminals)
            self._drop(lost)

    def _refuse_gaps(self, *only: str) -> None:
        """Refuse the empty cells that are left in the steps, or `only` those in some fields."""
        rows = {}
        for path, column in self._columns.select(GAPS).items():
            if (not only or path[1] in only) and (numbers := column[:]).any():
                rows[path[1:]] = numbers[numbers > 0].min()
        if rows:
            first = min(rows, key=lambda path: (path[0] not in names.CORE, rows[path]))
            name, theirs = self._segment.their_name(first), map(self._segment.their_name, rows)
            # An empty text, or an empty list, may be a value in its own right.
            option = "text" if kinds.is_text(self._columns[first]) else "ragged"
            raise RefusalError(
                f"{name!r} in {self._segment.where} is empty in row {rows[first]}",
                Remedy(f"If {name} may be empty", **{option: (name,)}),
                leaving_out(*theirs),
            )

    def _as_float_rewards(self, rewards: kinds.DataColumn) -> kinds.DataColumn:
        """Return the rewards as floats that hold them exactly, and as scalars if a step has only one."""
        if rewards.dtype.hasobject:
            theirs = self._segment.their_name(REWARDS)
            raise RefusalError(
                f"{theirs} in {self._segment.where} holds {rewards[:1][0]!r:.40} in row 1, not a number",
                Remedy(f"To keep {theirs} as a plain field", map={theirs: "raw_rewards"}),
            )
        shape = rewards.shape if is_wide(rewards) else rewards.shape[:1]
        dtype = rewards.dtype
        if dtype.kind not in "fc":
            dtype = np.result_type(
                np.float32, *{float_dtype_for(block) for _, block in kinds.iter_blocks(rewards)}
            )
        return kinds.LazyColumn(
            shape, dtype, lambda start, stop: rewards[start:stop].astype(dtype, copy=False)
        )
