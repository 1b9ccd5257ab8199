"""What is built round each picked step.

A view never joins two streams, never reads outside the window, and crosses an episode's end only when told
to. Views are immutable, and safe between threads.
"""

from collections.abc import Sequence as SequenceOf
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from mmreplay._base.arguments import Batch, Ids, flag, real_number, whole_number
from mmreplay._base.flags import END_FLAGS
from mmreplay._base.public import Public
from mmreplay._base.retries import Moved
from mmreplay._engine.live.log import Log
from mmreplay._engine.live.misreadings import misreadings, warn_of_misreadings
from mmreplay._kernel import core
from mmreplay._sampling.columns import Columns, columns_of
from mmreplay._sampling.output import Output
from mmreplay.errors import ArgumentError, ArgumentTypeError

LONGEST = core.LINK_LOW_BITS
"""The most steps that an episode can have; as a position, its end."""

_IDS = ("ids",)
_MASK = ("mask",)


class View(metaclass=Public):
    """The base of all views. By itself: the step."""

    _rule: core.Rule | None = None  # Which steps can be picked; None for all.
    _adds: frozenset[str] = frozenset()
    _time_axes = 0  # Between the batch's leading axes and a field's own.

    def _check(self, log: Log, columns: Columns) -> None:
        """Refuse a task on which the view has no meaning, and warn of one on which it may mislead."""
        if self is not STEP:
            warn_of_misreadings(log, "ends")

    def _sized(self, parts: SequenceOf[tuple[Log, Ids]]) -> "View":
        """The view that builds these slots, for one whose shape depends on them."""
        return self

    def _build(self, log: Log, columns: Columns, slots: Ids, output: Output, random: core.Random) -> None:
        output.gather(columns.selection, slots)
        output.put(_IDS, slots)

    def _shortcut(self, log: Log, random: core.Random, count: int) -> Batch | None:
        """A uniform batch of all fields by the shortest way, if there is one and nothing is amiss."""
        return None

    def _lack(self) -> str:
        """What a task lacks if nothing can be picked."""
        return "no step"

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **{k: v for k, v in vars(self).items() if not k.startswith("_")}), ()


STEP = View()


@dataclass(frozen=True)
class NStep(View):
    """Transitions over `n` steps, or the `k < n` that were left before the episode ended or was cut.

    `rewards` is their discounted sum; `next_*` and the flags are the last step's. Adds "discounts":
    `gamma ** k`, or 0 after a terminal (of every agent, if they have a flag each). A step whose window is
    still being written is not picked.
    """

    n: int
    gamma: float

    def __post_init__(self) -> None:
        self._set(n=whole_number("n", self.n, 1, LONGEST), gamma=real_number("gamma", self.gamma, 0, 1))
        self._set(_rule=core.Rule(self.n, after=self.n - 1), _adds=frozenset({"discounts"}))

    def _check(self, log: Log, columns: Columns) -> None:
        if NStep in columns.derived:
            return
        rewards = [path for path in log.fields if path[0] == "rewards"]
        if not rewards or any(log.fields[path].dtype.kind == "c" for path in rewards):
            hints = "".join(f". {text}" for text in misreadings(log, ["rewards"]).values())
            raise ArgumentError(
                f"NStep sums rewards, and task {log.name!r} has no real-valued field 'rewards'{hints}"
            )
        warn_of_misreadings(log, "ends", "rewards", "successors")
        weight_axes(log, self)
        last = tuple(p for p in columns.paths if p[0].startswith("next_") or p[0] in END_FLAGS)
        first = tuple(p for p in columns.paths if p not in last and p not in rewards)
        terminals = log.field_column(("terminals",)) if ("terminals",) in log.fields else None
        summed = [
            (p, log.field_column(p), p in columns.paths)
            for p in rewards
            if p in columns.paths or p == rewards[0]
        ]
        by_agent = terminals is None and any(path[0] == "terminals" for path in log.fields)
        columns.derived[NStep] = (log.select(first), log.select(last), summed, terminals, by_agent)

    def _build(self, log: Log, columns: Columns, slots: Ids, output: Output, random: core.Random) -> None:
        from_first, from_last, summed, terminals, by_agent = columns.derived[NStep]
        last_ids = slots
        for number, (path, column, selected) in enumerate(summed):
            result = core.n_step_returns(log.links, slots, self.n, self.gamma, column, terminals)
            if result is None or (number and (result[0] != last_ids).any()):
                raise Moved
            if not number:
                last_ids, _, discounts = result
            if selected:
                output.put(path, result[1])
        if by_agent:
            discounts[log.terminated(last_ids)] = 0
        output.put(("discounts",), discounts)
        output.put(_IDS, slots)
        output.gather(from_first, slots)
        output.gather(from_last, last_ids)

    def _shortcut(self, log: Log, random: core.Random, count: int) -> Batch | None:
        # Hardly any window is still being written, so nobody asks beforehand. If one is, the draw is undone.
        start, stop = log.stored_bounds()
        columns = columns_of(log, None)
        self._check(log, columns)
        from_first, from_last, summed, terminals, by_agent = columns.derived[NStep]
        if by_agent or len(summed) > 1 or len(summed[0][0]) > 1 or "discounts" in columns.names:
            return None
        ids = random.integers(start, stop, count)
        result = core.n_step_returns(log.links, ids, self.n, self.gamma, summed[0][1], terminals)
        if result is None:
            random.take_back(ids)
            return None
        batch = {"rewards": result[1], "discounts": result[2], "ids": ids}
        from_first.fill(batch, ids)
        from_last.fill(batch, result[0])
        return batch

    def _lack(self) -> str:
        return f"no step whose {self.n}-step window is complete yet"


