"""The samplers of a TorchRL buffer on a task, which draw as TorchRL's own do, through views and picks.

Each setting of one of TorchRL's samplers is either obeyed, or refused with an error that names its
equivalent here.
"""

import copy
import json
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path as FilePath
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import replay_buffers as stock

from mmreplay._api.base.source import Source
from mmreplay._api.base.task import BaseTask
from mmreplay._api.internal import draw_from, random_of
from mmreplay._api.mix import Mix
from mmreplay._sampling.executor import seeded_random
from mmreplay._sampling.picks.pick import Pick
from mmreplay._sampling.picks.prioritized import Prioritized
from mmreplay._sampling.picks.shuffled import Shuffled
from mmreplay._sampling.plan import FieldNames
from mmreplay._sampling.request import SampleRequest
from mmreplay._sampling.steps import Random
from mmreplay._sampling.views.nstep import NStep
from mmreplay._sampling.views.sequence import Sequence
from mmreplay._sampling.views.view import View
from mmreplay._util.arrays import as_array, blocks, copy_to_host
from mmreplay._util.trees import Batch
from mmreplay.errors import ArgumentError, EmptyError
from mmreplay.integrations.torch import to_tensors
from mmreplay.integrations.torchrl._keys import FLAGS, TRAJECTORY, first_source, refuse_agent_rewards

# The samplers that a plain `TaskSampler` can stand for.
_KNOWN = (stock.RandomSampler, stock.PrioritizedSampler, stock.SliceSampler, stock.PrioritizedSliceSampler)
# What the error advises for another sampler, by a word in the name of its class.
_EQUIVALENTS = {
    "Slice": "view=mr.Sequence(slice_len)",
    "Prioritized": "pick=mr.Prioritized(beta)",
    "WithoutReplacement": "pick=mr.Shuffled()",
    "Consuming": "task.consumer(name)",
    "Staleness": "pick=mr.Recent(k)",
    "Group": "task.select(where)",
}
# The values of a `SliceSampler`'s `end_key` that can be obeyed, since they mean the task's own episode ends.
_END_KEYS = (None, *FLAGS, *((flag,) for flag in FLAGS), *(("next", flag) for flag in FLAGS))

_DrawRows = Callable[[int, Pick | None, FieldNames], Batch]
"""Draws that many rows from the source, with that pick and those fields."""


class EmptyStorageError(EmptyError, RuntimeError):
    """The task has no steps. It is also a `RuntimeError`, which is what TorchRL's own buffers raise."""


