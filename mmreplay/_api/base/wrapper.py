"""`SourceWrapper`: a source that passes its calls on to another, and changes how batches are made."""

# A wrapper passes on the private methods that `Source` and `Sink` declare.
# ruff: noqa: SLF001

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from numpy.typing import ArrayLike

from mmreplay._api.base.buffer import BaseBuffer
from mmreplay._api.base.source import Selectable, Source, StepCounter
from mmreplay._api.base.task import BaseTask, BaseWriter, Sink
from mmreplay._sampling.picks.pick import Pick
from mmreplay._sampling.plan import FieldNames
from mmreplay._sampling.request import SampleRequest
from mmreplay._sampling.views.view import View
from mmreplay._schema.fields import Field
from mmreplay._util.arrays import Ids, as_ids
from mmreplay._util.trees import Batch, Path
from mmreplay.errors import ArgumentError


class SourceWrapper(Source, Sink):
    """The base class of `OnDevice`. A subclass changes each request before the draw, and each batch after it.

    A wrapper has the calls of both a task and a buffer, and refuses those that its source lacks.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._random = source._random

    @abstractmethod
    def _prepare_request(self, request: SampleRequest) -> SampleRequest:
        """Return the request that the source is to draw with."""

    @abstractmethod
    def _finish_batch(self, batch: Batch) -> Batch:
        """Turn a batch from the source into the one that the caller gets."""

    @property
    def source(self) -> Any:
        """The wrapped task, buffer, selection or mix. Use it for the calls that the wrapper lacks."""
        return self._source

    def _task(self, call: str) -> BaseTask:
        """Return the source if it is a task. Otherwise raise an error that names `call`."""
        if not isinstance(self._source, BaseTask):
            raise ArgumentError(
                f"{call} is for one task, and the source is {self._source!r}; call it on a task"
            )
        return self._source

    def _selectable(self, call: str) -> Selectable:
        """Return the source if it is a task or a selection. Otherwise raise an error that names `call`."""
        return self._source if isinstance(self._source, Selectable) else self._task(call)

    # Reading

    def _draw(self, request: SampleRequest, n: int) -> Batch:
        return self._finish_batch(self._source._draw(self._prepare_request(request), n))

    def _make_sampler(self, request: SampleRequest, n: int, prefetch: int) -> Callable[[], Batch]:
        sample = self._source._make_sampler(self._prepare_request(request), n, prefetch)
        return lambda: self._finish_batch(sample())

    def _timeline(self) -> Hashable:
        return self._source._timeline()

    def _step_counter(self, request: SampleRequest) -> StepCounter:
        return self._source._step_counter(request)

    def _check_mix(self, mix: Mapping[str, float]) -> dict[str, float] | None:
        return self._source._check_mix(mix)

    def _check_prefetch(self, prefetch: int | None) -> int:
        return self._source._check_prefetch(prefetch)

    def sample_tasks(
        self,
        tasks: int | Iterable[str],
        n: int,
        *,
        view: View | None = None,
        pick: Pick | None = None,
        fields: FieldNames = None,
    ) -> Batch:
        """Draw `n` rows from each of several tasks, as `Buffer.sample_tasks` does."""
        request = self._prepare_request(SampleRequest(self._random, view, pick, fields))
        if not isinstance(self._source, BaseBuffer):
            raise ArgumentError("sample_tasks shares a batch among tasks; pass the buffer as the source")
        return self._finish_batch(self._source._draw_tasks(request, tasks, n))

    def read(
        self, ids: ArrayLike | None = None, *, view: View | None = None, fields: FieldNames = None
    ) -> Batch:
        """Return the steps with the given ids, or all steps, as `Task.read` does."""
        request = self._prepare_request(SampleRequest(self._random, view, fields=fields))
        batch = self._selectable("read")._read(request, None if ids is None else as_ids(ids))
        return self._finish_batch(batch)

    def __len__(self) -> int:
        return len(self._selectable("len"))

    # Writing

    def update_priorities(self, batch: Any, priorities: ArrayLike, /) -> None:
        """Set the priorities of the steps in a batch. If the source is a task, the batch's ids are enough."""
        self._source.update_priorities(batch, priorities)

    def update(self, ids: ArrayLike, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Overwrite mutable fields of stored steps, as `Task.update` does."""
        self._task("update").update(ids, values, **more)

    def add(self, step: Mapping[str, Any] | None = None, /, **values: Any) -> Any:
        """Store one step in the task's own stream, as `Task.add` does."""
        return self._task("add").add(step, **values)

    def extend(self, steps: Mapping[str, Any] | None = None, /, **values: Any) -> Ids:
        """Store consecutive steps in the task's own stream, as `Task.extend` does."""
        return self._task("extend").extend(steps, **values)

    def end_episode(self) -> int:
        """End the open episode of the task's own stream, and return the id of its last step."""
        return self._task("end_episode").end_episode()

    def writer(self, num_envs: int | None = None, *, cut_on_jump: bool = False, **options: Any) -> BaseWriter:
        """Return a writer for the task. The arguments are those of the task's own `writer`."""
        return self._task("writer").writer(num_envs, cut_on_jump=cut_on_jump, **options)

    def _known_fields(self) -> Mapping[Path, Field]:
        return self._task("fields")._known_fields()

    def _declare(self, fields: dict[Path, Field]) -> object:
        return self._task("writing")._declare(fields)
