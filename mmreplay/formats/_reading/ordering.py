"""Putting rows in order, and finding where episodes end.

This carries out the options `envs`, `shift`, `padding`, `relink` and `episodes`. It works on masks, and moves
no values. A *stream* is the rows of one environment, or one row of arrays of (episodes, steps).
"""

from dataclasses import dataclass

import numpy as np

from mmreplay._util.arrays import Array, Ids, Mask
from mmreplay._util.trees import Path
from mmreplay.formats._reading import names
from mmreplay.formats._reading.flattening import FlatRows
from mmreplay.formats._reading.layout import FINAL_ROW, SourceLayout
from mmreplay.formats._reading.names import LACKS_NEXT_OBS
from mmreplay.formats._reading.observations import relink_runs
from mmreplay.formats._reading.segment_columns import in_next_row, mark_last_rows, number_runs, read_flags
from mmreplay.formats._refusals import RefusalError, Remedy


@dataclass
class StepPlan:
    """What the second pass needs to know of a segment. Its masks are in the order of `rows`."""

    layout: SourceLayout
    rows: Ids | None  # The rows that are steps, or None if all are, as they lie.
    stream_stops: Ids
    terminals: Mask
    truncations: Mask
    kept_marks: dict[Path, Mask]  # The marks that are stored as plain fields, under their new names.


