"""A buffer for offline learning with ensembles: a step's mask says which models may learn from it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import mmreplay as mr
from mmreplay.formats import checked_rows, load_arrays, save_arrays
from mmreplay.presets._base import Array, Location, Preset
from mmreplay.types import Selection

_TASK = "steps"
_DEFAULT_DIMS = (10, 4)  # The constructor's defaults for `state_dim` and `action_dim`.
_MASK_WIDTH = 4
_MASK_CHANCE = 0.8
# The names that a file has for the arrays, in the order in which `sample` returns them.
_STEP = ("observations", "next_observations", "actions", "rewards", "terminals", "bootstrap_mask")
_POLICY = ("data_policy_mean", "data_policy_logvar")
# The task's field for each of those names.
_STORED_AS = {name: name for name in _STEP + _POLICY} | {
    "observations": "obs",
    "next_observations": "next_obs",
}


class BootstrapReplayBuffer(Preset):
    """A buffer for offline learning with ensembles, in the task "steps". Each step has a random mask.

    Each entry of a mask is 1 with a chance of 0.8. A mask has 4 entries, unless `load` chose another width.

    A file for `load` holds a dict with `observations`, `next_observations`, `actions`, `rewards` and
    `terminals`. It may also have `bootstrap_mask`, `data_policy_mean` and `data_policy_logvar`. The last two
    describe the data policy, which is the policy that collected the steps.

    Args:
        path: The buffer's directory. The steps that are stored there are resumed.
        state_dim, action_dim: The sizes of a state and an action. If you leave both at their defaults, a
            file or a stored task may have other sizes.
        capacity: The most steps to keep.
        seed: Makes the masks and the samples repeatable.
    """

    def __init__(
        self,
        path: Location,
        state_dim: int = 10,
        action_dim: int = 4,
        capacity: int = 1_000_000,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(path, seed)
        self._dims = (state_dim, action_dim)
        # The last selection of the steps that have a data policy, and the (task id, stop) that it is for.
        self._with_policy: tuple[tuple[int, int], Selection] | None = None
        self._policy_start = 0  # The selection's first id. A rewind may bring earlier steps back.
        # A stored task is opened without `fields`, because `load` may have given its masks another width.
        fields = None if _TASK in self.buffer else _by_field_name(_fields(*self._dims, _MASK_WIDTH))
        stored = self.buffer.task(_TASK, capacity=capacity, fields=fields).fields
        task_dims = stored["obs"].shape + stored["actions"].shape
        if self._dims not in (_DEFAULT_DIMS, task_dims):
            raise mr.errors.ArgumentError(
                f"state_dim and action_dim are {self._dims}, but {path} stores {task_dims}; use another path"
            )

    def __len__(self) -> int:
        return len(self.buffer[_TASK])

    def add(self, data: Sequence[Any]) -> None:
        """Store one step: `data` is (state, next_state, action, reward, done)."""
        if len(data) != 5:
            raise mr.errors.ArgumentError(
                f"add takes (state, next_state, action, reward, done), not {len(data)} values"
            )
        task = self.buffer[_TASK]
        mask = self._draw_masks(task.fields["bootstrap_mask"].shape)
        task.add(_by_field_name(dict(zip(_STEP, (*data, mask), strict=True))))

    def sample(self, batch_size: int, with_data_policy: bool = False) -> tuple[Array, ...]:
        """Return a batch as the arrays (state, next_state, action, reward, done, mask).

        Args:
            batch_size: The number of rows.
            with_data_policy: Add the data policy's mean and log-variance, and draw only steps that have them.
        """
        task = self.buffer[_TASK]
        if not with_data_policy:
            batch = task.sample(batch_size)
            return tuple(batch[_STORED_AS[name]] for name in _STEP)
        # Only a file gives steps a data policy, so those steps are the first of the task.
        start, stop = task.start, min(task.attrs.get("steps_with_policy", 0), task.stop)
        if start >= stop:
            raise mr.errors.EmptyError(f"no step has a data policy; load a file with {' and '.join(_POLICY)}")
        if self._with_policy is None or self._with_policy[0] != (task.id, stop) or start < self._policy_start:
            self._with_policy = (task.id, stop), task.select(np.arange(start, stop))
            self._policy_start = start
        batch = self._with_policy[1].sample(batch_size)
        return tuple(batch[_STORED_AS[name]] for name in _STEP + _POLICY)

    def save(self, filename: Location) -> None:
        """Write the steps for `load`: as a `.npy` if `filename` has that suffix, else as a gzipped pickle."""
        save_arrays(
            self._stored_rows(), filename, format="npy" if str(filename).endswith(".npy") else "pickle"
        )

    def load(self, filename: Location, bootstrap_dim: int | None = None) -> float:
        """Replace the stored steps with those of a file. If that fails with an error, the old steps stay.

        Args:
            filename: A dict of arrays in a pickle, gzipped or not, or in a `.npy`.
            bootstrap_dim: Draw new masks of this width, in the place of the file's.

        Returns:
            The average return of the episodes that end in the file, which is printed too. If no episode
            ends, it is the sum of all rewards.
        """
        fields, rows = self._read_file(filename, bootstrap_dim)
        capacity = self.buffer[_TASK].capacity
        newest = {name: array[-(capacity or 0) :] for name, array in rows.items()}
        old_fields, old_rows = dict(self.buffer[_TASK].fields), self._stored_rows()
        try:
            self._replace_task(_by_field_name(fields), newest, capacity)
        except BaseException:  # The disk may be full, or the user has pressed Ctrl-C.
            self._replace_task(old_fields, old_rows, capacity)
            raise

        ends = np.flatnonzero(rows["terminals"])
        rewards = rows["rewards"][: ends[-1] + 1] if len(ends) else rows["rewards"]
        average = rewards.sum(dtype=float) / max(len(ends), 1)
        print(f"Loaded {len(self)} of {len(rows['rewards'])} steps. Average return: {average:g}")
        return float(average)

    def _stored_rows(self) -> dict[str, Array]:
        """Return all steps, keyed by the names in a file."""
        steps = self.buffer[_TASK].read()
        return {name: steps[key] for name, key in _STORED_AS.items() if key in steps}

    def _replace_task(self, fields: dict[str, Any], rows: dict[str, Array], capacity: int | None) -> None:
        """Make the task anew with those rows. It cannot be cleared, since the fields may differ."""
        self._with_policy = None
        if _TASK in self.buffer:
            self.buffer.drop(_TASK)
        attrs = {"steps_with_policy": _count_steps_with_policy(rows)}
        self.buffer.task(_TASK, capacity=capacity, fields=fields, attrs=attrs).extend(_by_field_name(rows))
        self.buffer.flush()

    def _read_file(
        self, filename: Location, new_width: int | None
    ) -> tuple[dict[str, mr.Field], dict[str, Array]]:
        """Return the fields that a file needs and its checked arrays, both keyed by the names in the file.

        New masks are drawn if the file has none, or if a `new_width` is given.
        """
        content = load_arrays(filename, _STORED_AS)
        sizes = {name: math.prod(array.shape[1:]) for name, array in content.items()}
        state_dim, action_dim = self._dims
        if self._dims == _DEFAULT_DIMS:
            state_dim, action_dim = sizes.get("observations", state_dim), sizes.get("actions", action_dim)
        width = sizes.get("bootstrap_mask", _MASK_WIDTH) if new_width is None else new_width
        fields = _fields(state_dim, action_dim, width)
        if not sizes.keys().isdisjoint(_POLICY):
            fields |= dict.fromkeys(_POLICY, mr.Field(action_dim, "float32", default=np.nan))
        if new_width is None and "bootstrap_mask" in content:
            return fields, checked_rows(content, fields, filename)
        without_mask = {name: field for name, field in fields.items() if name != "bootstrap_mask"}
        rows = checked_rows(content, without_mask, filename)
        rows["bootstrap_mask"] = self._draw_masks((len(rows["rewards"]), *fields["bootstrap_mask"].shape))
        return fields, rows

    def _draw_masks(self, shape: tuple[int, ...]) -> Array:
        return (self._generator(self.buffer[_TASK].stop).random(shape) < _MASK_CHANCE).astype(np.float32)


def _count_steps_with_policy(rows: dict[str, Array]) -> int:
    """Count the rows before the first one whose data policy is missing, which is stored as NaN."""
    if "data_policy_mean" not in rows:
        return 0
    has_policy = ~np.isnan(rows["data_policy_mean"]).all(axis=1)
    return int(np.logical_and.accumulate(has_policy).sum())


def _fields(state_dim: int, action_dim: int, mask_width: int) -> dict[str, mr.Field]:
    """Return the fields that every step has, keyed by their names in a file."""
    sizes = (state_dim, state_dim, action_dim, 1, 1, mask_width)
    return {name: mr.Field(size, "float32") for name, size in zip(_STEP, sizes, strict=True)}


def _by_field_name(values: dict[str, Any]) -> dict[str, Any]:
    """Rename the keys from a file's names to those of the task's fields."""
    return {_STORED_AS[name]: value for name, value in values.items()}
