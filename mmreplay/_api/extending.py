"""`Extending`: the call `extend_from` of a local task."""

from typing import Any

from mmreplay._api.handles import TaskHandle
from mmreplay._api.selection import LocalSteps
from mmreplay._api.transfer import transfer
from mmreplay._util.arguments import checked_flag
from mmreplay.errors import ArgumentTypeError


class Extending:
    """The part of `Task` that copies steps into it."""

    _handle: TaskHandle

    def extend_from(self, source: Any, *, only_new: bool = False) -> int:
        """Copy the steps of a task or selection, with their episodes, streams and labels.

        Each step is checked against its checksum. An episode keeps its side of every split. If an episode
        lacks its beginning or any step in between, it is not a whole episode in the copy either.

        If this task has no fields, it takes the source's fields, `roles`, `ends` and `jumps`. If it has never
        had steps, it takes those of the source's attrs that it lacks. The steps are stored block by block,
        with their labels, so a call that fails or is killed leaves the first blocks.

        Args:
            source: Another local task or selection, of any buffer.
            only_new: Whether to leave out the steps that this task has already. Use it to finish a copy that
                was cut short, or to follow a source that grows. It takes memory for each step of this task.

        Returns:
            The number of steps that were copied.

        Raises:
            ArgumentError: The source is sharded, its steps do not fit this task's fields, or the two have
                different values for the attr `fps`.
            DamagedError: A step of the source is damaged. The message names it.
            RewoundError: Either buffer was rewound meanwhile. No step from after the rewind was copied.

        Examples:
            >>> best = task.select(episodes=lambda e: e["returns"] > 2000)
            >>> buffer.task("best").extend_from(best)
            30
            >>> buffer["best"].extend_from(best, only_new=True)
            0
        """
        if not isinstance(source, LocalSteps):
            raise ArgumentTypeError(f"extend_from copies a local task or selection, not {source!r:.60}")
        return transfer(source, self._handle, checked_flag("only_new", only_new))
