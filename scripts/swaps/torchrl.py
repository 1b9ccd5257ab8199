"""Replaces TorchRL's two tensordict buffers with buffers on tasks."""

import re

import torchrl.data

import mmreplay as mr
from mmreplay.integrations.torchrl import replay_buffer
from swaps.plugin import new_path, opened


def on_a_task(*, storage=None, writer=None, alpha=None, beta=None, **options):
    """Take the arguments of a stock buffer, and call `replay_buffer` as a user would in their place."""
    path = new_path()
    storage, writer = (each() if callable(each) else each for each in (storage, writer))
    capacity = getattr(options.get("sampler") if storage is None else storage, "max_size", 0)
    buffer = mr.open(path, sync_every=None)
    opened.append(buffer)
    task = buffer.task("replay", capacity=capacity if 0 < capacity < 1e9 else None)
    if alpha is not None:
        task.prioritize(float(alpha))
        options["pick"] = mr.Prioritized(float(beta))
    if writer is not None and not type(writer).__name__.endswith("RoundRobinWriter"):
        options["writer"] = writer
    replay = replay_buffer(task, **options)
    if storage is not None and len(storage):
        replay.extend(storage[:])
    return replay


class StandIn(type):
    """A metaclass. Calling its class gives a buffer on a task, and `isinstance` sees the stock class."""

    def __call__(cls, **options):
        return on_a_task(**options)

    def __instancecheck__(cls, instance):
        return isinstance(instance, cls.__base__)


def swap():
    for name in ("TensorDictReplayBuffer", "TensorDictPrioritizedReplayBuffer"):
        stock = getattr(torchrl.data, name)
        metaclass = type("StandIn", (StandIn, type(stock)), {})
        stand_in = metaclass(name, (stock,), {})
        setattr(torchrl.data, name, stand_in)
        setattr(torchrl.data.replay_buffers, name, stand_in)


def may_use_a_buffer(parameters, source):
    return re.search(r"TensorDict\w*ReplayBuffer|self\._", parameters + source)
