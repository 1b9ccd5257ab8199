"""Carrying plans out. Every batch is assembled here, and nothing else in sampling calls the kernel."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, cast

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
    """Carries plans out into arrays of its own kind, such as NumPy's or a device's."""

    def execute(self, plan: Plan) -> Batch:
        """Return the values that the function `execute` would."""

    def assemble(self, parts: Iterable[PlacedPlan], leading: tuple[int, ...]) -> Batch:
        """Return the values that the function `assemble` would."""


# These are for the executors that keep rows in a ring on a device, which may not import the kernel.
id_range, ring_rows = core.id_range, core.ring_rows
own_writes = core.own_writes  # This is for `own_writes.py`, which may not import it either.


def seeded_random(seed: int | Sequence[int] | None) -> Random:
    with importing():  # NumPy imports its generators on first use.
        return core.Random(seed)


def importance_weights(masses: Reals, beta: float) -> Array:
    """Return `mass ** -beta` for each mass, divided by the largest of those numbers."""
    return core.importance_weights(masses, beta)


def execute(plan: Plan) -> Batch:
    """Return the batch of one plan. The plan's computed arrays become the batch's, and are not copied."""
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
    """Draw and copy uniform steps in one kernel call. Return None if the call needs the general way."""
    return gatherer.sample(random, count, out) if type(gatherer) is core.Gatherer else None


def execute_drawn(gatherer: Gatherer, ids: Ids) -> Batch:
    """Return the batch of those single steps, without making a plan."""
    batch: Batch = {}
    gatherer.fill(batch, ids)
    batch["ids"] = ids
    return batch


def alike_gatherers(rows_of_tasks: Iterable[FieldRows]) -> Any:
    """Return the gatherers of tasks with the same fields, or None if `execute_across` cannot use them."""
    gatherers = tuple(rows.gatherer for rows in rows_of_tasks)
    return gatherers if all(type(gatherer) is core.Gatherer for gatherer in gatherers) else None


def execute_across(gatherers: Any, task_numbers: Ids, ids: Ids) -> Batch:
    """Return the batch of single steps of several tasks, with one kernel call and no plans."""
    batch: Batch = {}
    core.gather_across(gatherers, task_numbers, ids, batch)
    batch["ids"] = ids
    return batch


def execute_range(steps: Steps, rows: FieldRows, start: int, stop: int) -> Batch:
    """Return the batch of a range of single steps, which is read in blocks and needs no list of ids."""
    arrays = {path: field.form.empty((stop - start,)) for path, field in rows.fields.items()}
    # The oldest steps are read first in all fields, to stay ahead of the evictions.
    for first, last in blocks(start, stop, sum(field.row_bytes for field in rows.fields.values())):
        block = {path: array[first - start : last - start] for path, array in arrays.items()}
        steps.read_into(block, first, last)
    for path, field in rows.fields.items():
        arrays[path] = field.form.to_batch(arrays[path])
    return nest([*arrays.items(), (("ids",), np.arange(start, stop))])


def assemble(
    parts: Iterable[PlacedPlan], leading: tuple[int, ...], out: Batch | None = None, pad: bool = True
) -> Batch:
    """Return a batch with those leading axes, whose rows the plans fill.

    It uses the arrays of `out` if that is given, but text and ragged values always get new ones. Without
    `pad`, they stay unpadded.
    """
    assembly = _Assembly(leading, out)
    for plan, places in parts:
        for target, array in plan:
            if isinstance(target, FieldRows):
                assembly.copy(target, array, places)
            else:
                assembly.put(target, array, places)
    return assembly.batch(pad)


class _HostExecutor:
    """The default executor, which gives NumPy's arrays."""

    execute, assemble = staticmethod(execute), staticmethod(assemble)


class _UnpaddedExecutor:
    """Makes pieces of a batch, whose text and ragged values are padded only once the pieces are joined.

    A piece without rows is padded at once, since it has no values from which to tell their form later.
    """

    @staticmethod
    def execute(plan: Plan) -> Batch:
        dtypes = [array.dtype for _, array in plan]
        for target, _ in plan:
            if isinstance(target, FieldRows):
                dtypes += [field.form.unpadded_dtype for field in target.fields.values()]
        if any(dtype.hasobject for dtype in dtypes):
            return _UnpaddedExecutor.assemble([(plan, 0)], (len(plan[0][1]),))
        return execute(plan)

    @staticmethod
    def assemble(parts: Iterable[PlacedPlan], leading: tuple[int, ...]) -> Batch:
        return assemble(parts, leading, pad=0 in leading)


HOST: Executor = _HostExecutor()
UNPADDED: Executor = _UnpaddedExecutor()


