"""Carrying plans out. Every batch is assembled here, and nothing else in sampling calls the kernel."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from mmreplay._kernel import core
from mmreplay._sampling.plan import FieldRows, PlacedPlan, Plan
from mmreplay._sampling.steps import Gatherer, Random, Reals, Steps
from mmreplay._schema.forms import ValueForm, array_to_batch
from mmreplay._util.arrays import Array, Ids, blocks, cast_exactly
from mmreplay._util.imports import importing
from mmreplay._util.trees import Batch, Path, flatten, format_path, nest, set_leaf
from mmreplay.errors import ArgumentError, ArgumentTypeError


class Executor(Protocol):
    """Carries plans out, with the same result as `execute` and `assemble`, in arrays of its own kind."""

    def execute(self, plan: Plan) -> Batch: ...

    def assemble(self, parts: Iterable[PlacedPlan], leading: tuple[int, ...]) -> Batch: ...


# For executors that keep rows in a ring.
extent, ring_places = core.extent, core.ring_places


def seeded_random(seed: int | Sequence[int] | None) -> Random:
    with importing():  # NumPy imports its generators on first use.
        return core.Random(seed)


def importance_weights(masses: Reals, beta: float) -> Array:
    """Each is `mass ** -beta`, divided by the largest."""
    return core.importance_weights(masses, beta)


def execute(plan: Plan) -> Batch:
    """A batch of new arrays from one plan, whose computed arrays become the batch's."""
    batch: Batch = {}
    for target, array in plan:
        if isinstance(target, FieldRows):
            target.gatherer.fill(batch if target.under is None else batch.setdefault(target.under, {}), array)
        elif array.dtype.hasobject:
            set_leaf(batch, target, array_to_batch(target, array))
        elif len(target) == 1:
            batch[target[0]] = array
        else:
            set_leaf(batch, target, array)
    return batch


def draw_and_execute(gatherer: Gatherer, random: Any, count: int, out: Batch | None) -> Batch | None:
    """The batch that a plan for uniform steps would give, in one kernel call; None if that cannot be."""
    return gatherer.sample(random, count, out) if type(gatherer) is core.Gatherer else None


def execute_drawn(gatherer: Gatherer, ids: Ids) -> Batch:
    """The batch that a plan for those single steps would give."""
    batch: Batch = {}
    gatherer.fill(batch, ids)
    batch["ids"] = ids
    return batch


def alike_gatherers(each: Iterable[FieldRows]) -> Any:
    """For `execute_across`, from rows with the same fields; None if it cannot copy those."""
    gatherers = tuple(rows.gatherer for rows in each)
    return gatherers if all(type(gatherer) is core.Gatherer for gatherer in gatherers) else None


def execute_across(gatherers: Any, sources: Ids, ids: Ids) -> Batch:
    """The batch that plans for single steps of several tasks would give, in one kernel call."""
    batch: Batch = {}
    core.gather_across(gatherers, sources, ids, batch)
    batch["ids"] = ids
    return batch


def execute_range(steps: Steps, rows: FieldRows, start: int, stop: int) -> Batch:
    """The batch that a plan for this run of steps would give, read as suits a long run."""
    arrays = {path: field.form.empty((stop - start,)) for path, field in rows.fields.items()}
    # Oldest first in all fields, to stay ahead of the evictions.
    for first, last in blocks(start, stop, sum(field.row_bytes for field in rows.fields.values())):
        steps.read_into(
            {path: own[first - start : last - start] for path, own in arrays.items()}, first, last
        )
    for path, field in rows.fields.items():
        arrays[path] = field.form.to_batch(arrays[path])
    return nest([*arrays.items(), (("ids",), np.arange(start, stop))])


def assemble(
    parts: Iterable[PlacedPlan], leading: tuple[int, ...], out: Batch | None = None, finish: bool = True
) -> Batch:
    """A batch with those leading axes from plans that fill its rows; in the arrays of `out`, if given.

    Text and ragged values get new arrays even so. Without `finish`, they stay unpadded.
    """
    assembly = _Assembly(leading, out)
    for plan, places in parts:
        for target, array in plan:
            if isinstance(target, FieldRows):
                assembly.copy(target, array, places)
            else:
                assembly.put(target, array, places)
    return assembly.batch(finish)


class _Host:
    execute, assemble = staticmethod(execute), staticmethod(assemble)


class _Unfinished:
    """For pieces of a batch, which are padded once they are together. An empty one is finished."""

    @staticmethod
    def execute(plan: Plan) -> Batch:
        dtypes = [array.dtype for _, array in plan]
        for target, _ in plan:
            if isinstance(target, FieldRows):
                dtypes += [field.form.unpadded_dtype for field in target.fields.values()]
        if any(dtype.hasobject for dtype in dtypes):
            return _Unfinished.assemble([(plan, 0)], (len(plan[0][1]),))
        return execute(plan)

    @staticmethod
    def assemble(parts: Iterable[PlacedPlan], leading: tuple[int, ...]) -> Batch:
        return assemble(parts, leading, None, 0 in leading)


HOST: Executor = _Host()
UNPADDED: Executor = _Unfinished()


