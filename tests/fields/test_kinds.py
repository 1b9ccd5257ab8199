"""What every kind of field in the table must do. A new kind needs a field in `FIELDS`."""

import numpy as np
import pytest

import mmreplay as mr
from mmreplay._fields.registry import KINDS
from mmreplay._schema.forms import object_array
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


def values(field, first, last):
    """As a batch has them."""
    if not field.form.has_fixed_shape:
        text = field.dtype.kind == "U"
        cells = [f"né {id // 3}" if text else np.full((id % 4, 2), id, "int16") for id in range(first, last)]
        return field.form.to_batch(object_array(cells))
    rows = [np.random.default_rng(id).integers(0, 3, field.shape) for id in range(first, last)]
    return np.array(rows).astype(field.dtype)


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