class TaskSampler(stock.Sampler):
    """Holds the view and the pick of a `TaskReplayBuffer`, and draws its batches.

    The buffer calls `draw`, which reads the steps too. Only a `ReplayBufferEnsemble` calls `sample`.
    """

    def __init__(self, task: Any, view: View | None = None, pick: Pick | None = None) -> None:
        self.task = task
        self.view = view
        self.pick = pick
        self.slices: SliceSampling | None = None
        self.least_priority = 1e-8  # TorchRL's default for `eps`, which is added to every priority.
        self._reduction = "max"
        self._checked_task: Any = None  # The task, once `refuse_agent_rewards` has accepted its fields.
        self._given: Any = None  # The user's `PrioritizedSampler`, if this one stands for it.
        self._given_alpha: float | None = None

    def follow(self, given: stock.PrioritizedSampler) -> None:
        """Take the settings of the user's sampler, and stay tied to it.

        The user may still anneal its beta, and its `update_priority` is redirected to the task.
        """
        private = vars(given)  # Two of its settings have no public attribute.
        _refuse(given, max_priority_within_buffer=(private["_max_priority_within_buffer"], "its default"))
        self.pick = Prioritized(float(given.beta))
        self.least_priority = private["_eps"]
        self._reduction = given.reduction
        self._given_alpha = float(given.alpha)
        self._given_beta = given.beta
        self.prioritize_task()
        self._given = given
        given.update_priority = self.update_priority

    def prioritize_task(self) -> None:
        """Give the task the alpha of the user's `PrioritizedSampler`, if there was one."""
        if self._given_alpha not in (None, self.alpha):
            if not isinstance(self.task, BaseTask):
                raise ArgumentError("call prioritize(alpha) on the tasks, and use pick=mr.Prioritized(beta)")
            self.task.prioritize(self._given_alpha)

    def _sync_with_given(self) -> None:
        """Take over a new beta from the user's `PrioritizedSampler`, and refuse a new alpha."""
        if self._given is not None and self._given.beta != self._given_beta:
            self.beta = self._given_beta = self._given.beta
        if self._given is not None and float(self._given.alpha) != self._given_alpha:
            raise ArgumentError(f"a task's alpha is fixed, at {self._given_alpha}; anneal only beta")

    def __getstate__(self) -> dict[str, Any]:
        self._sync_with_given()
        return {**vars(self), "_rng": None, "_given": None}

    @property
    def alpha(self) -> float | None:
        return getattr(self.task, "alpha", None)

    @property
    def beta(self) -> float:
        return self._prioritized().beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self.pick = replace(self._prioritized(), beta=float(beta))

    def _prioritized(self) -> Prioritized:
        if not isinstance(self.pick, Prioritized):
            raise AttributeError("only a buffer that draws by priority has a beta")
        return self.pick

    def draw(self, source: Source, batch_size: int, fields: FieldNames = None) -> Batch:
        """Return a batch from `source`, which is the task or an `OnDevice` of it.

        The random numbers come from the buffer's generator if it has one, and else from the source.
        """
        self._sync_with_given()
        view, generator = self.view, self._rng
        if generator is None:
            random = random_of(source)
        else:
            seed = torch.randint(1 << 62, (), generator=generator, device=generator.device)
            random = seeded_random(int(seed))
        if isinstance(view, NStep) and self._checked_task is not self.task:
            task_fields = first_source(self.task).fields
            refuse_agent_rewards(task_fields)
            self._checked_task = self.task if task_fields else None
        if self.slices:
            batch_size, view = self.slices.windows_for(batch_size)

        def draw_rows(count: int, pick: Pick | None, fields: FieldNames) -> Batch:
            request = SampleRequest(random, view, pick, fields)
            return draw_from(source, request, request.count(count))

        try:
            return self._next_batch(batch_size, random, draw_rows, fields)
        except EmptyError as error:
            if isinstance(self.task, Mix) or len(self.task):
                raise
            raise EmptyStorageError(f"Cannot sample from an empty storage: {error}", error.task) from None

    def _next_batch(self, batch_size: int, random: Random, draw: _DrawRows, fields: FieldNames) -> Batch:
        """Make the batch with `draw`. A subclass overrides this to choose its own pick and count."""
        return draw(batch_size, self.pick, fields)

    def state_dict(self) -> dict[str, Any]:
        return {"shuffled": self.pick.position_text()} if isinstance(self.pick, Shuffled) else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if isinstance(self.pick, Shuffled) and "shuffled" in state_dict:
            self.pick.move_to(state_dict["shuffled"])

    def dumps(self, path: FilePath) -> None:
        if state := self.state_dict():
            path.mkdir(parents=True, exist_ok=True)
            (path / "pass.json").write_text(json.dumps(state))

    def loads(self, path: FilePath) -> None:
        if (path / "pass.json").exists():
            self.load_state_dict(json.loads((path / "pass.json").read_text()))

    def sample(self, storage: stock.Storage, batch_size: int) -> tuple[torch.Tensor, dict[str, Any]]:
        if self.view is not None or self.slices:
            raise ArgumentError(
                "an ensemble reads single steps, and would lose the view or the slices; use "
                "replay_buffer(mr.Mix(...)) with them"
            )
        batch = to_tensors(self.draw(self.task, batch_size, fields=()))
        info = {"priority_weight": batch["weights"].reshape(-1)} if "weights" in batch else {}
        return batch["ids"], info

    def update_priority(self, index: Any, priority: Any, *, storage: stock.Storage | None = None) -> None:
        if isinstance(self.task, Mix):
            raise ArgumentError(
                "an index does not tell which source of a Mix; use update_tensordict_priority"
            )
        if self.task.alpha is not None:
            ids, values = copy_to_host(index, priority)
            values = as_array("priority", values).astype(float) + self.least_priority
            self.task.update_priorities(ids, values)

    def reduce_priorities(self, values: torch.Tensor) -> torch.Tensor:
        """Apply the sampler's reduction, such as "max" or "mean", over the last axis."""
        reduced = getattr(values, self._reduction)(dim=-1)
        # Some reductions, such as "max", return the indices too.
        result: torch.Tensor = reduced if isinstance(reduced, torch.Tensor) else reduced.values
        return result

    def _empty(self) -> None:
        """Do nothing. The priorities need no clearing, since they go with their steps."""


