"""Every way to copy steps checks them, and keeps what they were in their source."""

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay.formats._exporting import WRITERS, export_data
from tests.cli.test_commands import run
from tests.helpers import assert_same, flip, nested_items
from tests.releases import reader


def episodes_of_ten(start, stop):
    x = np.arange(start, stop)
    return {"x": x, "rewards": np.ones(len(x)), "terminals": x % 10 == 9}


def by_extend_from(path, dest):
    with mr.open(path, "r") as buffer, mr.open(dest) as other:
        other.task("a").extend_from(buffer["a"])


def by_the_command(path, dest):
    run("copy", path, dest)


@pytest.fixture(params=[by_extend_from, by_the_command, mr.repair])
def copied(request):
    """A function that copies the task "a" into a new buffer, and opens that."""

    def copy(path):
        dest = path.with_name(f"{path.name}-copy")
        request.param(path, dest)
        return mr.open(dest), dest

    return copy


def without_ids(batch):
    return {name: own for name, own in nested_items(batch) if not name.endswith("ids")}


VIEWS = [mr.Sequence(4, stride=4, pad=(2, 1)), mr.Sequence(12, pad=True), mr.NStep(3, 0.5), mr.History(3)]


def test_the_remnant_of_an_evicted_episode_is_no_episode(buffer, path, copied):
    (task := buffer.task("a", capacity=23)).extend(obs=np.arange(30), **episodes_of_ten(0, 30))
    buffer.flush()
    for _ in range(2):
        other, path = copied(path)
        with other:
            assert other["a"].episodes()["lengths"].tolist() == [10, 10] and len(other["a"]) == 23
            for view in VIEWS:
                assert_same(without_ids(other["a"].read(view=view)), without_ids(task.read(view=view)))
            assert other.verify() == []


def test_what_follows_a_gap_is_no_episode(buffer):
    (task := buffer.task("a")).extend(episodes_of_ten(0, 30))
    (copy := buffer.task("copy")).extend_from(task.select(lambda steps: steps["x"] != 14))
    assert copy.read(copy.episodes()["first_ids"])["x"].tolist() == [0, 20]


FIELDS = {
    "plain": mr.Field(4, "float32"),
    "compressed": mr.Field(4, "float32", codec="zstd"),
    "deduplicated": mr.Field(4, "float32", dedupe=True),
    "ragged": mr.Field((None,), "float32"),
}


def damaged_buffer(path, kind="plain"):
    """One byte of step 13 is altered."""
    values = np.random.default_rng(0).random((30, 4), np.float32)
    with mr.open(path) as buffer:
        task = buffer.task("a", fields={"actions": FIELDS.get(kind, FIELDS["plain"])} | OTHER_FIELDS)
        task.extend(obs=values, next_obs=np.roll(values, -1, 0), actions=values, **episodes_of_ten(0, 30))
    if kind == "index":
        flip(next((path / "a/_index/links").glob("c.*")), 13 * 16 + 12)
        return
    file = next(path.glob("a/_index/frames-*/c.*" if kind == "deduplicated" else "a/actions/c.*"))
    flip(file, file.read_bytes().index(values[13].tobytes()) + 3)


OTHER_FIELDS = {
    "next_obs": mr.Field(4, "float32"),
    "obs": mr.Field(4, "float32"),
    "x": mr.Field((), "int64"),
    "rewards": mr.Field((), "float32"),
    "terminals": mr.Field((), "bool"),
}
NAMES_THE_STEP = r"step 13 of task 'a' is damaged.*mmreplay repair"


@pytest.mark.parametrize("kind", [*FIELDS, "index"])
def test_a_damaged_step_is_named_and_not_copied(path, kind):
    damaged_buffer(path, kind)
    with mr.open(path) as buffer:
        task, copy = buffer["a"], buffer.task("copy")
        for source in (task, task.select(lambda steps: steps["x"] % 2 == 1)):
            with pytest.raises(errors.DamagedError, match=NAMES_THE_STEP):
                copy.extend_from(source)
        assert len(copy) == 0
        task.discard(10)
        assert copy.extend_from(task) == 20


def test_a_damaged_step_in_a_backup_is_not_copied(path, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    damaged_buffer(path)
    with mr.open(path) as buffer:
        buffer.backup(url := (tmp_path / "backup").as_uri())
        with mr.open(url, "r") as remote, pytest.raises(errors.DamagedError, match=NAMES_THE_STEP):
            buffer.task("copy").extend_from(remote["a"])


@pytest.mark.parametrize("format", WRITERS)
def test_a_damaged_step_is_not_exported(path, tmp_path, format):
    damaged_buffer(path)
    with pytest.raises(errors.DamagedError, match=NAMES_THE_STEP):
        export_data(path, tmp_path / "export-v0", format=format)
    assert not (tmp_path / "export-v0").exists()


def test_an_altered_identity_is_damage(buffer, path):
    buffer.task("a").extend(episodes_of_ten(0, 30))
    buffer.task("copy").extend_from(buffer["a"])
    flip(next((path / "copy/_index/identities").glob("c.*")), 13 * 16)
    assert [list(damage.steps) for damage in buffer.verify()] == [[13]]


def test_the_specification_is_enough_to_read_a_copy(buffer, path):
    buffer.task("a", capacity=23).extend(episodes_of_ten(0, 30))
    (copy := buffer.task("copy")).add(x=-1, rewards=0, terminals=True)
    copy.extend_from(buffer["a"])
    buffer.flush()
    task = reader.tasks(lambda name: (path / name).read_bytes())["copy"]
    assert [task.step(id)["x"] for id in task.ids] == [-1, *range(7, 30)]
    assert task.episodes() == [(0, 1), (4, 10), (14, 10)]
    assert [task.copied(id)[0] for id in (0, 1, 4, 23)] == [0, 0, 10, 20]


def test_a_new_task_takes_the_attrs_and_keeps_its_own(buffer):
    (task := buffer.task("a", attrs={"fps": 10, "robot": "arm"})).extend(episodes_of_ten(0, 10))
    task.update_attrs(stage=2)
    buffer.task("new").extend_from(task)
    buffer.task("own", attrs={"robot": "leg"}).extend_from(task)
    assert buffer["new"].attrs == {"fps": 10, "robot": "arm", "stage": 2}
    assert buffer["own"].attrs == {"fps": 10, "robot": "leg", "stage": 2}


def test_sources_of_different_rates_are_refused(buffer):
    for name, attrs in {"none": {}, "slow": {"fps": 10}, "same": {"fps": 10.0}, "fast": {"fps": 50}}.items():
        buffer.task(name, attrs=attrs).extend(episodes_of_ten(0, 10))
    merged = buffer.task("merged")
    for name in ("none", "slow", "same"):
        merged.extend_from(buffer[name])
    with pytest.raises(errors.ArgumentError, match=r"'merged' has fps=10 and .*'fast', has fps=50"):
        merged.extend_from(buffer["fast"])
    assert len(merged) == 30
