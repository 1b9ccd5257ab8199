"""A backup that is opened where it lies."""

import fcntl
import json
import os
import pickle
import shutil
import signal
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._engine.copies.buffers.backup_reader import DownloadCache
from mmreplay._util import system
from mmreplay.formats import export_data
from tests.cli.test_commands import run
from tests.fields import robot
from tests.helpers import (
    assert_numbered,
    assert_same,
    die,
    eventually,
    every_kind,
    finish,
    flip,
    numbered,
    read_all,
    start,
)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MMREPLAY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def url(buffer, web):
    """Of 4 MB, in some sixty chunks."""
    buffer.task("wide", capacity=1000).extend(numbered(0, 1000, 1000))
    buffer.backup(web.folder / "run")
    return f"{web.url}/run"


def used_bytes(cache):
    with suppress(FileNotFoundError):
        return sum(file.stat().st_blocks * 512 for file in cache.glob("*/*"))
    return used_bytes(cache)


def fetched(web):
    return [request for request in web.requests if "/objects/" in request]


@pytest.mark.slow
def test_it_is_the_buffer_at_every_kind_of_place(buffer, place, tiny_chunks):
    every_kind(buffer)
    buffer["all"].label([buffer["all"].stop - 9], good=True, discarded=True)
    buffer["all"].update_attrs(stage=2)
    buffer.backup(place.url, storage_options=place.options)
    url = str(place.url) if "://" in str(place.url) else f"file://{place.url}"
    with (
        mr.open(url, "r", seed=1, storage_options=place.options) as far,
        mr.open(buffer.path, "r", seed=1) as near,
    ):
        for options in ({}, {"view": mr.Sequence(3)}, {"view": mr.NStep(2, 0.9), "pick": mr.Prioritized()}):
            assert_same(far["all"].sample(50, **options), near["all"].sample(50, **options))
        assert_same(read_all(far), read_all(near))
        assert_same(far["all"].episodes(all=True), near["all"].episodes(all=True))
        assert (far["all"].attrs, far.verify()) == ({"gravity": 9.8, "stage": 2}, [])


def test_images_and_text(buffer, web, tmp_path):
    buffer.task("robot", fields=robot.fields()).extend(robot.steps(0, 40))
    buffer.backup(web.folder / "run")
    with mr.open(f"{web.url}/run", "r", cache_bytes=1) as far:
        for view in robot.VIEWS:
            robot.assert_view_is_right(far["robot"].sample(5, view=view), view)
        assert export_data(far, tmp_path / "out.npz").steps == 40


def test_pieces_are_fetched_on_first_use_and_once_for_all_processes(url, web, cache):
    described = json.loads(run("info", url, "--json").stdout)["tasks"][0]
    assert (described["steps"], described["episodes"], len(fetched(web))) == (1000, None, 2)
    assert "not counted" in run("info", url).stdout
    assert_numbered((task := mr.open(url, "r")["wide"]).read([5]))
    assert used_bytes(cache) < 1e6
    tasks = [task, task, pickle.loads(pickle.dumps(task))]
    for process in [start(lambda own=own: assert_numbered(own.read())) for own in tasks]:
        finish(process)
    before = fetched(web)
    assert len(before) == len(set(before))
    assert_numbered(task.sample(500))
    assert fetched(web) == before


@pytest.mark.slow
def test_the_cache_stays_within_its_size(url, cache):
    task = mr.open(url, "r", cache_bytes=1_500_000)["wide"]

    def draw(_):
        assert_numbered(task.sample(8))

    for turn in range(5):
        draw(turn)
        assert 0 < used_bytes(cache) <= 1_500_000
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(draw, range(9)))
    assert_numbered(task.sample(400))  # Larger than the cache.
    eventually(lambda: used_bytes(cache) <= 1_500_000)
    shutil.rmtree(cache)
    assert_numbered(task.read())


def test_the_cache_may_be_deleted_during_a_download(tmp_path):
    cache, pieces = DownloadCache(str(tmp_path / "own"), 1 << 20, lambda: None), [("digest", 3)]

    def overtaken(fd):
        shutil.rmtree(cache.path)
        finish(start(lambda: cache.open(3, pieces, lambda _: die())), -signal.SIGKILL)
        os.write(fd, b"abc")

    for fill in (overtaken, lambda fd: os.write(fd, b"abc")):
        with open(cache.open(3, pieces, fill), "rb") as file:
            assert os.pread(file.fileno(), 9, 0) == b"abc"


def test_an_idle_handle_gives_way(url, buffer, web, cache):
    (idle := mr.open(url, "r")["wide"]).sample(2000)
    buffer.task("other", capacity=1000).extend(numbered(1000, 2000, 1000))
    buffer.backup(web.folder / "run")
    busy = mr.open(url, "r", cache_bytes=1_500_000)["other"]
    eventually(lambda: busy.sample(4) and used_bytes(cache) <= 1_500_000)
    assert_numbered(idle.sample(4))


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="it reads Linux's list of maps")
def test_space_is_freed_where_a_map_does_not_keep_its_lock(url, buffer, web, cache, monkeypatch):
    def open_unlocked(*arguments):
        fcntl.flock(fd := original(*arguments), fcntl.LOCK_UN)
        return fd

    def mapped_though_deleted():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return [line for line in lines if str(cache) in line and line.endswith("(deleted)")]

    original = DownloadCache.open
    monkeypatch.setattr(DownloadCache, "open", open_unlocked)
    monkeypatch.setattr(system, "MAPS_KEEP_LOCKS", False)
    with mr.open(url, "r") as idle:
        idle["wide"].sample(2000)
        buffer.task("other", capacity=1000).extend(numbered(1000, 2000, 1000))
        buffer.backup(web.folder / "run")
        with mr.open(url, "r", cache_bytes=1_500_000) as busy:
            busy["other"].sample(4)
            eventually(lambda: used_bytes(cache) <= 1_500_000 and not mapped_though_deleted())
        assert_numbered(idle["wide"].sample(4))


