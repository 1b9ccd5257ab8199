"""Text and ragged fields."""

import os
import pickle
import tracemalloc

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import mmreplay as mr
from mmreplay import errors
from tests.helpers import flip

TEXT, TOKENS = mr.Field((), str), mr.Field((None,), "int32")


def pack(path, name="a/x/c.0"):
    return path / name


def data_bytes(path):
    """In the packs of `a/x`, beyond their indexes."""
    rows = zarr.open_array(path / "a/x", mode="r").shards[0]
    return sum(file.stat().st_size - 16 * rows for file in (path / "a/x").glob("c.*"))


def test_any_text_comes_back(tmp_path_factory):
    @given(st.lists(st.lists(st.text() | st.sampled_from(["", "a\0", "é" * 300]), min_size=1), max_size=4))
    @settings(max_examples=40, deadline=None, derandomize=True)
    def check(calls):
        with mr.open(path := tmp_path_factory.mktemp("text") / "b", sync_every=None) as buffer:
            buffer.task("a").add(x="first")
            for texts in calls:
                buffer["a"].extend(x=texts)
            wanted = ["first", *(text for texts in calls for text in texts)]
            assert buffer["a"].read()["x"].tolist() == wanted and buffer.verify() == []
            assert buffer["a"].read(np.arange(len(wanted))[::-1])["x"].tolist() == wanted[::-1]
        assert zarr.open_array(path / "a/x", mode="r")[: len(wanted)].tolist() == wanted

    check()


@pytest.mark.parametrize(
    "given",
    [
        ["a", "bc"],
        ("a", "bc"),
        np.array(["a", "bc"]),
        np.array(["a", "bc"], object),
        np.array(["a", "bc"], "T"),
    ],
)
def test_text_is_inferred_from_any_list(buffer, given):
    (task := buffer.task("a")).extend(x=given)
    assert task.fields == {"x": TEXT} and task.read()["x"].tolist() == ["a", "bc"]


def test_what_repeats_is_stored_once_a_pack(buffer, path):
    task, texts = buffer.task("a", capacity=6400), ["p" * 1000, "q" * 1000]
    with task.writer(2) as writer:
        for _ in range(320):
            writer.add(x=texts)
    task.extend(x=texts[:1] * 640)
    buffer.flush()
    assert data_bytes(path) == 1008 * (2 * 10 + 10)  # Packs have 64 steps.
    assert task.read()["x"].tolist() == texts * 320 + texts[:1] * 640


def test_a_field_that_is_added_again_shares_nothing_with_the_old(buffer):
    (task := buffer.task("a")).add(x="old", y=0)
    task.drop_field("x")
    task.add_field("x", mr.Field((), str, default="new"))
    task.add(x="old", y=0), task.add(y=0)
    assert task.read()["x"].tolist() == ["new", "old", "new"] and buffer.verify() == []


@pytest.mark.parametrize(
    "field",
    [
        mr.Field((), "T", default="é"),
        mr.Field((None, 2), bool, default=[]),
        mr.Field([None], "f2", default=[1, 2]),
    ],
    ids=repr,
)
def test_a_field_is_kept_with_its_default(path, field):
    with mr.open(path) as buffer:
        buffer.task("a", fields={"x": field, "y": TEXT}).add(y="")
    with mr.open(path) as buffer:
        assert buffer["a"].fields["x"] == field == pickle.loads(pickle.dumps(field)) == eval(f"mr.{field!r}")
        found = buffer["a"][0]["x"]
        assert np.array_equal(found["values"] if isinstance(found, dict) else found, field.default)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mr.Field(3, str), "has the shape"),
        (lambda: mr.Field((), "U5"), "cannot be stored"),
        (lambda: mr.Field((3, None), "f"), "only the first axis"),
        (lambda: mr.Field((), str, mutable=True), "cannot be mutable"),
        (lambda: mr.Field((None,), "f", codec="zstd"), "nor have a codec"),
        (lambda: mr.Field((), str, default=0), "must be text"),
    ],
)
def test_a_wrong_field_is_refused(make, message):
    with pytest.raises(errors.ArgumentError, match=message):
        make()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"text": [1, 2]}, "must be text"),
        ({"text": [b"a", b"b"]}, "must be text"),
        ({"text": "ab"}, "must be a list"),
        ({"text": ["a", "\ud800"]}, "no Unicode text"),
        ({"text": ["a", "é" * (9 << 20)]}, "over the limit"),
        ({"tokens": [1, 2]}, "has shape"),
        ({"tokens": [[1]]}, "has 1 values"),
        ({"tokens": [[1], [[1, 2]]]}, "has shape"),
        ({"tokens": [[1], [0.5]]}, "cannot hold"),
        ({"tokens": [[1], np.broadcast_to(np.int8(0), 1 << 29)]}, "over the limit"),
        ({"tokens": {"values": [[1], [2]], "lengths": [1, 2]}}, "within its values"),
    ],
)
def test_a_wrong_value_stores_nothing(buffer, values, message):
    task = buffer.task("a", fields={"n": mr.Field((), int), "text": TEXT, "tokens": TOKENS})
    with pytest.raises(errors.ArgumentError, match=message):
        task.extend({"n": [0, 1], "text": ["a", "b"], "tokens": [[], [1]]} | values)
    assert task.stop == 0


