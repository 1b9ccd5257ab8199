import os
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import mmreplay as mr
from mmreplay._cli import command
from tests.cli.test_commands import run
from tests.helpers import assert_same, contents, every_kind, flip, numbered, read_all, run_and_die


def repaired(path):
    before = contents(path, runtime=True)
    losses = mr.repair(path, path.with_name("repaired"))
    assert contents(path, runtime=True) == before
    buffer = mr.open(path.with_name("repaired"), "r")
    assert buffer.verify() == []
    return buffer, losses


@pytest.mark.parametrize(
    "lost", [[], ["zarr.json"], ["all/zarr.json"], ["zarr.json", "all/zarr.json", "_runtime"]]
)
@pytest.mark.slow
def test_all_steps_outlast_the_loss_of_metadata(buffer, path, tiny_chunks, lost):
    every_kind(buffer)
    old = buffer["all"]
    expected = {
        "steps": read_all(buffer, ids=False),
        "ids": {name: buffer[name].id for name in buffer},
        "windows": old.read(view=mr.Sequence(4, cross_episodes=True))["ids"] - old.start,
        "ends": old.episodes()["first_ids"] - old.start,
        "settings": (old.capacity, old.attrs, old.alpha, old.fields),
    }
    batch = old.sample(3000, pick=mr.Prioritized(1))
    weights = dict(zip(batch["ids"] - old.start, batch["weights"], strict=True))
    buffer.close()
    for name in lost:
        shutil.rmtree(path / name) if name == "_runtime" else os.remove(path / name)
    copy, losses = repaired(path)
    new = copy["all"]
    assert losses == []
    assert_same(read_all(copy, ids=False), expected["steps"])
    assert {name: copy[name].id for name in copy} == expected["ids"]
    assert (new.capacity, new.attrs, new.alpha, new.fields) == expected["settings"]
    assert_same(new.read(view=mr.Sequence(4, cross_episodes=True))["ids"], expected["windows"])
    assert set(new.episodes()["first_ids"]) >= set(expected["ends"])
    batch = new.sample(3000, pick=mr.Prioritized(1))
    assert dict(zip(batch["ids"], batch["weights"], strict=True)) == weights


@pytest.mark.parametrize("options", [{}, {"codec": "zstd"}, {"dedupe": True}])
def test_episodes_are_cut_at_the_gaps(buffer, path, tiny_chunks, options):
    fields = {"x": mr.Field((), "int64"), "obs": mr.Field(3, "int64", **options)}
    fields["value"] = mr.Field((), "float32", default=-1, mutable=True)
    numbers = np.arange(1, 101).reshape(50, 2)
    writer = buffer.task("a", fields=fields).writer(2)
    writer.extend(x=numbers, obs=numbers[..., None].repeat(3, 2), value=numbers)
    buffer.close()
    flip(path / "a/x/c.0", 8 * 5)
    os.remove(path / "a" / ("_index/frames-1/c.3.0" if "dedupe" in options else "obs/c.3.0"))
    os.truncate(path / "a/x/c.6", 8 * 5 + 0)
    os.remove(path / "a/value/c.9")
    copy, losses = repaired(path)

    gaps = [range(5, 6), range(24, 32), range(53, 56)]
    assert [loss.steps for loss in losses] == [range(72, 80), *gaps]
    kept = [id for id in range(100) if not any(id in gap for gap in gaps)]
    steps = copy["a"].read()
    assert (steps["x"] - 1).tolist() == kept
    assert (steps["obs"] == steps["x"][:, None]).all()
    assert steps["value"].tolist() == [-1 if 72 <= id < 80 else id + 1 for id in kept]
    pairs = copy["a"].read(view=mr.Sequence(2))["x"] - 1
    assert pairs.tolist() == [[id, id + 2] for id in kept if id + 2 in kept]


def test_uncommitted_steps_are_kept(path):
    run_and_die(path, lambda buffer: buffer.task("a", capacity=50).extend(numbered(0, 70)))
    copy, losses = repaired(path)
    assert (copy["a"].read()["actions"].tolist(), losses) == (list(range(20, 70)), [])


def test_cleared_steps_do_not_come_back(buffer, path):
    buffer.task("a").extend(numbered(0, 100))
    buffer.flush()
    buffer["a"].clear()
    buffer["a"].extend(numbered(100, 105))
    buffer.close()
    os.remove(path / "a/zarr.json")
    assert repaired(path)[0]["a"].read()["actions"].tolist() == list(range(100, 105))


def test_the_commands(buffer, path, tmp_path):
    buffer.task("a").extend(numbered(0, 100))
    buffer.task("gone").extend(numbered(0, 5))
    assert "105 steps in 2 tasks" in run("snapshot", path, tmp_path / "snapshot").stdout
    buffer.close()
    flip(path / "a/rewards/c.0", 4 * 17)
    shutil.rmtree(path / "gone")
    output = run("repair", path, tmp_path / "new").stdout
    assert "task 'a': step 17: lost" in output and "task 'gone': all steps are lost" in output
    assert "99 steps in 1 task" in output
    assert "exists already" in run("repair", path, tmp_path / "new", status=1).stderr
    assert (
        "nothing that can be repaired" in run("repair", tmp_path / "new/a", tmp_path / "x", status=1).stderr
    )


def test_the_command_takes_lost_labels_for_no_lost_task(path, tmp_path):
    with mr.open(path) as buffer:
        buffer.task("a").label(buffer["a"].add(obs=1), good=True)
    (path / "a/_index/notes/labels").write_text("{}")
    output = CliRunner().invoke(command, ["repair", str(path), str(tmp_path / "new")]).output
    assert "labels are lost" in output and output.endswith("lost: 0 steps\n")
