"""Durable twins of five replay buffers that are common in research code.

Each takes `path` first, resumes when built again on it, and has `close()` and its `.buffer`.

Arrays are float32 unless said otherwise. An empty or unknown task is an error. A file that `load` refuses
changes nothing; files are read whole, into memory, and no code in them runs.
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
