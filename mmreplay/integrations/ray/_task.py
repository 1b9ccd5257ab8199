"""A task whose steps lie on all shards."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import ArrayLike

from mmreplay._base.arguments import Array, Batch, Ids, Path, as_ids, flatten, nest, whole_number
from mmreplay._base.conversion import conform, conform_priorities, merged
from mmreplay._base.fields import Field
from mmreplay._base.notices import Notices
from mmreplay._base.waiting import wait_for_steps
from mmreplay._sampling.batches import MAX_BATCH, Request
from mmreplay._sampling.columns import FieldNames
from mmreplay._sampling.picks import Pick
from mmreplay._sampling.prefetch import Batches
from mmreplay._sampling.views import View
from mmreplay.errors import ArgumentError, Error, IdError, UnknownTaskError
from mmreplay.integrations.ray import _ids as cluster_ids
from mmreplay.integrations.ray._batches import draw_batches, gather
from mmreplay.integrations.ray._cluster import Cluster
from mmreplay.integrations.ray._drawing import Drawer, Piece
from mmreplay.integrations.ray._shard import Facts
from mmreplay.integrations.ray._writer import ShardedWriter

_NAP_S = 0.05


class ShardedTask:
    """Like `Task`, and made by `ShardedBuffer.task`. It can be passed to Ray's tasks and actors.

    Reading first sends the steps that this object's own `add` is holding back.
    """

    def __init__(
        self, drawer: Drawer, cluster: Cluster, name: str, id: int, fields: dict[Path, Field]
    ) -> None:
        self._drawer, self._cluster, self.name, self.id, self._fields = drawer, cluster, name, id, fields
        self._notices = Notices(name)
        self._writer = ShardedWriter(self)
        self._writers = WeakSet[ShardedWriter]()

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardedTask, (self._drawer, self._cluster, self.name, self.id, self._fields)

    def __repr__(self) -> str:
        return f"<mmreplay ShardedTask {self.name!r} in {self._cluster.path}>"

    # What it is

    def _facts(self, of_all: bool = False) -> dict[int, Facts]:
        answers = self._cluster.ask(("facts", self.name), of_all=of_all)
        if not (
            found := {number: facts for number, facts in answers.items() if facts and facts.id == self.id}
        ):
            raise UnknownTaskError(f"task {self.name!r} was dropped from {self._cluster.path}")
        return found

    def _known_fields(self) -> dict[Path, Field]:
        self._fields = self._fields or next(
            (facts.fields for facts in self._facts().values() if facts.fields), {}
        )
        return self._fields

    def _define(self, fields: dict[Path, Field]) -> dict[Path, Field]:
        """The first shard that answers decides between clients that try at once."""
        first = min(self._facts())
        facts: Facts = self._cluster.ask({first: ("define", self.name, fields)}, of_all=True)[first]
        self._fields = facts.fields
        return self._fields

    def sizes(self) -> dict[int, int]:
        """The stored steps of each shard that answers."""
        self._writer._send_quietly()
        return {number: facts.stop - facts.start for number, facts in self._facts().items()}

    def __len__(self) -> int:
        return sum(self.sizes().values())

    def __bool__(self) -> bool:
        return True

    @property
    def capacity(self) -> int | None:
        return sum(facts.capacity or 0 for facts in self._facts(of_all=True).values()) or None

    @property
    def fields(self) -> dict[str, Any]:
        return nest(self._known_fields().items())

    @property
    def attrs(self) -> dict[str, Any]:
        return self._facts().popitem()[1].attrs

    @property
    def alpha(self) -> float | None:
        return self._facts().popitem()[1].alpha

    # Writing

    def add(self, step: Mapping[str, Any] | None = None, /, **values: Any) -> None:
        self._writer.add(merged(step, values))

    def extend(self, steps: Mapping[str, Any] | None = None, /, **values: Any) -> Ids:
        return self._writer.extend(steps, **values)

    def end_episode(self) -> None:
        self._writer.end_episode()

    def flush(self) -> None:
        """Have the steps of this object and of its writers acknowledged."""
        each([self._writer.flush, *(writer._flush_for_another for writer in list(self._writers))])

    def writer(
        self, num_envs: int | None = None, *, cut_on_jump: bool = False, shard: int | None = None
    ) -> ShardedWriter:
        """Its streams go to `shard`, or else to one on the node where it is used, or else to any."""
        self._writers.add(writer := ShardedWriter(self, num_envs, cut_on_jump, shard))
        return writer

    def clear(self) -> None:
        self.flush()
        self._cluster.ask(("on_task", self.name, "clear"), of_all=True, patient=True)

    def prioritize(self, alpha: float = 0.6) -> None:
        if any(facts.alpha != alpha for facts in self._facts().values()):
            self._cluster.ask(("on_task", self.name, "prioritize", alpha), of_all=True, patient=True)

    def update(self, ids: ArrayLike, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        steps, leaves = as_ids(ids), flatten(merged(values, more))
        fields = {path: field for path, field in self._known_fields().items() if path in leaves}
        rows = conform(leaves, steps.shape, fields, self._notices)
        self._cluster.ask(
            {
                shard: (
                    "on_task",
                    self.name,
                    "update",
                    own,
                    nest((path, a[places]) for path, a in rows.items()),
                )
                for shard, places, own in self._by_shard(steps.ravel())
            }
        )

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        steps, values = (array.ravel() for array in conform_priorities(ids, priorities))
        if not (np.isfinite(values) & (values >= 0))[steps >= 0].all():
            raise ArgumentError(
                "priorities must be finite and at least 0; pass abs(error) plus a small constant"
            )
        self._cluster.ask(
            {
                shard: ("on_task", self.name, "update_priorities", own, values[places])
                for shard, places, own in self._by_shard(steps)
            }
        )

    def _by_shard(self, ids: Ids, least: int = -1) -> Iterator[tuple[int, Ids, Ids]]:
        """(shard, the places of its ids, those in the shard)."""
        shards, steps = cluster_ids.split(ids)
        if (odd := (ids < least) | (shards >= self._cluster.count)).any():
            raise IdError(f"step {ids[odd][0]} does not exist; the buffer has {self._cluster.count} shards")
        for shard in np.unique(shards[shards >= 0]).tolist():
            yield shard, (places := np.flatnonzero(shards == shard)), steps[places]

    # Reading

    def _draw(self, n: int, request: Request, batches: int) -> list[Batch]:
        return draw_batches(self._drawer, request, [[self.name]], lambda: [n], batches, None)

    def sample(
        self, n: int, *, view: View | None = None, pick: Pick | None = None, fields: FieldNames = None
    ) -> Batch:
        self._writer._send_quietly()
        return self._draw(
            whole_number("n", n, 1, MAX_BATCH), Request(self._drawer.random, view, pick, fields), 1
        )[0]

    def batches(
        self,
        n: int,
        *,
        view: View | None = None,
        pick: Pick | None = None,
        fields: FieldNames = None,
        prefetch: int = 16,
        replay_ratio: float | None = None,
        tolerance: float = 0,
        sampled: int | None = None,
    ) -> Batches:
        """Like `Task.batches`. `prefetch` batches are fetched in the same calls, which makes it fast."""
        self._writer._send_quietly()
        n, request = whole_number("n", n, 1, MAX_BATCH), Request(self._drawer.random, view, pick, fields)
        sample = one_by_one(lambda: self._draw(n, request, max(prefetch, 1)))
        return Batches(sample, n, totals(lambda: [self]), prefetch, replay_ratio, tolerance, sampled)

    def read(
        self, ids: ArrayLike | None = None, *, view: View | None = None, fields: FieldNames = None
    ) -> Batch:
        """Without `ids`, all steps, shard by shard."""
        self._writer._send_quietly()
        request = Request(self._drawer.random, view, None, fields)
        steps = None if ids is None else as_ids(ids)
        wanted = (
            dict.fromkeys(range(self._cluster.count), (None, None))
            if steps is None
            else {shard: (places, own) for shard, places, own in self._by_shard(steps.ravel(), least=0)}
        )
        calls = {
            shard: ("read", self.name, own, view, request.prefixes) for shard, (_, own) in wanted.items()
        }
        placed, count = [], 0
        for shard, batch in sorted(self._cluster.ask(calls, of_all=steps is not None, patient=True).items()):
            if size := len(batch["ids"]):
                places = np.arange(count, count + size) if (given := wanted[shard][0]) is None else given
                placed.append((Piece(self.name, batch, places), places))
                count += size
        arrays = gather(placed, count, request.view) or {("ids",): np.empty(0, np.int64)}
        leading = (count,) if steps is None else steps.shape
        return nest((path, array.reshape(*leading, *array.shape[1:])) for path, array in arrays.items())

    def episodes(self) -> dict[str, Array]:
        self._writer._send_quietly()
        answers = self._cluster.ask(("on_task", self.name, "episodes"), patient=True)
        parts = [
            own | {"first_ids": cluster_ids.joined(n, own["first_ids"])}
            for n, own in sorted(answers.items())
            if own
        ]
        parts = [part for part in parts if len(part["lengths"])] or parts
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}

    def wait(self, min_steps: int, timeout: float | None = None) -> None:
        def look() -> tuple[int, int | None]:
            self._writer._send_quietly()
            facts = self._facts().values()
            capacity = sum(own.capacity or 0 for own in facts) if len(facts) == self._cluster.count else 0
            return sum(own.stop - own.start for own in facts), capacity or None

        wait_for_steps(self.name, look, min_steps, timeout, _NAP_S)


def each(calls: list[Callable[[], object]]) -> None:
    """Make all the calls, then raise the first failure."""
    failures = []
    for call in calls:
        try:
            call()
        except Error as error:
            failures.append(error)
    if failures:
        raise failures[0]


def one_by_one(draw: Callable[[], list[Batch]]) -> Callable[[], Batch]:
    ready: deque[Batch] = deque()

    def sample() -> Batch:
        if not ready:
            ready.extend(draw())
        return ready.popleft()

    return sample


def totals(tasks: Callable[[], list[ShardedTask]]) -> Callable[[], tuple[int, int]]:
    """The steps evicted and ever added, asked for now and then. A shard that is gone still counts."""
    windows: dict[tuple[int, int], tuple[int, int]] = {}
    asked_at = -_NAP_S

    def steps() -> tuple[int, int]:
        nonlocal asked_at
        if time.monotonic() - asked_at >= _NAP_S:
            windows.update({(t.id, n): (f.start, f.stop) for t in tasks() for n, f in t._facts().items()})
            asked_at = time.monotonic()
        return sum(start for start, _ in windows.values()), sum(stop for _, stop in windows.values())

    return steps
