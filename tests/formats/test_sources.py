"""Many sources, appending, dry runs, and sources on a web server."""

import os
import shutil
import signal
import warnings

import fsspec
import numpy as np
import pytest
import zarr

import mmreplay as mr
from mmreplay import errors
from mmreplay._engine.copies.steps import copier
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay.formats import export_data, import_data, load_arrays
from tests.cli.test_commands import run
from tests.formats.data import steps, without
from tests.helpers import assert_same, contents, die, extra, finish, start


def written(folder, number, name=None, **changes):
    folder.mkdir(exist_ok=True)
    np.savez(
        file := folder / (name or f"part{number}.npz"), **steps() | {"rewards": np.full(9, number)} | changes
    )
    os.utime(file, (0, 0))
    return file


def numbers(path, name="runs"):
    with mr.open(path, "r") as buffer:
        assert buffer.verify() == []
        return buffer[name].read()["rewards"][::9].tolist()


def test_a_glob_and_then_more(tmp_path, path):
    runs = tmp_path / "runs"
    files = [written(runs, 10), written(runs, 9), written(runs, 2.5)]
    done = import_data(runs / "*.npz", path)
    assert (done.task, done.steps, done.episodes, numbers(path)) == ("runs", 27, 6, [2.5, 9, 10])
    assert mr.open(path, "r")["runs"].episodes()["lengths"].tolist() == [3, 4] * 3
    assert not import_data(runs / "*.npz", path).is_new
    with pytest.raises(errors.ExistsError, match="--append"):
        import_data(new := written(runs, 11), path, task="runs")
    copy, namesake = (
        shutil.copy(files[0], tmp_path / "copy.npz"),
        written(tmp_path / "other", 12, "part9.npz"),
    )
    done = import_data([files[1], new, copy, namesake, new], path, append=True)
    assert (done.steps, numbers(path), str(done.notes).count("skipped")) == (18, [2.5, 9, 10, 11, 12], 3)
    with pytest.raises(errors.ExistsError, match="has changed"):
        import_data(written(runs, 13, "part9.npz"), path, append=True)
    with pytest.raises(errors.NotFoundError):
        import_data(runs / "*.h5", path, append=True)
    assert str(tmp_path) not in str(mr.open(path, "r")["runs"].attrs)


@pytest.mark.parametrize("format", ["lerobot", "npz"])
def test_sources_of_two_rates_are_not_merged(tmp_path, path, format):
    extra("pyarrow")
    slow, fast = tmp_path / "runs/slow", tmp_path / "runs/fast"
    slow.parent.mkdir()
    with mr.open(tmp_path / "recorded") as buffer:
        for dest, fps in ((slow, 10), (fast, 50)):
            (task := buffer.task(dest.name, attrs={"fps": fps})).extend(steps(ended=True))
            export_data(task, dest, format=format)
    with pytest.raises(errors.ArgumentError, match=r"slow has fps=10 and .*fast has fps=50"):
        import_data([slow, fast], path)
    with pytest.raises(mr.Error, match=r"has fps=50 and another has fps=10|holds 2 data sets"):
        import_data(slow.parent, path)
    assert not path.exists()
    import_data(slow, path)
    with pytest.raises(errors.ArgumentError, match=r"task 'slow' has fps=10 and .*fast has fps=50"):
        import_data(fast, path, append=True)
    assert len(mr.open(path, "r")["slow"]) == 9


def test_a_task_without_a_rate_takes_the_first_that_comes(tmp_path, path):
    runs = tmp_path / "runs"
    import_data([written(runs, 1), written(runs, 2, fps=10)], path)
    assert mr.open(path, "r")["runs"].attrs["fps"] == 10
    with pytest.raises(errors.ArgumentError, match=r"fps=10 and .*part3\.npz has fps=50"):
        import_data(written(runs, 3, fps=50), path, append=True)


