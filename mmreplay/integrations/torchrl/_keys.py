"""Converts between TorchRL's nested keys and mmreplay's fields, so that each reads what the other wrote."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict, TensorDictBase

from mmreplay._api.mix import Mix
from mmreplay._sampling.views.nstep import NStep
from mmreplay._sampling.views.view import View
from mmreplay._schema.conversion import first_leaf
from mmreplay._schema.flags import END_FLAGS
from mmreplay._schema.forms import object_array
from mmreplay._util.arrays import Array, as_array, copy_to_host
from mmreplay._util.trees import Batch, Path, flatten, flatten_batch, format_path, nest
from mmreplay.errors import ArgumentError, ArgumentTypeError

FLAGS = ("done", "terminated", "truncated")
TRAJECTORY = ("collector", "traj_ids")  # The key under which a collector numbers its trajectories.
# The fields for TorchRL's standard keys: for those at the root, and for the outcomes under "next".
_FIELD_NAMES = {"observation": "obs", "action": "actions"}
_OUTCOME_NAMES = {"reward": "rewards", "terminated": "terminals", "truncated": "truncations"}
# The same two tables the other way round, from fields to keys.
_KEYS = {name: key for key, name in _FIELD_NAMES.items()}
_OUTCOME_KEYS = {name: key for key, name in _OUTCOME_NAMES.items()}
# A key that would mean something else as a field's name is stored behind this prefix.
_ESCAPE = "torchrl."
_RESERVED = {*_KEYS, *_OUTCOME_KEYS, "ids", "weights", "discounts", "mask", "lengths", "history", "is_first"}
# TorchRL's sampling and adding leave these keys in a tensordict. They are not stored.
_NOT_DATA = {("index",), ("priority_weight",), ("index_generation",)}


def to_steps(data: TensorDictBase, fields: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return a tensordict's values as arrays, nested by the names of their fields. They keep the batch axes.

    `fields` are the fields of the task that the steps will be added to, or None for an update.
    """
    given = {path: value for path, value in flatten(data.to_dict()).items() if path not in _NOT_DATA}
    for path, value in given.items():
        if not isinstance(value, torch.Tensor) and not isinstance(first_leaf(value), (str, bytes)):
            kind = getattr(value, "dtype", type(value).__name__)
            raise ArgumentTypeError(
                f"{format_path(path)} is {kind}, which cannot be stored; exclude or convert it"
            )
    (on_host,) = copy_to_host(given)
    leaves = {path: _to_array(path, value, tuple(data.shape)) for path, value in on_host.items()}
    # If there are no flags under "next", those at the root are taken to say how the step has ended. That is
    # not done for an update, or for a task whose fields lack "terminals".
    may_end = fields is not None and (not fields or "terminals" in fields)
    if may_end and not any(key[0] == "next" and key[-1] in FLAGS for key in leaves):
        leaves |= {("next", flag): leaves[flag,] != 0 for flag in FLAGS if (flag,) in leaves}
    # "done" is not stored, since it follows from the two flags.
    if ("next", "done") in leaves:
        done = leaves.pop(("next", "done")) != 0
        truncated = leaves.get(("next", "truncated"), np.zeros_like(done)) != 0
        terminated = leaves.setdefault(("next", "terminated"), done & ~truncated) != 0
        leaves["next", "truncated"] = truncated | (done & ~terminated)
    return nest((to_field_path(path), array) for path, array in leaves.items())


def _to_array(path: Path, value: Any, leading: tuple[int, ...]) -> Array:
    """Return a value as an array. Text, encoded images and a nested tensor's rows give an object array.

    `leading` is the tensordict's batch shape, to which a single text or image is broadcast.
    """
    if isinstance(value, torch.Tensor) and value.is_nested:
        return object_array([as_array(format_path(path), row) for row in value.unbind()])
    if isinstance(first_leaf(value), (str, bytes)):
        return np.broadcast_to(np.array(value, object), leading)
    return as_array(format_path(path), value)


def to_field_path(key: str | Path) -> Path:
    """Return the path of the field that stores one of TorchRL's keys."""
    key = (key,) if isinstance(key, str) else key
    if key[0] != "next" or len(key) == 1:
        return (_to_field_name(key[0]), *key[1:])
    return (_OUTCOME_NAMES.get(key[1]) or f"next_{_to_field_name(key[1])}", *key[2:])


