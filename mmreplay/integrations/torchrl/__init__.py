"""A TorchRL replay buffer that keeps its steps in a task."""

import sys
from types import ModuleType

from mmreplay._util.imports import needing

with needing("torchrl>=0.15"):
    from torchrl.data import TensorDictReplayBuffer as _  # noqa: F401

from mmreplay.integrations.torchrl import _sampler, _sampler_config, _storage
from mmreplay.integrations.torchrl._buffer import replay_buffer

__all__ = ["replay_buffer"]

# A buffer that release 1 or 2 has pickled names these classes, in the modules `_parts` and `_habits`.
_stored_names = ModuleType("stored_names")
vars(_stored_names).update(
    TaskStorage=_storage.TaskStorage,
    TaskWriter=_storage.TaskWriter,
    TaskSampler=_sampler.TaskSampler,
    Habits=_sampler_config.SamplerConfig,
    Slices=_sampler_config.SliceSampling,
    Passes=_sampler_config.SamplingWithoutReplacement,
)
sys.modules[f"{__name__}._parts"] = sys.modules[f"{__name__}._habits"] = _stored_names