def test_sources_that_only_look_alike(tmp_path, path):
    for number in (1, 2):
        group = zarr.create_group(tmp_path / f"{number}.zarr")
        for name, array in (steps() | {"rewards": np.full(9, number + 0.5)}).items():
            group.create_array(name, data=array, compressors=[zarr.codecs.Crc32cCodec()])
    import_data(tmp_path / "*.zarr", path, task="runs")
    with mr.open(path) as buffer:
        buffer["runs"].update_attrs(**buffer["runs"].attrs)
    splits = {f"{n}/{name}": a for n in (3, 4) for name, a in (steps() | {"rewards": np.full(9, n)}).items()}
    np.savez(tmp_path / "splits.npz", **splits)
    for key in "343":
        import_data(tmp_path / "splits.npz", path, key=key, append=True)
    assert (
        numbers(path) == [1.5, 2.5, 3, 4] and len(mr.open(path, "r")["runs"].attrs["imported_sources"]) == 4
    )


def test_a_glob_at_a_url(tmp_path, path):
    for number in (1, 2):
        fsspec.filesystem("memory").put(str(written(tmp_path, number)), f"{tmp_path}/runs/{number}.npz")
    import_data(f"memory://{tmp_path}/runs/*.npz", path)
    assert numbers(path) == [1, 2]


def test_every_source_is_checked_before_the_first_is_stored(tmp_path, path):
    with pytest.raises(errors.FormatError, match="actions has the shape"):
        import_data([written(tmp_path, 1), written(tmp_path, 2, actions=np.ones(9))], path)
    assert not path.exists()


def test_appending_to_a_task_that_is_in_use(tmp_path, buffer, path, tiny_chunks):
    obs = mr.Field(2, "float32", dedupe=True, codec="zstd")
    fields = {name: mr.Field(array.shape[1:], array.dtype) for name, array in steps().items()}
    fields |= {"obs": obs, "next_obs": obs, "value": mr.Field((), "int8", default=7, mutable=True)}
    (task := buffer.task("runs", capacity=20, fields=fields)).prioritize(1)
    task.extend(steps())
    task.label(0, old=True)
    reader = mr.open(path, "r")["runs"]
    import_data([written(tmp_path, 1), written(tmp_path, 2)], path, append=True)
    task.add({name: array[0] for name, array in steps().items()})
    assert (reader.start, reader.stop, len(reader.attrs["imported_sources"])) == (8, 28, 2)
    assert_same(
        without(reader.read(np.arange(18, 27)), "ids", "value"), steps() | {"rewards": np.full(9, 2.0)}
    )
    assert task.episodes()["first_ids"].tolist() == [9, 12, 18, 21]
    assert set(task.sample(999, pick=mr.Prioritized())["ids"]) == {*range(8, 28)}
    assert buffer.verify() == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"more": np.ones(9)}, "--map more="),
        ({"actions": np.ones(9)}, "shape"),
        ({"count": np.full(9, 0.5)}, "cannot hold"),
    ],
)
def test_what_does_not_fit_the_task_is_refused(tmp_path, path, changes, message):
    import_data(written(tmp_path, 1, count=np.ones(9, int)), path, task="runs")
    with pytest.raises(mr.Error, match=message):
        import_data(written(tmp_path, 2, **{"count": np.ones(9, int)} | changes), path, append=True)
    with pytest.raises(errors.FormatError, match="lacks count"):
        import_data(written(tmp_path, 3), path, append=True)
    assert numbers(path) == [1]


