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
from mmreplay._sampling.picks.shuffled import Shuffled, move_to, position_text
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
    """TorchRL's own buffers raise the second."""


class TaskSampler(Sampler):
    """Holds how its buffer draws. The buffer draws and reads in one call, and only an ensemble asks here."""

    habits = SamplerConfig()  # These have no state.
    _has_plain_rewards = False
    _given: Any = None

    def __init__(self, task: Any, view: View | None = None, pick: Pick | None = None) -> None:
        self._task, self.view, self.pick = task, view, pick

    def follow(self, given: PrioritizedSampler) -> None:
        """Its owner may go on to anneal it, and to give it priorities."""
        self._given, self._given_beta = given, given.beta
        given.update_priority = self.update_priority

    def _catch_up(self) -> None:
        if self._given is not None and self._given.beta != self._given_beta:
            self.beta = self._given_beta = self._given.beta
        if self._given is not None and float(self._given.alpha) != self.habits.alpha:
            raise ArgumentError(f"a task's alpha is fixed, at {self.habits.alpha}; anneal only beta")

    def __getstate__(self) -> dict[str, Any]:
        self._catch_up()
        return {**vars(self), "_rng": None, "_given": None}

    @property
    def ran_out(self) -> bool:
        return bool(self.habits.passes and self.habits.passes.ran_out)

    @ran_out.setter
    def ran_out(self, ran_out: bool) -> None:
        if self.habits.passes:
            self.habits.passes.ran_out = ran_out

    @property
    def _remaining_batches(self) -> int:
        return self.habits.passes.batches_left if self.habits.passes else MAX_COUNT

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
        """With the random numbers of the generator, if it was given one."""
        self._catch_up()
        view, habits, random = self.view, self.habits, random_of(source)
        if (generator := getattr(self, "_rng", None)) is not None:
            random = seeded_random(
                int(torch.randint(1 << 62, (), generator=generator, device=generator.device))
            )
        if isinstance(view, NStep) and not self._has_plain_rewards:
            each = self._task.sources if isinstance(self._task, Mix) else [self._task]
            require_plain_rewards(fields_now := next(iter(each)).fields)
            self._has_plain_rewards = bool(fields_now)
        if habits.slices:
            batch_size, view = habits.slices.request(batch_size)

        def drawn(count: int, pick: Pick | None, fields: FieldNames) -> Batch:
            request = SampleRequest(random, view, pick, fields)
            return draw_from(source, request, request.count(count))

        try:
            if habits.passes:
                return habits.passes.draw(len(self._task), batch_size, random, drawn, fields)
            return drawn(batch_size, self.pick, fields)
        except EmptyError as error:
            if isinstance(self._task, Mix) or len(self._task):
                raise
            raise EmptyStorageError(f"Cannot sample from an empty storage: {error}", error.task) from None

    def state_dict(self) -> dict[str, Any]:
        if isinstance(self.pick, Shuffled):
            return {"shuffled": position_text(self.pick)}
        return {"place": self.habits.passes.place} if self.habits.passes else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if isinstance(self.pick, Shuffled) and "shuffled" in state_dict:
            move_to(self.pick, state_dict["shuffled"])
        if self.habits.passes and "place" in state_dict:
            self.habits.passes.place = state_dict["place"]

    def dumps(self, path: FilePath) -> None:
        if state := self.state_dict():
            path.mkdir(parents=True, exist_ok=True)
            (path / "pass.json").write_text(json.dumps(state))

    def loads(self, path: FilePath) -> None:
        if (path / "pass.json").exists():
            self.load_state_dict(json.loads((path / "pass.json").read_text()))

    def sample(self, storage: Storage, batch_size: int) -> tuple[torch.Tensor, dict[str, Any]]:
        if self.view is not None or self.habits.slices:
            raise ArgumentError(
                "an ensemble reads single steps, and would lose the view or the slices; use "
                "replay_buffer(mr.Mix(...)) with them"
            )
        batch = to_tensors(self.draw(self._task, batch_size, ()))
        return batch["ids"], {"priority_weight": batch["weights"].reshape(-1)} if "weights" in batch else {}

    def update_priority(self, index: Any, priority: Any, *, storage: Storage | None = None) -> None:
        if isinstance(self._task, Mix):
            raise ArgumentError(
                "an index does not tell which source of a Mix; use update_tensordict_priority"
            )
        if self._task.alpha is not None:
            ids, values = copy_to_host(index, priority)
            values = as_array("priority", values).astype(float) + self.habits.least_priority
            self._task.update_priorities(ids, values)

    def _empty(self) -> None:
        """Priorities go with their steps."""
        if passes := self.habits.passes:
            passes.place, passes.ran_out = [0, 0, 0], False