class RowOrder:
    """Flat rows in the order that a layout gives them. All masks here are in that order.

    Attributes:
        given: The part of the layout that the user has stated.
        has_own_next_obs: Whether the source has a `next_obs`, against which the order can be checked.
        is_loose: Whether nothing promises that the rows are in order, with a mark at each reset.
        rows: The positions of the rows in `flat`. It is a slice for as long as no row has moved or gone.
        is_last: Whether each row is the last of its stream.
        flags: The flags and marks, by their standard names.
        terminals, truncations: The flags to store.
        notes: Messages with a {} for each of their numbers, which `add_counted_note` takes.
        used: The options that have found a row to act on.
    """

    def __init__(self, flat: FlatRows, layout: SourceLayout) -> None:
        self.flat, self.segment, self.index = flat, flat.segment, flat.index
        self.layout, self.given = layout, flat.context.layout
        self.has_own_next_obs = bool(flat.index.pairs) and not flat.shares_obs
        self.is_loose = flat.segment.may_hide_resets and "group" not in layout.episodes
        self.rows: Ids | slice = slice(None)
        self.is_last: Mask = mark_last_rows(np.array([flat.count]), flat.count)
        self.notes: dict[str, list[float]] = {}
        self.flags: dict[str, Mask] = {}
        self.used: set[str] = set()
        self._read_flags()
        self._separate_streams()
        for name, offset in layout.shift.items():
            self._shift(name, offset)
        if layout.padding or flat.is_leftover is not None:
            self._drop_padding()
        if layout.relink and self.index.pairs:
            self._relink()
        self.terminals, self.truncations = self._find_ends()
        if "jumps" in layout.episodes and self.index.pairs:
            note = "{} steps are marked as truncated, since the following obs is not their next_obs"
            jumps = self.jumps
            self.notes[note] = [jumps.sum()]
            self.used |= {"--episodes jumps"} if jumps.any() else set()
            self.truncations |= jumps

    def plan(self) -> StepPlan:
        kept = {tuple(name.split("/")): mask for name, mask in self.flags.items() if name not in names.FLAGS}
        rows = None if isinstance(self.rows, slice) else self.rows
        stops = np.flatnonzero(self.is_last) + 1
        return StepPlan(self.layout, rows, stops, self.terminals, self.truncations, kept)

    @property
    def is_reordered(self) -> bool:
        return not isinstance(self.rows, slice)

    @property
    def source_rows(self) -> Ids:
        """`rows` as an array."""
        return np.arange(self.flat.count)[self.rows]

    @property
    def ends(self) -> Mask:
        return self.terminals | self.truncations

    @property
    def flagged(self) -> Mask:
        """Where the flags and marks end an episode."""
        return self.flagged_by(self.flags)

    def flagged_by(self, flags: dict[str, Mask]) -> Mask:
        """Return where some of the flags and marks end an episode."""
        terminals, truncations = self._combine(flags)
        return terminals | truncations

    @property
    def goes_on(self) -> Mask:
        """Where a row's `next_obs` is the `obs` of the following row of its stream."""
        index, rows = self.index, self.rows
        if isinstance(rows, slice):
            return index.goes_on & ~self.is_last
        matches: Mask = index.next_obs_hashes[rows] == np.roll(index.obs_hashes[rows], -1)
        return matches & ~self.is_last

    @property
    def jumps(self) -> Mask:
        """Where a step ends no episode, and has a `next_obs` that is not the following `obs`."""
        jumps: Mask = ~(self.goes_on | self.ends | self.is_last)
        return jumps & ~self.values(LACKS_NEXT_OBS) if LACKS_NEXT_OBS in self.flat.columns else jumps

    def count_jumps(self) -> tuple[int, int]:
        """Return the number of jumps, and that of the steps inside episodes."""
        return int(self.jumps.sum()), int((~(self.ends | self.is_last)).sum())

    def values(self, path: Path) -> Array:
        """Read a column that has one value a row."""
        return np.ravel(self.flat.columns[path][:])[self.rows]

    def counted_ends(self, way: str, path: Path) -> Mask:
        """Return where a column of episode "numbers", or a "counter" of steps, shows an end."""
        values = self.values(path)
        changes = values[1:] != values[:-1] if way == "numbers" else values[1:] <= values[:-1]
        return np.asarray(np.append(changes, False) & ~self.is_last)

    def _read_flags(self) -> None:
        segment, columns = self.segment, self.flat.columns
        for path, column in columns.select(*segment.flag_names).items():
            theirs = segment.their_name(path)
            if len(path) > 1:
                group, agents = segment.their_name(path[:1]), map(segment.their_name, columns.select(path[0]))
                remedies = [
                    Remedy(f"If {a} ends the episode", map={a: path[0], group: "agent_flags"})
                    for a in sorted(agents)
                ]
                raise RefusalError(
                    f"{group} in {segment.where} is a group, such as a flag for each agent", *remedies
                )
            self.flags[self.layout.map.get(theirs, path[0])] = read_flags(column, theirs, segment.where)
        for path, column in columns.items():
            if path[1:] == ("TimeLimit.truncated",) and "truncations" not in self.flags:
                self.flags["truncations"] = read_flags(column, path[1], segment.where)

    def _reorder(self, positions: Ids, is_last: Mask) -> None:
        """Keep only the rows at those positions in the present order, and make them the new order."""
        self.rows, self.is_last = self.source_rows[positions], is_last
        self.flags = {name: mask[positions] for name, mask in self.flags.items()}

    def _separate_streams(self) -> None:
        """Put each stream's rows together, in the order in which the streams begin."""
        envs, streams = self.layout.envs, self.flat.streams
        if envs not in (None, 1):
            if streams is not None or not self.segment.may_hide_resets:
                cause = f"{self.segment.where} has its own episodes or streams, so none take turns in it"
                raise RefusalError(cause, Remedy("To read those", envs=None))
            rows = np.arange(self.flat.count)
            streams = self.values(self.flat.find(envs)) if isinstance(envs, str) else rows % envs
        if streams is not None:
            _, firsts, numbers = np.unique(streams, return_index=True, return_inverse=True)
            positions = np.argsort(firsts[numbers], kind="stable")
            self._reorder(positions, np.diff(numbers[positions], append=-1) != 0)

    def _shift(self, theirs: str, offset: int) -> None:
        """Move a flag by `offset` rows within each stream."""
        name = self.layout.map.get(theirs) or self.segment.path_of(theirs)[0]
        if name not in self.flags:
            raise RefusalError(f"{theirs} in {self.segment.where} is no flag, so it cannot be shifted")
        flag, is_last = self.flags[name], self.is_last
        self.notes[f"{{}} flags are moved by {offset:+} row"] = [flag.sum()]
        # A flag in a stream's last row has no later row to go to.
        later = np.roll(flag & ~is_last, 1) | (flag & is_last)
        self.flags[name] = later if offset > 0 else in_next_row(flag) & ~is_last

    def _drop_padding(self) -> None:
        leftover = self.flat.is_leftover
        dropped = np.zeros_like(self.is_last) if leftover is None else leftover[self.rows].copy()
        if self.layout.padding == "repeats":
            dropped |= repeated_ends(self.flagged, self.is_last)
        elif self.layout.padding:
            dropped |= self.until_last(~self.flat.step_indicators().find_written()[self.rows])
        self.used |= {"--padding"} if dropped.any() else set()
        in_source = np.zeros(self.flat.count, bool)
        in_source[self.rows] = dropped
        note = "{} rows are dropped as padding; their rewards add up to {}"
        self.notes[note] = [dropped.sum(), self.flat.columns.sum_rewards(in_source)]
        kept, streams = np.flatnonzero(~dropped), number_runs(self.is_last)
        self._reorder(kept, np.diff(streams[kept], append=-1) != 0)

    def until_last(self, mask: Mask) -> Mask:
        """Return the rows from which on the mask is set up to the end of their stream."""
        breaks = np.flatnonzero(~mask | self.is_last)
        found: Mask = mask[breaks[breaks.searchsorted(np.arange(len(mask)))]]
        return found

    def _relink(self) -> None:
        """Join the runs of rows whose successors lie elsewhere."""
        index, ends, goes_on = self.index, self.flagged, self.goes_on
        obs, next_obs = index.obs_hashes[self.rows], index.next_obs_hashes[self.rows]
        may_follow = ~self.flags.get("episode_starts", np.zeros_like(ends))
        rows = relink_runs(obs, next_obs, goes_on & ~ends, ~goes_on & ~ends, may_follow, index.is_discrete)
        if rows is not None:
            # If the source has flags, a run that stops without one is the end of a stream.
            is_last = (next_obs[rows] != np.roll(obs[rows], -1)) & ~ends[rows] & ends.any()
            is_last[-1] = True
            self._reorder(rows, is_last)
            self.used.add("--relink")

    def _combine(self, flags: dict[str, Mask]) -> tuple[Mask, Mask]:
        """Return the terminals and the truncations that some flags and marks give."""
        # Each mask costs a byte a row, so only those that are needed are made. Unwritten zeros cost nothing.
        given, unset = dict(flags), np.zeros(len(self.is_last), bool)
        if "not_done" in given:  # Beside `done`, it tells the terminal steps from the time limits.
            given.setdefault("terminals" if "done" in given else "done", ~given["not_done"])
        truncations, done = given.get("truncations", unset), given.get("done", unset)
        terminals = given["terminals"] if "terminals" in given else done & ~truncations
        if given.keys().isdisjoint(("done", "episode_ends", "episode_starts")):
            return terminals, truncations
        ends = done | given.get("episode_ends", unset)
        if "episode_ends" in given and not self.segment.ends_episode:
            terminals = terminals & ends
        ends |= in_next_row(given.get("episode_starts", unset)) & ~self.is_last
        return terminals, truncations | (ends & ~terminals)

    def _find_ends(self) -> tuple[Mask, Mask]:
        """Return the terminals and the truncations, from the flags and from all that `episodes` lists."""
        flat, segment, ways, is_last = self.flat, self.segment, self.layout.episodes, self.is_last
        terminals, truncations = self._combine(self.flags)
        cleared = self.flags.get("terminals", terminals) & ~terminals
        counted = self.layout.episode_arrays("numbers", "counter")
        has_flags = any(name in self.flags for name in names.FLAGS)
        if LACKS_NEXT_OBS in flat.columns and not (has_flags or counted or segment.is_one_episode):
            terminals = self.values(LACKS_NEXT_OBS)
            self.notes["{} steps without a next_obs are taken as terminal"] = [terminals.sum()]
        is_marked_otherwise = counted or "episode_ends" in self.flags or self.layout.last_obs
        if segment.is_one_episode or ((segment.ends_episode or "group" in ways) and not is_marked_otherwise):
            flagged = terminals | truncations  # A flag may stay set for the last few steps.
            early = (flagged if segment.is_one_episode else self.until_last(flagged)) & ~is_last
            terminals, truncations, cleared = terminals & ~early, truncations & ~early, cleared | early
        self.notes["{} flags lie before their episode's last step, and are cleared"] = [cleared.sum()]

        ends = is_last & (segment.ends_episode or "group" in ways or "file" in ways)
        for way, name in counted:
            changes = self.counted_ends(way, flat.find(name))
            # Where flags end the other episodes, a last one without a flag is unfinished.
            are_flagged = (terminals | truncations).any() or (has_flags and (changes | is_last).sum() == 1)
            ends |= changes if are_flagged else changes | is_last
        for length in map(int, filter(str.isdigit, ways)):
            firsts = np.flatnonzero(np.roll(is_last, 1))
            are_last = (np.arange(len(ends)) - firsts[number_runs(is_last)]) % length == length - 1
            self.used |= {f"--episodes {length}"} if are_last.any() else set()
            ends |= are_last
        if self.layout.last_obs == FINAL_ROW:
            ends |= flat.columns.find_gaps("actions")[self.rows]
        return terminals, truncations | (ends & ~terminals)


def repeated_ends(ends: Mask, is_last: Mask) -> Mask:
    """Return the ends that come right after another in their stream. Each would be an episode of one step."""
    found: Mask = np.roll(ends & ~is_last, 1) & ends
    return found
