"""Fields from Gymnasium spaces, and wrappers that record an environment into a task.

A recorded step has `obs`, `actions`, `rewards`, `next_obs`, `terminals` and `truncations`. `next_obs` is
always the observation that the action led to, never that of a reset.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, SupportsFloat

import numpy as np

from mmreplay._api.base.task import Sink
from mmreplay._api.internal import declare_fields, require_instance
from mmreplay._api.task import Task
from mmreplay._schema.fields import MAX_STACK, checked_fields
from mmreplay._schema.jumps import differing_rows
from mmreplay._util.arguments import whole_number
from mmreplay._util.arrays import Array, Mask, as_array
from mmreplay._util.imports import needing
from mmreplay._util.trees import flatten
from mmreplay.errors import ArgumentError
from mmreplay.integrations._recorder_state import ResumableRecorder
from mmreplay.integrations._spaces import copy_value, space_fields, transition_fields

with needing("gymnasium>=1.1"):
    import gymnasium
    from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

__all__ = ["Record", "VectorRecord", "env_fields", "space_fields"]

_AnyEnv = gymnasium.Env[Any, Any] | VectorEnv[Any, Any, Any]


def env_fields(
    env: _AnyEnv, *, stack: int | None = None, stack_axis: int = 0, codec: Any = None
) -> dict[str, Any]:
    """Return the `fields` of a task that records an environment.

    Args:
        env: An environment, or a vector of them.
        stack, stack_axis, codec: For images, as in `space_fields`. By default, `stack` is the size of the
            environment's `FrameStackObservation`, if it has one.

    Raises:
        ArgumentError: A space is of a kind that `space_fields` does not take.
    """
    if isinstance(env, VectorEnv):
        observation_space, action_space = env.single_observation_space, env.single_action_space
    else:
        observation_space, action_space = env.observation_space, env.action_space
    stack = _stack_size(env, observation_space) if stack is None else stack
    obs = space_fields(observation_space, stack=stack, stack_axis=stack_axis, codec=codec)
    return transition_fields(obs, space_fields(action_space))


class Record(ResumableRecorder, gymnasium.Wrapper[Any, Any, Any, Any]):
    """A wrapper that stores every step of an environment in a task.

    The steps form a stream of their own. A reset in the middle of an episode ends that episode.

    Args:
        env: The environment.
        task: A local or sharded task. One without fields gets those of the environment's spaces.

    Examples:
        >>> import gymnasium
        >>> from mmreplay.integrations.gymnasium import Record
        >>> env = Record(gymnasium.make("CartPole-v1"), buffer.task("cartpole"))
        >>> _ = env.reset(), env.step(0)
        >>> len(buffer["cartpole"])
        1
    """

    _REMEMBERED = ("_obs", "_ended")

    def __init__(self, env: gymnasium.Env[Any, Any], task: Sink) -> None:
        super().__init__(env)
        _declare_env_fields(task, env)
        self._writer = task.writer()
        self._obs: Any = None  # The current observation. It is None while a reset is needed.
        self._autoresets = _has_autoreset(env)
        self._ended = False  # Whether the last step ended its episode.

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._obs = None
        obs, info = self.env.reset(seed=seed, options=options)
        self._writer.end_episode()
        self._ended = False
        self._obs = copy_value(self.env.observation_space, obs, ("obs",))
        return obs, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if self._obs is None:
            raise gymnasium.error.ResetNeeded("call reset before step, and after a step that failed")
        actions = copy_value(self.env.action_space, action, ("actions",))
        # If anything below fails, the environment has moved on and the last observation no longer holds.
        last, self._obs = self._obs, None
        obs, reward, terminated, truncated, info = self.env.step(action)
        next_obs = copy_value(self.env.observation_space, obs, ("next_obs",))
        # Under Autoreset, the step after an ending only resets.
        if not (self._ended and self._autoresets):
            self._writer.add(_as_step(last, actions, reward, next_obs, terminated, truncated))
        self._ended = bool(np.count_nonzero(terminated) or np.count_nonzero(truncated))
        self._obs = next_obs
        return obs, reward, terminated, truncated, info

    def close(self) -> None:
        self._writer.close()
        super().close()


class VectorRecord(ResumableRecorder, VectorWrapper):
    """A wrapper that stores every real step of every environment, in any autoreset mode.

    What it does depends on the autoreset mode:

    - next step: It leaves out the step after an ending, which only resets the environment.
    - same step: It takes `next_obs` from `info["final_obs"]`, which is an object array or a whole batch.
    - disabled: It follows `reset(options={"reset_mask": ...})`.

    Args:
        env: The vector environment.
        task: A local or sharded task. One without fields gets those of the environment's spaces.
        autoreset_mode: The mode, for an environment that does not state its own.
        until: Store steps only while `task.stop` is below this. The task must be local, with no `keep`.

    Raises:
        ArgumentError: The autoreset mode is not known.
    """

    _REMEMBERED = ("_obs", "_ended")

    def __init__(
        self,
        env: VectorEnv[Any, Any, Any],
        task: Sink,
        *,
        autoreset_mode: AutoresetMode | str | None = None,
        until: int | None = None,
    ) -> None:
        super().__init__(env)
        self._mode = _autoreset_mode(env, autoreset_mode)
        _declare_env_fields(task, env)
        self._room: Callable[[], int] | None = None  # Tells how many more steps `until` allows.
        if until is not None:
            if not isinstance(task, Task):
                raise ArgumentError("until= counts a local task's steps, and a sharded task has no `stop`")
            if task.keep is not None:
                raise ArgumentError(
                    f"until= counts up to a task's `stop`, and task {task.name!r} has keep={task.keep}, "
                    "which gives no id to the steps that it turns down; count the steps yourself"
                )
            limit = whole_number("until", until, 0)
            self._room = lambda: limit - task.stop
        self._task = task
        self._writer = task.writer(env.num_envs)
        self._reached_limit = False  # Whether `until` has kept a step out, and the writer is closed.
        self._obs: Any = None  # The current observations. They are None while a reset is needed.
        # Which environments have ended and are not yet reset. Their next step is not a real one.
        self._ended = np.zeros(env.num_envs, bool)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        # Read the mask first, because the environment removes it from the options.
        mask = (options or {}).get("reset_mask")
        last, self._obs = self._obs, None
        obs, info = self.env.reset(seed=seed, options=options)
        current = copy_value(self.env.single_observation_space, obs, ("obs",), is_batch=True)
        # A vector that does not support masks, such as CartPole's own, leaves the key in the options and
        # resets all its environments. Then all episodes must end.
        if mask is not None and "reset_mask" in (options or {}) and _has_changed_outside(mask, last, current):
            mask = None
        if self._is_recording():
            self._writer.end_episode(mask)
        self._ended[slice(None) if mask is None else np.asarray(mask, bool)] = False
        self._obs = current
        return obs, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self._obs is None:
            raise gymnasium.error.ResetNeeded("call reset before step, and after a step that failed")
        space = self.env.single_observation_space
        taken = copy_value(self.env.single_action_space, actions, ("actions",), is_batch=True)
        last, self._obs = self._obs, None
        obs, rewards, terminated, truncated, info = self._step_environments(actions)
        current = next_obs = copy_value(space, obs, ("next_obs",), is_batch=True)
        ended = np.logical_or(as_array("terminated", terminated), as_array("truncated", truncated))
        if self._mode == AutoresetMode.SAME_STEP and ended.any():
            next_obs = _with_final_observations(space, current, ended, info)
        real = ~self._ended
        if self._is_recording():
            stored = real if self._room is None else real & (np.cumsum(real) <= self._room())
            self._writer.add(_as_step(last, taken, rewards, next_obs, terminated, truncated), where=stored)
            if (stored != real).any():
                # The episodes go on unrecorded. Closing the writer marks what is stored of them as cut.
                self._reached_limit = True
                self._writer.close()
        if self._mode == AutoresetMode.NEXT_STEP:
            self._ended = ended
        elif self._mode == AutoresetMode.DISABLED:
            self._ended |= ended
        self._obs = current
        return obs, rewards, terminated, truncated, info

    def _is_recording(self) -> bool:
        """Return whether steps are stored. After the limit, they are again once a rewind has made room."""
        if self._reached_limit and self._room is not None and self._room() > 0:
            self._writer, self._reached_limit = self._task.writer(self.num_envs), False
        return not self._reached_limit

    def _step_environments(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step the vector environment, and keep its final observations safe.

        Gymnasium does not copy `final_obs`, so a reset into the same array would overwrite it.
        """
        vector = self.env.unwrapped
        if self._mode != AutoresetMode.SAME_STEP or not isinstance(vector, SyncVectorEnv):
            return self.env.step(actions)
        envs, vector.envs = vector.envs, [_CopyFinalObservation(env) for env in vector.envs]
        try:
            return self.env.step(actions)
        finally:
            vector.envs = envs

    def close(self, **kwargs: Any) -> None:
        if hasattr(self, "_writer"):  # The constructor may have raised before it made the writer.
            self._writer.close()
        super().close(**kwargs)


