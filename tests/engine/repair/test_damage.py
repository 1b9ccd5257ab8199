"""Missing, short and altered files give errors that name them, never fill values or a signal."""

import json
import os
import random
import shutil
import warnings

import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._format.documents import seal
from tests.helpers import assert_holds, finish, flip, numbered, one, start


@pytest.fixture
def stored(path, tiny_chunks):
    with mr.open(path) as buffer:
        buffer.task("a").extend(numbered(0, 30))
        buffer.task("b", capacity=10).extend(numbered(0, 30))
    return path


def findings(path):
    with mr.open(path, "r") as buffer:
        return [(damage.task, damage.steps, damage.files) for damage in buffer.verify()]


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("mode", ["r", "a"])
@pytest.mark.parametrize(
    "fate", [os.remove, lambda file: os.truncate(file, 50), lambda file: (os.remove(file), os.mkfifo(file))]
)
def test_a_lost_chunk_is_named(stored, tmp_path, fate, mode, copied):
    if copied:
        stored = shutil.copytree(stored, tmp_path / "copy")
    fate(stored / "a/obs/c.1.0")
    assert findings(stored) == [("a", range(8, 16), ("a/obs/c.1.0",))]
    with mr.open(stored, mode) as buffer:
        for call in (lambda: buffer["a"].sample(500), buffer["a"].read, lambda: buffer["a"].sample(50_000)):
            with pytest.raises(errors.DamagedError, match=r"a/obs/c\.1\.0"):
                call()
        assert_holds(buffer["b"], 20, 30)


def test_an_append_does_not_paper_over_a_lost_chunk(stored):
    os.remove(stored / "a/obs/c.3.0")
    with mr.open(stored) as buffer:
        with pytest.raises(errors.DamagedError, match=r"c\.3\.0"):
            buffer["a"].add(one(30))
        assert buffer["a"].stop == 30 and not (stored / "a/obs/c.3.0").exists()


def test_a_link_in_a_chunks_place_redirects_no_write(stored, tmp_path):
    (tmp_path / "precious").write_text("mine")
    with mr.open(stored) as buffer:
        task = buffer["a"]
        (stored / "a/obs/c.4.0").symlink_to(tmp_path / "precious")
        with pytest.raises(errors.StorageError, match=r"(?i)symbolic link.*: .*/a/obs/c\.4\.0"):
            task.extend(numbered(30, 40))
    assert (tmp_path / "precious").read_text() == "mine"


def test_verify_names_altered_steps(stored):
    assert findings(stored) == []
    flip(stored / "a/obs/c.1.0", 12 * 3)
    flip(stored / "a/actions/c.3", 8 * 5)
    first, second = findings(stored)
    assert (first[1], second[1]) == (range(11, 12), range(29, 30))
    assert "a/obs/c.1.0" in first[2] and "a/actions/c.3" in second[2]


def test_verify_notices_files_that_changed_places(buffer, path):
    buffer.task("a").add(obs=1, next_obs=2)
    buffer.close()
    obs, next_obs = path / "a/obs/c.0", path / "a/next_obs/c.0"
    contents = obs.read_bytes(), next_obs.read_bytes()
    next_obs.write_bytes(contents[0])
    obs.write_bytes(contents[1])
    assert [steps for _, steps, _ in findings(path)] == [range(1)]


@pytest.mark.parametrize("name", ["a/obs/zarr.json", "a/_index/zarr.json", "a/zarr.json"])
@pytest.mark.parametrize(
    "alter", [lambda text: "", lambda text: text.replace("3", "2"), lambda text: "[]", None]
)
def test_verify_names_altered_metadata(stored, name, alter):
    file = stored / name
    file.write_text(alter(file.read_text())) if alter else file.unlink()
    assert findings(stored) == [("a", range(0), (name,))]


def test_a_damaged_task_can_be_dropped(stored):
    (stored / "a/zarr.json").write_text("{")
    with mr.open(stored) as buffer:
        with pytest.raises(errors.DamagedError, match=r"a/zarr\.json is damaged"):
            buffer.task("a")
        buffer.drop("a")
        assert buffer.verify() == [] and len(buffer.task("a")) == 0


def test_a_lost_root_document_is_named_and_not_replaced(stored):
    os.remove(stored / "zarr.json")
    with pytest.raises(errors.DamagedError, match=r"zarr\.json is missing"):
        mr.open(stored)


def use(path):
    """All that can be done with a buffer, where any of our own errors is a fair answer."""
    warnings.simplefilter("ignore", errors.StorageWarning)
    for mode in ("r", "a"):
        try:
            with mr.open(path, mode) as buffer:
                buffer.verify()
                for name in buffer.tasks:
                    buffer[name].sample(100)
                    buffer[name].episodes()
                    buffer[name].read()
                    if mode == "a":
                        buffer[name].extend(numbered(0, 20))
        except mr.Error:
            continue


HOSTILE = [None, -1, 0, 3, 2**31, 2**61, 2**63, 10**30, 1.5, "../x", "object", [], [2**40], [[1]], {}, True]


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, (dict, list)):
            yield from places(child)


@pytest.mark.slow
def test_hostile_records_with_right_checksums_crash_nothing(stored, tmp_path):
    def main():
        rng = random.Random(0)
        for _ in range(250):
            copy = shutil.copytree(stored, tmp_path / "copy")
            document = json.loads((copy / "b/zarr.json").read_text())
            del document["attributes"]["checksum"]
            node, key = rng.choice(list(places(document["attributes"])))
            node[key] = rng.choice(HOSTILE)
            document["attributes"] = seal(document["attributes"])
            (copy / "b/zarr.json").write_text(json.dumps(document))
            use(copy)
            shutil.rmtree(copy)

    finish(start(main))


@pytest.mark.slow
def test_random_damage_crashes_nothing(stored, tmp_path):
    def main():
        rng = random.Random(0)
        for attempt in range(150):
            copy = shutil.copytree(stored, tmp_path / "copy")
            files = sorted(file for file in copy.rglob("*") if file.is_file() and file.stat().st_size)
            file = rng.choice(files) if attempt % 3 else copy / "_runtime/cursor-1"
            with open(file, "r+b") as opened:
                opened.seek(rng.randrange(min(file.stat().st_size, 128)))
                opened.write(rng.randbytes(rng.choice([1, 8])))
            use(copy)
            shutil.rmtree(copy)

    finish(start(main))
