import gc
import json
import os
import resource
import shutil
import threading

import numpy as np
import pytest
import zarr

import mmreplay as mr
from mmreplay import errors
from tests.helpers import assert_holds, contents, eventually, finish, linux_only, numbered, one, start


def test_resumes_where_it_stopped(path):
    with mr.open(path) as buffer:
        task = buffer.task("walker", capacity=100)
        for number in range(130):
            assert task.add(one(number)) == number
    with mr.open(path) as buffer:
        task = buffer.task("walker", capacity=100)
        assert_holds(task, 30, 130)
        task.add(**one(130))
        assert_holds(task, 31, 131)


def test_an_exception_in_the_with_block_loses_nothing(path):
    with pytest.raises(ZeroDivisionError), mr.open(path) as buffer:
        task = buffer.task("walker")
        for number in range(100):
            task.add(one(number), terminals=number % 5 == 4)
            _ = 1 / (17 - number)
    with mr.open(path) as buffer:
        buffer["walker"].add(one(18), terminals=False)
        assert_holds(buffer["walker"], 0, 19)
        assert buffer["walker"].episodes()["lengths"].tolist() == [5, 5, 5]


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_modes_that_need_a_buffer_create_nothing(path, mode):
    with pytest.raises(FileNotFoundError, match="no buffer"):
        mr.open(path, mode)
    assert not path.exists()
    path.mkdir()
    with pytest.raises(errors.NotFoundError):
        mr.open(path, mode)
    assert list(path.iterdir()) == []


def test_mode_x_refuses_a_buffer_and_no_mode_wipes_one(path):
    with mr.open(path / "deep" / "down", "x") as buffer:
        buffer.task("a").extend(numbered(0, 5))
    before = contents(path)
    with pytest.raises(FileExistsError):
        mr.open(path / "deep" / "down", "x")
    with pytest.raises(ValueError, match="no mode wipes"):
        mr.open(path / "deep" / "down", "w")
    assert contents(path) == before


@pytest.mark.parametrize("mode", ["a", "x", "r+", "r"])
@pytest.mark.parametrize("kind", ["files", "zarr", "file"])
def test_something_else_is_refused_and_left_alone(tmp_path, path, mode, kind):
    if kind == "files":
        path.mkdir()
        (path / "thesis.tex").write_text("years of work")
    elif kind == "zarr":
        zarr.open_group(path, mode="w").create_array("x", shape=(3,), dtype="i4")
    else:
        path.write_text("a file")
    before = sorted(tmp_path.rglob("*")), contents(tmp_path)
    with pytest.raises(errors.FormatError):
        mr.open(path, mode)
    assert (sorted(tmp_path.rglob("*")), contents(tmp_path)) == before


@pytest.mark.parametrize("mode", ["a", "r"])
def test_a_newer_format_is_refused(path, mode):
    mr.open(path).close()
    document = json.loads((path / "zarr.json").read_text())
    document["attributes"]["mmreplay"] = {"format": 3, "whatever": "comes"}
    (path / "zarr.json").write_text(json.dumps(document))
    before = contents(path, runtime=True)
    with pytest.raises(errors.FormatError, match=r"version 3.*upgrade"):
        mr.open(path, mode)
    assert contents(path, runtime=True) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": 3}, "path must be the path"),
        ({"path": ""}, "'' is not a path"),
        ({"path": "s3://bucket/replay"}, "replay is not a path"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"seed": "x"}, "seed must be a whole number"),
        ({"sync_every": 0}, "sync_every must be at least"),
        ({"sync_every": float("nan")}, "sync_every must be at least"),
    ],
)
def test_bad_arguments_to_open(path, arguments, message):
    with pytest.raises(errors.ArgumentError, match=message):
        mr.open(**{"path": path, **arguments})
    assert not path.exists()


def test_mode_r_refuses_every_write_and_touches_nothing(path):
    with mr.open(path) as buffer:
        buffer.task("a", capacity=10).extend(numbered(0, 5))
        buffer.task("undefined")
    before = contents(path, runtime=True), {file: file.stat().st_mtime_ns for file in path.rglob("*")}
    with mr.open(path, "r") as buffer:
        task = buffer.task("a", capacity=10)
        for write in (
            lambda: task.add(one(5)),
            lambda: task.extend(numbered(5, 7)),
            lambda: buffer["undefined"].add(x=1),
            task.end_episode,
            task.writer,
            task.clear,
            lambda: task.resize(3),
            lambda: buffer.drop("a"),
            lambda: buffer.task("b"),
        ):
            with pytest.raises(errors.ReadOnlyError, match='mode "r"'):
                write()
        buffer.flush()
        assert_holds(task, 0, 5)
    assert (
        contents(path, runtime=True),
        {file: file.stat().st_mtime_ns for file in path.rglob("*")},
    ) == before