@dataclass(frozen=True)
class History(View):
    """The step, and under "history" the `k` before it in its episode, oldest first.

    The history is padded with zeros on the left, and has its own "mask" and "ids".
    """

    k: int

    def __post_init__(self) -> None:
        self._set(k=whole_number("k", self.k, 1, LONGEST), _adds=frozenset({"history", "mask"}))

    def _build(self, log: Log, columns: Columns, slots: Ids, output: Output, random: core.Random) -> None:
        earlier = log.links.before(slots, self.k)
        super()._build(log, columns, slots, output, random)
        output.gather(columns.selection, earlier, "history")
        output.put(("history", "mask"), earlier >= 0)
        output.put(("history", "ids"), earlier)


@dataclass(frozen=True)
class Sequence(View):
    """`length` steps from the picked one on, along axis 1; uniform over the windows that exist.

    A window lies within one episode, and starts at a position in it that is a multiple of `stride`.
    With `pad=True` any step may start one: it is filled with zeros, and has a "mask". With
    `pad=(before, after)` it may overhang either end of the episode by that much, repeating the edge step;
    `mask=True` then adds the "mask". The windows that overhang an episode's start share its first step's
    priority. With `cross_episodes` it follows the stream over episode ends, and has "is_first".
    """

    length: int
    pad: bool | tuple[int, int] = field(default=False, kw_only=True)
    stride: int = field(default=1, kw_only=True)
    cross_episodes: bool = field(default=False, kw_only=True)
    mask: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        length = whole_number("length", self.length, 1, LONGEST)
        stride = whole_number("stride", self.stride, 1, LONGEST)
        cross = flag("cross_episodes", self.cross_episodes)
        mask = flag("mask", self.mask)
        pad: Any = self.pad
        if isinstance(pad, (bool, np.bool_)):
            pad = bool(pad)
            rule = core.Rule(1 if pad else length, stride=stride, cross=cross)
        elif not isinstance(pad, (tuple, list)) or len(pad) != 2:
            raise ArgumentTypeError(f"pad must be True, False or (before, after), not {pad!r}")
        elif cross:
            raise ArgumentError(
                "pad=(before, after) overhangs an episode's ends, and cross_episodes has none"
            )
        else:
            pad = tuple(
                whole_number(f"each part of pad for a length of {length}", n, 0, length - 1) for n in pad
            )
            rule = core.Rule(length, pad[0], pad[1], stride)
        adds = frozenset(["mask"] * (mask or pad is True) + ["is_first"] * cross)
        self._set(
            length=length,
            stride=stride,
            cross_episodes=cross,
            pad=pad,
            mask=mask,
            _rule=rule,
            _adds=adds,
            _time_axes=1,
        )

    def _build(self, log: Log, columns: Columns, slots: Ids, output: Output, random: core.Random) -> None:
        before, after = self.pad if isinstance(self.pad, tuple) else (0, 0)
        starts, overhangs = np.divmod(slots, before + 1) if before else (slots, 0)
        ids, counts = log.links.after(starts, self.length, self.cross_episodes)
        if self.pad is True:
            output.put(_MASK, ids >= 0)
        elif (
            core.first_outside(counts + overhangs if before else counts, self.length - after, 2 * self.length)
            is not None
        ):
            raise Moved
        rows = ids
        if before or after:
            places = np.arange(self.length) - np.reshape(overhangs, (-1, 1))
            nearest = np.clip(places, 0, counts[:, None] - 1)
            rows = np.take_along_axis(ids, nearest, axis=1)
            ids = np.where(places == nearest, rows, -1)
        if self.mask and self.pad is not True:
            output.put(_MASK, ids >= 0)
        if self.cross_episodes:
            output.put(("is_first",), log.links.positions(ids) == 0)
        output.gather(columns.selection, rows)
        output.put(_IDS, ids)

    def _lack(self) -> str:
        if self.pad is True:
            return f"no step at a multiple of {self.stride} in its episode"
        needed = max(self.length - sum(self.pad or ()), 1)
        stride = f" from a multiple of {self.stride}" * (self.stride > 1)
        return f"no {'stream' if self.cross_episodes else 'episode'} with {needed} stored steps{stride}"


