"""`Editable`: the calls that erase and correct the steps of a local or a sharded task."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike

from mmreplay._schema.conversion import merge_keywords
from mmreplay._util.arguments import checked_flag
from mmreplay._util.arrays import Ids, as_ids, copy_to_host
from mmreplay._util.classes import PicklesByPublicName
from mmreplay._util.trees import Path, flatten
from mmreplay.errors import ArgumentError


@dataclass(frozen=True)
class Purge(metaclass=PicklesByPublicName):
    """What `Task.purge` reports.

    Attributes:
        steps: How many steps the call has erased.
        checkpoints: The ids of the buffer's checkpoints that still hold erased steps, also those of earlier
            calls.
        dropped_checkpoints: The ids of those that held some, and that the call has deleted.
    """

    steps: int
    checkpoints: tuple[str, ...] = ()
    dropped_checkpoints: tuple[str, ...] = ()


class Editable:
    """The part of a task that erases and corrects stored steps."""

    @abstractmethod
    def _purge(self, drop_checkpoints: bool, dry_run: bool) -> Purge:
        """Do the work of `purge`."""

    @abstractmethod
    def _rewrite(self, ids: Ids, leaves: dict[Path, Any]) -> int:
        """Do the work of `rewrite`. `leaves` has the new values by the field's path."""

    def purge(self, *, drop_checkpoints: bool = False, dry_run: bool = False) -> Purge:
        """Erase every discarded step for good, and give its disk space back. Other steps keep their ids.

        The steps' values and labels leave the buffer's files, and so does what is left there of evicted
        steps. Snapshots and backups stay as they are, and so do the checkpoints that have those steps.

        It copies the chunks that hold such steps, one at a time, while other processes go on. If it is killed
        or fails, the steps are either all still discarded or all unreadable. Call it again to finish.

        Args:
            drop_checkpoints: Whether to delete the checkpoints in the buffer that hold erased steps.
            dry_run: Whether only to report what the call would do.

        Returns:
            The number of steps that were erased, and the checkpoints that hold erased steps.

        Raises:
            StorageError: The disk has no room for one more chunk.

        Examples:
            >>> task.discard(15)
            >>> task.purge()
            Purge(steps=10, checkpoints=(), dropped_checkpoints=())
        """
        return self._purge(
            checked_flag("drop_checkpoints", drop_checkpoints), checked_flag("dry_run", dry_run)
        )

    def rewrite(self, ids: ArrayLike, values: Mapping[str, Any] | None = None, /, **more: Any) -> int:
        """Correct stored values of any fields but the flags, wholly or not at all, and durably.

        It copies each chunk that changes, and writers wait meanwhile. So put many corrections into one call,
        and use a mutable field and `update` for values that change often. Snapshots, checkpoints and backups
        keep the old values. On shards, each shard's part of the call happens wholly or not at all.

        Args:
            ids: The steps' ids, in any shape. Evicted ids, erased ids and -1 are skipped.
            values: A mapping with an (*ids.shape, *shape) array for each field, or with one value for all.
            more: The same values as keywords.

        Returns:
            The number of steps that have got the values.

        Raises:
            ArgumentError: A value does not fit its field, or the field is a flag. Or an `obs` would no longer
                be the `next_obs` of the step before, and the task does not allow jumps.
            IdError: An id was never given out.
            StorageError: The disk has no room for the chunks that change.

        Examples:
            >>> task.rewrite([3, 4], rewards=[1.0, 2.0])
            2
        """
        ids, given = copy_to_host(ids, merge_keywords(values, more))
        if not given:
            raise ArgumentError('no value was given; pass one, such as instruction="stack the cups"')
        return self._rewrite(as_ids(ids), flatten(given))