def test_files_leave_the_drives_cache_before_they_get_their_names(buffer, tmp_path, monkeypatch):
    """As on macOS, where only F_FULLFSYNC does that."""

    def control(fd, command, *arguments):
        if command != fcntl.F_FULLFSYNC:
            return original(fd, command, *arguments)
        return synced.add(os.fstat(fd).st_ino)

    def checked_rename(source, target):
        if os.path.isfile(source):
            renamed[Path(target).parent.name].append(os.stat(source).st_ino in synced)
            synced.discard(os.stat(source).st_ino)
        rename(source, target)

    original, rename, synced, renamed = fcntl.fcntl, os.rename, set(), defaultdict(list)
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "rename", checked_rename)
    buffer.task("a").extend(numbered(0, 10))
    buffer.backup(tmp_path / "run")
    with mr.open(f"file://{tmp_path}/run", "r") as far:
        far["a"].read()
    for folder in ("objects", "manifests", f"user-{os.geteuid()}"):
        assert set(renamed[folder]) == {True}


def test_a_damaged_piece_is_never_used(url, web):
    flip(file := max((web.folder / "run/objects").iterdir(), key=lambda each: each.stat().st_size), 9)
    task = mr.open(url, "r")["wide"]
    for call in (task.read, lambda: task.sample(2000)):
        with pytest.raises(errors.DamagedError, match="does not match its digest"):
            call()
    flip(file, 9)
    assert_numbered(task.sample(2000))


def test_a_handle_stays_with_its_backup(url, buffer, web):
    task = mr.open(url, "r")["wide"]
    buffer["wide"].extend(numbered(1000, 2000, 1000))
    buffer.backup(web.folder / "run")
    assert (pickle.loads(pickle.dumps(task)).stop, mr.open(url, "r")["wide"].stop) == (1000, 2000)
    buffer.backup(web.folder / "run", keep=1)
    with pytest.raises(errors.StorageError, match="displaced"):
        task.read()


def test_backups_without_a_note_of_the_newest(url, buffer, web, tmp_path):
    buffer.task("later")
    buffer.backup(web.folder / "run", keep=1)
    (web.folder / "run/newest").unlink()
    assert mr.open(url, "r").tasks == mr.restore(url, tmp_path / "copy").tasks == ["wide", "later"]


def test_what_cannot_work_is_refused(url, web, tmp_path):
    far = mr.open(url, "r")
    for call, error, message in (
        (lambda: mr.open(url), errors.ArgumentError, 'mode "r"'),
        (lambda: mr.open(f"{web.url}/absent", "r"), errors.NotFoundError, "no backup"),
        (lambda: mr.open(tmp_path / "new", cache_bytes=5), errors.ArgumentError, "for a URL"),
        (lambda: far["wide"].extend(numbered(0, 1, 1000)), errors.ReadOnlyError, "mode"),
        (lambda: far["wide"].label(np.arange(1), good=True), errors.ReadOnlyError, "mode"),
        (lambda: far.snapshot(tmp_path / "new"), errors.ArgumentError, "restore"),
        (lambda: far.backup(tmp_path / "new"), errors.ArgumentError, "restore"),
    ):
        with pytest.raises(error, match=message):
            call()
    task = far["wide"]
    far.close()
    with pytest.raises(errors.ClosedError):
        task.sample(1)


@pytest.fixture
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def readable_by_others(folder):
    """The files with content that others can reach from the folder."""
    found = []
    for entry in folder.iterdir():
        if entry.is_dir() and entry.stat().st_mode & 0o011:
            found += readable_by_others(entry)
        elif entry.is_file() and entry.stat().st_mode & 0o044 and entry.stat().st_size:
            found.append(entry)
    return found


@pytest.mark.usefixtures("_usual_umask")
def test_only_its_owner_can_read_the_cache(url, cache):
    cache.mkdir(0o755)
    for _ in range(2):
        with mr.open(url, "r") as far:
            far["wide"].read()
        assert used_bytes(cache) > 4e6 and not readable_by_others(cache)
        assert cache.stat().st_mode & 0o777 == 0o755
        shutil.rmtree(cache)


def test_files_at_the_top_of_the_cache_are_made_private_and_used(url, web, cache):
    with mr.open(url, "r") as far:
        far["wide"].read()
    (own,), before = cache.iterdir(), fetched(web)
    for file in own.iterdir():
        file.rename(cache / file.name).chmod(0o644)
    own.rmdir()
    (cache / "notes.txt").write_text("not ours")
    with mr.open(url, "r") as far:
        assert_numbered(far["wide"].read())
    assert (readable_by_others(cache), fetched(web)) == ([cache / "notes.txt"], before)


def test_a_cache_folder_that_another_user_made_is_refused(url, cache, monkeypatch):
    other = os.geteuid() + 1
    (cache / f"user-{other}").mkdir(parents=True)
    monkeypatch.setattr(os, "geteuid", lambda: other)
    with pytest.raises(errors.StorageError, match="another user"):
        mr.open(url, "r")


@pytest.mark.usefixtures("_usual_umask")
def test_a_restore_is_private_until_it_is_in_place(url, tmp_path):
    (parent := tmp_path / "restored").mkdir()
    seen = []
    mr.restore(url, parent / "new", progress=lambda *_: seen.append(readable_by_others(parent))).close()
    assert seen and not any(seen)
    assert (parent / "new").stat().st_mode & 0o777 == 0o755
