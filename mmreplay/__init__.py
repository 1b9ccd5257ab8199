"""A crash-safe, memory-mapped replay buffer that is a plain Zarr directory.

Begin with `open`. Fields, views and picks can be pickled, and later releases load those pickles.
"""

from mmreplay import errors
from mmreplay._api.buffer import Buffer, open
from mmreplay._api.mix import Mix
from mmreplay._api.restore import repair, restore
from mmreplay._api.task import Task
from mmreplay._sampling.picks.prioritized import Prioritized
from mmreplay._sampling.picks.recent import Recent
from mmreplay._sampling.picks.shuffled import Shuffled
from mmreplay._sampling.views.episode import Episode
from mmreplay._sampling.views.future import Future
from mmreplay._sampling.views.hindsight import Hindsight
from mmreplay._sampling.views.history import History
from mmreplay._sampling.views.nstep import NStep
from mmreplay._sampling.views.offsets import Offsets
from mmreplay._sampling.views.sequence import Sequence
from mmreplay._schema.fields import Field
from mmreplay._schema.keep import Best, Reservoir
from mmreplay.errors import Error

__all__ = [
    "Best",
    "Buffer",
    "Episode",
    "Error",
    "Field",
    "Future",
    "Hindsight",
    "History",
    "Mix",
    "NStep",
    "Offsets",
    "Prioritized",
    "Recent",
    "Reservoir",
    "Sequence",
    "Shuffled",
    "Task",
    "errors",
    "open",
    "repair",
    "restore",
]
__version__ = "2.0.0"
