"""The step to format 2, and the features that a record lists."""

import itertools
import json
import shutil
import signal

import numpy as np
import pytest
from click.testing import CliRunner

import mmreplay as mr
from mmreplay import errors, formats
from mmreplay._cli import command
from mmreplay._format.documents import seal
from tests.helpers import assert_holds, contents, die, every_kind, numbered, start

AGENTS = {"a": mr.Field((), "bool", default=False), "b": mr.Field((), "bool", default=False)}
WAYS = {
    "declared": lambda buffer: buffer.task("new", fields={"terminals": AGENTS}),
    "inferred": lambda buffer: buffer.task("new").add(truncations={"a": False}),
    "added": lambda buffer: buffer["old"].add_field("terminals", AGENTS),
}


def attributes(directory):
    return json.loads((directory / "zarr.json").read_text())["attributes"]


def version(path):
    return attributes(path)["mmreplay"]["format"]


def features(path):
    """By task directory, listed or not."""
    found = {file.parent.name: attributes(file.parent).get("features") for file in path.glob("*/zarr.json")}
    return {name: listed for name, listed in found.items() if listed is not None}


def rewrite(directory, change):
    document = json.loads((directory / "zarr.json").read_text())
    del document["attributes"]["checksum"]
    document["attributes"] = change(document["attributes"])
    (directory / "zarr.json").write_text(json.dumps(document))


@pytest.fixture
def old(path):
    with mr.open(path) as buffer:
        buffer.task("old").extend(numbered(0, 5))
    return path


def test_what_format_1_has_leaves_a_buffer_there(buffer, path):
    every_kind(buffer, mutable=False)
    buffer.flush()
    assert (version(path), features(path)) == (1, {})


@pytest.mark.parametrize("way", WAYS)
def test_a_feature_takes_it_to_format_2_and_rewrites_no_data(old, tmp_path, way):
    before = {name: content for name, content in contents(old).items() if not name.endswith(".json")}
    with mr.open(old) as buffer, mr.open(old, "r") as reader:
        WAYS[way](buffer)
        buffer.backup(tmp_path / "backup")
        reader.snapshot(tmp_path / "snapshot")
    mr.restore(tmp_path / "backup", tmp_path / "restored").close()
    mr.repair(old, tmp_path / "repaired")
    for copy in (old, *(tmp_path / name for name in ("snapshot", "restored", "repaired"))):
        flagged = [name for name, own in features(copy).items() if "agent-flags" in own]
        assert (version(copy), flagged) == (2, ["old" if way == "added" else "new"])
    assert before.items() <= contents(old).items()


def test_a_task_that_is_moved_in_brings_its_features(old):
    from mmreplay._api.internal import create_task_atomically

    create_task_atomically(str(old), "new", {("terminals", "a"): AGENTS["a"]}, {}, lambda task: task.add())
    assert (version(old), features(old)) == (2, {"new": ["agent-flags"]})


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
def test_a_kill_at_any_point_leaves_the_old_or_the_new(old, tmp_path, way):
    class Dying:
        def __init__(self, directory, left):
            self.directory, self.left = directory, left

        def __getattr__(self, name):
            self.left -= name in ("write", "sync", "rename", "remove", "allocate")
            return die() if self.left < 0 else getattr(self.directory, name)

    def change(path, calls):
        buffer = mr.open(path, sync_every=3600)
        root = buffer._handle.store.root
        root.directory = Dying(root.directory, calls)
        WAYS[way](buffer)
        root.directory = root.directory.directory

    seen = set()
    for calls in itertools.count():
        process = start(change, shutil.copytree(old, path := tmp_path / str(calls)), calls)
        process.join()
        seen.add((version(path), bool(features(path))))
        with mr.open(path) as buffer:
            assert buffer.verify() == []
            if "terminals" not in buffer["old"].fields:
                WAYS[way](buffer)
            assert_holds(buffer["old"], 0, 5)
        assert version(path) == 2 and features(path)
        if process.exitcode != -signal.SIGKILL:
            break
    assert process.exitcode == 0 and seen == {(1, False), (2, False), (2, True)}


def test_an_unknown_feature_refuses_that_task_alone(old, tmp_path):
    with mr.open(old) as buffer:
        WAYS["inferred"](buffer)
    rewrite(old / "new", lambda own: seal(own | {"features": ["agent-flags", "holograms"], "layout": [7]}))
    refusal = pytest.raises(errors.FormatError, match=r"task 'new' .* uses 'holograms', .* upgrade mmreplay")
    before = contents(old / "new")
    with mr.open(old) as buffer:
        for call in (
            lambda: buffer["new"],
            lambda: buffer.task("new"),
            lambda: buffer.sample(1),
            lambda: buffer.snapshot(tmp_path / "copy"),
            lambda: buffer.backup(tmp_path / "backup"),
            lambda: mr.repair(old, tmp_path / "copy"),
            lambda: formats.export_data(old, tmp_path / "copy.npz", task="new"),
        ):
            with refusal:
                call()
        buffer["old"].extend(numbered(5, 9))
        buffer.flush()
        assert_holds(buffer["old"], 0, 9)
        assert [(each.task, "holograms" in each.problem) for each in buffer.verify()] == [("new", True)]
    result = CliRunner().invoke(command, ["info", str(old)])
    assert "9 stored" in result.output and "holograms" in str(result.exception) + result.output
    assert contents(old / "new") == before and not (tmp_path / "copy").exists()
    with mr.open(old) as buffer:
        buffer.drop("new")
        assert buffer.task("new").add(x=1) == 0


def test_a_task_that_gains_an_unknown_feature_keeps_no_other_from_its_commit(buffer, path):
    one, other = buffer.task("one"), buffer.task("other")
    one.add(x=1), buffer.flush(), other.add(x=1)
    (cursor := one._handle.log().cursor).begin_change()
    rewrite(path / "one", lambda own: seal(own | {"features": ["holograms"]}))
    cursor.end_change()
    buffer.flush()
    assert attributes(path / "other")["cursor"]["stop"] == 1
    for call in (lambda: one.add(x=2), lambda: one.sample(1)):
        with pytest.raises(errors.FormatError, match="holograms"):
            call()


def test_the_checksum_covers_the_features(old):
    with mr.open(old) as buffer:
        WAYS["declared"](buffer)
    file = old / "new/zarr.json"
    file.write_text(file.read_text().replace('"features": ["agent-flags"]', '"features": []'))
    with mr.open(old, "r") as buffer, pytest.raises(errors.DamagedError, match="checksum"):
        buffer["new"]


def test_somebody_elses_attribute_of_that_name_is_none(old):
    rewrite(old / "old", lambda own: seal(own) | {"features": ["height", "weight"]})
    with mr.open(old, "r") as buffer:
        assert_holds(buffer["old"], 0, 5)


def test_the_words_of_the_index_mean_what_the_kernel_writes(buffer):
    with buffer.task("a").writer(2) as writer:
        writer.extend(terminals=[[0, 1], [0, 0]])
        writer.end_episode([True, False])
    log = buffer["a"]._handle.log()
    rows, forward = log.link_rows(0, 4), log.forward_words(0, 4)
    assert np.array([rows.predecessors, rows.first_ids, rows.positions, rows.closes_append]).tolist() == [
        [-1, -1, 0, 1],
        [0, 1, 0, 3],
        [0, 0, 1, 0],
        [0, 0, 0, 1],
    ]
    assert rows.ends(forward).tolist() == [False, True, True, False]
