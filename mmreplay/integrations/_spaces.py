"""Turns Gymnasium's spaces into fields, and the values of those spaces into values that a task stores."""

from dataclasses import replace
from typing import Any

import numpy as np

from mmreplay._schema.fields import Field, is_image
from mmreplay._schema.forms import object_array
from mmreplay._util.arrays import as_array, cast_exactly
from mmreplay._util.imports import needing
from mmreplay._util.trees import Path, flatten, format_path, nest
from mmreplay.errors import ArgumentError

with needing("gymnasium>=1.1"):
    import gymnasium
    from gymnasium import spaces


def space_fields(
    space: gymnasium.Space[Any], *, stack: int = 1, stack_axis: int = 0, codec: Any = None
) -> Field | dict[str, Any]:
    """Return the `Field` for a space, or a nested dict of fields.

    The parts of a Tuple are named "0", "1" and so on. Images get deduplicated fields. A Box counts as an
    image if it is uint8, has several axes and takes at least 1 kB.

    Args:
        space: A Box, Discrete, MultiDiscrete, MultiBinary or Text, or a Dict or Tuple of them. A
            Sequence of numbers gives ragged fields.
        stack, stack_axis: Each image is a stack of `stack` frames along the axis `stack_axis`.
        codec: Compresses the images.

    Raises:
        ArgumentError: The space is of another kind.
    """
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        options = {"stack": stack, "stack_axis": stack_axis, "codec": codec}
        return {name: space_fields(part, **options) for name, _, part in _parts(space)}
    if isinstance(space, (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)):
        field = Field(space.shape or (), np.dtype(space.dtype))
        if isinstance(space, spaces.Box) and is_image(field):
            return replace(field, dedupe=True, stack=stack, stack_axis=stack_axis, codec=codec)
        return field
    if isinstance(space, spaces.Text):
        return Field((), str)
    if isinstance(space, spaces.Sequence):
        # `flatten` takes only a dict, and an item may be a single field. So it goes under the key "".
        items = flatten({"": space_fields(space.feature_space)})
        if all(field.form.has_fixed_shape for field in items.values()):
            ragged = {path: Field((None, *item.shape), item.dtype) for path, item in items.items()}
            fields: Field | dict[str, Any] = nest(ragged.items())[""]
            return fields
    raise ArgumentError(
        f"{space} cannot be stored; use Box, Discrete, MultiDiscrete, MultiBinary, Text, Dict, Tuple, or a "
        "Sequence of numbers, through a wrapper if need be"
    )


def transition_fields(obs: Any, actions: Any) -> dict[str, Any]:
    """Return the six fields of a recorded step, given those of an observation and of an action."""
    return {
        "obs": obs,
        "actions": actions,
        "rewards": Field((), "float32"),
        "next_obs": obs,
        "terminals": Field((), "bool"),
        "truncations": Field((), "bool"),
    }


def _parts(space: Any) -> list[tuple[str, Any, gymnasium.Space[Any]]]:
    """Return (the field's name, the key in a value, the space) for each part of a Dict or a Tuple."""
    keyed = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
    return [(str(key), key, part) for key, part in keyed]


def copy_value(space: gymnasium.Space[Any], value: Any, path: Path, *, is_batch: bool = False) -> Any:
    """Return a copy of a value of the space, in the space's dtypes and nested as its fields are.

    The copy is needed because environments and agents reuse their arrays. `path` names the value in errors.
    With `is_batch`, the value has a leading axis of environments.
    """
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        return {
            name: copy_value(part, value[key], (*path, name), is_batch=is_batch)
            for name, key, part in _parts(space)
        }
    if isinstance(space, (spaces.Text, spaces.Sequence)) and is_batch:
        # The environments' values differ in length, so each field becomes an object array of them.
        by_env = [flatten({"": copy_value(space, env_value, path)}) for env_value in value]
        return nest((key, object_array([leaves[key] for leaves in by_env])) for key in by_env[0])[""]
    if isinstance(space, spaces.Text):
        return value
    if isinstance(space, spaces.Sequence):
        item_space = space.feature_space
        return copy_value(item_space, value if space.stack else _stack_items(item_space, value), path)
    return cast_exactly(format_path(path), as_array(format_path(path), value), np.dtype(space.dtype)).copy()


def _stack_items(space: gymnasium.Space[Any], items: Any) -> Any:
    """Turn a tuple of values of the space into one value, whose arrays have a leading axis of items."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        return {key: _stack_items(part, [item[key] for item in items]) for _, key, part in _parts(space)}
    return list(items) or np.empty((0, *(space.shape or ())), space.dtype)