def copy_rows(gatherer: Gatherer, ids: Ids, arrays: list[Array], places: int | Ids) -> None:
    """Into those rows of a batch's arrays."""
    width = ids.shape[1] if ids.ndim > 1 else 1
    if isinstance(places, int):
        gatherer.gather(ids, arrays, places * width)
    else:
        gatherer.gather(ids, arrays, 0, places[:, None] * width + np.arange(width))


def copy_converted(
    rows: FieldRows, ids: Ids, arrays: list[Array], places: int | Ids, like: FieldRows
) -> None:
    """Likewise, into arrays of other rows' dtypes. Floats may be rounded; any other change is refused."""
    rows.gatherer.gather(ids, own := [field.form.empty(ids.shape) for field in rows.fields.values()])
    for path, values, array, field in zip(rows.fields, own, arrays, like.fields.values(), strict=True):
        converted = field.form.cast(f"{format_path(path)} of task {rows.steps.name!r}", values)
        at = slice(places, places + len(ids)) if isinstance(places, int) else places
        array.reshape(-1, *values.shape[1:])[at] = converted


class _Assembly:
    def __init__(self, leading: tuple[int, ...], out: Batch | None) -> None:
        if out is not None and not isinstance(out, Mapping):
            raise ArgumentTypeError(f"out must be a batch from an earlier call, not {out!r:.60}")
        self._leading = leading
        self._out = out
        self._given = None if out is None else flatten(out)
        if self._given and len(set(map(id, self._given.values()))) < len(self._given):
            raise ArgumentError("out holds one array under two names; give each its own")
        self._arrays: dict[Path, Array] = {}
        self._copied: dict[
            str, tuple[list[Array], FieldRows]
        ] = {}  # By the key of the first rows that went in.
        self._unpadded: dict[Path, ValueForm | None] = {}  # With their forms, where those are known.
        self._computed: dict[Path, Array] = {}  # With the leading axes merged.

    def copy(self, rows: FieldRows, ids: Ids, places: int | Ids) -> None:
        if (known := self._copied.get(rows.key)) is None:
            group = () if rows.under is None else (rows.under,)
            arrays = []
            for path, field in rows.fields.items():
                form = field.form
                shape = ids.shape[1:] + form.unpadded_shape
                arrays.append(self._array(group + path, shape, form.unpadded_dtype, form))
            known = self._copied[rows.key] = arrays, rows
        if rows.dtypes == known[1].dtypes:
            copy_rows(rows.gatherer, ids, known[0], places)
        else:
            copy_converted(rows, ids, known[0], places, known[1])

    def put(self, path: Path, values: Array, places: int | Ids) -> None:
        if (array := self._computed.get(path)) is None:
            array = self._array(path, values.shape[1:], values.dtype)
            array = self._computed[path] = array.reshape(-1, *values.shape[1:])
        elif array.shape[1:] != values.shape[1:]:
            raise ArgumentError(
                f"the tasks give {format_path(path)} different shapes, since their rewards differ"
            )
        elif array.dtype != values.dtype:
            values = cast_exactly(format_path(path), values, array.dtype)
        if isinstance(places, int):
            array[places : places + len(values)] = values
        elif values.ndim > 1 and values.size and not values.dtype.hasobject:
            _whole_rows(array)[places] = _whole_rows(np.ascontiguousarray(values))
        else:
            array[places] = values

    def batch(self, finish: bool) -> Batch:
        for path, form in self._unpadded.items() if finish else ():
            values = self._arrays[path]
            self._arrays[path] = array_to_batch(path, values) if form is None else form.to_batch(values)
        if self._out is None or self._given is None:
            return nest(self._arrays.items())
        for path in self._given.keys() - self._arrays.keys():
            if path[:-1] in self._unpadded:
                continue
            raise ArgumentError(
                f"out holds {format_path(path)}, which this call does not fill, so it would belong to other "
                "steps; pass a batch from an earlier call with the same arguments"
            )
        if ("ids",) not in self._given:
            self._out["ids"] = self._arrays["ids",]
        for path in self._unpadded:
            set_leaf(self._out, path, self._arrays[path])
        return self._out

    def _array(
        self, path: Path, row_shape: tuple[int, ...], dtype: np.dtype[Any], form: ValueForm | None = None
    ) -> Array:
        shape = self._leading + row_shape
        if dtype.hasobject:
            self._unpadded[path] = form
        if self._given is None or dtype.hasobject or (path == ("ids",) and path not in self._given):
            array = np.empty(shape, dtype)
        else:
            given = self._given.get(path)
            if not (
                isinstance(given, np.ndarray)
                and (given.shape, given.dtype) == (shape, dtype)
                and given.flags.carray
            ):
                raise ArgumentError(
                    f"out must hold {format_path(path)} as a writable, contiguous {dtype} array of shape "
                    f"{shape}; pass a batch from an earlier call with the same arguments"
                )
            array = given
        self._arrays[path] = array
        return array


def _whole_rows(array: Array) -> Array:
    """With one element a row, which NumPy moves several times as fast."""
    flat = array.reshape(len(array), -1)
    return flat.view(np.dtype((np.void, flat.shape[1] * flat.itemsize)))[:, 0]