def _to_field_name(key: str) -> str:
    if key in _RESERVED or key.startswith(("next_", _ESCAPE)):
        return _ESCAPE + key
    return _FIELD_NAMES.get(key, key)


def _to_key_path(path: Path) -> Path:
    """Return TorchRL's key for a field. This undoes `to_field_path`."""
    if path[0] in _OUTCOME_KEYS:
        return ("next", _OUTCOME_KEYS[path[0]], *path[1:])
    name = path[0].removeprefix("next_")
    key = (_KEYS.get(name) or name.removeprefix(_ESCAPE), *path[1:])
    return key if name == path[0] else ("next", *key)


def to_tensordict(batch: Batch, device: torch.device, view: View | None = None) -> TensorDict:
    """Return a batch of tensors in the layout that TorchRL's losses read. Its shape is that of the ids."""
    ids = batch.pop("ids")
    groups = {name: batch.pop(name) for name in (view.groups if view else ())}
    leaves: dict[Path, torch.Tensor] = {}
    for path, array in flatten_batch(batch).items():
        if isinstance(array, np.ndarray):  # Only text is not a tensor.
            array = NonTensorStack.from_list(array.tolist())
        if path[0] in _OUTCOME_KEYS and array.ndim == ids.ndim:
            array = array[..., None]
        leaves[_to_key_path(path)] = array.bool() if path[0] in END_FLAGS else array
    leaves["index",] = ids
    _add_done(leaves)
    if isinstance(view, NStep):
        step_counts = _steps_from_discounts(batch["discounts"], view)
        leaves["steps_to_next_obs",] = step_counts.reshape(len(ids), -1)[:, :1]
    if view is not None and "lengths" in view.adds:
        leaves["lengths",] = repeat_for_steps(batch["lengths"], ids)
    result = TensorDict(nest(leaves.items()), ids.shape, device)
    for name, group in groups.items():
        result[name] = to_tensordict(group, device)
    return result


def first_source(task: Any) -> Any:
    """Return the task itself, or the first source of a `Mix`, whose fields stand for those of all."""
    return next(iter(task.sources)) if isinstance(task, Mix) else task


def refuse_agent_rewards(fields: Mapping[str, Any]) -> None:
    """Refuse a task with rewards inside a group of agents, which `NStep` would not sum."""
    for path in flatten(fields):
        if path[0].startswith("next_") and path[1:][-1:] == ("reward",):
            raise ArgumentError(
                f"NStep would not sum {_to_key_path(path)}; for the rewards of a group of agents, use "
                "transform=MultiStepTransform(n, gamma, reward_keys=...)"
            )


def _add_done(leaves: dict[Path, torch.Tensor]) -> None:
    """Derive "done" from "terminated" and "truncated". If only one of the two is there, add the other too.

    If the flags are stored by agent, each agent gets its own "done".
    """
    flags = [("next", "terminated"), ("next", "truncated")]
    # An owner is the rest of a flag's key: an agent's name, or nothing if the flag is for all.
    owners = dict.fromkeys(key[2:] for key in leaves if key[:2] in flags)
    agents = [owner for owner in owners if owner]
    for owner in agents or owners:
        keys = [key if key in leaves else key + owner for key in flags]
        for absent in [key for key in keys if key not in leaves]:
            leaves[absent] = torch.zeros_like(next(leaves[key] for key in keys if key in leaves))
        terminated, truncated = (leaves[key] for key in keys)
        if terminated.ndim == truncated.ndim:  # They differ if a view gives only one of them several steps.
            leaves["next", "done", *owner] = terminated | truncated


def repeat_for_steps(values: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Return one value for each row of a batch in the ids' shape, so that a window's steps all have it."""
    shape = (len(ids),) + (1,) * (ids.ndim - 1)
    return values.reshape(shape).expand(ids.shape).contiguous()


def _steps_from_discounts(discounts: torch.Tensor, view: NStep) -> torch.Tensor:
    """Return how many steps each n-step window has, which is the power of gamma that its discount is.

    TorchRL's estimators want that number, and raise their own gamma to it. After a terminal step the discount
    is 0, and any number will do.
    """
    if not 0 < view.gamma < 1:
        return torch.full_like(discounts, view.n, dtype=torch.int64)
    # `gamma**n` may underflow to 0, which has no logarithm, so 1 then takes its place.
    powers = torch.where(discounts > 0, discounts, view.gamma**view.n or 1).log() / math.log(view.gamma)
    return powers.round().clip(1, view.n).long()
