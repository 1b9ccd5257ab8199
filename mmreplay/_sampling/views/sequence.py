"""The view of consecutive steps."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mmreplay._format.links import MAX_EPISODE_STEPS
from mmreplay._sampling.plan import FieldChoice, Plan
from mmreplay._sampling.steps import Random, Steps, WindowRule
from mmreplay._sampling.views.view import IDS, View
from mmreplay._util.arguments import checked_flag, whole_number
from mmreplay._util.arrays import Ids
from mmreplay._util.retries import StaleRead
from mmreplay.errors import ArgumentError, ArgumentTypeError


@dataclass(frozen=True)
class Sequence(View):
    """A view of consecutive steps of one episode, along axis 1. All windows that exist are equally likely.

    A window is drawn once it is complete, or once its episode has ended or is cut. It never overhangs a start
    that was evicted.

    Args:
        length: The number of steps in a window, from the picked one on.
        pad: With True, a window that overhangs the episode's end is filled with zeros, and the batch has a
            "mask". `read(ids)` then also gives windows that are still being written. With `(before, after)`,
            a window can overhang the episode's ends by that much, and repeats the edge step. `Prioritized`
            needs `before` to be less than `stride`, because a step has only one priority.
        stride: A window starts at a position in its episode that is a multiple of this.
        cross_episodes: Follow the stream over the ends of episodes, and add "is_first". This does not go with
            `pad=(before, after)`.
        mask: Add a "mask" of the real steps, whatever `pad` is.

    Examples:
        >>> task.sample(32, view=mr.Sequence(8))["obs"].shape
        (32, 8, 3)
    """

    length: int
    pad: bool | tuple[int, int] = field(default=False, kw_only=True)
    stride: int = field(default=1, kw_only=True)
    cross_episodes: bool = field(default=False, kw_only=True)
    mask: bool = field(default=False, kw_only=True)

    time_axes = 1

    def __post_init__(self) -> None:
        length = whole_number("length", self.length, 1, MAX_EPISODE_STEPS)
        stride = whole_number("stride", self.stride, 1, MAX_EPISODE_STEPS)
        cross, mask = checked_flag("cross_episodes", self.cross_episodes), checked_flag("mask", self.mask)
        pad = _check_pad(self.pad, length, cross)
        self._set(length=length, stride=stride, cross_episodes=cross, pad=pad, mask=mask)
        before, after = self._overhangs()
        adds = {"mask"} if mask or pad is True else set()
        if cross:
            adds.add("is_first")
        rule = WindowRule(length, before, after, stride, cross, span=length if cross else 0)
        self._set(rule=rule, adds=frozenset(adds))

    def _overhangs(self) -> tuple[int, int]:
        """Return by how many steps a window may overhang its episode's beginning, and its end."""
        if self.pad is True:
            return 0, self.length - 1
        return self.pad or (0, 0)

    @property
    def read_rule(self) -> WindowRule | None:
        """With `pad=True`, `read(ids)` also accepts a window that is still being written."""
        return self.rule._replace(length=1, after=0) if self.rule and self.pad is True else self.rule

    def plan(self, steps: Steps, choice: FieldChoice, slots: Ids, random: Random) -> Plan:
        before, after = self.pad if isinstance(self.pad, tuple) else (0, 0)  # The edge step fills these.
        starts, overhangs = np.divmod(slots, before + 1) if before else (slots, 0)
        ids, counts = steps.links.after(starts, self.length, self.cross_episodes)
        covered = counts + overhangs if before else counts
        if self.pad is not True and len(slots) and covered[covered.argmin()] < self.length - after:
            raise StaleRead
        # The values come from the steps `copied`, which repeat the edge step where `ids` has -1.
        copied = ids
        if before or after:
            columns = np.arange(self.length) - np.reshape(overhangs, (-1, 1))
            nearest = np.clip(columns, 0, counts[:, None] - 1)
            copied = np.take_along_axis(ids, nearest, axis=1)
            ids = np.where(columns == nearest, copied, -1)
        plan: Plan = [(("mask",), ids >= 0)] if "mask" in self.adds else []
        if self.cross_episodes:
            plan.append((("is_first",), steps.links.positions(ids) == 0))
        return [*plan, (choice.rows, copied), (IDS, ids)]

    def lack(self) -> str:
        before, after = self._overhangs()
        text = f"no {'stream' if self.cross_episodes else 'episode'} with {self.length - before} stored steps"
        if self.stride > 1:
            text += f" from a multiple of {self.stride}"
        if after:
            text += f", and none that is over with {max(self.length - before - after, 1)}"
        return text


def _check_pad(pad: Any, length: int, crosses_episodes: bool) -> bool | tuple[int, ...]:
    if isinstance(pad, (bool, np.bool_)):
        return bool(pad)
    if not isinstance(pad, (tuple, list)) or len(pad) != 2:
        raise ArgumentTypeError(f"pad must be True, False or (before, after), not {pad!r}")
    if crosses_episodes:
        raise ArgumentError("pad=(before, after) overhangs an episode's ends, and cross_episodes has none")
    return tuple(whole_number(f"each part of pad for a length of {length}", n, 0, length - 1) for n in pad)
