"""Translates TorchRL's samplers into views and picks.

Each setting of a sampler is either obeyed, or refused with an error that names its equivalent here.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import (
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RandomSampler,
    SamplerWithoutReplacement,
    SliceSampler,
)

from mmreplay._sampling.choice import FieldNames
from mmreplay._sampling.picks.pick import Pick
from mmreplay._sampling.picks.prioritized import Prioritized
from mmreplay._sampling.picks.shuffled import Shuffled
from mmreplay._sampling.steps import Random
from mmreplay._sampling.views.sequence import Sequence
from mmreplay._util.arrays import blocks
from mmreplay._util.trees import Batch
from mmreplay.errors import ArgumentError

_LEAST_PRIORITY = 1e-8  # TorchRL's default for `eps`, which is added to every priority.

_KNOWN = (RandomSampler, SamplerWithoutReplacement, PrioritizedSampler, SliceSampler, PrioritizedSliceSampler)
# What the error advises for another sampler, by a word in the name of its class.
_EQUIVALENTS = {
    "Slice": "view=mr.Sequence(slice_len)",
    "Prioritized": "pick=mr.Prioritized(beta)",
    "WithoutReplacement": "pick=mr.Shuffled()",
    "Consuming": "task.consumer(name)",
    "Staleness": "pick=mr.Recent(k)",
    "Group": "task.select(where)",
}
_TRAJECTORY_KEYS = (("collector", "traj_ids"), "episode")
_FLAGS = ("done", "terminated", "truncated")
_END_KEYS = (None, *_FLAGS, *((flag,) for flag in _FLAGS), *(("next", flag) for flag in _FLAGS))


class SamplerConfig:
    """The settings of one of TorchRL's samplers, which are read from it once.

    Without a sampler, it stands for drawing single steps with replacement.
    """

    def __init__(self, sampler: Any = None) -> None:
        kind = RandomSampler if sampler is None else type(sampler)
        if kind not in _KNOWN:
            ours = " and ".join(ours for word, ours in _EQUIVALENTS.items() if word in kind.__name__)
            raise ArgumentError(
                f"a task cannot draw as a {kind.__name__} does; use {ours or 'view= and pick='}"
            )
        self.slices = SliceSampling(sampler) if isinstance(sampler, SliceSampler) else None
        self.passes = SamplingWithoutReplacement(sampler) if kind is SamplerWithoutReplacement else None
        self.pick: Pick | None = None
        self.alpha: float | None = None
        self.least_priority = _LEAST_PRIORITY
        self.reduction = "max"
        if isinstance(sampler, PrioritizedSampler):
            private = vars(sampler)  # Two of its settings have no public attribute.
            within_buffer = private["_max_priority_within_buffer"]
            _refuse(sampler, max_priority_within_buffer=(within_buffer, "its default"))
            self.pick = Prioritized(float(sampler.beta))
            self.alpha = float(sampler.alpha)
            self.least_priority = private["_eps"]
            self.reduction = sampler.reduction

    def reduce_priorities(self, values: torch.Tensor) -> torch.Tensor:
        """Apply the sampler's reduction, such as "max" or "mean", over the last axis."""
        found = getattr(values, self.reduction)(dim=-1)
        result: torch.Tensor = found if isinstance(found, torch.Tensor) else found.values
        return result


