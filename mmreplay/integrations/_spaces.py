"""Gymnasium's spaces as fields, and their values as steps' values."""

from dataclasses import replace
from typing import Any

import numpy as np

from mmreplay._schema.fields import Field, is_image, is_variable_length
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
    """Return the `Field` for a space, or nested ones. A Tuple's parts are named "0", "1" and so on.

    Args:
        space: A Box, Discrete, MultiDiscrete, MultiBinary or Text, or a Dict or Tuple of them. A
            Sequence of numbers gives ragged fields.
        stack, stack_axis: Images (uint8 boxes with several axes, from 1 kB) are deduplicated, as that many
            frames along that axis.
        codec: Compresses the images.

    Raises:
        ArgumentError: The space is of another kind.
    """
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        return {
            name: space_fields(part, stack=stack, stack_axis=stack_axis, codec=codec)
            for name, _, part in _parts(space)
        }
    if isinstance(space, (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)):
        field = Field(space.shape or (), np.dtype(space.dtype))
        if isinstance(space, spaces.Box) and is_image(field):
            return replace(field, dedupe=True, stack=stack, stack_axis=stack_axis, codec=codec)
        return field
    if isinstance(space, spaces.Text):
        return Field((), str)
    if isinstance(space, spaces.Sequence):
        items = flatten({"": space_fields(space.feature_space)})
        if not any(map(is_variable_length, items.values())):
            ragged: Field | dict[str, Any] = nest(
                (p, Field((None, *f.shape), f.dtype)) for p, f in items.items()
            )[""]
            return ragged
    raise ArgumentError(
        f"{space} cannot be stored; use Box, Discrete, MultiDiscrete, MultiBinary, Text, Dict, Tuple, or a "
        "Sequence of numbers, through a wrapper if need be"
    )


def _parts(space: Any) -> list[tuple[str, Any, gymnasium.Space[Any]]]:
    """(field name, key, space) of each part."""
    keyed = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
    return [(str(key), key, part) for key, part in keyed]


def copied(space: gymnasium.Space[Any], value: Any, path: Path, is_batch: bool = False) -> Any:
    """A value, or a batch of them, in the space's dtypes. Environments and agents reuse their arrays."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        return {name: copied(part, value[key], (*path, name), is_batch) for name, key, part in _parts(space)}
    if isinstance(space, (spaces.Text, spaces.Sequence)) and is_batch:
        each = [flatten({"": copied(space, own, path)}) for own in value]
        return nest((key, object_array([own[key] for own in each])) for key in each[0])[""]
    if isinstance(space, spaces.Text):
        return value
    if isinstance(space, spaces.Sequence):
        items = space.feature_space
        return copied(items, value if space.stack else _stacked(items, value), path)
    return cast_exactly(format_path(path), as_array(format_path(path), value), np.dtype(space.dtype)).copy()


def _stacked(space: gymnasium.Space[Any], items: Any) -> Any:
    """A tuple of values as one batch."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        return {key: _stacked(part, [item[key] for item in items]) for _, key, part in _parts(space)}
    return list(items) or np.empty((0, *(space.shape or ())), space.dtype)
