"""Stable-Baselines3: a pickled ring buffer, whose arrays have the shape (size, environments, ...)."""

from collections.abc import Iterator

import numpy as np

from mmreplay.errors import FormatError
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.segment_columns import ring_order
from mmreplay.formats._reading.selecting import as_mapping

_NEEDED = {"buffer_size", "pos", "full", "observations", "actions", "dones"}
_ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


def recognises(context: ImportContext) -> bool:
    """Raise `FormatError` for a pickle of our own `DiskReplayBuffer`, which only points to its steps."""
    content = context.first_content()
    state = as_mapping(content)
    if getattr(content, "kind", "").endswith(".DiskReplayBuffer"):
        raise FormatError(f"{context.source.name} is a handle; its steps are in {state.get('path')}")
    return state.keys() >= _NEEDED | {"n_envs"}


def read(context: ImportContext) -> Iterator[Segment]:
    for where, content in context.contents():
        state = as_mapping(content)
        if missing := _NEEDED - state.keys():
            raise FormatError(f"{where} is no buffer of Stable-Baselines3: it lacks {min(missing)}")
        size, position = int(state["buffer_size"]), int(state["pos"])
        order = ring_order(position, size) if state["full"] else np.arange(position)
        arrays = {name: state[name] for name in _ARRAYS if state.get(name) is not None}
        if state.get("optimize_memory_usage"):
            # The oldest observation has been overwritten by the newest step's next observation.
            order = order[1:] if state["full"] else order
            arrays.pop("next_observations", None)
        if not state.get("handle_timeout_termination"):
            arrays.pop("timeouts", None)
        if state["actions"].dtype.kind == "f":
            context.note("actions are as the model stored them, scaled to [-1, 1]")
        columns = context.name_columns(arrays)
        envs = int(state.get("n_envs", 1))
        if {column.shape[:2] for column in columns.values()} != {(size, envs)}:
            raise FormatError(f"the arrays in {where} do not all begin with the axes ({size}, {envs})")
        for env in range(envs):
            yield Segment(columns.take_index(env, axis=1).take(order), where, may_hide_resets=True)
