"""Everything that an earlier format version stored opens in this release. An archive is never made again."""

import json
import pickle
import tarfile
from pathlib import Path

import numpy as np
import pytest

import mmreplay as mr
from mmreplay._fields.registry import KINDS
from mmreplay._format.features import _KNOWN
from tests.helpers import assert_same, extra, flip, write_every_kind
from tests.releases import reader
from tests.releases.contents import contents, narrowest
from tests.releases.make import PICKLED, PICKLED_SINCE_2, make

NOT_YET_ARCHIVED = {
    "identities",
    "jumps-allowed",
    "note-journals",
    "roles",
    "whole-updates",
    "element-names",
    "erased",
    "keep",
    "rewrites",
}
"""The features that the archive of the next release must have."""


@pytest.fixture(params=[1, 2])
def version(request):
    if request.param > 1:
        extra("imagecodecs")
    return request.param


@pytest.fixture
def stored(tmp_path, version):
    """The folder into which the version's archive was unpacked."""
    with tarfile.open(Path(__file__).with_name(f"version-{version}.tar.xz")) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12's Python has none.
        archive.extractall(tmp_path)
    return tmp_path


def expected(folder, name="closed"):
    """Return what the release that made the archive saw in one of its buffers."""
    with np.load(folder / f"{name}.npz") as arrays:
        found = {key: narrowest(values) for key, values in arrays.items()}
    if (tries := "arm/all episodes/tries") in found:  # Release 2 showed 0 for a missing whole number.
        found[tries] = np.where(found[tries] == 0, np.nan, found[tries])
    return found


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("name", ["closed", "snapshot", "killed"])
def test_a_buffer_opens(stored, name, mode):
    with mr.open(stored / name, mode, seed=0) as buffer:
        assert_same(contents(buffer), expected(stored, "killed" if name == "killed" else "closed"))
        assert buffer.verify() == []
        assert buffer["all"].stop == (108 if name == "killed" else 102)
        if mode == "r+":
            write_every_kind(buffer["all"], 20)
            assert buffer.verify() == []


@pytest.mark.parametrize("name", ["closed", "killed"])
def test_the_first_update_gives_its_mutable_values_checksums(stored, name):
    with mr.open(stored / name) as buffer, mr.open(stored / name, "r") as early:
        wanted = early["all"].read(ids := np.arange(buffer["all"].start, buffer["all"].stop))
        buffer["all"].update(ids[-1:], value=[-5])
        wanted["value"][-1] = -5
        assert_same(early["all"].read(ids), wanted)
        assert buffer.verify() == []
        rows = buffer["all"]._handle.log().known_layout.stored["value",].array.chunk_rows
    flip(stored / name / f"all/value/c.{ids[5] // rows}", 4 * (ids[5] % rows))
    with mr.open(stored / name, "r") as buffer:
        assert [damage.steps for damage in buffer.verify()] == [range(ids[5], ids[5] + 1)]


@pytest.mark.parametrize("source", ["snapshot", "backup"])
def test_it_is_restored(stored, path, source):
    with mr.restore(stored / source, path) as buffer:
        assert buffer.rng_state == json.loads((stored / "rng_state.json").read_text())
        assert_same(contents(buffer), expected(stored))
        assert buffer.backup(stored / "backup").number == 2


def test_pickled_options_load_and_a_pass_goes_on(stored, version):
    if version > 1:
        assert repr(pickle.loads((stored / "views.pickle").read_bytes())) == repr(PICKLED_SINCE_2)
    options, shuffled, rest = pickle.loads((stored / "options.pickle").read_bytes())
    assert options == PICKLED
    with mr.open(stored / "closed", "r") as buffer:
        assert buffer["all"].sample(40, pick=shuffled)["ids"].tolist() == rest


@pytest.mark.parametrize("keep", [None, mr.Best(), mr.Reservoir(), mr.Reservoir(unit="step")])
def test_the_specification_is_enough_to_read_an_edited_task(buffer, tmp_path, keep):
    task = buffer.task("a", 100 if keep is None else 12, keep=keep)
    for number in range(30):
        task.extend(text=[f"episode {number}"] * 3, rewards=[0, 0, number * 7 % 11], terminals=[0, 0, 1])
        if number == 20:
            task.discard([] if keep else 4)
            task.purge()
    task.rewrite(task[0]["ids"], text="corrected")
    buffer.flush()
    read, wanted = reader.tasks(lambda name: (tmp_path / "replay.zarr" / name).read_bytes())["a"], task.read()
    assert read.held_ids() == wanted["ids"].tolist()
    assert [read.step(id)["text"] for id in read.held_ids()] == wanted["text"].tolist()


@pytest.mark.parametrize("source", ["closed", "backup"])
@pytest.mark.parametrize("written", ["then", "now"])
@pytest.mark.slow
def test_the_specification_is_enough_to_read_it(request, tmp_path, tiny_chunks, version, source, written):
    request.getfixturevalue("stored") if written == "then" else make(tmp_path, version)
    folder, wanted = tmp_path / source, expected(tmp_path)
    read = reader.backed_up_files(folder) if source == "backup" else lambda n: (folder / n).read_bytes()
    tasks = reader.tasks(read)
    assert list(tasks) == wanted["tasks"].tolist()
    for name, task in tasks.items():
        steps, table = (
            f"{name}/all {each}" if name == "arm" else f"{name}/{each}" for each in ("steps", "episodes")
        )
        assert list(task.ids) == wanted[f"{steps}/ids"].tolist()
        for row, id in enumerate(task.ids):
            for field, value in task.step(id).items():
                if f"{steps}/{field}" in wanted:
                    np.testing.assert_array_equal(
                        value, wanted[f"{steps}/{field}"][row], strict=value.dtype.kind != "U"
                    )
                else:
                    assert_same(
                        value,
                        wanted[f"{steps}/{field}/values"][row, : wanted[f"{steps}/{field}/lengths"][row]],
                    )
        episodes = (wanted[f"{table}/{key}"].tolist() for key in ("first_ids", "lengths"))
        assert task.episodes() == list(zip(*episodes, strict=True))
    if version > 1:
        labels = {label["name"]: label for entry in tasks["arm"].notes("labels") for label in entry}
        assert (labels["discarded"]["first_ids"], labels["operator"]["values"][0]) == ([28], "é")
        assert tasks["arm"].notes("consumers")[-1]["learner"]["next_id"] == 15
        used = {feature for task in tasks.values() for feature in task.record.get("features", ())}
        assert used | NOT_YET_ARCHIVED == _KNOWN | {kind.feature for kind in KINDS} - {None}
    masses = np.array([tasks["all"].mass(id) for id in tasks["all"].ids])
    np.testing.assert_allclose(
        masses[masses > 0].min() / masses[masses > 0], wanted["all/priorities/weights"], atol=1e-4
    )