def test_rounding_is_warned_of(buffer):
    task = buffer.task("a", fields={"x": mr.Field((None,), "float32")})
    with pytest.raises(errors.ArgumentError, match="1700000001 would be stored as"):
        task.extend(x=[[], [0, 1_700_000_001]])


def test_a_final_nul_counts_in_a_selection(buffer):
    (task := buffer.task("a")).extend(x=["a", "a\0"])
    assert [task.select({"x": text}).read()["ids"].tolist() for text in ("a", "a\0")] == [[0], [1]]


def test_what_must_be_declared_says_how(buffer):
    for values, message in (([[1], [1, 2]], "Field..None"), ([b"a", b"b"], "codec=")):
        with pytest.raises(errors.ArgumentError, match=message):
            buffer.task("a").extend(x=values)
    with pytest.raises(errors.ArgumentError, match="plain numbers"):
        buffer.task("b", fields={"rewards": TOKENS})


@pytest.mark.parametrize("field", [TEXT, TOKENS], ids=repr)
def test_a_damaged_length_is_an_error(path, field):
    with mr.open(path) as buffer:
        values = ["ab" * n if field == TEXT else range(n) for n in (3, 9, 500)]
        buffer.task("a", capacity=100, fields={"x": field}).extend(x=values)
    original, index_bytes = pack(path).read_bytes(), 64 * 16
    for offset in [*range(16), *range(index_bytes, index_bytes + 8)]:
        for bits in (1, 4, 128):
            pack(path).write_bytes(
                original[:offset] + bytes([original[offset] ^ bits]) + original[offset + 1 :]
            )
            with mr.open(path, "r") as buffer:
                for read in (buffer["a"].read, lambda: buffer["a"].read([0, 1])):
                    with pytest.raises(errors.DamagedError):
                        read()
                assert buffer.verify()[0].steps == range(1)


def test_damaged_text_is_an_error(buffer, path):
    buffer.task("a", capacity=100).add(x="é")
    pack(path).write_bytes(pack(path).read_bytes()[:-1] + b"a")
    with pytest.raises(errors.DamagedError, match="cannot be decoded"):
        buffer["a"].read()


def test_nothing_is_written_to_a_pack_that_was_cut(buffer, path):
    (task := buffer.task("a", capacity=100)).extend(x=["first", "other", "first"])
    os.truncate(pack(path), pack(path).stat().st_size - 13)
    with pytest.raises(errors.DamagedError):
        task.add(x="wrong")


@pytest.mark.slow
def test_large_values_are_gone_through_in_little_memory(buffer, path, tmp_path):
    task = buffer.task("a", fields={"x": TOKENS})
    for number in range(100):
        task.add(x=np.full(1 << 18, number, np.int32))
    buffer.flush()
    flip(pack(path), pack(path).stat().st_size - 1)
    tracemalloc.start()
    try:
        assert [damage.steps for damage in buffer.verify()] == [range(99, 100)]
        intact = task.select(lambda steps: steps["x"]["values"][:, 0] < 99)
        assert buffer.task("copy").extend_from(intact) == 99
        assert task.stats("x")["min"] == 0 and len(mr.repair(path, tmp_path / "repaired")) == 1
        assert tracemalloc.get_traced_memory()[1] < 60 << 20
    finally:
        tracemalloc.stop()