def copy_rows(gatherer: Gatherer, ids: Ids, arrays: list[Array], places: int | Ids) -> None:
    """Copy steps into a batch's arrays. `places` says into which rows, as in a `PlacedPlan`."""
    width = ids.shape[1] if ids.ndim > 1 else 1
    if isinstance(places, int):
        gatherer.gather(ids, arrays, places * width)
    else:
        gatherer.gather(ids, arrays, 0, places[:, None] * width + np.arange(width))


def copy_converted(
    rows: FieldRows, ids: Ids, arrays: list[Array], places: int | Ids, like: FieldRows
) -> None:
    """Do as `copy_rows` does, but into arrays that have the dtypes of the fields `like`.

    Floats may be rounded. Any other value that would change raises an error.
    """
    as_stored = [field.form.empty(ids.shape) for field in rows.fields.values()]
    rows.gatherer.gather(ids, as_stored)
    for path, values, array, field in zip(rows.fields, as_stored, arrays, like.fields.values(), strict=True):
        converted = field.form.cast(f"{format_path(path)} of task {rows.steps.name!r}", values)
        at = slice(places, places + len(ids)) if isinstance(places, int) else places
        array.reshape(-1, *values.shape[1:])[at] = converted


class _Assembly:
    """A batch that several plans are filling. The first plan with an entry decides its shape and dtype."""

    def __init__(self, leading: tuple[int, ...], out: Batch | None) -> None:
        if out is not None and not isinstance(out, Mapping):
            raise ArgumentTypeError(f"out must be a batch from an earlier call, not {out!r:.60}")
        self._leading = leading
        self._out = out
        self._given = None if out is None else flatten(out)
        if self._given and len(set(map(id, self._given.values()))) < len(self._given):
            raise ArgumentError("out holds one array under two names; give each its own")
        self._arrays: dict[Path, Array] = {}
        # For each `FieldRows.key`, this has the batch's arrays and the first `FieldRows` copied into them.
        self._copied: dict[str, tuple[list[Array], FieldRows]] = {}
        self._unpadded: dict[Path, ValueForm | None] = {}  # The entries to pad, with their forms if known.
        self._computed: dict[Path, Array] = {}  # These are views of `_arrays` with one leading axis.

    def copy(self, rows: FieldRows, ids: Ids, places: int | Ids) -> None:
        """Copy the fields of those steps into the batch."""
        if rows.key not in self._copied:
            group = () if rows.under is None else (rows.under,)
            arrays = []
            for path, field in rows.fields.items():
                form = field.form
                shape = ids.shape[1:] + form.unpadded_shape
                arrays.append(self._array(group + path, shape, form.unpadded_dtype, form))
            self._copied[rows.key] = arrays, rows
        arrays, first_rows = self._copied[rows.key]
        if rows.dtypes == first_rows.dtypes:
            copy_rows(rows.gatherer, ids, arrays, places)
        else:
            copy_converted(rows, ids, arrays, places, first_rows)

    def put(self, path: Path, values: Array, places: int | Ids) -> None:
        """Copy values that a view has computed into the batch."""
        array = self._computed.get(path)
        if array is None:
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

    def batch(self, pad: bool) -> Batch:
        """Return the filled batch. Raise an error if `out` has an array that no plan has filled."""
        for path, form in self._unpadded.items() if pad else ():
            values = self._arrays[path]
            self._arrays[path] = array_to_batch(path, values) if form is None else form.to_batch(values)
        if self._out is None or self._given is None:
            return nest(self._arrays.items())
        for path in self._given.keys() - self._arrays.keys():
            if path[:-1] in self._unpadded:  # These are a ragged field's "values" and "lengths".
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
        """Return the array for one entry of the batch: that of `out`, or a new one."""
        shape = self._leading + row_shape
        if dtype.hasobject:
            self._unpadded[path] = form
        if self._given is None or dtype.hasobject or (path == ("ids",) and path not in self._given):
            array = np.empty(shape, dtype)
        else:
            array = cast(Array, self._given.get(path))
            fits = isinstance(array, np.ndarray) and array.shape == shape and array.dtype == dtype
            if not (fits and array.flags.carray):
                raise ArgumentError(
                    f"out must hold {format_path(path)} as a writable, contiguous {dtype} array of shape "
                    f"{shape}; pass a batch from an earlier call with the same arguments"
                )
        self._arrays[path] = array
        return array


def _whole_rows(array: Array) -> Array:
    """Return a view with each row as one opaque element, which NumPy moves several times as fast."""
    flat = array.reshape(len(array), -1)
    return flat.view(np.dtype((np.void, flat.shape[1] * flat.itemsize)))[:, 0]
