"""Converts the arguments of Stable-Baselines3's buffers into steps, and batches into its samples."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from mmreplay._api.buffer import Buffer
from mmreplay._api.task import Task
from mmreplay._schema.fields import Field
from mmreplay._util.arrays import Array, as_array, squeezed
from mmreplay._util.classes import PicklesByPublicName
from mmreplay._util.trees import Batch, flatten, format_path
from mmreplay.errors import ArgumentError
from mmreplay.integrations._spaces import space_fields, transition_fields
from mmreplay.integrations.torch import to_tensors

_MAX_FRAMES = 32  # An image that would be split into more frames than this is deduplicated whole.


class Converter(metaclass=PicklesByPublicName):
    """Converts between a task's steps and the arrays of Stable-Baselines3's own buffers.

    Args:
        observation_space, action_space: The spaces of one environment.
        device: Where the tensors go.
        handle_timeout_termination: Whether a step that ended by a timeout is sampled with `dones` at 0. A
            timeout is always stored as a truncation.
    """

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        handle_timeout_termination: bool = True,
    ) -> None:
        self.observation_space = observation_space
        self.obs_shape = get_obs_shape(observation_space)
        dtype = np.dtype(action_space.dtype)
        self._actions = Field(get_action_dim(action_space), np.float32 if dtype == np.float64 else dtype)
        self.device = get_device(device)
        self.handle_timeout_termination = handle_timeout_termination

    def fields(self, *, dedupe: bool = False, codec: Any = None) -> dict[str, Any]:
        """Return the fields of a task for these spaces. Images are always deduplicated.

        Args:
            dedupe: Deduplicate other observations too.
            codec: Compresses the images.
        """
        space = self.observation_space
        if not isinstance(space, spaces.Dict):
            return transition_fields(_obs_field(space, dedupe, codec), self._actions)
        obs = {key: _obs_field(part, dedupe, codec) for key, part in space.spaces.items()}
        return transition_fields(obs, self._actions)

    def task(self, buffer: Buffer, name: str, capacity: int, fields: Mapping[str, Any]) -> Task:
        """Create a task, or resume one whose fields have these shapes and dtypes, however it stores them.

        Args:
            buffer: The buffer that has the task.
            name, capacity, fields: As for `Buffer.task`.

        Raises:
            ArgumentError: The stored task lacks a field, or has it with another shape or dtype.
        """
        stored = flatten(buffer[name].fields) if name in buffer else {}
        if not stored:
            return buffer.task(name, capacity=capacity, fields=fields)
        for path, field in flatten(fields).items():
            found = stored.get(path)
            if not found or (squeezed(found.shape), found.dtype) != (squeezed(field.shape), field.dtype):
                raise ArgumentError(
                    f"these spaces need {format_path(path)} as {field.dtype} {field.shape}, but task "
                    f"{name!r} in {buffer.path} has {found or 'no such field'}; use another path or task"
                )
        return buffer.task(name, capacity=capacity)

    def steps(
        self,
        obs: Any,
        next_obs: Any,
        action: ArrayLike,
        reward: ArrayLike,
        done: ArrayLike,
        infos: Sequence[Mapping[str, Any]] | Mapping[str, Any] | None,
    ) -> dict[str, Any]:
        """Return one step of each environment, along axis 0, for a writer.

        Args:
            obs, next_obs, action, reward, done, infos: As Stable-Baselines3 passes them to a buffer's `add`.
        """
        ended = as_array("done", done).reshape(-1).astype(bool)
        count = len(ended)
        timeouts = np.zeros(count, bool)
        if infos and ended.any():
            by_env = [infos] if isinstance(infos, Mapping) else infos
            timeouts = ended & np.array([info.get("TimeLimit.truncated", False) for info in by_env], bool)
        return {
            "obs": _as_rows("obs", obs, self.obs_shape, count),
            "actions": _as_rows("action", action, self._actions.shape, count),
            "rewards": _as_rows("reward", reward, (), count),
            "next_obs": _as_rows("next_obs", next_obs, self.obs_shape, count),
            "terminals": ended ^ timeouts,
            "truncations": timeouts,
        }

    def samples(
        self,
        batch: Batch,
        env: VecNormalize | None = None,
        *,
        rewards: Array | None = None,
        discounts: Array | None = None,
    ) -> Any:
        """Return Stable-Baselines3's tuple of tensors for a batch.

        Args:
            batch: A batch from the task.
            env: A `VecNormalize`, which normalises the observations and the rewards.
            rewards: They replace the batch's rewards, and are not normalised.
            discounts: The discount of each row, for n-step returns.
        """
        count = len(batch["actions"])
        obs, next_obs = (_as_rows(name, batch[name], self.obs_shape, count) for name in ("obs", "next_obs"))
        if env is not None:
            obs, next_obs = env.normalize_obs(obs), env.normalize_obs(next_obs)
        if rewards is None:
            rewards = batch["rewards"] if env is None else env.normalize_reward(batch["rewards"])
        dones = batch["terminals"]
        if not self.handle_timeout_termination:
            dones = dones | batch["truncations"]
        arrays = {
            "observations": obs,
            "actions": batch["actions"].reshape(count, *self._actions.shape),
            "next_observations": next_obs,
            "dones": dones.astype(np.float32).reshape(count, 1),
            "rewards": rewards.reshape(count, 1),
        }
        if discounts is not None:
            arrays["discounts"] = discounts
        samples_class = DictReplayBufferSamples if isinstance(obs, dict) else ReplayBufferSamples
        return samples_class(**self.tensor(arrays))

    def tensor(self, value: Array | dict[str, Array]) -> Any:
        """Return an array, or a dict of arrays, as tensors on the device. On the CPU, nothing is copied."""
        return to_tensors({"": value}, self.device)[""]


def _as_rows(name: str, value: Any, shape: Any, count: int) -> Any:
    """Return `count` values of that shape along axis 0. For a Dict space, `shape` and `value` are dicts.

    The given shape may differ only by axes of size 1. Actions may have any shape of the right size, because
    Stable-Baselines3 stores them flattened.
    """
    if isinstance(shape, dict):
        if not isinstance(value, Mapping) or not shape.keys() <= value.keys():
            raise ArgumentError(f"{name} must be a dict with the keys {list(shape)}, not {value!r:.60}")
        return {key: _as_rows(f"{name}[{key!r}]", value[key], shape[key], count) for key in shape}
    array, wanted = as_array(name, value), (count, *shape)
    if array.shape == wanted:
        return array
    flattened = name == "action" and array.size == count * shape[0]
    if squeezed(array.shape) != squeezed(wanted) and not flattened:
        raise ArgumentError(f"{name} has shape {array.shape}, but {count} steps have shape {wanted}")
    return array.reshape(wanted)


def _obs_field(space: spaces.Space[Any], dedupe: bool, codec: Any) -> Field:
    """Return the field for one array of an observation, in the shape that Stable-Baselines3 gives it."""
    field, shape = space_fields(space, codec=codec), get_obs_shape(space)
    if not isinstance(field, Field) or not isinstance(shape, tuple):
        raise ArgumentError(f"Stable-Baselines3 does not take nested spaces such as {space}")
    if not field.dedupe or len(shape) < 3:
        return replace(field, shape=shape, dedupe=field.dedupe or dedupe)
    # A space does not say whether it is a stack of frames, so its shape is used to guess. A wrong guess
    # costs only space: the values are stored exactly either way.
    if len(shape) > 3 or shape[0] <= shape[-1]:  # The frames or the channels come first.
        axis, frames = 0, shape[0]
    elif shape[-1] % 3:  # The channels come last, and cannot be RGB, so each counts as a frame.
        axis, frames = -1, shape[-1]
    else:  # The channels come last, and may be those of RGB frames.
        axis, frames = -1, shape[-1] // 3
    return replace(field, stack=frames if frames <= _MAX_FRAMES else 1, stack_axis=axis)