@dataclass(frozen=True)
class Episode(View):
    """Ended, wholly stored episodes, each equally likely, along axis 1. Adds "mask" and "lengths".

    They are padded with zeros to the batch's longest, or padded and cut to exactly `max_length`.
    """

    max_length: int | None = None

    def __post_init__(self) -> None:
        if self.max_length is not None:
            self._set(max_length=whole_number("max_length", self.max_length, 1, LONGEST))
        self._set(
            _rule=core.Rule(episode=core.EPISODE_COMPLETE), _adds=frozenset({"mask", "lengths"}), _time_axes=1
        )

    def _sized(self, parts: SequenceOf[tuple[Log, Ids]]) -> View:
        if self.max_length is not None:
            return self
        spans = ((log.links.seek(ids, np.full(len(ids), LONGEST)), ids) for log, ids in parts if len(ids))
        # An episode has no more steps than ids, whatever a damaged index says.
        longest = max((int(np.minimum(ends, last - ids).max()) for (last, ends), ids in spans), default=0)
        return replace(self, max_length=longest + 1)

    def _build(self, log: Log, columns: Columns, slots: Ids, output: Output, random: core.Random) -> None:
        ids, lengths = log.links.after(slots, self.max_length or 1, False)
        output.gather(columns.selection, ids)
        output.put(_MASK, ids >= 0)
        output.put(("lengths",), lengths)
        output.put(_IDS, ids)

    def _lack(self) -> str:
        return "no episode that has ended and is wholly stored"


def weight_axes(log: Log, view: View) -> tuple[int, ...]:
    """The axes of size 1 that make one value a row broadcast against the batch's rewards."""
    if (axes := log.cache.get(weight_axes)) is None:
        each = [len(field.shape) for path, field in log.fields.items() if path[0] == "rewards"] or [0]
        if len(set(each)) > 1:
            text = (
                "the fields under rewards differ in their number of axes, so discounts and weights broadcast "
                "rightly only against the first; reshape them for the others."
            )
            log.notices.tell({"reward axes": text})
        axes = log.cache[weight_axes] = each[0]
    return (1,) * int(view._time_axes + axes)
