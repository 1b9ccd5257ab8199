"""Between TorchRL's nested keys and mmreplay's fields, so that either side can read what the other wrote."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict, TensorDictBase

from mmreplay._sampling.views.nstep import NStep
from mmreplay._sampling.views.view import View
from mmreplay._schema.encoded import first_leaf
from mmreplay._schema.flags import END_FLAGS
from mmreplay._schema.forms import object_array
from mmreplay._util.arrays import Array, as_array
from mmreplay._util.tensors import copy_to_host
from mmreplay._util.trees import Batch, Path, flatten, flatten_batch, format_path, nest
from mmreplay.errors import ArgumentError, ArgumentTypeError

_NAMES = {"observation": "obs", "action": "actions"}
_OUTCOMES = {"reward": "rewards", "terminated": "terminals", "truncated": "truncations"}  # Under "next".
_FLAGS = ("done", "terminated", "truncated")
_KEYS = {name: key for key, name in _NAMES.items()}
_OUTCOME_KEYS = {name: key for key, name in _OUTCOMES.items()}
# A key that would mean something else as a field's name is stored behind this prefix.
_ESCAPE = "torchrl."
_TAKEN = {*_KEYS, *_OUTCOME_KEYS, "ids", "weights", "discounts", "mask", "lengths", "history", "is_first"}
# What sampling and adding leave in a tensordict.
_NOT_DATA = {("index",), ("priority_weight",), ("index_generation",)}


def to_steps(data: TensorDictBase, fields: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The values of a tensordict, with its batch axes. `fields` are those of a task that it is added to."""
    given = {path: value for path, value in flatten(data.to_dict()).items() if path not in _NOT_DATA}
    for path, value in given.items():
        _require_storable(path, value)
    leaves = {path: _stored(path, value, tuple(data.shape)) for path, value in copy_to_host(given)[0].items()}
    # Flags at the root are about the step itself only where nothing under "next" is.
    may_end = fields is not None and (not fields or "terminals" in fields)
    if may_end and not any(key[0] == "next" and key[-1] in _FLAGS for key in leaves):
        leaves |= {("next", flag): leaves[flag,] != 0 for flag in _FLAGS if (flag,) in leaves}
    # "done" is not stored, since it follows from the two flags.
    if (done := leaves.pop(("next", "done"), None)) is not None:
        done = done != 0
        truncated = leaves.get(("next", "truncated"), np.zeros_like(done)) != 0
        terminated = leaves.setdefault(("next", "terminated"), done & ~truncated) != 0
        leaves["next", "truncated"] = truncated | (done & ~terminated)
    return nest((field_path(path), array) for path, array in leaves.items())


def _require_storable(path: Path, value: Any) -> None:
    if not isinstance(value, torch.Tensor) and not isinstance(first_leaf(value), (str, bytes)):
        kind = getattr(value, "dtype", type(value).__name__)
        raise ArgumentTypeError(
            f"{format_path(path)} is {kind}, which cannot be stored; exclude or convert it"
        )


def _stored(path: Path, value: Any, leading: tuple[int, ...]) -> Array:
    """Text, encoded images and the rows of a nested tensor are cells."""
    if isinstance(value, torch.Tensor) and value.is_nested:
        return object_array([as_array(format_path(path), row) for row in value.unbind()])
    if isinstance(first_leaf(value), (str, bytes)):
        return np.broadcast_to(np.array(value, object), leading)
    return as_array(format_path(path), value)


def field_path(key: str | Path) -> Path:
    key = (key,) if isinstance(key, str) else key
    if key[0] != "next" or len(key) == 1:
        return (_name(key[0]), *key[1:])
    return (_OUTCOMES.get(key[1]) or f"next_{_name(key[1])}", *key[2:])


def _name(key: str) -> str:
    return _NAMES.get(key) or _ESCAPE * (key in _TAKEN or key.startswith(("next_", _ESCAPE))) + key


def _key_path(path: Path) -> Path:
    name = path[0].removeprefix("next_")
    if path[0] in _OUTCOME_KEYS:
        return ("next", _OUTCOME_KEYS[name], *path[1:])
    return (*["next"] * (name != path[0]), _KEYS.get(name) or name.removeprefix(_ESCAPE), *path[1:])


def to_tensordict(batch: Batch, device: torch.device, view: View | None = None) -> TensorDict:
    """A batch of tensors in the layout that TorchRL's losses read, with the ids' shape as its batch size."""
    ids = batch.pop("ids")
    groups = {name: batch.pop(name) for name in (view.groups if view else ())}
    leaves: dict[Path, torch.Tensor] = {}
    for path, array in flatten_batch(batch).items():
        if isinstance(array, np.ndarray):
            array = NonTensorStack.from_list(array.tolist())
        if path[0] in _OUTCOME_KEYS and array.ndim == ids.ndim:
            array = array[..., None]
        leaves[_key_path(path)] = array.bool() if path[0] in END_FLAGS else array
    leaves["index",] = ids
    _add_done(leaves)
    if isinstance(view, NStep):
        leaves["steps_to_next_obs",] = _steps(batch["discounts"], view).reshape(len(ids), -1)[:, :1]
    if view is not None and "lengths" in view.adds:
        leaves["lengths",] = for_each_step(batch["lengths"], ids)
    result = TensorDict(nest(leaves.items()), ids.shape, device)
    for name, group in groups.items():
        result[name] = to_tensordict(group, device)
    return result


def require_plain_rewards(fields: Mapping[str, Any]) -> None:
    """For `NStep`."""
    for path in flatten(fields):
        if path[0].startswith("next_") and path[1:][-1:] == ("reward",):
            raise ArgumentError(
                f"NStep would not sum {_key_path(path)}; for the rewards of a group of agents, use "
                "transform=MultiStepTransform(n, gamma, reward_keys=...)"
            )


def _add_done(leaves: dict[Path, torch.Tensor]) -> None:
    """With the other flag, if one is missing. Flags by agent give "done" by agent."""
    flags = [("next", "terminated"), ("next", "truncated")]
    owners = dict.fromkeys(key[2:] for key in leaves if key[:2] in flags)
    for owner in [owner for owner in owners if owner] or owners:
        keys = [key if key in leaves else key + owner for key in flags]
        for absent in [key for key in keys if key not in leaves]:
            leaves[absent] = torch.zeros_like(next(leaves[key] for key in keys if key in leaves))
        terminated, truncated = (leaves[key] for key in keys)
        if terminated.ndim == truncated.ndim:  # Unless a view gives only one of them several steps.
            leaves["next", "done", *owner] = terminated | truncated


def for_each_step(values: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return values.reshape(len(ids), *[1] * (ids.ndim - 1)).expand(ids.shape).contiguous()


def _steps(discounts: torch.Tensor, view: NStep) -> torch.Tensor:
    """TorchRL's estimators discount by a power of their own gamma. After a terminal, any power will do."""
    if not 0 < view.gamma < 1:
        return torch.full_like(discounts, view.n, dtype=torch.int64)
    powers = torch.where(discounts > 0, discounts, view.gamma**view.n or 1).log() / math.log(view.gamma)
    return powers.round().clip(1, view.n).long()