class WithoutReplacementSampler(TaskSampler):
    """Gives the batches of a `SamplerWithoutReplacement`, through the pick `Shuffled`.

    As with that sampler, a batch never reaches into the next pass, and a new pass begins whenever the number
    of steps has changed.
    """

    ran_out = False  # Whether the last batch ended a pass. TorchRL reads and clears it when it loops.
    _remaining_batches = 0  # The number of batches that are left in the pass. TorchRL prefetches no more.

    def __init__(self, task: Any, given: stock.SamplerWithoutReplacement) -> None:
        _refuse(given, shuffle=(not given.shuffle, "replay[a:b] or task.consumer(name)"))
        super().__init__(task)
        self._drops_last = given.drop_last
        self._lock = threading.Lock()
        self._empty()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())

    def _move_to(self, seed: int, size: int, left: int) -> None:
        """Go to the pass that has that seed and `size` steps, of which `left` are yet to be drawn."""
        self._seed, self._size, self._left = seed, size, left
        self._shuffled: Shuffled | None = None

    def _next_batch(self, batch_size: int, random: Random, draw: _DrawRows, fields: FieldNames) -> Batch:
        size = len(self.task)
        if self._drops_last and 0 < size < batch_size:
            raise ArgumentError(
                f"The batch size ({batch_size}) is greater than the {size} stored steps, with drop_last"
            )
        with self._lock:
            if size != self._size or not self._left:
                self._move_to(int(random.integers(0, 1 << 40, 1)[0]), size, left=size)
            if self._shuffled is None:
                self._shuffled = Shuffled(self._seed)
                # After a checkpoint is loaded, skip the steps that were drawn before it. They are drawn in
                # blocks and without fields, to bound the memory. `row_bytes` is a rough cost of one draw.
                for first, last in blocks(self._left, size, row_bytes=64):
                    draw(last - first, self._shuffled, ())
            count = min(batch_size, self._left or batch_size)
            batch = draw(count, self._shuffled, fields)
            self._left = max(self._left - count, 0)
            if self._drops_last and self._left < batch_size:
                self._left = 0
            self.ran_out = not self._left
            to_draw = self._left or size
            self._remaining_batches = to_draw // batch_size if self._drops_last else -(-to_draw // batch_size)
            return batch

    def state_dict(self) -> dict[str, Any]:
        return {"place": [self._seed, self._size, self._left]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "place" in state_dict:
            self._move_to(*state_dict["place"])

    def _empty(self) -> None:
        """Forget the pass."""
        self._move_to(seed=0, size=0, left=0)
        self.ran_out = False


class SliceSampling:
    """Gives the batches of a `SliceSampler`, as windows of the view `Sequence`."""

    def __init__(self, sampler: Any) -> None:
        keys = (sampler.end_key, *(sampler.end_keys or ()))
        has_no_keys = sampler.end_key is None and not (sampler.end_keys or sampler.traj_key)
        _refuse(
            sampler,
            strict_length=(not sampler.strict_length, "view=mr.Sequence(slice_len, pad=True)"),
            span=(any(sampler.span), "view=mr.Sequence(slice_len, pad=(before, after))"),
            fragmented=(sampler.fragmented, "a batch axis for the environments in extend"),
            # A sampler that was given `ends=` or `trajectories=` is known only by its cache and lack of keys.
            ends=(sampler.cache_values and has_no_keys, '"done" or traj_key= in the data'),
            end_key=(any(key not in _END_KEYS for key in keys), '"done" or traj_key='),
        )
        has_default_end_key = sampler.end_keys is None and sampler.end_key == ("next", "done")
        # The sampler has only one of these two. The other is None, and follows from the batch size.
        self._count, self._length = sampler.num_slices, sampler.slice_len
        # The first of these keys that the data has tells its trajectories apart. Without one, the flags do.
        self.trajectory_keys: tuple[Any, ...] = (TRAJECTORY, "episode") if has_default_end_key else ()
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


def as_task_sampler(task: Any, given: Any) -> TaskSampler:
    """Return a sampler that draws from the task as the given one would. None stands for a `RandomSampler`."""
    if isinstance(task, Mix) and type(given) in (stock.SamplerWithoutReplacement, WithoutReplacementSampler):
        raise ArgumentError("a Mix has no passes of its own; use pick=mr.Shuffled()")
    if isinstance(given, TaskSampler):
        sampler = copy.copy(given)  # The buffer that has the given one may change its view or pick.
        sampler.task = task
        sampler.prioritize_task()
        return sampler
    kind = type(given)
    if kind is stock.SamplerWithoutReplacement:
        return WithoutReplacementSampler(task, given)
    if given is not None and kind not in _KNOWN:
        hint = " and ".join(text for word, text in _EQUIVALENTS.items() if word in kind.__name__)
        raise ArgumentError(f"a task cannot draw as a {kind.__name__} does; use {hint or 'view= and pick='}")
    sampler = TaskSampler(task)
    if isinstance(given, stock.SliceSampler):
        sampler.slices = SliceSampling(given)
    if isinstance(given, stock.PrioritizedSampler):
        sampler.follow(given)
    return sampler


def _refuse(sampler: Any, **options: tuple[Any, str]) -> None:
    """Refuse the first of the sampler's options that is set. Each is (is set, what to use instead)."""
    for name, (is_set, instead) in options.items():
        if is_set:
            raise ArgumentError(f"a task cannot obey this {type(sampler).__name__}'s {name}=; use {instead}")
