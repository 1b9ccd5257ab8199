"""A crash-safe, memory-mapped replay buffer that is a plain Zarr directory."""

from mmreplay import errors
from mmreplay.buffer import Buffer, open
from mmreplay.errors import Error
from mmreplay.fields import Field
from mmreplay.task import Task
from mmreplay.writer import Writer

__all__ = ["Buffer", "Error", "Field", "Task", "Writer", "errors", "open"]
__version__ = "0.1.0"
