"""The commands `purge` and `publish`, and all others on tasks that have erased steps or a `keep`."""

import json
import os
import pty
import sys

import numpy as np
import pytest

import mmreplay as mr
from mmreplay._api import editing
from mmreplay._cli import main, purging
from mmreplay.formats import import_data
from mmreplay.formats._exporting import WRITERS
from tests.engine.editing.secrets import all_bytes
from tests.helpers import contents, extra


@pytest.fixture
def run(command):
    def run(*arguments, status=0):
        return "".join(command(*arguments, status=status))

    return run


@pytest.fixture
def terminal(monkeypatch):
    """Makes the input a pseudo-terminal, and gives the function that types on it."""
    keyboard, line = pty.openpty()
    with open(line) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield lambda text: os.write(keyboard, text)
    os.close(keyboard)


def episodes(count):
    x = np.arange(5.0 * count)
    images = np.broadcast_to(x.astype(np.uint8)[:, None, None, None], (len(x), 32, 32, 3))
    steps = {"obs": x[:, None], "next_obs": x[:, None] + 1, "actions": x[:, None], "rewards": x}
    return steps | {"terminals": x % 5 == 4, "camera": images}


@pytest.fixture
def secret(buffer, tiny_chunks):
    for name in "ab":
        texts = np.repeat(["public", f"secret {name}", "public"], 5)
        buffer.task(name).extend(episodes(3), text=texts, wide=np.ones((15, 5000), np.uint8))
        buffer[name].discard(5)


def test_purge_needs_a_terminal_or_yes(run, buffer, path, secret):
    saved = buffer.checkpoint()
    before = contents(path)
    text = run("purge", "--drop-checkpoints", status=1)
    assert "task 'b': to be erased: 5 steps of 1 discarded episode" in text
    assert f"to be deleted: {saved.id}" in text and "nothing was changed" in text and "--yes" in text
    assert contents(path) == before
    text = run("purge", "--task", "a", "--yes")
    assert "erased 5 steps" in text and f"still hold erased steps: {saved.id}" in text and "'b'" not in text
    text = run("purge", "--yes", "--drop-checkpoints")
    assert "task 'a': no stored step is" in text and f"deleted checkpoints: {saved.id}" in text
    assert "erased 5 steps, and freed" in text and "freed 0 bytes" not in text and "still hold" not in text
    assert b"secret" not in all_bytes(path) and len(buffer["a"]) == len(buffer["b"]) == 10


@pytest.mark.parametrize(("answer", "status"), [(b"y\n", 0), (b"n\n", 1), (b"\n", 1), (b"\x04", 130)])
def test_purge_asks_on_a_terminal(run, path, secret, terminal, answer, status):
    terminal(answer)
    assert "cannot be undone" in run("purge", status=status)
    assert (b"secret" in all_bytes(path)) == (status != 0)


def test_purge_erases_nothing_that_it_has_not_shown(run, buffer, path, secret, terminal, before):
    before(purging, "_ask", lambda: buffer["b"].discard(0))
    terminal(b"y\n")
    assert "other episodes are discarded by now" in run("purge", status=1)
    assert b"secret a" in all_bytes(path)


