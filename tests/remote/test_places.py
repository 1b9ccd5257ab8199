"""Backup, restore, export and import do the same on every kind of file system."""

import io
import json
import shutil
import signal

import numpy as np
import pytest
import zarr

import mmreplay as mr
from mmreplay import errors
from mmreplay.formats import export_data, import_data
from tests.formats.data import steps, without
from tests.helpers import assert_holds, assert_same, contents, extra, noise, numbered, read_all


def test_after_a_rollback_the_new_history_is_restored(path, place, tiny_chunks):
    url, options = place.url, place.options
    with mr.open(path) as buffer:
        buffer.task("a").extend(noise(20, 0))
        first = buffer.backup(url, storage_options=options)
        buffer["a"].extend(noise(20, 1))
        buffer.backup(url, storage_options=options)
    with mr.restore(url, path, replace=True, number=first.number, storage_options=options) as buffer:
        assert buffer["a"].stop == 20
        buffer["a"].extend(noise(20, 2))
        buffer.backup(url, storage_options=options)
        expected = read_all(buffer)
    with mr.restore(url, path, replace=True, storage_options=options) as buffer:
        assert_same(read_all(buffer), expected)
    with pytest.raises(FileNotFoundError, match=r"no backup 1; it keeps \[2, 3\]"):
        mr.restore(url, path, replace=True, number=1, storage_options=options)


def test_only_what_a_kept_manifest_needs_stays(buffer, place, tiny_chunks):
    url, options = place.url, place.options
    task = buffer.task("a", capacity=20)
    for round in range(3):
        task.extend(noise(20, round))
        buffer.backup(url, keep=1, storage_options=options)
        place.write("objects/notes.txt", b"not ours")
    manifest = json.loads(place.read("manifests/000000000003.json"))
    needed = {f"objects/{digest}" for file in manifest["files"].values() for digest, _ in file["pieces"]}
    assert set(place.sizes()) == needed | {
        "manifests/000000000003.json",
        "objects/notes.txt",
        "owner",
        "newest",
    }


def test_an_interrupted_backup_leaves_the_earlier_one(buffer, tmp_path, place, tiny_chunks):
    def interrupt(done, total):
        if done > total // 2:
            raise KeyboardInterrupt

    url, options = place.url, place.options
    buffer.task("a").extend(numbered(0, 10))
    buffer.backup(url, keep=1, storage_options=options)
    buffer["a"].extend(numbered(10, 100))
    with pytest.raises(KeyboardInterrupt):
        buffer.backup(url, keep=1, storage_options=options, progress=interrupt)
    with mr.restore(url, tmp_path / "restored", storage_options=options) as restored:
        assert_holds(restored["a"], 0, 10)


def test_a_signal_handler_may_back_up_in_the_middle_of_a_backup(buffer, tmp_path, place, tiny_chunks):
    def handler(*_):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        task.extend(numbered(50, 200))
        buffer.backup(place.url, keep=1, storage_options=place.options)

    (task := buffer.task("a", capacity=50)).extend(numbered(0, 50))
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        buffer.backup(
            place.url,
            storage_options=place.options,
            progress=lambda done, total: done == total and signal.raise_signal(signal.SIGUSR1),
        )
    finally:
        signal.signal(signal.SIGUSR1, before)
    # The one that was overtaken must not pass for the newest.
    with mr.restore(place.url, tmp_path / "restored", storage_options=place.options) as restored:
        assert_holds(restored["a"], 150, 200)


def test_what_is_not_there_is_not_found(buffer, tmp_path, place):
    for call in (mr.restore, import_data):
        with pytest.raises(errors.NotFoundError):
            call(place.url, tmp_path / "new", storage_options=place.options)
    assert not place.sizes()


def test_export_replace_and_import(buffer, path, tmp_path, place):
    options = {"format": "zarr", "storage_options": place.options}
    buffer.task("a").extend(steps())
    export_data(path, place.url, **options)
    with pytest.raises(errors.ExistsError, match="--replace"):
        export_data(path, place.url, **options)
    place.write("stale/c/0", b"old")
    export_data(path, place.url, replace=True, **options)
    export_data(path, tmp_path / "here.zarr")
    assert {name: place.read(name) for name in place.sizes()} == contents(tmp_path / "here.zarr")
    import_data(place.url, path, task="b", storage_options=place.options)
    assert_same(without(buffer["b"].read(), "ids"), without(buffer["a"].read(), "ids"))


def test_an_export_replaces_nothing_else(buffer, path, place):
    buffer.task("a").extend(steps())
    place.write("thesis.tex", b"mine")
    with pytest.raises(errors.ExistsError, match="not replaced"):
        export_data(path, place.url, format="zarr", replace=True, storage_options=place.options)
    assert place.sizes() == {"thesis.tex": 4}


def test_an_interrupted_export_leaves_nothing(buffer, path, place):
    def interrupt(done, total):
        if done > total // 2:
            raise KeyboardInterrupt

    buffer.task("a").extend(steps())
    with pytest.raises(KeyboardInterrupt):
        export_data(path, place.url, format="zarr", storage_options=place.options, progress=interrupt)
    assert not place.sizes()


@pytest.mark.parametrize("kind", ["chunks", "shards", "zip", "npz", "h5"])
def test_import(path, tmp_path, place, kind):
    """Many chunks are read at once, a shard from its end, and a large file in parts."""
    columns = {**noise(8, 0, width=40_000), "actions": np.arange(8), "terminals": np.arange(8) == 7}
    columns["rewards"] = np.ones(8, np.float32)
    if kind == "npz":
        np.savez(file := io.BytesIO(), **columns)
        files = {"data": file.getvalue()}
    elif kind == "h5":
        with extra("h5py").File(file := io.BytesIO(), "w") as opened:
            opened.update(columns)
        files = {"data": file.getvalue()}
    else:
        group = zarr.create_group(store := tmp_path / "made")
        for name, column in columns.items():
            shape = column.shape
            layout = {"chunks": (1, *shape[1:]), "shards": (6, *shape[1:]) if kind == "shards" else None}
            group.create_array(name, shape=shape, dtype=column.dtype, **layout)[:] = column
        files = {f"data/{name}": content for name, content in contents(store).items()}
        if kind == "zip":
            shutil.make_archive(store, "zip", store)
            files = {"data": store.with_suffix(".zip").read_bytes()}
    for name, content in files.items():
        place.write(name, content)
    import_data(f"{place.url}/data", path, task="a", storage_options=place.options)
    with mr.open(path) as buffer:
        assert_same(without(buffer["a"].read(), "ids", "truncations"), columns)