def test_tasks_are_listed_in_order_and_ids_never_reused(buffer, path):
    first = [buffer.task(name).id for name in ("b", "a", "c")]
    with mr.open(path) as other:
        other.drop("c")
        again = other.task("c").id
    assert buffer.tasks == list(buffer) == ["b", "a", "c"]
    assert (first, again, buffer["c"].id) == ([0, 1, 2], 3, 3)
    assert "a" in buffer and "z" not in buffer and 3 not in buffer
    assert buffer["a"] is buffer.task("a")
    with pytest.raises(KeyError, match="no task 'z'; its tasks are: 'b', 'a', 'c'"):
        buffer["z"]


def test_a_dropped_tasks_handles_never_reach_its_successor(buffer, path):
    old = buffer.task("a")
    old.extend(numbered(0, 5))
    writer = old.writer()
    with mr.open(path, "r") as reader, mr.open(path) as other:
        seen = reader["a"]
        assert len(seen.sample(3)["ids"]) == 3
        other.drop("a")
        assert not (path / "a").exists()
        other.task("a").add(x=1)
        for call in (
            lambda: old.add(one(5)),
            lambda: len(old),
            lambda: seen.sample(1),
            lambda: writer.add(one(5)),
        ):
            with pytest.raises(errors.UnknownTaskError, match="dropped"):
                call()
        writer.close()
        assert reader["a"].read()["x"].tolist() == buffer["a"].read()["x"].tolist() == [1]


def test_arguments_that_contradict_the_stored_task_are_refused(buffer):
    fields = {"obs": mr.Field(3, "float32")}
    buffer.task("a", capacity=1e3, fields=fields, attrs={"gravity": np.float64(9.8), "size": (1, 2)})
    task = buffer.task("a", capacity=1000, fields=fields, attrs={"size": [1, 2], "gravity": 9.8})
    assert (task.capacity, task.fields, task.attrs) == (1000, fields, {"gravity": 9.8, "size": [1, 2]})
    for arguments, message in [
        ({"capacity": 5}, "capacity is 5, but stored as 1000"),
        ({"fields": {"obs": mr.Field(4, "float32")}}, r"obs is Field\(\(4,\).*stored as Field\(\(3,\)"),
        ({"fields": {**fields, "x": mr.Field((), bool)}}, "x is .* stored as absent"),
        ({"attrs": {"gravity": 1.6, "size": [1, 2]}}, r"attrs\['gravity'\] is 1.6, but stored as 9.8"),
    ]:
        with pytest.raises(ValueError, match=message):
            buffer.task("a", **arguments)


def test_fields_can_be_declared_after_the_task_was_made(buffer):
    assert buffer.task("a").fields == {}
    assert buffer.task("a", fields={"x": mr.Field(2, "int8")}).fields == {"x": mr.Field(2, "int8")}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"capacity": 0}, "capacity must be at least 1"),
        ({"capacity": 2.5}, "capacity must be a whole number"),
        ({"capacity": True}, "capacity must be a whole number"),
        ({"capacity": 2**70}, "capacity must be at most"),
        ({"fields": {}}, "fields, not 0"),
        ({"fields": {"x": (3, "float32")}}, "x must be a Field"),
        ({"fields": {"ids": mr.Field((), int)}}, "'ids' is reserved"),
        ({"fields": {"": mr.Field((), int)}}, "must not be empty"),
        ({"fields": {"x" * 300: mr.Field((), int)}}, "over the limit of 255"),
        ({"fields": {f"x{i}": mr.Field((), int) for i in range(1025)}}, "fields, not 1025"),
        ({"attrs": {"x": object()}}, "attrs must be JSON.* type object"),
        ({"attrs": {"x": float("nan")}}, "attrs must be JSON.* Out of range"),
        ({"attrs": {1: 2}}, "the key 1 is not text"),
        ({"attrs": {"x": "y" * 2_000_000}}, "over the limit of 1048576"),
    ],
)
def test_a_refused_task_is_not_created(buffer, path, arguments, message):
    with pytest.raises(errors.ArgumentError, match=message):
        buffer.task("a", **arguments)
    assert buffer.tasks == [] and not (path / "a").exists()


