"""The contract of a view: how it plans a batch, and what it declares to the code that makes batches."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

from mmreplay._sampling.plan import FieldChoice, Plan
from mmreplay._sampling.steps import Random, Steps, WindowRule
from mmreplay._util.arrays import Ids
from mmreplay._util.classes import PicklesByPublicName
from mmreplay._util.trees import Path, format_path
from mmreplay.errors import AmbiguityError, ArgumentError

IDS, LENGTHS = ("ids",), ("lengths",)


class View(metaclass=PicklesByPublicName):
    """The base of all views, for annotations. Its members are the library's own, and may change."""

    # A subclass must be a frozen dataclass, whose fields are its arguments.

    rule: WindowRule | None = None
    """Which steps can start a window. With None, every step can."""

    adds: frozenset[str] = frozenset()
    """The names that the view adds to a batch, beside "ids". A field of such a name is refused."""

    groups: tuple[str, ...] = ()
    """Those of the added names that hold a batch of their own, with fields and "ids".

    A view must put ids only into an entry "ids", of the batch or of such a group. A sharded buffer translates
    only those entries from a shard's ids into the cluster's.
    """

    time_axes = 0
    """How many axes the view puts between the batch's leading axes and a field's own."""

    checks_rule_in_plan = False
    """Whether `plan` raises `StaleRead` for an invalid slot, and invalid slots are rare.

    Uniform draws from one task are then planned at once, and checked only if that fails.
    """

    can_plan_twice = False
    """Whether `plan` takes no random numbers, and is faster if mutable values are not held for it.

    Such a view is first planned on the task itself, and planned again if an update has come in between.
    See `held_values.py`.
    """

    @property
    def read_rule(self) -> WindowRule | None:
        """The rule for the steps that a user names in `read(ids)`."""
        return self.rule

    @property
    def pads_to_batch(self) -> bool:
        """Whether the view pads its time axis on the right to the batch's longest row: with 0, or -1 for ids.

        Such a view defines `row_lengths` and `padded_to`, and adds each row's length as "lengths". Shards
        send rows of several widths, and the client pads every entry to which `time_axes_of` gives an axis.
        """
        return False

    def check(self, steps: Steps, choice: FieldChoice) -> None:
        """Raise an error if the task or its chosen fields do not suit the view.

        It is called before `plan`.
        """

    def plan(self, steps: Steps, choice: FieldChoice, slots: Ids, random: Random) -> Plan:
        """Return the plan of a batch with a row for each of those valid slots. It must have an entry `IDS`.

        This default plans the steps themselves, and so needs slots that are ids.
        """
        return [(choice.rows, slots), (IDS, slots)]

    def lack(self) -> str:
        """Return what a task lacks if no step meets the rule. It completes "the task has ..."."""
        return "no step"

    def time_axes_of(self, path: Path) -> int:
        """Return the `time_axes` of one entry of the batch, for a view whose entries differ in that."""
        return self.time_axes

    def field_meanings(self, steps: Steps) -> Mapping[object, object]:
        """Return what the view makes of a task's fields, if that can differ between tasks that look alike.

        A task can join a batch only if it agrees with the first task on the keys that both have.
        """
        return {}

    def row_lengths(self, steps: Steps, slots: Ids) -> Ids:
        """Return the length that the row of each slot needs. Only a view that `pads_to_batch` is asked."""
        raise NotImplementedError

    def padded_to(self, length: int) -> "View":
        """Return the view that plans rows of exactly that length. Only one that `pads_to_batch` is asked."""
        raise NotImplementedError

    def sized_for(self, picked: Sequence[tuple[Steps, Ids]]) -> "View":
        """Return the view that plans a batch of these slots of these tasks. Subclasses leave it as it is."""
        if not self.pads_to_batch:
            return self
        longest = (int(self.row_lengths(steps, slots).max()) for steps, slots in picked if len(slots))
        return self.padded_to(max(longest, default=1))

    def _set(self, **values: Any) -> None:
        """Set attributes of a frozen dataclass, from its `__post_init__`."""
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def __reduce__(self) -> Any:
        """Pickle only the arguments, so that a later release can declare other things."""
        arguments = {each.name: getattr(self, each.name) for each in fields(self)}  # type: ignore[arg-type]
        return partial(type(self), **arguments), ()


class _SingleStep(View):
    """The default view. Single steps mean the same wherever their episodes end."""

    checks_rule_in_plan = True  # It has no rule.

    def __reduce__(self) -> str:
        return "STEP"


STEP = _SingleStep()


def require_same_meanings(tasks: Sequence[tuple[str, Mapping[object, object]]]) -> None:
    """Refuse to put tasks into one batch if their `field_meanings` disagree. Each comes with its name."""
    first_name, first = tasks[0]
    for name, meanings in tasks:
        if meanings != first and any(first.get(key, value) != value for key, value in meanings.items()):
            raise ArgumentError(
                f"tasks {first_name!r} and {name!r} differ in their agents, roles or `ends`, so their "
                "transitions mean different things; sample them apart"
            )


def weight_axes(steps: Steps, view: View, choice: FieldChoice) -> tuple[int, ...]:
    """Return the axes of size 1 that make one value for each row broadcast against the batch's rewards."""
    rewards = choice.cache.get(weight_axes)
    if rewards is None:
        rewards = choice.cache[weight_axes] = shaping_rewards(steps, choice)
    if not rewards:
        return (1,) * view.time_axes_of(())
    return (1,) * (view.time_axes_of(rewards[0]) + len(steps.fields[rewards[0]].shape))


def shaping_rewards(steps: Steps, choice: FieldChoice) -> list[Path]:
    """Return the reward fields against which discounts and weights must broadcast.

    Those are the chosen reward fields, or the task's first if none is chosen. Raise an `AmbiguityError` if
    they differ in their number of axes.
    """
    rewards = [path for path in steps.roles.rewards if path in choice.paths] or steps.roles.rewards[:1]
    for path in rewards[1:]:
        if len(steps.fields[path].shape) != len(steps.fields[rewards[0]].shape):
            raise AmbiguityError(
                f"task {steps.name!r}: {format_path(rewards[0])} and {format_path(path)} differ in their "
                "number of axes, so no shape of discounts or weights broadcasts rightly against both. "
                "Choose rewards of one form with fields=, or declare the smaller with axes of size 1"
            )
    return rewards