class _CopyFinalObservation(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A wrapper that returns an episode's last observation as a copy, which a reset cannot change."""

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            obs = deepcopy(obs)
        return obs, reward, terminated, truncated, info


def _has_changed_outside(mask: Any, before: Any, after: Any) -> bool:
    """Return whether a reset has changed the observation of an environment that the mask leaves out.

    If the observations `before` it are unknown, assume that it has.
    """
    if before is None:
        return True
    others = ~np.asarray(mask, bool)
    pairs = zip(_leaves(before), _leaves(after), strict=True)
    return any(_differ(old[others], new[others]) for old, new in pairs)


def _differ(old: Array, new: Array) -> bool:
    if old.dtype.hasobject:  # Text, or ragged values.
        return bool(differing_rows(old, new).any())
    return not np.array_equal(old, new, equal_nan=True)


def _declare_env_fields(task: Sink, env: Any) -> None:
    """Give the task the environment's fields, unless it has fields already."""
    declare_fields(require_instance("task", task, Sink, "a task"), checked_fields(env_fields(env)))


def _stack_size(env: Any, space: gymnasium.Space[Any]) -> int:
    """Return how many frames the environment stacks in an observation.

    That is the size of a `FrameStackObservation` inside it, if the observations still begin with that axis.
    Otherwise it is 1.
    """
    size = 1
    if isinstance(env, VectorEnv) and type(env.unwrapped).__module__.startswith("ale_py."):
        size = (env.unwrapped.single_observation_space.shape or (1,))[0]  # ALE stacks its own frames.
    elif isinstance(env, VectorEnv) and hasattr(env.unwrapped, "call"):
        if env.unwrapped.call("has_wrapper_attr", "stack_size")[0]:
            size = env.unwrapped.call("stack_size")[0]
    elif isinstance(env, gymnasium.Wrapper) and env.has_wrapper_attr("stack_size"):
        size = env.get_wrapper_attr("stack_size")
    leading = {field.shape[:1] for field in _leaves(space_fields(space))}
    return int(size) if leading == {(size,)} and size <= MAX_STACK else 1


def _has_autoreset(env: gymnasium.Env[Any, Any]) -> bool:
    while isinstance(env, gymnasium.Wrapper) and not isinstance(env, gymnasium.wrappers.Autoreset):
        env = env.env
    return isinstance(env, gymnasium.wrappers.Autoreset)


def _as_step(
    obs: Any, actions: Any, rewards: Any, next_obs: Any, terminated: Any, truncated: Any
) -> dict[str, Any]:
    return {
        "obs": obs,
        "actions": actions,
        "rewards": rewards,
        "next_obs": next_obs,
        "terminals": as_array("terminated", terminated).astype(bool),
        "truncations": as_array("truncated", truncated).astype(bool),
    }


def _autoreset_mode(env: VectorEnv[Any, Any, Any], given: AutoresetMode | str | None) -> AutoresetMode:
    """Return the `given` mode, or else the one that the environment states. Raise if it is not valid."""
    # The attribute is preferred, because before Gymnasium 1.4 the environments of a class share one metadata.
    stated = getattr(env.unwrapped, "autoreset_mode", None)
    if not isinstance(stated, AutoresetMode):
        stated = env.metadata.get("autoreset_mode")
    mode = given or stated
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise ArgumentError(
            f"the autoreset mode of {env} is {mode!r}; pass autoreset_mode= as one of "
            f"{', '.join(repr(choice.value) for choice in AutoresetMode)}"
        ) from None


def _with_final_observations(space: gymnasium.Space[Any], obs: Any, ended: Mask, info: dict[str, Any]) -> Any:
    """Return a copy of `obs` with the last observation of each episode that has `ended`."""
    if "final_obs" not in info:
        raise ArgumentError('an episode ended in same-step mode, but info has no "final_obs"')
    final = info["final_obs"]
    path = ("next_obs",)
    result = deepcopy(obs)
    arrays = _leaves(result)
    if isinstance(final, np.ndarray) and final.dtype == object:
        for env in np.flatnonzero(ended):
            for array, value in zip(arrays, _leaves(copy_value(space, final[env], path)), strict=True):
                array[env] = value if array.dtype.hasobject else value.reshape(array.shape[1:])
    else:
        # ALE's vector environment gives a whole batch, valid where an episode ended.
        for array, values in zip(arrays, _leaves(copy_value(space, final, path, is_batch=True)), strict=True):
            array[ended] = values[ended]
    return result


def _leaves(obs: Any) -> list[Any]:
    """Return the arrays or the fields of an observation, which may be nested or just one."""
    return list(flatten({"obs": obs}).values())
