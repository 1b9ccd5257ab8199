"""The names of a vector's elements: in `Field`, on the disk, and wherever two tasks meet."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest

import mmreplay as mr
from mmreplay._schema.element_names import require_same_names
from mmreplay.errors import ArgumentError, ArgumentTypeError
from tests.helpers import extra
from tests.sharding.local_cluster import open_sharded

JOINTS = ("hip", "knee", "fuß")
PLAIN = mr.Field(3, "float32")
NAMED = replace(PLAIN, names=JOINTS)
SWAPPED = replace(PLAIN, names=["hip", "fuß", "knee"])


def filled(buffer, name, field):
    task = buffer.task(name, fields={"obs": field, "rewards": mr.Field((), "float32")})
    task.extend(obs=np.ones((4, 3)), rewards=np.zeros(4))
    return task


def record_of(path, task):
    return json.loads((path / task / "zarr.json").read_text())["attributes"]


@pytest.mark.parametrize(
    ("shape", "names", "error", "message"),
    [
        (3, "xyz", ArgumentTypeError, "must be a list"),
        (2, {"x", "y"}, ArgumentTypeError, "must be a list"),
        (2, ["x", 1], ArgumentTypeError, r"names\[1\] must be a str"),
        (2, ["x"], ArgumentError, "one name for each element, not 1"),
        (2, [], ArgumentError, "one name for each element, not 0"),
        ((), ["x"], ArgumentError, "only a vector"),
        ((2, 1), ["x", "y"], ArgumentError, "only a vector"),
        ((None,), ["x"], ArgumentError, "only a vector"),
        (1, [""], ArgumentError, "1 to 256 characters"),
        (1, ["x" * 257], ArgumentError, "1 to 256 characters"),
        (1, ["\udc80"], ArgumentError, "of Unicode"),
        (4097, ["x"] * 4097, ArgumentError, "may have 4096 names"),
    ],
)
def test_wrong_names_are_refused(shape, names, error, message):
    with pytest.raises(error, match=message):
        mr.Field(shape, "float32", names=names)


def test_names_are_part_of_a_fields_value():
    assert (PLAIN.names, NAMED.names) == (None, JOINTS)
    assert len({PLAIN, NAMED, SWAPPED, mr.Field(3, "float32", names=np.array(JOINTS))}) == 3
    assert repr(NAMED) == "Field((3,), 'float32', names=['hip', 'knee', 'fuß'])"
    assert replace(NAMED, dtype="int8").names == JOINTS and replace(NAMED, names=None) == PLAIN
    assert mr.Field(2, "float32", names=["gripper", "gripper"]).names == ("gripper", "gripper")
    assert pickle.loads(pickle.dumps(NAMED)) == NAMED


def test_a_field_without_names_is_pickled_as_earlier_releases_did():
    rebuild, _ = PLAIN.__reduce__()
    earlier = {"shape", "dtype", "default", "mutable", "codec", "dedupe", "stack", "stack_axis"}
    assert rebuild.keywords.keys() == earlier and rebuild() == PLAIN


def test_a_successor_inherits_them(buffer):
    fields = {"next_next_a": PLAIN, "next_a": PLAIN, "a": NAMED, "b": NAMED, "next_b": SWAPPED}
    task = buffer.task("t", fields=fields | {"c": NAMED, "next_c": mr.Field(2, "f"), "d": {"x": NAMED}})
    task.add_field(("next_d", "x"), PLAIN)
    found = task.fields
    assert found["next_a"] == found["next_next_a"] == found["next_d"]["x"] == NAMED
    assert (found["next_b"], found["next_c"].names) == (SWAPPED, None)


@pytest.mark.parametrize("options", [{}, {"mutable": True}, {"codec": "zstd"}, {"dedupe": True}])
def test_only_a_task_with_names_has_them_on_the_disk(buffer, path, options):
    filled(buffer, "plain", replace(PLAIN, **options))
    filled(buffer, "named", replace(NAMED, **options))
    buffer.close()
    plain, named = record_of(path, "plain"), record_of(path, "named")
    assert "names" not in json.dumps(plain)
    assert "element-names" in named["features"] and named["layout"]["fields"][0]["names"] == list(JOINTS)
    attrs = extra("zarr").open_array(path / "named/obs", mode="r").attrs
    assert attrs["element_names"] == list(JOINTS) and ("frames" in attrs) == ("dedupe" in options)
    with mr.open(path, "r") as again:
        assert again["named"].fields["obs"] == replace(NAMED, **options) and again.verify() == []


def test_they_go_through_copies(buffer, path, tmp_path):
    task = filled(buffer, "t", PLAIN)
    task.add_field("goal", NAMED, np.ones((4, 3)))
    buffer.task("copy").extend_from(task)
    buffer.snapshot(tmp_path / "snapshot")
    buffer.backup(tmp_path / "backup")
    buffer.close()
    mr.restore(tmp_path / "backup", tmp_path / "restored")
    mr.repair(path, tmp_path / "repaired")
    for copy in (path, *(tmp_path / name for name in ("snapshot", "restored", "repaired"))):
        assert "element-names" in record_of(copy, "t")["features"]
        with mr.open(copy, "r") as opened:
            assert opened["t"].fields["goal"] == opened["copy"].fields["goal"] == NAMED


@pytest.mark.parametrize("is_sharded", [False, True])
def test_resuming_needs_no_names_but_refuses_others(path, is_sharded):
    with (open_sharded if is_sharded else mr.open)(path) as buffer:
        filled(buffer, "named", NAMED)
        filled(buffer, "plain", PLAIN)
        assert filled(buffer, "named", PLAIN).fields["obs"] == NAMED
        assert filled(buffer, "plain", NAMED).fields["obs"] == PLAIN
        message = r"element 1 of obs is 'fuß' in fields=, but 'knee' in the task \(.* in another order\)"
        with pytest.raises(ArgumentError, match=message):
            filled(buffer, "named", SWAPPED)
        with pytest.raises(ArgumentError, match=r"float64.*but stored as"):
            filled(buffer, "named", replace(NAMED, dtype="float64"))


def test_tasks_with_and_without_names_go_together(buffer):
    named, plain = filled(buffer, "named", NAMED), filled(buffer, "plain", PLAIN)
    assert set(buffer.sample(200)["task_ids"]) == {named.id, plain.id}
    assert set(mr.Mix({plain: 1, named: 1}).sample(8)["sources"]) == {0, 1}
    plain.extend_from(named)
    named.extend_from(plain)
    assert (len(plain), plain.fields["obs"], named.fields["obs"]) == (8, PLAIN, NAMED)


def test_tasks_with_other_names_share_no_batch(buffer):
    left, right = filled(buffer, "left", NAMED), filled(buffer, "right", SWAPPED)
    for sample in (
        buffer.sample,
        mr.Mix({left: 1, right: 1}).sample,
        lambda n: buffer.sample_tasks(["left", "right"], n),
    ):
        with pytest.raises(ArgumentError, match=r"element 1 of obs is '(knee|fuß)' in .*task '(left|right)'"):
            sample(8)
    assert buffer.sample(8, fields=["rewards"])["rewards"].shape == (8,)


def test_require_same_names():
    for other in (PLAIN, NAMED, mr.Field(1, "f", names=["x"])):
        require_same_names({("a",): NAMED, ("b",): SWAPPED}, {("a",): other}, "ours", "theirs", "stop")
    with pytest.raises(ArgumentError, match=r"element 1 of a is 'knee' in ours, but 'fuß' in theirs.*; stop"):
        require_same_names({("a",): NAMED}, {("a",): SWAPPED}, "ours", "theirs", "stop")


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_first_task_without_names_hides_no_conflict(path, is_sharded):
    with (open_sharded if is_sharded else mr.open)(path) as buffer:
        for name, field in {"plain": PLAIN, "left": NAMED, "right": SWAPPED}.items():
            filled(buffer, name, field)
        buffer.flush()
        assert len(buffer.sample(8, mix={"plain": 1, "left": 1})["ids"]) == 8
        with pytest.raises(ArgumentError, match="element 1 of obs"):
            buffer.sample(300)


def test_a_copy_refuses_other_names(buffer):
    left, right = filled(buffer, "left", NAMED), filled(buffer, "right", SWAPPED)
    with pytest.raises(ArgumentError, match="element 1 of obs is 'knee' in task 'left'"):
        left.extend_from(right)
    assert len(left) == 4
