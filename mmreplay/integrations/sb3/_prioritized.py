"""DQN with prioritized replay. A buffer alone cannot give that, since the loss must take part."""

from typing import Any

import numpy as np
import torch
from stable_baselines3 import DQN

from mmreplay._api.internal import draw_from
from mmreplay._format.record import MAX_ALPHA
from mmreplay._sampling.executor import seeded_random
from mmreplay._sampling.picks.prioritized import Prioritized
from mmreplay._sampling.request import SampleRequest
from mmreplay._util.arguments import real_number
from mmreplay._util.classes import PicklesByPublicName
from mmreplay.errors import ArgumentError
from mmreplay.integrations.sb3._buffer import DiskReplayBuffer
from mmreplay.integrations.sb3._her import DiskHerReplayBuffer

_LEAST_PRIORITY = 1e-6  # It is added to each TD error, so that a step with no error can still be drawn.


class PrioritizedDQN(DQN, metaclass=PicklesByPublicName):
    """Stable-Baselines3's DQN, drawing each step by its last TD error, with importance weights in the loss.

    Its buffer is a `DiskReplayBuffer`, so pass `replay_buffer_kwargs={"path": ...}`. The priorities are
    stored with the steps, and resume with them.

    Args:
        arguments, options: The arguments of `DQN`.
        alpha: A step is drawn in proportion to `error ** alpha`.
        beta: The exponent of the weights. It rises to 1 by the end of `learn`.
        n_steps: The length of n-step returns.
    """

    def __init__(
        self, *arguments: Any, alpha: float = 0.6, beta: float = 0.4, n_steps: int = 1, **options: Any
    ) -> None:
        self.alpha = real_number("alpha", alpha, 0, MAX_ALPHA)
        self.beta = real_number("beta", beta, 0, 1)
        # DQN is not given `n_steps`, because it would warn that a custom buffer does not get the value.
        self._return_steps = n_steps
        super().__init__(*arguments, **options)

    def _setup_model(self) -> None:
        kind = self.replay_buffer_class = self.replay_buffer_class or DiskReplayBuffer
        if not issubclass(kind, DiskReplayBuffer) or issubclass(kind, DiskHerReplayBuffer):
            raise ArgumentError(f"PrioritizedDQN draws from a DiskReplayBuffer, not a {kind.__name__}")
        if "path" not in self.replay_buffer_kwargs:
            raise ArgumentError('PrioritizedDQN needs replay_buffer_kwargs={"path": ...}')
        returns = {"n_steps": self._return_steps, "gamma": self.gamma}
        self.replay_buffer_kwargs = returns | self.replay_buffer_kwargs
        super()._setup_model()

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        replay: Any = self.replay_buffer
        replay.task.prioritize(self.alpha)
        self.policy.set_training_mode(True)
        optimizer = self.policy.optimizer
        self._update_learning_rate(optimizer)
        remaining = min(max(self._current_progress_remaining, 0), 1)
        pick = Prioritized(1 - (1 - self.beta) * remaining)
        losses = []
        for _ in range(gradient_steps):
            # The seed comes from NumPy's global generator, which the model's seed sets.
            random = seeded_random(int(np.random.randint(1 << 62)))
            request = SampleRequest(random, view=None, pick=pick, fields=())
            drawn = draw_from(replay.task, request, batch_size)
            values, targets = self._values_and_targets(replay.read(drawn["ids"], self._vec_normalize_env))
            weights = torch.as_tensor(drawn["weights"], device=self.device).reshape(values.shape)
            loss = (weights * torch.nn.functional.huber_loss(values, targets, reduction="none")).mean()
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
            optimizer.step()
            replay.task.update_priorities(drawn["ids"], (targets - values).abs()[:, 0] + _LEAST_PRIORITY)
            losses.append(loss.item())
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", np.mean(losses))
        self.logger.record("train/beta", pick.beta)

    def _values_and_targets(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the Q-values of the actions that were taken, and their TD targets."""
        with torch.no_grad():
            best = self.q_net_target(batch.next_observations).amax(dim=1, keepdim=True)
        discounts = self.gamma if batch.discounts is None else batch.discounts
        values = self.q_net(batch.observations).gather(1, batch.actions.long())
        return values, batch.rewards + (1 - batch.dones) * discounts * best