def test_purge_finishes_an_interrupted_one(run, buffer, path, secret, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(editing, "finish_erasure", lambda task: None)
        buffer["a"].purge()
    assert b"secret a" in all_bytes(path)
    assert "an interrupted purge is to be finished" in run("purge", "--task", "a", "--yes")
    assert b"secret a" not in all_bytes(path)


def test_publish(run, secret, tmp_path):
    assert "published" in run("publish", tmp_path / "out")
    assert b"secret" not in all_bytes(tmp_path / "out") and b"public" in all_bytes(tmp_path / "out")
    assert "holds a publication" in run("backup", tmp_path / "out", status=1)


@pytest.fixture(params=["purged", "best", "steps"])
def task(request, buffer):
    """Each has had 40 steps. It holds 15, and has others that are erased or displaced."""
    keep = {"best": mr.Best("returns"), "steps": mr.Best("rewards", unit="step")}.get(request.param)
    task = buffer.task("a", capacity=15 if keep else None, keep=keep, attrs={"fps": 10})
    steps = episodes(8)
    for first in range(0, 40, 5):
        task.extend({name: values[first : first + 5] for name, values in steps.items()})
        if first == 30 and keep:
            task.purge()
    if keep is None:
        task.discard([0, 10, 15, 20, 30])
        task.purge()
    assert len(task) == 15
    return task


def test_info_and_the_report_count_only_what_is_stored(run, task, tmp_path):
    first_id = int(task.read()["ids"][0])
    task.discard(first_id)
    discarded, is_kept = 15 - len(task), task.keep is not None
    (found,) = json.loads(run("info", "--json"))["tasks"]
    counts = [found[name] for name in ("steps", "discarded_steps", "erased_steps", "displaced_steps")]
    assert counts == ([15, discarded, 0, 5] if is_kept else [15, 5, 25, 0])
    text = " ".join(run("info").split())
    run("report", "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "15 stored, 40 ever added" in text and "15 steps stored, 40 ever added" in page and "<img" in page
    assert (
        f"{discarded} of them are discarded, and left out below (the episodes that begin at {first_id})"
        in page
    )
    if is_kept:
        offered = "40 steps offered" if task.keep.unit == "step" else "8 episodes offered"
        assert all(offered in each and "Best(" in each and "capacity 15" in each for each in (text, page))
        assert "5 steps that its keep has displaced" in run("purge", status=1)
    else:
        assert "erased 25 steps, not counted above" in text and "25 other steps are erased" in page


def test_the_other_commands_see_only_what_is_stored(run, task, tmp_path):
    stored = task.read()
    run("report", "-o", tmp_path / "page.html")
    assert "is intact: 15 steps" in run("verify")
    listed = json.loads(run("episodes", "--all", "--json"))
    assert [each["first_ids"] for each in listed] == task.episodes()["first_ids"].tolist()
    for command in ("copy", "snapshot", "repair"):
        assert "15 steps" in run(command, tmp_path / command)
        with mr.open(tmp_path / command) as copy:
            assert copy["a"].read()["obs"].tolist() == stored["obs"].tolist()
    assert "labelled 1 episode" in run("label", stored["ids"][0], "--set", "grade=good")
    if task.keep is None:
        for command in (["label", 10, "--set", "grade=bad"], ["discard", 10, "--undo"]):
            assert "step 10 of task 'a' was erased" in run(*command, status=1)


def test_record_refuses_a_task_with_a_keep(buffer, path, capsys):
    extra("gymnasium")
    buffer.task("a", capacity=50, keep=mr.Reservoir(), attrs={"env_id": "CartPole-v1"})
    with pytest.raises(SystemExit):
        main(["record", "CartPole-v1", str(path), "--task", "a", "--steps", "10"])
    assert "has keep=Reservoir" in capsys.readouterr().err


@pytest.mark.parametrize(
    "format", [each if each == "npz" else pytest.param(each, marks=pytest.mark.slow) for each in WRITERS]
)
def test_an_export_has_the_stored_steps(run, task, tmp_path, format):
    for module in {"npz": (), "lerobot": ("av", "pyarrow"), "parquet": ("pyarrow",)}.get(
        format, ["h5py", "zarr"]
    ):
        extra(module)
    dest = tmp_path / "name-v0"
    if format in ("lerobot", "diffusion-policy", "d3rlpy") and task.keep and task.keep.unit == "step":
        assert "keeps single steps" in run("export", dest, "--format", format, status=1)
        return
    assert "15 steps" in run("export", dest, "--format", format)
    import_data(dest, tmp_path / "again", task="a")
    with mr.open(tmp_path / "again") as again:
        assert again["a"].read()["actions"].ravel().tolist() == task.read()["actions"].ravel().tolist()
