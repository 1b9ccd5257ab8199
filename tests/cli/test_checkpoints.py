import json

import pytest

import mmreplay as mr
from tests.cli.test_commands import run
from tests.helpers import assert_holds, flip, numbered

pytestmark = pytest.mark.slow


def test_listing_rewinding_and_undoing(buffer, path):
    task = buffer.task("a")
    task.extend(numbered(0, 5))
    assert "has no checkpoints" in run("checkpoints", path).stdout
    assert "no checkpoint to rewind to" in run("rewind", path, status=1).stderr
    saved = buffer.checkpoint({"model.pt": b"1"})
    task.extend(numbered(5, 9))
    for command in ("checkpoints", "info"):
        assert (
            f"{saved.id}  {saved.taken:%Y-%m-%dT%H:%M:%S}+00:00  a at 5; model.pt"
            in run(command, path).stdout
        )
    done, file, undo = run("rewind", path).stdout.splitlines()
    assert saved.id in done and file == f"model.pt: {saved.files['model.pt']}"
    assert_holds(task, 0, 5)
    listed = json.loads(run("checkpoints", path, "--json").stdout)
    assert [(each["stop"], each["is_undo"]) for each in listed] == [({"a": 5}, False), ({"a": 9}, True)]
    run("rewind", path, undo.split()[-1])
    assert_holds(task, 0, 9)
    assert "and 3 checkpoints" in run("verify", path).stdout
    flip(saved.files["model.pt"], 0)
    assert f"checkpoint {saved.id}: missing or altered" in run("verify", path, status=1).stdout


def test_on_a_new_machine(buffer, path, tmp_path):
    buffer.task("a").extend(numbered(0, 5))
    saved = buffer.checkpoint()
    run("backup", path, tmp_path / "backup", "--checkpoints")
    assert saved.id in run("checkpoints", tmp_path / "backup").stdout
    run("rewind", tmp_path / "new", "--backup", tmp_path / "backup")
    with mr.open(tmp_path / "new") as new:
        assert_holds(new["a"], 0, 5)
