"""`Extending`: the call `extend_from` of a local task."""

from collections.abc import Callable, Mapping
from typing import Any

from mmreplay._api.episode_transfer import transfer_episodes
from mmreplay._api.handles import TaskHandle
from mmreplay._api.selection import LocalSteps
from mmreplay._api.transfer import transfer
from mmreplay._util.arguments import checked_flag
from mmreplay.errors import ArgumentError, ArgumentTypeError


class Extending:
    """The part of `Task` that copies steps into it."""

    _handle: TaskHandle

    def extend_from(
        self,
        source: Any,
        *,
        only_new: bool = False,
        join: bool = False,
        transform: Callable[[dict[str, Any]], Mapping[str, Any] | None] | None = None,
    ) -> int:
        """Copy the steps of a task or selection, with their episodes, streams and labels.

        Each step is checked against its checksum. An episode keeps its side of every split. If an episode
        lacks its beginning or any step in between, it is not a whole episode in the copy either.

        If this task has no fields, it takes the source's fields, `roles`, `ends` and `jumps`. If it has never
        had steps, it takes those of the source's attrs that it lacks. The steps are stored block by block,
        with their labels, so a call that fails or is killed leaves the first blocks.

        With `join` or `transform`, the copy holds one episode in memory at a time, and stores each wholly or
        not at all, as a stream of its own. These rules then apply as well:

        - An episode that is open, cut or partly evicted is never joined. Each run of its selected steps is
          transformed and copied by itself. To leave those episodes out, select with `episodes=True`.
        - An episode in which `obs` would not be the `next_obs` of the step before is refused, unless this
          task has `jumps="allow"`.
        - If the steps are thinned regularly, the source's `fps` counts as lowered to match. If the new rate
          cannot be told, this task keeps its own `fps`, and takes none from the source.
        - With `only_new`, an open episode is left for a later call. An episode that this task has from any
          transform is not transformed again.

        A task with a `keep` is offered each whole episode, or with `unit="step"` each step, in that way too.

        Args:
            source: Another local task or selection, of any buffer.
            only_new: Whether to leave out the steps that this task has already. Use it to finish a copy that
                was cut short, or to follow a source that grows. It takes memory for each step of this task.
            join: Whether the selected steps of each whole episode become one whole episode. It is terminated
                only if its terminal step is among them. Images are not encoded again.
            transform: A function that gets one episode's arrays, as `read` gives them but without "ids". It
                returns a dict of arrays with any fields and any length, or None to leave the episode out.
                Images whose pixels it does not change are not encoded again. If this task has no fields, it
                takes the source's `Field` for each value that still fits it, and infers the others.

        Returns:
            The number of steps that were stored.

        Raises:
            ArgumentError: The source is sharded, its steps do not fit this task's fields, or the two have
                different values for the attr `fps`. It is also raised, with the episode's first id, if
                `transform` raises or its result cannot be stored as one episode.
            AmbiguityError: With `join` or `transform`, it is not known where the source's episodes end.
            DamagedError: A step of the source is damaged. The message names it.
            RewoundError: Either buffer was rewound meanwhile. No step from after the rewind was copied.

        Examples:
            >>> best = task.select(episodes=lambda e: e["returns"] > 2000)
            >>> buffer.task("best").extend_from(best)
            30
            >>> buffer["best"].extend_from(best, only_new=True)
            0
            >>> every_second = task.select(lambda steps: steps["episode_positions"] % 2 == 0)
            >>> def keep_states(episode):
            ...     return {"state": episode["obs"], "actions": episode["actions"]}
            >>> buffer.task("slow").extend_from(every_second, join=True, transform=keep_states)
            50
            >>> buffer["slow"].episodes()["lengths"][:3]
            array([5, 5, 5])
        """
        if not isinstance(source, LocalSteps):
            raise ArgumentTypeError(f"extend_from copies a local task or selection, not {source!r:.60}")
        if transform is not None and not callable(transform):
            raise ArgumentTypeError(f"transform must be a function of one episode, not {transform!r:.60}")
        only_new, join = checked_flag("only_new", only_new), checked_flag("join", join)
        has_keep = self._handle.log().retention is not None
        if has_keep and only_new:
            raise ArgumentError(
                f"only_new cannot work for task {self._handle.name!r}, since a task with a `keep` does not "
                "remember what it has refused; select the episodes that are new"
            )
        if join or transform is not None or has_keep:
            return transfer_episodes(source, self._handle, only_new, join, transform)
        return transfer(source, self._handle, only_new)
