"""The contract that every kind of field must meet. A new kind, or a new form, needs a field in `FIELDS`."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import mmreplay as mr
from mmreplay._fields.registry import KINDS
from mmreplay._schema.forms import ValueForm, object_array
from mmreplay._util.trees import flatten, nest
from tests.helpers import assert_same, extra, flip, run_and_die

FIELDS = [
    mr.Field((2, 40), "bool"),
    mr.Field((2, 3), "int16", codec="zstd"),
    mr.Field((2, 3), "float32", dedupe=True, stack=3, stack_axis=1),
    mr.Field((), str),
    mr.Field((None, 2), "int16"),
    mr.Field((3, 5, 6), "uint16", codec="png"),
    mr.Field((5, 6, 2), "uint8", codec="png", dedupe=True, stack=2, stack_axis=-1),
]


@pytest.fixture(params=KINDS, ids=lambda kind: kind.__name__)
def field(request):
    field = next(f for f in FIELDS if next(kind for kind in KINDS if kind.accepts(f)) is request.param)
    if field.codec == "png":
        extra("imagecodecs")
    return field


def unpadded(field, first, last):
    """Return the values that the steps with those ids get in these tests."""
    ids = range(first, last)
    if field.dtype.kind == "U":
        return object_array([f"né {id // 3}" for id in ids])
    if None in field.shape:
        return object_array([np.full((id % 4, *field.shape[1:]), id, field.dtype) for id in ids])
    return np.array([np.random.default_rng(id).integers(0, 3, field.shape) for id in ids]).astype(field.dtype)


def values(field, first, last):
    """Return the same values as a batch has them."""
    return field.form.to_batch(unpadded(field, first, last))


def test_every_form_is_tried():
    assert {type(field.form) for field in FIELDS} == set(ValueForm.__subclasses__())


def test_its_form_agrees_with_its_values(field):
    form, rows = field.form, unpadded(field, 0, 9)
    assert (form.empty((9,)).shape, form.empty((9,)).dtype) == (rows.shape, rows.dtype)
    for value in (*rows, form.zero()):
        np.testing.assert_array_equal(form.from_bytes(form.to_bytes("x", value)), value, strict=True)
    assert form.can_share_batch(pickle.loads(pickle.dumps(field)).form)
    assert not form.can_share_batch(mr.Field(7, "int8").form, may_cast=True)
    assert_same(form.to_batch(form.cast("x", rows)), form.to_batch(rows))
    if form.is_numeric:
        for some in (rows, rows[:0]):
            assert (form.items(some).shape[1:], form.items(some).dtype) == (form.item_shape, field.dtype)


def test_its_default_is_stored(path, field):
    rows = unpadded(field, 1, 2)
    field = replace(field, default=rows[0])
    with mr.open(path) as buffer:
        buffer.task("a", fields={"x": field, "n": mr.Field((), int)})
    with mr.open(path) as buffer:
        assert buffer["a"].fields["x"] == field
        buffer["a"].add(n=0)
        assert_same(buffer["a"].read()["x"], field.form.to_batch(rows))


def test_it_shares_a_batch_with_another_task(buffer, field):
    for name, first in (("a", 0), ("b", 9)):
        buffer.task(name, fields={"x": field, "n": mr.Field((), int)}).extend(
            x=values(field, first, first + 9), n=range(first, first + 9)
        )
    out = buffer.sample(40)
    for batch in (buffer.sample(40), buffer.sample(40, out=out)):
        assert_same(batch["x"], field.form.to_batch(unpadded(field, 0, 18)[batch["n"]]))


def test_it_is_kept_through_evictions_a_kill_and_copies(path, tmp_path, tiny_chunks, field):
    def write(buffer):
        task = buffer.task("a", capacity=50, fields={"x": field})
        task.extend(x=values(field, 0, 100))
        task.add_field("late", field, values(field, 50, 100))
        for id in range(100, 110):
            value = flatten({"": values(field, id, id + 1)})
            value = nest((path, array[0]) for path, array in value.items())[""]
            task.add(x=value, late=value)

    run_and_die(path, write)
    wanted = values(field, 60, 110)
    with mr.open(path) as buffer:
        buffer.snapshot(tmp_path / "snapshot")
        buffer.backup(tmp_path / "backup")
    mr.restore(tmp_path / "backup", tmp_path / "restored").close()
    assert mr.repair(path, tmp_path / "repaired") == []
    for copy in (path, *(tmp_path / name for name in ("snapshot", "restored", "repaired"))):
        with mr.open(copy) as buffer:
            for name in ("x", "late"):
                assert_same(buffer["a"].read()[name], wanted)
            buffer["a"].drop_field("x")
            assert buffer.verify() == []


def test_it_is_gathered_with_padding(buffer, field):
    task = buffer.task("a", fields={"x": field})
    task.extend(x=(stored := values(field, 0, 9)))
    log, ids = task._handle.log(), np.array([7, -1, 0, 0])
    (kind := log.values.kinds["x",]).gather([kind], log.columns, ids, [out := field.form.empty((4,))])
    log.gatherer((("x",),)).fill(batch := {}, ids)
    wanted = {p: np.concatenate([a, np.zeros_like(a[:1])])[ids] for p, a in flatten({"x": stored}).items()}
    if field.shape[:1] == (None,):
        wanted["x", "values"] = wanted["x", "values"][:, : wanted["x", "lengths"].max()]
    for found in (out, log.take(("x",), ids)):
        assert_same({"x": field.form.to_batch(found)}, nest(wanted.items()))
    assert_same(batch, nest(wanted.items()))


def test_an_altered_value_is_found(buffer, path, field):
    task = buffer.task("a", fields={"x": field})
    task.extend(x=values(field, 0, 9))
    data = task._handle.log().values.kinds["x",].data
    flip(path / data.chunk_name(0), data.chunk_bytes if data.lanes else 0)
    assert 0 in buffer.verify()[0].steps