@pytest.mark.parametrize("has_company", [False, True])
@pytest.mark.parametrize("moment", ["before the commit", "before the record", "after the commit"])
def test_a_kill_leaves_each_source_whole_or_absent(tmp_path, path, tiny_chunks, moment, has_company):
    files = [written(tmp_path / "runs", number) for number in (1, 2, 3)]
    import_data(files[0], path, task="runs")
    company = mr.open(path)["runs"] if has_company else None

    def victim():
        commit, replace = copier.commit_unpublished, BufferDirectory.replace

        def dying(*arguments):
            BufferDirectory.replace = lambda *given: (
                replace(*given),
                moment == "before the record" and die(),
            )
            moment == "before the commit" or commit(*arguments)
            die()

        copier.commit_unpublished = dying
        import_data(files, path, append=True)

    finish(start(victim), -signal.SIGKILL)
    expected = [1, 2] if moment == "after the commit" else [1]
    with mr.open(path, "r") as buffer:
        buffer.snapshot(tmp_path / "snapshot")
    assert numbers(tmp_path / "snapshot") == expected
    shutil.copytree(path, tmp_path / "bare", ignore=shutil.ignore_patterns("_runtime"))
    with warnings.catch_warnings(action="ignore"):
        assert numbers(tmp_path / "bare") == expected
    assert mr.open(path, "r")["runs"].attrs.keys() == {"imported", "imported_sources"}
    assert company is None or len(company) == 9 * len(expected)
    assert numbers(path) == expected
    import_data(files, path, append=True)
    assert numbers(path) == [1, 2, 3]


def test_two_imports_at_once_add_a_source_once(tmp_path, path):
    files = [written(tmp_path / "runs", number) for number in range(1, 6)]
    import_data(files[0], path, task="runs")
    for process in [start(lambda: import_data(files, path, append=True)) for _ in range(2)]:
        finish(process)
    assert numbers(path) == [1, 2, 3, 4, 5]


def test_a_dry_run_writes_nothing(tmp_path, path):
    file = written(tmp_path, 1, seed=3)
    output = run("import", file, written(tmp_path, 2), path, "--dry-run").stdout
    assert all(text in output for text in ("field obs: (2,) float32", "skipped seed", "18 steps, 4 episodes"))
    assert not path.exists()
    import_data(file, path)
    before = contents(path, runtime=True)
    assert import_data(written(tmp_path, 3), path, append=True, dry_run=True).steps == 9
    assert contents(path, runtime=True) == before


def test_a_file_on_a_web_server(web, path):
    written(web.folder, 1, "runs.npz")
    assert import_data(f"{web.url}/runs.npz?Signature=secret", path).task == "runs"
    assert not any(b"secret" in file.read_bytes() for file in path.rglob("*.json"))
    assert not import_data(f"{web.url}/runs.npz?Signature=other", path).is_new
    written(web.folder, 2, "runs.npz")
    for append in (False, True):
        with pytest.raises(errors.ExistsError, match="changed"):
            import_data(f"{web.url}/runs.npz", path, append=append)
    with pytest.raises(errors.NotFoundError):
        import_data(f"{web.url}/absent.npz", path)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("is_consolidated", [False, True])
def test_zarr_on_a_server_that_lists_nothing(web, path, version, is_consolidated):
    group = zarr.create_group(store := web.folder / "runs.zarr", zarr_format=version)
    for name, array in (arrays := steps() | {"odd": np.arange(9)}).items():
        group.create_array(name, shape=array.shape, dtype=array.dtype, chunks=(2, *array.shape[1:]))[:] = (
            array
        )
    with warnings.catch_warnings(action="ignore"):
        is_consolidated and zarr.consolidate_metadata(store)
    done = import_data(f"{web.url}/runs.zarr", path, map={} if is_consolidated else {"odd": "odd"})
    assert ("usual names" in str(done.notes)) != is_consolidated
    assert_same(without(mr.open(path, "r")["runs"].read(), "ids"), arrays)


def test_load_arrays_reads_a_scalar_of_an_hdf5_file(tmp_path):
    with extra("h5py").File(tmp_path / "a.h5", "w") as file:
        file.update(count=3, is_full=True, rows=[1, 2])
    found = load_arrays(tmp_path / "a.h5", ["count", "is_full", "rows", "absent"])
    assert {name: array.tolist() for name, array in found.items()} == {
        "count": 3,
        "is_full": True,
        "rows": [1, 2],
    }
