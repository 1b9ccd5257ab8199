"""Encodes an environment's `info` as JSON text for `DiskHerReplayBuffer`, since a buffer holds no pickles.

JSON would turn a tuple into a list and a dict's keys into text, and it has no arrays. So each of these is
written as an object with one key, "tuple", "dict" or "array", which says what the value was.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from mmreplay.errors import ArgumentTypeError

_MAX_DEPTH = 32


def encode_info(info: Mapping[str, Any]) -> str:
    # Stable-Baselines3 adds "terminal_observation", which is stored as next_obs already.
    kept = {key: value for key, value in info.items() if key != "terminal_observation"}
    return json.dumps(_to_json(kept, "info", 0))


def decode_info(text: str) -> dict[str, Any]:
    return json.loads(text, object_hook=_from_json) if text else {}


def _to_json(value: Any, name: str, depth: int) -> Any:
    """Return the value as data that JSON keeps as it is. `name` names the value in the error."""
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufU":
        return {"array": [value.dtype.str, value.shape, value.ravel().tolist()]}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, Mapping) and depth < _MAX_DEPTH:
        pairs = [
            [_to_json(each, f"{name}[{item[0]!r}]", depth + 1) for each in item] for item in value.items()
        ]
        return {"dict": pairs}
    if isinstance(value, (list, tuple)) and depth < _MAX_DEPTH:
        items = [_to_json(item, name, depth + 1) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    raise ArgumentTypeError(
        f"{name:.200} is a {type(value).__name__}, and copy_info_dict stores only numbers, text and arrays, "
        f"in lists and dicts up to {_MAX_DEPTH} deep; have the environment leave it out"
    )


def _from_json(tagged: dict[str, Any]) -> Any:
    ((kind, content),) = tagged.items()
    if kind == "array":
        dtype, shape, values = content
        return np.array(values, dtype).reshape(shape)[()]  # Without axes, it becomes a scalar.
    return dict(content) if kind == "dict" else tuple(content)
