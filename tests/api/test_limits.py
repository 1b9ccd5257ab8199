"""Each limit in the guide is refused by name, with nothing stored, and what lies just inside it works."""

import functools

import numpy as np
import pytest

import mmreplay as mr
from mmreplay._engine.durability import task_creation as changes

BYTE = mr.Field((), "uint8")


def nested(depth):
    return functools.reduce(lambda inner, _: {"a": inner}, range(depth), BYTE)


def circular():
    step = {}
    step["a"] = step
    return step


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"fields": {str(i): BYTE for i in range(1025)}}, "1 to 1024 fields"),
        (lambda: {"fields": nested(13)}, "more than 12 deep"),
        (lambda: {"fields": circular()}, "more than 12 deep"),
        (lambda: {"fields": {"a": mr.Field((1,) * 17, "uint8")}}, "may have 16 axes"),
        (lambda: {"fields": {"a": mr.Field((2**15, 2**15 + 1), "uint8")}}, "limit of 1073741824"),
        (lambda: {"fields": {"a": mr.Field((2**40, 2**40), "uint8")}}, "limit of 1073741824"),
        (lambda: {"fields": {"a": mr.Field(257, "uint8", dedupe=True, stack=257)}}, "at most 256"),
        (lambda: {"fields": {"a" * 256: BYTE}}, "limit of 255"),
        (
            lambda: {"fields": {"a": mr.Field(2**20 + 1, "int64", default=np.arange(2**20 + 1))}},
            "scalar defaults",
        ),
        (lambda: {"attrs": {"text": "a" * 2**20}}, "limit of 1048576"),
        (lambda: {"attrs": circular()}, "more than 64 deep"),
    ],
)
def test_beyond_a_limit(buffer, arguments, message):
    with pytest.raises(mr.errors.ArgumentError, match=message):
        buffer.task("a", **arguments())
    assert buffer.tasks == []


def test_at_the_limits(buffer):
    wide = buffer.task("a" * 255, fields={str(i): BYTE for i in range(1024)}, capacity=10)
    wide.add({str(i): i % 256 for i in range(1024)})
    assert wide.read()["1023"].tolist() == [255]
    assert buffer.task("deep", fields=nested(12)).fields == nested(12)


def test_the_number_of_tasks(buffer, monkeypatch):
    monkeypatch.setattr(changes, "MAX_TASKS", 2)
    buffer.task("a"), buffer.task("b")
    with pytest.raises(mr.errors.ArgumentError, match="up to 2 tasks"):
        buffer.task("c")


@pytest.mark.parametrize(("name", "message"), [("a", "has a task 'a' already"), ("b", "up to 1 tasks")])
def test_a_task_that_is_not_adopted_leaves_its_buffer_closed(buffer, tmp_path, monkeypatch, name, message):
    monkeypatch.setattr(changes, "MAX_TASKS", 1)
    buffer.task("a")
    with mr.open(tmp_path / "source") as source:
        source.task(name)
        source.snapshot(tmp_path / "snapshot")
    store = buffer._handle.store
    # `refusal` keeps the traceback, so garbage collection cannot close what was left open.
    with pytest.raises(mr.errors.Error) as refusal:
        store.change(lambda: changes.adopt_task(store.root, source.path, name))
    mr.restore(tmp_path / "snapshot", source.path, replace=True).close()  # It refuses an open buffer.
    assert message in str(refusal.value)


def test_a_huge_document_is_not_read(buffer, path):
    buffer.task("a")
    with open(path / "a/zarr.json", "r+b") as file:
        file.truncate(1 << 40)
    with (
        mr.open(path, "r") as other,
        pytest.raises(mr.errors.DamagedError, match=r"zarr\.json has the wrong size"),
    ):
        other["a"]
    buffer.drop("a")
