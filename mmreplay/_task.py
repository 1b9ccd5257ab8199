"""A task: one log of steps with its own fields and capacity."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike

from mmreplay._base.arguments import (
    Array,
    Batch,
    Ids,
    Path,
    as_ids,
    field_path,
    flatten,
    label,
    nest,
    real_number,
    whole_number,
)
from mmreplay._base.conversion import conform, conform_priorities, merged
from mmreplay._base.fields import Field, checked_fields
from mmreplay._base.flags import flag_paths
from mmreplay._base.jumps import JumpDetector
from mmreplay._base.public import Public
from mmreplay._base.retries import Moved
from mmreplay._base.waiting import wait_for_steps
from mmreplay._engine.durability import schema
from mmreplay._engine.live import updates
from mmreplay._engine.live.episodes import list_episodes
from mmreplay._engine.live.log import Log
from mmreplay._engine.live.statistics import field_statistics
from mmreplay._format.names import escape
from mmreplay._format.record import MAX_ALPHA
from mmreplay._handles import TaskHandle
from mmreplay._sampling.batches import MAX_BATCH, Request, read, sample_task
from mmreplay._sampling.columns import FieldNames
from mmreplay._sampling.picks import Pick
from mmreplay._sampling.prefetch import Batches
from mmreplay._sampling.views import View
from mmreplay._writer import Writer
from mmreplay.errors import ArgumentError, DamagedError, StorageWarning

_LONGEST_NAP_S = 0.02


class Task(metaclass=Public):
    """The steps with ids from `start` to `stop`, whichever process wrote them. Made by `Buffer.task`.

    Safe between threads and across `fork`; it pickles as its buffer's path and mode. `add`, `extend` and
    `end_episode` write one stream: for several environments or threads, see `writer`.
    """

    def __init__(self, handle: TaskHandle) -> None:
        self._handle = handle
        self._writer = Writer(handle)

    # What it is

    @property
    def name(self) -> str:
        return self._handle.name

    @property
    def id(self) -> int:
        """A small integer that the buffer never gives to another task."""
        return self._handle.id

    @property
    def start(self) -> int:
        """The id of the oldest stored step."""
        return self._handle.log().cursor.bounds()[0]

    @property
    def stop(self) -> int:
        """The id that the next step will get: the number of steps ever added."""
        return self._handle.log().cursor.bounds()[1]

    def __len__(self) -> int:
        start, stop = self._handle.log().cursor.bounds()
        return stop - start

    def __bool__(self) -> bool:
        """True even when empty, so that `task or other` means what it seems to."""
        return True

    @property
    def capacity(self) -> int | None:
        return self._handle.log().capacity

    @property
    def fields(self) -> dict[str, Any]:
        """The fields, nested like a step. Empty until they are declared or inferred."""
        return nest(self._handle.log().fields.items())

    @property
    def attrs(self) -> dict[str, Any]:
        """A copy of the attrs that the task was created with. Changing the copy changes nothing."""
        return copy.deepcopy(self._handle.log().attrs)

    @property
    def alpha(self) -> float | None:
        """The exponent of the priorities, or None if the task has none."""
        return self._handle.log().alpha

    def disk_bytes(self) -> int:
        """The disk space that the task's files take."""
        self._handle.log()
        return self._handle.handle.store.root.disk_bytes(escape(self.name))

    # Writing

    def add(self, step: Mapping[str, Any] | None = None, /, **values: Any) -> int:
        """Store one step, given as a mapping or as keywords, and return its id."""
        return self._writer._add_one(values if step is None else merged(step, values))

    def extend(self, steps: Mapping[str, Any] | None = None, /, **values: Any) -> Ids:
        """Store consecutive steps of one environment, given along axis 0, all or none. Returns their ids."""
        return self._writer.extend(steps, **values)

    def end_episode(self) -> None:
        """End the open episode, if any, without a flag in the data."""
        self._writer.end_episode()

    def writer(
        self, num_envs: int | None = None, *, cut_on_jump: bool = False, after: ArrayLike | None = None
    ) -> Writer:
        """A further stream with its own open episode; with `num_envs`, one for each environment.

        With `cut_on_jump`, an `obs` that differs from its stream's last `next_obs` starts a new episode.
        `after` is the `last_ids` of a writer that is gone: its open episodes go on. That is right only if
        the environments, too, go on from where they were.
        """
        log = self._handle.refresh(writing=True)
        writer = Writer(self._handle, num_envs, JumpDetector if cut_on_jump else None)
        if after is not None:
            writer._resume(after)
        for path, column in log.packed.items():
            most_envs = column.array.rows_kept_behind // column.field.stack
            if column.field.dedupe and (writer.num_envs or 1) > most_envs:
                warnings.warn(
                    f"{label(path)} of task {self.name!r} is fully deduplicated for up to {most_envs} "
                    f"environments, not {num_envs}, and will take more disk; give a new task more capacity",
                    StorageWarning,
                    stacklevel=2,
                )
                break
        return writer

    # Changing what is stored

    def update(self, ids: ArrayLike, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Overwrite mutable fields with (*ids.shape, *shape) values. Evicted ids and -1 are skipped."""
        steps, leaves = as_ids(ids), flatten(merged(values, more))

        def write(log: Log) -> None:
            fields = {path: field for path, field in log.fields.items() if path in leaves}
            for path in leaves:
                if log.paths_under(path) != [path] or not log.fields[path].mutable:
                    raise ArgumentError(
                        f"{label(path)} of task {log.name!r} is not mutable; declare it with mutable=True"
                    )
            for path in flag_paths(leaves):
                text = f"updating {path[0]} does not move the ends of episodes; pass the right flags to add."
                log.notices.tell({("update", path[0]): text})
            updates.update_fields(log, steps, conform(leaves, steps.shape, fields, log.notices))

        self._handle.writing(write)

    def prioritize(self, alpha: float = 0.6) -> None:
        """Switch priorities on, for `Prioritized`. Stored steps start at 1; calling it again does nothing."""
        alpha = real_number("alpha", alpha, 0, MAX_ALPHA)
        if self.alpha is None:
            self._handle.change(schema.prioritize, alpha)
        if self.alpha != alpha:
            raise ArgumentError(
                f"alpha is {alpha}, but task {self.name!r} has priorities with alpha {self.alpha}"
            )

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Set priorities: one for each id, or one for each window of ids. Evicted ids and -1 are skipped."""
        self._handle.writing(updates.update_priorities, *conform_priorities(ids, priorities))

    def resize(self, capacity: int | None) -> None:
        """Keep the newest `capacity` steps from now on; None keeps all. Evicted steps do not come back."""
        capacity = None if capacity is None else whole_number("capacity", capacity, 1)
        self._handle.handle.store.resize(self.name, self.id, capacity)

    def clear(self) -> None:
        """Evict every step. Ids go on from `stop`."""
        self._handle.handle.store.clear(self.name, self.id)

    def add_field(
        self,
        name: str | Path,
        field: Field | Mapping[str, Any],
        values: Any = None,
        *,
        start: int | None = None,
    ) -> None:
        """Add a field, or a group of them. The stored steps get `values`, oldest first, or the default.

        If others may be writing, pass as `start` the id that the first value belongs to: should that step
        have been evicted meanwhile, the call is refused. Writers wait during the call, and must then pass the
        new field unless it has a default.
        """
        first = self.start if start is None else whole_number("start", start, 0)
        path = field_path(name)
        fields = checked_fields(nest([(path, field)]))
        leaves = {} if values is None else flatten(nest([(path, values)]))
        given = {
            path: field
            for path, field in fields.items()
            if path in leaves or not leaves.keys() <= fields.keys()
        }

        def rows_for(oldest: int, stop: int) -> dict[Path, Array]:
            if leaves and oldest != first:
                raise ArgumentError(
                    f"the values begin at step {first}, but task {self.name!r} now begins at step "
                    f"{oldest}; pause the writers, or add a mutable field and fill it with update"
                )
            return conform(leaves, (stop - oldest,), given, self._handle.last_log.notices)

        self._handle.change(schema.add_fields, fields, rows_for)

    def drop_field(self, name: str | Path) -> None:
        """Delete a field, or a group of them. Writers wait meanwhile, and must then leave it out."""
        self._handle.change(schema.drop_fields, field_path(name))

    # Reading

    def sample(
        self,
        n: int,
        *,
        view: View | None = None,
        pick: Pick | None = None,
        fields: FieldNames = None,
        out: Batch | None = None,
    ) -> Batch:
        """Draw a batch: an (n, *shape) array for each field, and "ids".

        `pick` chooses the steps (by default uniformly, with replacement), and `view` builds windows round
        them. `fields` limits the batch to some fields. `out` is an earlier batch to fill again.
        """
        handle = self._handle
        if fields is None and out is None and type(n) is int and 0 <= n < MAX_BATCH:
            # The commonest calls go straight to the kernel. Whatever is amiss, the long way sorts out.
            batch, random = None, handle.handle.random
            try:
                if view is None and pick is None:
                    batch = handle.last_log.everything.sample(random, n)
                elif view is None and isinstance(pick, Pick):
                    batch = pick._shortcut(handle.log(), random, n)
                elif pick is None and isinstance(view, View):
                    batch = view._shortcut(handle.log(), random, n)
            except (Moved, DamagedError):
                pass
            if batch is not None:
                return batch
        request = Request(handle.handle.random, view, pick, fields, out)
        return handle.reading(sample_task, request, whole_number("n", n, 0, MAX_BATCH))

    def batches(
        self,
        n: int,
        *,
        view: View | None = None,
        pick: Pick | None = None,
        fields: FieldNames = None,
        prefetch: int = 2,
        replay_ratio: float | None = None,
        tolerance: float = 0,
        sampled: int | None = None,
    ) -> Batches:
        """An endless iterator of `sample(n, ...)`, with up to `prefetch` batches drawn ahead by a thread.

        With `replay_ratio`, it waits for the writers rather than draw more than `replay_ratio * stop +
        tolerance` rows in all. `sampled` is the iterator's count of them from an earlier run.
        """
        n = whole_number("n", n, 0, MAX_BATCH)
        names = Request(self._handle.handle.random, view, pick, fields).prefixes
        return Batches(
            lambda: self.sample(n, view=view, pick=pick, fields=names),
            n,
            lambda: self._handle.log().cursor.bounds(),
            prefetch,
            replay_ratio,
            tolerance,
            sampled,
        )

    def read(
        self, ids: ArrayLike | None = None, *, view: View | None = None, fields: FieldNames = None
    ) -> Batch:
        """The steps with those ids, in their shape; without `ids`, all stored steps, oldest first.

        With `view`, the windows that start there; without `ids`, all that exist.
        """
        request = Request(self._handle.handle.random, view, fields=fields)
        if ids is None:
            return self._handle.scanning(read, request, None)
        return self._handle.reading(read, request, as_ids(ids))

    def stats(self, name: str | Path) -> dict[str, Any]:
        """The "mean", "std", "min" and "max" of each element of a field, over all stored steps.

        For a group, those of each of its fields. It reads the field once, in bounded memory.
        """
        return self._handle.scanning(field_statistics, field_path(name))

    def episodes(self) -> dict[str, Array]:
        """The ended, wholly stored episodes: arrays "first_ids", "lengths", "returns" and "terminated"."""
        return self._handle.scanning(list_episodes)

    def wait(self, min_steps: int, timeout: float | None = None) -> None:
        """Block until `min_steps` steps are stored. Raises a TimeoutError after `timeout` seconds."""
        wait_for_steps(self.name, lambda: (len(self), self.capacity), min_steps, timeout, _LONGEST_NAP_S)

    def __reduce__(self) -> tuple[Any, ...]:
        return Task, (self._handle,)

    def __repr__(self) -> str:
        return f"<mmreplay.Task {self.name!r} in {self._handle.handle.path}>"
