"""`Buffer.publish`, tested by searching the files at the URL for what must not be there."""

import itertools
import json
import os
import signal
import tarfile
from pathlib import Path

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._api import editing
from mmreplay._engine.copies.buffers import backup
from mmreplay._engine.copies.buffers.repository import BackupRepository
from mmreplay._engine.editing import publishing
from mmreplay.formats import import_data
from tests.engine.editing import secrets
from tests.helpers import FORK, ROOT, assert_same, contents, die, finish, numbered, read_all, start


@pytest.fixture
def tmp_path(tmp_path_factory):
    """These tests do not depend on the file system."""
    return tmp_path_factory.mktemp("publishing")


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.setenv("MMREPLAY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "public"


def files_at(url):
    """The publication's files, put together again. A value may lie across two of its objects."""
    with BackupRepository(str(url), None) as repository:
        (number,) = repository.numbers()
        manifest = repository.manifest(number)
        assert repository.objects() == manifest.pieces
        return {name: b"".join(map(repository.get, pieces)) for name, (_, pieces) in manifest.files.items()}


def episodes_at(url, candidates):
    """The episodes of which any value or label is at the URL."""
    content = b"".join(each.rstrip(b"\0") + bytes(64) for each in files_at(url).values())
    values = {each: secrets.stored_bytes(each).values() for each in candidates}
    return [each for each in candidates if any(part in content for parts in values[each] for part in parts)]


def assert_serves(url, buffer):
    with mr.open(f"file://{url}", "r") as opened, mr.restore(url, url.with_name("restored")) as restored:
        assert_same(read_all(opened), read_all(buffer))
        assert_same(read_all(restored), read_all(buffer))
        assert restored.verify() == [] and restored.checkpoints() == []


@pytest.mark.parametrize(
    ("mode", "has_tiny_chunks"), [pytest.param("r+", True, marks=pytest.mark.slow), ("r", False)]
)
def test_nothing_that_is_gone_is_published(buffer, path, url, mode, has_tiny_chunks, request):
    if has_tiny_chunks:
        request.getfixturevalue("tiny_chunks")
    ring = buffer.task("ring", capacity=4 * secrets.LENGTH, fields=secrets.fields())
    ids = secrets.record(ring, range(6), streams=2)
    best = buffer.task("best", 2 * secrets.LENGTH, fields=secrets.fields(), keep=mr.Best("returns"))
    for episode in (6, 7, 8):
        last_id = [best.add(secrets.step(episode, position)) for position in range(secrets.LENGTH)][-1]
        best.label(last_id, operator=f"the operator of <{episode}>")
    secrets.record(buffer.task("cleared", fields=secrets.fields()), [9])
    buffer.checkpoint({"model": b"the weights"})
    buffer["cleared"].clear()
    ring.discard(ids[3][0])
    unended = buffer.task("open", fields=secrets.fields())
    unended.discard([unended.add(secrets.step(10, position)) for position in range(3)])
    buffer.flush()
    assert secrets.noise(3, 6, 0, size=48).tobytes() in (path / "best/plain/c.0.0").read_bytes()
    before = contents(path) if has_tiny_chunks else None  # Files of the usual size take long to read.
    with mr.open(path, mode) as handle:
        handle.publish(url)
    assert episodes_at(url, range(11)) == [2, 4, 5, 7, 8]
    assert b"the weights" not in secrets.all_bytes(url)
    assert json.loads(files_at(url)["best/zarr.json"])["attributes"]["task"]["keep"]["cutoff"] is None
    assert before is None or contents(path) == before
    assert_serves(url, buffer)
    ring.label(ids[3][0], discarded=False)
    assert secrets.episodes_in(ring) == [2, 3, 4, 5]


def test_private_metadata_stays_behind(buffer, path, url, tmp_path):
    np.savez(tmp_path / "patient-files.npz", obs=np.arange(4.0), rewards=np.ones(4), terminals=[0, 1, 0, 1])
    import_data(tmp_path / "patient-files.npz", path, task="imported")
    task = buffer.task("a", attrs={"owner": "first owner", "imported": True})
    task.extend(x=[0, 1], terminals=[True, True])
    for owner in ("second owner", "the lab"):
        task.update_attrs(owner=owner)
    task.label([0, 1], grade=["first grade", "other grade"])
    task.label(0, grade="good")
    task.label(1, shows_a_face=True)
    task.discard(1)
    task.consumer("night shift").close()
    buffer.task("no fields").consumer("night shift").close()
    buffer.task("no fields").update_attrs(note="stays")
    private = [b"patient-files", b"first owner", b"second owner", b"first grade", b"other grade"]
    private += [b"shows_a_face", b"night shift"]
    buffer.publish(url)
    assert [each for each in private if each not in secrets.all_bytes(path)] == []
    assert [each for each in private if each in secrets.all_bytes(url)] == []
    assert json.loads(files_at(url)["zarr.json"])["attributes"]["mmreplay"]["rng_state"] is None
    assert "a/_index/zarr.json" in files_at(url)
    with mr.restore(url, tmp_path / "restored") as restored:
        assert restored["a"].attrs == {"owner": "the lab", "imported": True}
        assert restored["imported"].attrs == {} and restored["no fields"].attrs == {"note": "stays"}
        assert restored["a"].episodes()["grade"].tolist() == ["good"]
        for name in ("a", "no fields"):
            restored[name].update_attrs(owner="a stranger")
            restored[name].consumer("mine").close()
            restored[name].add(x=2, terminals=True)
        assert restored.verify() == []


def test_an_unfinished_purge_is_finished_in_the_publication(buffer, path, url, monkeypatch):
    task = buffer.task("a", fields=secrets.fields())
    task.discard(secrets.record(task, range(3))[1][0])
    monkeypatch.setattr(editing, "finish_erasure", lambda task: None)
    task.purge()
    buffer.publish(url)
    assert b"episode <1>" in secrets.all_bytes(path / "a/instruction")
    assert episodes_at(url, range(3)) == [0, 2]


def test_an_erased_step_keeps_no_frame_of_an_evicted_one(buffer, url):
    task = buffer.task("a", capacity=1000, fields=secrets.fields())
    task.discard(secrets.record(task, range(3))[1][0])
    task.purge()
    task.resize(2 * secrets.LENGTH)
    buffer.backup(url)
    assert episodes_at(url, range(3)) == [2]


def test_opening_a_publication_by_its_path_names_the_url(buffer, tmp_path):
    buffer.task("a").extend(numbered(0, 3))
    buffer.publish(tmp_path / "public")
    with pytest.raises(errors.FormatError, match=f"open file://{tmp_path}/public "):
        mr.open(tmp_path / "public", "r")


def test_publishing_again_sends_the_change_and_removes_the_rest(buffer, url):
    task = buffer.task("a")
    noise = np.random.default_rng(0).integers(0, 256, (200, 4096), np.uint8)
    task.extend(noise=noise, terminals=np.arange(200) % 5 == 4)
    task.discard(0)
    first = buffer.publish(url)
    assert buffer.publish(url).sent_bytes == (url / "manifests/000000000002.json").stat().st_size
    assert noise[100, :64].tobytes() in secrets.all_bytes(url)
    task.discard(100)
    assert buffer.publish(url).sent_bytes < first.sent_bytes / 8
    assert noise[100, :64].tobytes() not in secrets.all_bytes(url)
    assert_serves(url, buffer)


def test_a_buffer_that_has_only_evicted_stays_readable_for_release_1(buffer, url):
    buffer.task("a", capacity=5).extend(x=np.arange(9))
    buffer.publish(url)
    assert json.loads(files_at(url)["zarr.json"])["attributes"]["mmreplay"]["format"] == 1


def test_backups_and_publications_never_share_a_url(buffer, path, url, tmp_path):
    buffer.task("a").extend(numbered(0, 5))
    buffer.backup(tmp_path / "backup")
    buffer.backup(tmp_path / "outer/inner")
    buffer.checkpoint(backup=tmp_path / "checkpoint")
    buffer.backup(tmp_path / "interrupted")
    (tmp_path / "interrupted/manifests/000000000001.json").unlink()
    for taken in ("backup", "outer", "checkpoint", "interrupted"):
        before = contents(tmp_path / taken)
        with pytest.raises(errors.ArgumentError, match="published along"):
            buffer.publish(tmp_path / taken)
        assert contents(tmp_path / taken) == before
    for around in (tmp_path, path / "inside"):
        with pytest.raises(errors.ArgumentError, match="keep them apart"):
            buffer.publish(around)
    buffer.publish(url)
    before = contents(url)
    for call in (buffer.backup, lambda url: buffer.backup(url, checkpoints=True)):
        with pytest.raises(errors.ArgumentError, match="holds a publication"):
            call(url)
    with pytest.raises(errors.ArgumentError, match="holds a publication"):
        buffer.checkpoint(backup=url)
    with mr.open(tmp_path / "other") as other, pytest.raises(errors.ArgumentError, match="another buffer"):
        other.publish(url)
    assert contents(url) == before


def test_a_slow_publication_does_not_bring_back_what_a_later_one_has_left_out(buffer, url, before):
    task = buffer.task("a")
    task.extend(text=["public", "secret"], terminals=[True, True])
    before(
        backup,
        "send_capture",
        lambda: (task.discard(1), task.add(text="new", terminals=True), buffer.publish(url)),
    )
    buffer.publish(url)
    assert b"secret" not in secrets.all_bytes(url)
    assert_serves(url, buffer)


@pytest.mark.parametrize(
    ("owner", "name", "count"),
    [(publishing, "_scrub", 20), (BackupRepository, "publish", 20), (BackupRepository, "remove", 10)],
)
def test_a_kill_leaves_the_old_publication_or_the_new(path, url, owner, name, count):
    with mr.open(path) as buffer:
        buffer.task("a").extend(x=np.arange(20), terminals=np.arange(20) % 10 == 9)
        buffer.publish(url)
        buffer["a"].discard(0)

    def publish_and_die():
        setattr(owner, name, lambda *_: die())
        mr.open(path).publish(url)

    finish(start(publish_and_die), -signal.SIGKILL)
    with mr.open(f"file://{url}", "r") as opened:
        assert opened["a"].read()["x"].tolist() == list(range(20 - count, 20))
    with mr.open(path) as buffer:
        buffer.publish(url)
    assert files_at(url) and not list(Path(path).rglob("*.partial"))


def test_it_needs_neither_hard_links_nor_a_folder_to_write_in(buffer, path, url, monkeypatch):
    task = buffer.task("a", fields=secrets.fields())
    task.discard(secrets.record(task, range(2))[0][0])
    buffer.close()
    before = contents(path, runtime=True)
    access = os.access
    monkeypatch.setattr(
        os, "access", lambda name, mode, **more: mode != os.W_OK and access(name, mode, **more)
    )
    monkeypatch.setattr("mmreplay._engine.copies.buffers.chunk_files._link", lambda *_: False)
    with mr.open(path, "r") as reader:
        reader.publish(url)
    assert episodes_at(url, range(2)) == [1] and contents(path, runtime=True) == before


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["r+", "r"])
def test_it_publishes_beside_a_writer_that_discards_and_purges(path, url, mode):
    stopping, ready = FORK.Event(), FORK.Event()

    def write():
        with mr.open(path) as buffer:
            task = buffer.task("a", capacity=30 * secrets.LENGTH, fields=secrets.fields())
            for episode in itertools.count():
                ids = [task.add(secrets.step(episode, 0))]
                if episode % 3 == 0:
                    task.discard(ids)
                for position in range(1, secrets.LENGTH):
                    task.add(secrets.step(episode, position))
                if episode % 20 == 19:
                    task.purge()
                    ready.set()
                if stopping.wait(0.02):
                    return

    writer = start(write)
    try:
        assert ready.wait(60)
        with mr.open(path, mode) as buffer:
            for _ in range(8):
                buffer.publish(url)
                with mr.restore(url, url.with_name("restored"), replace=True) as restored:
                    task = restored["a"]
                    shown = secrets.episodes_in(task)
                    assert restored.verify() == [] and len(shown) > 10
                    assert episodes_at(url, range(shown[-1] + 3)) == shown
                    # Only the newest can have been published between its first step and its discard.
                    assert all(episode % 3 for episode in shown[:-1])
    finally:
        stopping.set()
        finish(writer)


@pytest.mark.slow
@pytest.mark.parametrize("release", [1, 2])
def test_it_publishes_the_buffers_of_earlier_releases(tmp_path, release):
    with tarfile.open(ROOT / f"tests/releases/version-{release}.tar.xz") as archive:
        archive.extractall(tmp_path / "old", filter="data")
    paths = [folder.parent for folder in (tmp_path / "old").rglob("_runtime")]
    assert paths
    for number, path in enumerate(paths):
        with mr.open(path, "r") as old:
            old.publish(tmp_path / f"{number}/public")
            with mr.restore(tmp_path / f"{number}/public", tmp_path / f"{number}/restored") as restored:
                assert_same(read_all(restored), read_all(old))
                assert restored.verify() == []


@pytest.mark.slow
def test_every_kind_of_place_takes_a_publication(buffer, place, tmp_path):
    task = buffer.task("a")
    task.extend(text=["public", "secret"], terminals=[True, True])
    buffer.publish(place.url, storage_options=place.options)
    task.discard(1)
    buffer.publish(place.url, storage_options=place.options)
    with BackupRepository(place.url, place.options) as repository:
        content = b"".join(map(repository.get, repository.objects()))
    assert b"public" in content and b"secret" not in content
