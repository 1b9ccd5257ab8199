"""What is built round each picked step.

A view never joins two streams, never reads outside the stored range, and crosses an episode's end only when
told to. Views are immutable, and safe between threads.

To add a view, write a frozen dataclass that derives from `View` in a new file of `_sampling/`, and export it
from `mmreplay/__init__.py`. Its members are:

- `plan(steps, choice, slots, random)`: A list: `(rows, ids)` copies steps, and `(path, array)` adds what you
  computed. `choice.rows` is the chosen fields, and `Rows(steps, paths, "group")` puts some under a name. It
  must have `(("ids",), ids)`.
- `rule`: A `WindowRule`, if not every step can be picked; and then `lack()`, for the error if none can.
- `adds`, `time_axes`: The names that it adds to a batch; how many axes it puts before a field's own.
- `check(steps, choice)`: Refuses a task whose fields do not suit it.

`steps.links` leads through episodes, and `_sampling/steps.py` has the rest. Every pick, mix, bridge and shard
then takes the view. `tests/sampling/listed.py` is a task in a list, to try it on.
"""

from collections.abc import Sequence as SequenceOf
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

from mmreplay._sampling.choice import FieldChoice
from mmreplay._sampling.plan import Plan
from mmreplay._sampling.steps import Random, Steps, WindowRule
from mmreplay._util.arrays import Ids
from mmreplay._util.classes import PicklesByPublicName
from mmreplay._util.trees import Path, format_path
from mmreplay.errors import AmbiguityError

IDS = ("ids",)


class View(metaclass=PicklesByPublicName):
    """The base of all views, for annotations. Its members are the library's own, and may change."""

    rule: WindowRule | None = None  # Which steps can be picked; None for all.
    adds: frozenset[str] = frozenset()  # The names that it gives a batch, beside "ids".
    groups: tuple[str, ...] = ()  # Those of them that are like a batch, with fields and "ids".
    time_axes = 0  # Between the batch's leading axes and a field's own.
    # Whether `plan` raises `StaleRead` at a step that breaks the rule, and few do. Then nobody asks
    # beforehand.
    keeps_its_rule = False

    @property
    def read_rule(self) -> WindowRule | None:
        """The rule for the steps that a user names in `read(ids)`."""
        return self.rule

    def check(self, steps: Steps, choice: FieldChoice) -> None:
        """Refuse a task whose fields give the view no meaning."""

    def time_axes_of(self, path: Path) -> int:
        """Return how many axes it puts before that field's own."""
        return self.time_axes

    def sized(self, picked: SequenceOf[tuple[Steps, Ids]]) -> "View":
        """The view that plans for these slots: itself, unless its shape depends on them."""
        return self

    def plan(self, steps: Steps, choice: FieldChoice, slots: Ids, random: Random) -> Plan:
        """The batch for slots that meet the rule. Here: the steps themselves."""
        return [(choice.rows, slots), (IDS, slots)]

    def lack(self) -> str:
        """What a task lacks if nothing can be picked."""
        return "no step"

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def __reduce__(self) -> Any:
        arguments: dict[str, Any] = (
            {each.name: getattr(self, each.name) for each in fields(self)} if is_dataclass(self) else {}
        )
        return partial(type(self), **arguments), ()


class _Step(View):
    """Single steps, which mean the same wherever their episodes end."""

    def __reduce__(self) -> str:
        return "STEP"


STEP = _Step()


def weight_axes(steps: Steps, view: View, choice: FieldChoice) -> tuple[int, ...]:
    """The axes of size 1 that make one value a row broadcast against the batch's rewards."""
    if (rewards := choice.derived.get(weight_axes)) is None:
        rewards = choice.derived[weight_axes] = shaping_rewards(steps, choice)
    if not rewards:
        return (1,) * view.time_axes_of(())
    return (1,) * (view.time_axes_of(rewards[0]) + len(steps.fields[rewards[0]].shape))


def shaping_rewards(steps: Steps, choice: FieldChoice) -> list[Path]:
    """Return the rewards that give discounts and weights their shape: the chosen ones, or else the first."""
    rewards = [path for path in steps.roles.rewards if path in choice.paths] or steps.roles.rewards[:1]
    for path in rewards[1:]:
        if len(steps.fields[path].shape) != len(steps.fields[rewards[0]].shape):
            raise AmbiguityError(
                f"task {steps.name!r}: {format_path(rewards[0])} and {format_path(path)} differ in their "
                "number of axes, so no shape of discounts or weights broadcasts rightly against both. "
                "Choose rewards of one form with fields=, or declare the smaller with axes of size 1"
            )
    return rewards
