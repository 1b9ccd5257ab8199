"""A crash-safe, memory-mapped replay buffer that is a plain Zarr directory."""

from mmreplay import errors
from mmreplay.buffer import Buffer, open
from mmreplay.copies import repair, restore
from mmreplay.errors import Error
from mmreplay.fields import Field
from mmreplay.sampling.hindsight import Hindsight
from mmreplay.sampling.picks import Prioritized, Recent
from mmreplay.sampling.shuffled import Shuffled
from mmreplay.sampling.views import Episode, History, NStep, Sequence
from mmreplay.task import Task
from mmreplay.writer import Writer

__all__ = [
    "Buffer",
    "Episode",
    "Error",
    "Field",
    "Hindsight",
    "History",
    "NStep",
    "Prioritized",
    "Recent",
    "Sequence",
    "Shuffled",
    "Task",
    "Writer",
    "errors",
    "open",
    "repair",
    "restore",
]
__version__ = "0.1.0"
