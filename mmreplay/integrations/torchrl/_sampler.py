"""The sampler of a TorchRL buffer on a task."""

import json
from dataclasses import replace
from pathlib import Path as FilePath
from typing import Any

import torch
from torchrl.data.replay_buffers import PrioritizedSampler, Sampler, Storage

from mmreplay._api.base.private_access import draw_from, random_of
from mmreplay._api.base.source import Source
from mmreplay._api.mix import Mix
from mmreplay._sampling.choice import FieldNames
from mmreplay._sampling.executor import seeded_random
from mmreplay._sampling.picks.pick import Pick
from mmreplay._sampling.picks.prioritized import Prioritized
from mmreplay._sampling.picks.shuffled import Shuffled
from mmreplay._sampling.request import SampleRequest
from mmreplay._sampling.views.nstep import NStep
from mmreplay._sampling.views.view import View
from mmreplay._util.arguments import MAX_COUNT
from mmreplay._util.arrays import as_array
from mmreplay._util.tensors import copy_to_host
from mmreplay._util.trees import Batch
from mmreplay.errors import ArgumentError, EmptyError
from mmreplay.integrations.torch import to_tensors
from mmreplay.integrations.torchrl._keys import require_plain_rewards
from mmreplay.integrations.torchrl._sampler_config import SamplerConfig


class EmptyStorageError(EmptyError, RuntimeError):
    """The task has no steps. It is also a `RuntimeError`, which is what TorchRL's own buffers raise."""


class TaskSampler(Sampler):
    """Holds the view, the pick and the `SamplerConfig` of a `TaskReplayBuffer`, and draws its batches.

    The buffer calls `draw`, which reads the steps too. Only a `ReplayBufferEnsemble` calls `sample`.
    """

    def __init__(self, task: Any, view: View | None, pick: Pick | None, config: SamplerConfig) -> None:
        self._task = task
        self.view = view
        self.pick = pick
        self.config = config
        self._has_plain_rewards = False  # Whether `require_plain_rewards` has accepted the task's fields.
        self._given: Any = None  # The user's `PrioritizedSampler`, if this one stands for it.

    def follow(self, given: PrioritizedSampler) -> None:
        """Stay in step with the user's sampler, on which they may still anneal beta and set priorities."""
        self._given = given
        self._given_beta = given.beta
        given.update_priority = self.update_priority

    def _sync_with_given(self) -> None:
        if self._given is not None and self._given.beta != self._given_beta:
            self.beta = self._given_beta = self._given.beta
        if self._given is not None and float(self._given.alpha) != self.config.alpha:
            raise ArgumentError(f"a task's alpha is fixed, at {self.config.alpha}; anneal only beta")

    def __getstate__(self) -> dict[str, Any]:
        self._sync_with_given()
        return {**vars(self), "_rng": None, "_given": None}

    @property
    def ran_out(self) -> bool:
        """Whether the last batch ended a pass. TorchRL reads and clears this when it loops over a buffer."""
        return bool(self.config.passes and self.config.passes.ran_out)

    @ran_out.setter
    def ran_out(self, ran_out: bool) -> None:
        if self.config.passes:
            self.config.passes.ran_out = ran_out

    @property
    def _remaining_batches(self) -> int:
        """The number of batches that are left in the pass. TorchRL prefetches no more than that."""
        return self.config.passes.batches_left if self.config.passes else MAX_COUNT

    @property
    def alpha(self) -> float | None:
        return getattr(self._task, "alpha", None)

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
        view, config = self.view, self.config
        generator = getattr(self, "_rng", None)
        if generator is None:
            random = random_of(source)
        else:
            seed = torch.randint(1 << 62, (), generator=generator, device=generator.device)
            random = seeded_random(int(seed))
        if isinstance(view, NStep) and not self._has_plain_rewards:
            first = next(iter(self._task.sources)) if isinstance(self._task, Mix) else self._task
            task_fields = first.fields
            require_plain_rewards(task_fields)
            self._has_plain_rewards = bool(task_fields)
        if config.slices:
            batch_size, view = config.slices.windows_for(batch_size)

        def draw_rows(count: int, pick: Pick | None, fields: FieldNames) -> Batch:
            request = SampleRequest(random, view, pick, fields)
            return draw_from(source, request, request.count(count))

        try:
            if config.passes:
                return config.passes.draw(len(self._task), batch_size, random, draw_rows, fields)
            return draw_rows(batch_size, self.pick, fields)
        except EmptyError as error:
            if isinstance(self._task, Mix) or len(self._task):
                raise
            raise EmptyStorageError(f"Cannot sample from an empty storage: {error}", error.task) from None

    def state_dict(self) -> dict[str, Any]:
        if isinstance(self.pick, Shuffled):
            return {"shuffled": self.pick.position_text()}
        return {"place": self.config.passes.position} if self.config.passes else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if isinstance(self.pick, Shuffled) and "shuffled" in state_dict:
            self.pick.move_to(state_dict["shuffled"])
        if self.config.passes and "place" in state_dict:
            self.config.passes.position = state_dict["place"]

    def dumps(self, path: FilePath) -> None:
        if state := self.state_dict():
            path.mkdir(parents=True, exist_ok=True)
            (path / "pass.json").write_text(json.dumps(state))

    def loads(self, path: FilePath) -> None:
        if (path / "pass.json").exists():
            self.load_state_dict(json.loads((path / "pass.json").read_text()))

    def sample(self, storage: Storage, batch_size: int) -> tuple[torch.Tensor, dict[str, Any]]:
        if self.view is not None or self.config.slices:
            raise ArgumentError(
                "an ensemble reads single steps, and would lose the view or the slices; use "
                "replay_buffer(mr.Mix(...)) with them"
            )
        batch = to_tensors(self.draw(self._task, batch_size, fields=()))
        info = {"priority_weight": batch["weights"].reshape(-1)} if "weights" in batch else {}
        return batch["ids"], info

    def update_priority(self, index: Any, priority: Any, *, storage: Storage | None = None) -> None:
        if isinstance(self._task, Mix):
            raise ArgumentError(
                "an index does not tell which source of a Mix; use update_tensordict_priority"
            )
        if self._task.alpha is not None:
            ids, values = copy_to_host(index, priority)
            values = as_array("priority", values).astype(float) + self.config.least_priority
            self._task.update_priorities(ids, values)

    def _empty(self) -> None:
        """Forget the pass. The priorities need no clearing, since they go with their steps."""
        if passes := self.config.passes:
            passes.position = [0, 0, 0]
            passes.ran_out = False
