"""For offline learning with ensembles: each step has a mask of the members that may learn from it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import mmreplay as mr
from mmreplay.formats import checked_rows, load_arrays, save_arrays
from mmreplay.presets._base import Array, Location, Preset
from mmreplay.types import Selection

_TASK = "steps"
_DEFAULT_DIMS = (10, 4)
_MASK_WIDTH = 4
_MASK_CHANCE = 0.8
# In the order of a sample.
_STEP = ("observations", "next_observations", "actions", "rewards", "terminals", "bootstrap_mask")
_POLICY = ("data_policy_mean", "data_policy_logvar")
_STORED_AS = {name: name for name in _STEP + _POLICY} | {
    "observations": "obs",
    "next_observations": "next_obs",
}


class BootstrapReplayBuffer(Preset):
    """A buffer for offline learning with ensembles, in the task "steps". Each step has a random mask.

    A mask is Bernoulli(0.8), and 4 wide unless `load` said otherwise. A file's dict has `observations`,
    `next_observations`, `actions`, `rewards` and `terminals`, and perhaps `bootstrap_mask`,
    `data_policy_mean` and `data_policy_logvar`.

    Args:
        path: The buffer's directory. What is there is resumed.
        state_dim, action_dim: The sizes. With both at their defaults, those of a file or a stored task will
            do.
        capacity: The most steps to keep.
        seed: Fixes the draws.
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
        self._random = np.random.default_rng(seed)
        self._with_policy: tuple[tuple[int, int], Selection] | None = None
        # `load` decides on the mask's width, so that is no reason to refuse a stored task.
        fields = None if _TASK in self.buffer else _stored(_fields(*self._dims, _MASK_WIDTH))
        stored = self.buffer.task(_TASK, capacity=capacity, fields=fields).fields
        if self._dims not in (_DEFAULT_DIMS, found := stored["obs"].shape + stored["actions"].shape):
            raise mr.errors.ArgumentError(
                f"state_dim and action_dim are {self._dims}, but {path} stores {found}; use another path"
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
        mask = self._masks(task.fields["bootstrap_mask"].shape)
        task.add(_stored(dict(zip(_STEP, (*data, mask), strict=True))))

    def sample(self, batch_size: int, with_data_policy: bool = False) -> tuple[Array, ...]:
        """Return (state, next_state, action, reward, done, mask).

        Args:
            batch_size: The number of rows.
            with_data_policy: Add the data policy's mean and log-variance, and draw only steps that have them.
        """
        task = self.buffer[_TASK]
        if not with_data_policy:
            batch = task.sample(batch_size)
            return tuple(batch[_STORED_AS[name]] for name in _STEP)
        start, stop = task.start, min(task.attrs.get("steps_with_policy", 0), task.stop)
        if start >= stop:
            raise mr.errors.EmptyError(f"no step has a data policy; load a file with {' and '.join(_POLICY)}")
        if len(task) == task.stop - start:
            batch = task.read(self._random.integers(start, stop, batch_size))
        else:  # Some are discarded.
            if self._with_policy is None or self._with_policy[0] != (task.id, stop):
                self._with_policy = (task.id, stop), task.select(np.arange(start, stop))
            batch = self._with_policy[1].sample(batch_size)
        return tuple(batch[_STORED_AS[name]] for name in _STEP + _POLICY)

    def save(self, filename: Location) -> None:
        """Write what `load` reads: a `.npy` if `filename` ends so, else a gzipped pickle."""
        steps = self.buffer[_TASK].read()
        arrays = {name: steps[key] for name, key in _STORED_AS.items() if key in steps}
        save_arrays(arrays, filename, format="npy" if str(filename).endswith(".npy") else "pickle")

    def load(self, filename: Location, bootstrap_dim: int | None = None) -> float:
        """Replace the contents with a file's. A file that is refused changes nothing.

        Prints and returns the average return of the episodes that end in the file, or its total if none does.

        Args:
            filename: A dict of arrays in a pickle, gzipped or not, or in a `.npy`.
            bootstrap_dim: Draw new masks of this width.
        """
        fields, rows = self._read(filename, bootstrap_dim)
        capacity = self.buffer[_TASK].capacity
        kept = {name: array[-(capacity or 0) :] for name, array in rows.items()}
        known = ~np.isnan(kept[_POLICY[0]]).all(axis=1) if _POLICY[0] in kept else np.zeros(0, bool)
        attrs = {"steps_with_policy": int(np.logical_and.accumulate(known).sum())}
        self.buffer.drop(_TASK)
        self.buffer.task(_TASK, capacity=capacity, fields=_stored(fields), attrs=attrs).extend(_stored(kept))
        self.buffer.flush()

        ends = np.flatnonzero(rows["terminals"])
        average = rows["rewards"][: ends[-1] + 1 if len(ends) else None].sum(dtype=float) / max(len(ends), 1)
        print(f"Loaded {len(self)} of {len(rows['rewards'])} steps. Average return: {average:g}")
        return float(average)

    def _read(self, filename: Location, width: int | None) -> tuple[dict[str, mr.Field], dict[str, Array]]:
        content = load_arrays(filename, _STORED_AS)
        sizes = {name: math.prod(array.shape[1:]) for name, array in content.items()}
        state_dim, action_dim = self._dims
        if self._dims == _DEFAULT_DIMS:
            state_dim, action_dim = sizes.get("observations", state_dim), sizes.get("actions", action_dim)
        draws_masks = width is not None or "bootstrap_mask" not in sizes
        fields = _fields(
            state_dim, action_dim, sizes.get("bootstrap_mask", _MASK_WIDTH) if width is None else width
        )
        if not sizes.keys().isdisjoint(_POLICY):
            fields |= dict.fromkeys(_POLICY, mr.Field(action_dim, "float32", default=np.nan))
        wanted = {
            name: field for name, field in fields.items() if name != "bootstrap_mask" or not draws_masks
        }
        rows = checked_rows(content, wanted, filename)
        if draws_masks:
            rows["bootstrap_mask"] = self._masks((len(rows["rewards"]), *fields["bootstrap_mask"].shape))
        return fields, rows

    def _masks(self, shape: tuple[int, ...]) -> Array:
        return (self._random.random(shape) < _MASK_CHANCE).astype(np.float32)


def _fields(state_dim: int, action_dim: int, mask_width: int) -> dict[str, mr.Field]:
    sizes = (state_dim, state_dim, action_dim, 1, 1, mask_width)
    return {name: mr.Field(size, "float32") for name, size in zip(_STEP, sizes, strict=True)}


def _stored(values: dict[str, Any]) -> dict[str, Any]:
    return {_STORED_AS[name]: value for name, value in values.items()}
