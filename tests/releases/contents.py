"""Collect all that a buffer shows its users as flat arrays, so that releases can be compared."""

import json

import numpy as np

import mmreplay as mr
from tests.helpers import nested_items


def described(field):
    """Return a field's settings as JSON data."""
    options = ("shape", "mutable", "codec", "dedupe", "stack", "stack_axis")
    default = None if field.default is None else repr(field.default.tolist())
    return [field.dtype.name, default, *(getattr(field, name) for name in options)]


def contents(buffer):
    """Return the facts, steps, episodes, windows and weights of every task, by a path of names."""
    found = {"tasks": np.array(buffer.tasks)}
    for name in buffer.tasks:
        task = buffer[name]
        fields = {path: described(field) for path, field in nested_items(task.fields)}
        facts = [task.id, task.start, task.stop, task.capacity, task.alpha, task.attrs, fields]
        parts = {"facts": np.array(json.dumps(facts)), "steps": task.read(), "episodes": task.episodes()}
        if len(task):
            parts["windows"] = task.read(view=mr.Sequence(3, pad=True, cross_episodes=True), fields=())
        if task.alpha is not None:
            batch = task.sample(20_000, pick=mr.Prioritized(beta=1), fields=())
            ids, rows = np.unique(batch["ids"], return_index=True)
            parts["priorities"] = {"ids": ids, "weights": batch["weights"][rows].round(4)}
        if name in ("arm", "ends any", "ends all"):  # They use what came after release 1.
            places = task._handle.log().consumers.now()
            parts |= {
                "all episodes": task.episodes(all=True),
                "more": np.array(json.dumps([task.ends, places])),
            }
            parts |= {"all steps": task.read(np.arange(task.start, task.stop))}
        found |= dict(nested_items(parts, f"{name}/"))
    # An npz cannot hold NumPy's text of any length.
    return {key: narrowest(value) for key, value in found.items()}


def narrowest(values):
    """Give an array of text the fixed width of its longest value. Other arrays stay as they are."""
    return np.array(values.tolist(), str) if values.dtype.kind in "TUO" else values
