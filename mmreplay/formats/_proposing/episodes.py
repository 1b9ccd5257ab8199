"""Proposing what ends episodes besides the flags, and running all the rules that look at ordered rows.

A *rule* looks at the rows as the layout so far arranges them, and returns its changes to that layout.
"""

import numpy as np

from mmreplay.formats._proposing import flags, turns
from mmreplay.formats._reading import names
from mmreplay.formats._reading.flattening import FlatRows
from mmreplay.formats._reading.layout import FINAL_ROW, Changes, SourceLayout
from mmreplay.formats._reading.ordering import RowOrder
from mmreplay.formats._reading.segment_columns import in_next_row

MOST_JUMPS = 0.4  # If a larger share of the steps jumps, unmarked resets cannot be the cause.
# Columns with these names number the episodes only if the flags do not disagree.
_MAY_NUMBER = ("ep", "epnum", "game", "gameid", "traj", "trajectory", "rollout", "rolloutid", "trial")


def settle(flat: FlatRows, layout: SourceLayout) -> RowOrder:
    """Return the rows' order under a layout that the observations do not contradict."""
    order = RowOrder(flat, layout)
    rules = [_final_rows, turns.envs, flags.inverted_or_late, _groups, _zeros, flags.repeats, flags.at_goal]
    rules += [turns.relink, _numbers, _counters, _files, _resets, flags.beside_resets]
    if layout.shuffled:
        rules = [_groups, _numbers]
    if order.given.episodes:  # The user's list is complete.
        rules = [rule for rule in rules if rule not in (_groups, _numbers, _counters, _files, _resets)]
    for rule in rules if flat.count and not flat.context.is_export else ():
        if changes := rule(order):
            order = RowOrder(flat, order.layout.updated(**changes))
    return order


def _final_rows(order: RowOrder) -> Changes:
    """Find that each episode ends in a row without an action. The flags or the episode numbers must agree."""
    columns = order.flat.columns
    if order.layout.last_obs or columns.has("next_obs") or not columns.has("obs"):
        return {}
    final, ends = columns.find_gaps("actions")[order.rows], order.flagged
    if not final.any() or final[0] or (final[1:] & final[:-1]).any():
        return {}
    changes = (order.counted_ends("numbers", path) for path in columns.named(names.EPISODE_NUMBERS))
    # The flag may be in the final row, or in the step before it.
    agree = (ends | np.roll(ends, 1))[final].all() or any((each == final)[:-1].all() for each in changes)
    return {"last_obs": FINAL_ROW} if agree else {}


def _groups(order: RowOrder) -> Changes:
    """Take each group for an episode, and each row of (episodes, steps) unless some go on after an end."""
    if order.segment.holds == "group":
        return {"episodes": ("group",)}
    if order.layout.second_axis != "steps":
        return {}
    ends, acting = order.flagged, order.flat.columns.select("actions", "rewards")
    after_end = np.flatnonzero(ends & ~in_next_row(ends) & ~order.is_last)[:20] + 1
    goes_on = acting and acting.take(order.source_rows[after_end]).find_written().any()
    return {"episodes": ("flags" if goes_on else "group",)}


def _zeros(order: RowOrder) -> Changes:
    """Find zeros that fill the rows of (episodes, steps)."""
    if order.layout.padding or order.layout.second_axis != "steps" or order.flat.streams is None:
        return {}
    last_rows = order.flat.step_indicators().take(order.source_rows[order.is_last])
    return {} if last_rows.find_written().all() else {"padding": "zeros"}


def _numbers(order: RowOrder) -> Changes:
    """Find a column that numbers the episodes."""
    is_closed = order.segment.ends_episode or "group" in order.layout.episodes
    for path in order.flat.columns.named(names.EPISODE_NUMBERS):
        if not is_closed or order.counted_ends("numbers", path).any():
            return {"episodes": (f"numbers={order.segment.their_name(path)}",)}
    return {}


def _counters(order: RowOrder) -> Changes:
    """Find further ends in a column that counts each episode's steps, or that may number the episodes."""
    columns, known = order.flat.columns, order.ends & ~order.is_last
    ways = {"numbers": _MAY_NUMBER, "counter": names.STEP_COUNTERS}
    for way, spellings in ways.items() if order.segment.holds else ():
        for path in (path for path in columns.named(spellings) if columns[path].dtype.kind in "iuf"):
            ends, values = order.counted_ends(way, path), order.values(path)
            counts_on = np.where(ends[:-1], values[1:] <= 1, np.diff(values) == 1) | order.is_last[:-1]
            adds_ends = (ends & ~known).any() and ends[known].all() and ends.mean() < 0.5
            if adds_ends and (way == "numbers" or counts_on.all()):
                return {"episodes": (f"{way}={order.segment.their_name(path)}",)}
    return {}


def _files(order: RowOrder) -> Changes:
    """Take a file for one episode if nothing ends one inside it, and its name or its arrays suggest that."""
    flat, context = order.flat, order.flat.context
    if order.segment.holds != "file" or order.is_last.sum() > 1 or order.ends.any():
        return {}
    is_one_of_many = context.has_several_files and (not order.flags or context.format == "lists")
    is_named_so = names.EPISODE_FILE.search(order.segment.where)
    return {"episodes": ("file",)} if flat.shares_obs or is_one_of_many or is_named_so else {}


def _resets(order: RowOrder) -> Changes:
    """Take a few jumps for resets that had no mark."""
    if not order.is_loose or not order.has_own_next_obs:
        return {}
    jumps, inner_steps = order.count_jumps()
    are_few = jumps <= MOST_JUMPS * (inner_steps + 1) or order.goes_on.mean() > 1 - MOST_JUMPS
    return {"episodes": ("jumps",)} if jumps and are_few else {}
