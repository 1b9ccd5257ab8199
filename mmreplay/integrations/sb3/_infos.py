"""An environment's `info` as text, since a buffer holds no pickles. Only data can be stored."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from mmreplay.errors import ArgumentTypeError

_DEEPEST = 32


def encoded(info: Mapping[str, Any]) -> str:
    # Stable-Baselines3 adds it, and it is stored as next_obs.
    return json.dumps(_plain({k: v for k, v in info.items() if k != "terminal_observation"}, "info", 0))


def decoded(text: str) -> dict[str, Any]:
    return json.loads(text, object_hook=_restored) if text else {}


def _plain(value: Any, name: str, depth: int) -> Any:
    """Whatever JSON would change becomes an object whose one key says what it was."""
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufU":
        return {"array": [value.dtype.str, value.shape, value.ravel().tolist()]}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, Mapping) and depth < _DEEPEST:
        pairs = [[_plain(each, f"{name}[{item[0]!r}]", depth + 1) for each in item] for item in value.items()]
        return {"dict": pairs}
    if isinstance(value, (list, tuple)) and depth < _DEEPEST:
        items = [_plain(item, name, depth + 1) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    raise ArgumentTypeError(
        f"{name:.200} is a {type(value).__name__}, and copy_info_dict stores only numbers, text and arrays, "
        f"in lists and dicts up to {_DEEPEST} deep; have the environment leave it out"
    )


def _restored(tagged: dict[str, Any]) -> Any:
    ((kind, content),) = tagged.items()
    if kind == "array":
        return np.array(content[2], content[0]).reshape(content[1])[()]
    return dict(content) if kind == "dict" else tuple(content)
