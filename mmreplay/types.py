"""The types of what calls take and return, for annotations. None is made or subclassed by hand."""

from mmreplay._base.arguments import Batch, Progress
from mmreplay._consumer import Consumer
from mmreplay._engine.copies.send import Backup
from mmreplay._engine.repair.verify import Damage
from mmreplay._sampling.picks import Pick
from mmreplay._sampling.prefetch import Batches
from mmreplay._sampling.views import View
from mmreplay._selection import Selection
from mmreplay._sources.sink import Sink
from mmreplay._sources.source import Source
from mmreplay._writer import Writer

__all__ = [
    "Backup",
    "Batch",
    "Batches",
    "Consumer",
    "Damage",
    "Pick",
    "Progress",
    "Selection",
    "Sink",
    "Source",
    "View",
    "Writer",
]