class SliceSampling:
    """Gives the batches of a `SliceSampler`, as windows of the view `Sequence`."""

    def __init__(self, sampler: Any) -> None:
        keys = (sampler.end_key, *(sampler.end_keys or ()))
        # A sampler that was given `ends=` or `trajectories=` shows that only in this way.
        is_static = (
            sampler.cache_values and sampler.end_key is None and not (sampler.end_keys or sampler.traj_key)
        )
        _refuse(
            sampler,
            strict_length=(not sampler.strict_length, "view=mr.Sequence(slice_len, pad=True)"),
            span=(any(sampler.span), "view=mr.Sequence(slice_len, pad=(before, after))"),
            fragmented=(sampler.fragmented, "a batch axis for the environments in extend"),
            ends=(is_static, '"done" or traj_key= in the data'),
            end_key=(any(key not in _END_KEYS for key in keys), '"done" or traj_key='),
        )
        has_default_end_key = sampler.end_keys is None and sampler.end_key == ("next", "done")
        self._count, self._length = sampler.num_slices, sampler.slice_len
        # The first of these keys that the data has tells its trajectories apart. Without one, the flags do.
        self.trajectory_keys: tuple[Any, ...] = _TRAJECTORY_KEYS if has_default_end_key else ()
        if sampler.traj_key:
            self.trajectory_keys = (sampler.traj_key,)
        self._is_flat = sampler.output_layout == "flat"
        self._end_key = sampler.truncated_key if self._is_flat else sampler.slice_end_key
        self._init_key = sampler.init_key
        self._time_name = sampler.time_dim_name

    def windows_for(self, batch_size: int) -> tuple[int, Sequence]:
        """Return how many windows make a batch of that many steps, and the view that gives them."""
        divisor = self._length or self._count
        length = self._length or batch_size // self._count
        if not length or batch_size % divisor:
            name = "slice length" if self._length else "number of slices"
            raise ArgumentError(
                f"The batch-size must be divisible by the {name}, {divisor}, and is {batch_size}"
            )
        return batch_size // length, Sequence(length)

    def mark_and_reshape(self, data: TensorDictBase) -> TensorDictBase:
        """Mark each window's first and last step, and give the batch its shape, as the sampler would."""
        key = next((key for key in self.trajectory_keys if key in data.keys(include_nested=True)), None)
        if key is not None and (data[key] != data[key][:, :1]).any():
            raise ArgumentError(
                f"{key!r} changes inside a stored episode; give the sampler to replay_buffer before the "
                'steps are added, or mark the ends by "done"'
            )
        times = torch.arange(data.shape[1], device=data.device)[:, None].expand(*data.shape, 1)
        if self._end_key is not None:
            is_last = times == data.shape[1] - 1
            data[self._end_key] = is_last
            if self._is_flat:
                group = self._end_key[:-1] if isinstance(self._end_key, tuple) else ()
                data[*group, "done"] = data.get((*group, "done"), is_last) | is_last
                data.setdefault((*group, "terminated"), torch.zeros_like(is_last))
        if self._init_key is not None:
            data[self._init_key] = data.get(self._init_key, times == 0).reshape(times.shape) | (times == 0)
        data.names = [None, None if self._is_flat else self._time_name]
        return data.reshape(-1) if self._is_flat else data


class SamplingWithoutReplacement:
    """Gives the batches of a `SamplerWithoutReplacement`, through the pick `Shuffled`.

    As with that sampler, a batch never reaches into the next pass, and a new pass begins whenever the number
    of steps has changed.
    """

    def __init__(self, sampler: Any) -> None:
        _refuse(sampler, shuffle=(not sampler.shuffle, "replay[a:b] or task.consumer(name)"))
        self._drops_last = sampler.drop_last
        self._seed = self._size = self._left = 0
        self._pick: Pick | None = None
        self.ran_out = False
        self.batches_left = 0
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    @property
    def position(self) -> list[int]:
        """The seed of the current pass, the number of steps in it, and the number that are left of those."""
        return [self._seed, self._size, self._left]

    @position.setter
    def position(self, position: list[int]) -> None:
        self._seed, self._size, self._left = position
        self._pick = None

    def draw(
        self,
        size: int,
        batch_size: int,
        random: Random,
        draw: Callable[[int, Pick, FieldNames], Batch],
        fields: FieldNames,
    ) -> Batch:
        """Return the next batch from a source of `size` steps. `draw(rows, pick, fields)` draws from it."""
        if self._drops_last and 0 < size < batch_size:
            raise ArgumentError(
                f"The batch size ({batch_size}) is greater than the {size} stored steps, with drop_last"
            )
        with self._lock:
            if size != self._size or not self._left:
                self.position = [int(random.integers(0, 1 << 40, 1)[0]), size, size]
            if self._pick is None:
                self._pick = Shuffled(self._seed)
                # After a checkpoint is loaded, skip the steps that were drawn before it.
                for first, last in blocks(self._left, size, row_bytes=64):
                    draw(last - first, self._pick, ())
            count = min(batch_size, self._left or batch_size)
            batch = draw(count, self._pick, fields)
            self._left = max(self._left - count, 0)
            if self._drops_last and self._left < batch_size:
                self._left = 0
            self.ran_out = not self._left
            coming = self._left or size
            self.batches_left = coming // batch_size if self._drops_last else -(-coming // batch_size)
            return batch


def _refuse(sampler: Any, **options: tuple[Any, str]) -> None:
    """Refuse the first of the sampler's options that is set. Each is (is set, what to use instead)."""
    for name, (is_set, instead) in options.items():
        if is_set:
            raise ArgumentError(f"a task cannot obey this {type(sampler).__name__}'s {name}=; use {instead}")
