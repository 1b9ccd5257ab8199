"""The types of what calls take and return. Use them in annotations; do not create or subclass them."""

from mmreplay._api.base.editing import Purge
from mmreplay._api.base.source import Source
from mmreplay._api.base.task import Sink
from mmreplay._api.checkpoint import Checkpoint
from mmreplay._api.consumer import Consumer
from mmreplay._api.selection import Selection
from mmreplay._api.writer import Writer
from mmreplay._engine.copies.buffers.backup import Backup
from mmreplay._engine.repair.verify import Damage
from mmreplay._sampling.picks.pick import Pick
from mmreplay._sampling.prefetch import Batches
from mmreplay._sampling.views.view import View
from mmreplay._util.arguments import Progress
from mmreplay._util.trees import Batch

__all__ = [
    "Backup",
    "Batch",
    "Batches",
    "Checkpoint",
    "Consumer",
    "Damage",
    "Pick",
    "Progress",
    "Purge",
    "Selection",
    "Sink",
    "Source",
    "View",
    "Writer",
]
