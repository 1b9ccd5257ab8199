"""`Writer`: adds the steps of one or several environments to a task."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mmreplay._api.base.task import ended_ids
from mmreplay._api.handles import TaskHandle
from mmreplay._api.stream_appender import StreamAppender
from mmreplay._schema.conversion import checked_mask, checked_num_envs, count_steps, merge_keywords
from mmreplay._schema.jumps import AS_THE_TASK, CutPolicy
from mmreplay._util.arrays import Ids, as_ids, copy_to_host
from mmreplay._util.classes import Closing


class Writer(Closing):
    """Writes a stream of steps with its own open episode, or one stream for each of `num_envs` environments.

    `Task.writer` makes it. Give each thread its own writer, since the steps that one writer gets form one
    stream. A forked or unpickled copy starts new episodes.
    """

    def __init__(
        self,
        task: TaskHandle,
        num_envs: int | None = None,
        cutting: CutPolicy | None = None,
        after: ArrayLike | None = None,
        is_tasks_own: bool = False,
    ) -> None:
        self._task = task
        self._cutting = cutting or AS_THE_TASK
        self._num_envs = checked_num_envs(num_envs)
        self._all_envs = None if self._num_envs is None else np.arange(self._num_envs)
        self._appender = StreamAppender(task, self._num_envs or 1, self._cutting)
        # After a rewind, a writer goes on from where the writer of the same kind stood at the checkpoint.
        kind = "task" if is_tasks_own else f"writer({self._num_envs})"
        if after is None:
            task.buffer.writers.add(self._appender, task.name, kind)
        else:
            last_ids = as_ids(after).reshape(-1)
            task.buffer.writers.add_resumed(self._appender, task.name, kind, last_ids)
            self._appender.resume(last_ids)

    @property
    def num_envs(self) -> int | None:
        """The number of environments. It is None for a single one whose values have no axis for it."""
        return self._num_envs

    @property
    def last_ids(self) -> Any:
        """The id of the stream's newest step, or -1 if it has none. With `num_envs`, it is an array of ids.

        Pass it to `Task.writer` as `after=` to continue the open episodes with another writer.
        """
        ids = self._appender.last_ids()
        return int(ids[0]) if self._num_envs is None else ids

    def add(
        self, step: Mapping[str, Any] | None = None, /, *, where: ArrayLike | None = None, **values: Any
    ) -> Any:
        """Store one step, or with `num_envs` one step of each environment.

        Args:
            step: A mapping with a value for each field. With `num_envs`, each value has a leading axis of
                that length.
            where: A mask of the environments to store. The episodes of the others stay open.
            values: The same values as keywords.

        Returns:
            The step's id. With `num_envs` it is an array, which has -1 where `where` is false. In a task
            with a `keep`, a step that this call has not stored has -1 too.

        Raises:
            ArgumentError: A field is missing or unknown, or a value does not fit its shape or dtype.
            StorageError: The disk is full.

        Examples:
            >>> with buffer.task("vector").writer(3) as writer:
            ...     writer.add(obs=np.zeros((3, 4)), where=[True, False, True])
            array([ 0, -1,  1])
        """
        values = merge_keywords(step, values)
        if self._all_envs is not None:
            values, where = copy_to_host(values, where)
        mask = None if where is None else checked_mask(where, self._num_envs)
        if self._all_envs is None:
            return self._appender.add_one(values)
        count = len(self._all_envs)
        if mask is None:
            return self._appender.add_rows(values, count, self._all_envs)
        ids = np.full(count, -1)
        ids[mask] = self._appender.convert_and_add(values, (count,), np.flatnonzero(mask), mask)
        return ids

    def extend(self, steps: Mapping[str, Any] | None = None, /, **values: Any) -> Ids:
        """Store consecutive steps, which may span episodes. It stores all or none.

        Args:
            steps: A mapping with an array for each field. The steps lie along axis 0. With `num_envs`, the
                leading axes are (steps, num_envs).
            values: The same arrays as keywords.

        Returns:
            The steps' ids, with the same leading axes.

        Raises:
            ArgumentError: A field is missing or unknown, or its values do not fit its shape or dtype.
            StorageError: The disk is full.
        """
        (values,) = copy_to_host(merge_keywords(steps, values))
        count = count_steps(values)
        if self._all_envs is None:
            return self._appender.add_rows(values, count, envs=None)
        leading = (count, len(self._all_envs))
        return self._appender.convert_and_add(values, leading, np.tile(self._all_envs, count)).reshape(
            leading
        )

    def end_episode(self, where: ArrayLike | None = None) -> Any:
        """End the open episodes without setting a flag in the data.

        Args:
            where: A mask of the environments whose episodes end. By default they all do.

        Returns:
            The id of the episode's last step, or with `num_envs` one for each environment. It is -1 outside
            the mask, if there is no step, and if a `keep` has refused the episode.
        """
        mask = checked_mask(where, self._num_envs)
        return ended_ids(self._appender.end(mask), mask, self._num_envs)

    def close(self) -> None:
        """Stop writing, and leave the open episodes cut.

        The same happens when a writer is collected, or when its process dies.
        """
        self._appender.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Writer, (self._task, self._num_envs, self._cutting)

    def __repr__(self) -> str:
        envs = "" if self._num_envs is None else f", num_envs={self._num_envs}"
        return f"<mmreplay.Writer for task {self._task.name!r}{envs}>"