def test_a_foreign_directory_in_a_tasks_place_is_kept(buffer, path):
    (path / "notes").mkdir()
    (path / "notes" / "ideas.txt").write_text("mine")
    with pytest.raises(errors.FormatError, match="in the way"):
        buffer.task("notes")
    mr.open(path).close()
    assert (path / "notes" / "ideas.txt").read_text() == "mine"


@linux_only
def test_a_closed_buffer_says_so_and_holds_nothing(path):
    before = len(os.listdir("/proc/self/fd")), threading.active_count()
    buffer = mr.open(path)
    task = buffer.task("a")
    task.add(one(0))
    task.sample(1)
    buffer.close()
    buffer.close()
    for call in (
        lambda: task.add(one(1)),
        lambda: task.sample(1),
        lambda: len(task),
        buffer.flush,
        lambda: buffer["a"],
    ):
        with pytest.raises(errors.ClosedError):
            call()
    eventually(
        lambda: len(os.listdir("/proc/self/fd")) <= before[0] and threading.active_count() <= before[1]
    )
    with open("/proc/self/maps") as maps:
        assert str(path) not in maps.read()


def test_a_task_keeps_its_buffer_open_and_a_forgotten_buffer_commits(path):
    task = mr.open(path, sync_every=3600).task("a")
    gc.collect()
    task.extend(numbered(0, 5))
    del task
    eventually(
        lambda: json.loads((path / "a" / "zarr.json").read_text())["attributes"]["cursor"]["stop"] == 5
    )


def test_a_handle_never_writes_into_a_buffer_that_took_its_path(path):
    old = mr.open(path)
    task = old.task("a", capacity=10)
    task.add(one(0))
    shutil.rmtree(path)
    with mr.open(path) as new:
        new.task("a", capacity=10).extend(numbered(0, 3))
    before = contents(path)
    with pytest.raises(errors.DamagedError):
        task.extend(numbered(1, 10_000))
    with pytest.raises(errors.DamagedError):
        old.close()
    assert contents(path) == before


def test_seeds_and_rng_state_fix_the_draws(buffer, path):
    buffer.task("a").extend(numbered(0, 1000))

    def draws(**options):
        with mr.open(path, "r", **options) as opened:
            return opened["a"].sample(20)["ids"].tolist()

    assert draws(seed=1) == draws(seed=1) != draws(seed=2)
    assert draws() != draws()
    state = json.loads(json.dumps(buffer.rng_state))
    first = buffer["a"].sample(20)["ids"].tolist()
    buffer.rng_state = state
    assert buffer["a"].sample(20)["ids"].tolist() == first != buffer["a"].sample(20)["ids"].tolist()
    with pytest.raises(errors.ArgumentError):
        buffer.rng_state = {"state": 1}


@linux_only
def test_many_small_tasks_need_few_descriptors_and_little_disk(path):
    def main():
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 24,) * 2)
        with mr.open(path) as buffer:
            for number in range(150):
                task = buffer.task(f"task-{number}")
                task.extend(numbered(0, 3))
                task.add(one(3))
                task.end_episode()
            for name in buffer.tasks:
                assert_holds(buffer[name], 0, 4)
                assert buffer[name].episodes()["lengths"].tolist() == [4]
            assert task.disk_bytes() < 200_000
            # It grows out of writing by system calls, and into its maps.
            task.extend(numbered(4, 50_000))
            task.add(one(50_000))
            assert_holds(task, 0, 50_001)
            assert buffer.verify() == []

    finish(start(main))


def test_a_huge_capacity_costs_no_disk(buffer):
    buffer.task("a", capacity=10**9, fields={"obs": mr.Field(17, "float32")})
    assert buffer.disk_bytes() < 3_000_000


def test_foreign_files_in_a_tasks_directory_are_kept(buffer, path):
    task = buffer.task("a")
    (path / "a" / "checkpoints").mkdir()
    (path / "a" / "notes.txt").write_text("mine")
    task.add(x=1, y=2)
    task.drop_field("y")
    assert sorted(os.listdir(path / "a")) == ["_index", "checkpoints", "notes.txt", "x", "zarr.json"]
