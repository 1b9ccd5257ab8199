"""Durable versions of five replay buffers that are common in research code.

Each takes the buffer's directory, `path`, as its first argument, and resumes the steps that are stored there.
Each has a method `close()`, and keeps its mmreplay buffer in the attribute `buffer`. The calls
`buffer.checkpoint` and `buffer.rewind` save and restore all of a preset, with its random state.

Arrays are float32 unless a call says otherwise. Sampling from an empty or unknown task raises an error.
A preset's `load` reads the whole file into memory and runs no code from it. If it refuses the file or cannot
store it, the old steps stay.
"""

from typing import TYPE_CHECKING, Any

from mmreplay.presets._bootstrap import BootstrapReplayBuffer
from mmreplay.presets._environments import EnvironmentsReplayBuffer, Episode
from mmreplay.presets._experience import Experience
from mmreplay.presets._latent import LatentReplayBuffer

if TYPE_CHECKING:
    from mmreplay.presets._multiple import HistoryMultipleReplayBuffer, MultipleReplayBuffer

__all__ = [
    "BootstrapReplayBuffer",
    "EnvironmentsReplayBuffer",
    "Episode",
    "Experience",
    "HistoryMultipleReplayBuffer",
    "LatentReplayBuffer",
    "MultipleReplayBuffer",
]


def __getattr__(name: str) -> Any:
    # These two need Stable-Baselines3, and the others must work without it.
    if name not in ("HistoryMultipleReplayBuffer", "MultipleReplayBuffer"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from mmreplay.presets import _multiple

    return getattr(_multiple, name)
