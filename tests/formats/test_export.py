import os
from unittest import mock

import fsspec
import numpy as np
import pytest
import zarr

import mmreplay as mr
from mmreplay import errors
from mmreplay._util.trees import flatten, nest
from mmreplay.formats import export_data, import_data
from mmreplay.formats._writing import export
from tests.fields import robot
from tests.formats.data import imported, steps, without
from tests.helpers import assert_same, contents, extra

h5py = extra("h5py")
READ_AS = {
    "hdf5": "flat",
    "npz": "flat",
    "zarr": "flat",
    "parquet": "flat",
    "minari": "minari",
    "diffusion-policy": "diffusion-policy",
}


def awkward(flat):
    """Nested and packed fields, and names that importing would otherwise take for something else."""
    count = len(flat["rewards"])
    for name in ("obs", "next_obs"):
        image = flat[name][:, :1, None].astype(np.uint8) + np.zeros((40, 40), np.uint8)
        flat[name] = {"state": flat[name], "image": image}
    return flat | {"done": np.arange(count) + 5, "log/entropy": np.zeros(count, np.float16)}


@pytest.fixture
def interleaved(buffer, monkeypatch):
    """The steps that an export should hold: two streams' episodes, by their first step."""
    monkeypatch.setattr(export, "BLOCK_BYTES", 2000)
    flat, ids = steps(), np.arange(18).reshape(2, 9)
    both = {name: np.concatenate([a, a + 50 if "obs" in name else a]) for name, a in flat.items()}
    task = buffer.task("odd/task", attrs={"gravity": 9.8})
    task.writer(2).extend(nest((p, a[ids.T]) for p, a in flatten(awkward(dict(both))).items()))
    order = np.concatenate([ids[env, a:b] for a, b in ((0, 3), (3, 7), (7, 9)) for env in (0, 1)])
    expected = nest((p, a[order]) for p, a in flatten(awkward(both)).items())
    expected["truncations"][15] = True  # It is cut, and another follows.
    return expected


@pytest.mark.parametrize("format", READ_AS)
def test_round_trip(interleaved, path, tmp_path, format):
    format == "parquet" and extra("pyarrow")
    done = export_data(path, tmp_path / "out", format=format)
    interleaved["truncations"][-1] = format == "minari"  # It has no unfinished episodes.
    assert len(done.notes) == 1 + 2 * (format == "minari")
    if format == "diffusion-policy":
        assert (done.steps, done.episodes) == (14, 4) and "4 steps of 2 episodes" in done.notes[0]
        interleaved = nest((path, array[:14]) for path, array in flatten(interleaved).items())
    else:
        assert (done.steps, done.episodes) == (18, 6) and "2 of the 6 episodes" in done.notes[0]
    imported(tmp_path / "out", READ_AS[format], interleaved, task="again")
    assert mr.open(next(tmp_path.glob("*.buffer")), "r")["again"].attrs["gravity"] == 9.8


def test_their_own_libraries_read_them(interleaved, path, tmp_path):
    for name in ("a.hdf5", "a.npz", "a.zarr"):
        export_data(path, tmp_path / name)
    with h5py.File(tmp_path / "a.hdf5") as file, np.load(tmp_path / "a.npz") as archive:
        for arrays in (file, archive):
            assert_same(arrays["next_observations/state"][:], interleaved["next_obs"]["state"])
            assert_same(arrays["timeouts"][:], interleaved["truncations"])
    dataset = extra("xarray").open_zarr(tmp_path / "a.zarr")
    assert dataset.sizes["step"] == 18
    assert_same(dataset["obs.image"].values, interleaved["obs"]["image"])

    export_data(path, tmp_path / "policy", format="diffusion-policy")
    root = zarr.open_group(tmp_path / "policy", mode="r", zarr_format=2)
    assert root["meta/episode_ends"][:].tolist() == [3, 6, 10, 14]
    assert_same(root["data/action"][:], interleaved["actions"][:14])


def test_minari_loads_it(interleaved, buffer, path, tmp_path, monkeypatch):
    minari = extra("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    export_data(path, tmp_path / "mine-v0", format="minari")
    dataset = minari.load_dataset("mine-v0")
    assert (dataset.total_steps, [len(episode) for episode in dataset]) == (18, [3, 3, 4, 4, 2, 2])
    assert_same(dataset[2].observations["image"][1:], interleaved["next_obs"]["image"][6:10])
    assert dataset.action_space.contains(dataset[0].actions[0])

    buffer.task("tiny").extend(obs=[0, 1], actions=[2, 0], next_obs=[1, 4], terminals=[0, 1])
    assert export_data(path, tmp_path / "tiny-v1", format="minari", task="tiny").notes
    dataset = minari.load_dataset("tiny-v1")
    assert (dataset.observation_space.n, dataset.action_space.n, dataset[0].rewards.tolist()) == (
        5,
        3,
        [0, 0],
    )
    buffer.task("short").extend(without(steps(), "next_obs"))
    with pytest.raises(ValueError, match="Minari needs"):
        export_data(path, tmp_path / "short-v0", format="minari", task="short")
    assert not (tmp_path / "short-v0").exists()


def test_minari_lists_and_shows_it(buffer, path, tmp_path, monkeypatch):
    minari, flat = extra("minari"), steps(ended=True)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(home := tmp_path / "minari"))
    monkeypatch.setenv("COLUMNS", "200")
    frames = np.random.default_rng(0).integers(0, 256, (300, 40, 40, 3), np.uint8)
    flat |= {name: frames[flat[name][:, 0].astype(int)] for name in ("obs", "next_obs")}
    buffer.task("a", attrs={"env_id": "CartPole-v1"}).extend(flat)
    assert export_data(path, home / "lab/robots/lift-v2", format="minari").notes == []
    with pytest.raises(ValueError, match="no id of Minari"):
        export_data(path, home / "lift", format="minari")
    for arguments, wanted in (
        (["list", "local"], "lab/robots/lift-v2"),
        (["show", "lab/robots/lift-v2"], "CartPole-v1"),
    ):
        shown = extra("typer.testing").CliRunner().invoke(extra("minari.cli").app, arguments)
        assert shown.exit_code == 0 and wanted in shown.output
    dataset = minari.load_dataset("lab/robots/lift-v2")
    assert_same(dataset[1].observations[1:], flat["next_obs"][3:7])
    assert dataset.recover_environment().spec.id == "CartPole-v1"


def test_parquet_loads_in_pandas_and_datasets(buffer, path, tmp_path):
    extra("pyarrow")
    (task := buffer.task("robot", fields=robot.fields())).extend(robot.steps(0, 20))
    export_data(path, file := tmp_path / "a.parquet")
    frame, stored = extra("pandas").read_parquet(file), task.read()
    rows = extra("datasets").Dataset.from_parquet(str(file), cache_dir=str(tmp_path / "cache"))
    assert frame["episode_index"].tolist() == [x // 7 for x in range(20)]
    for x in range(20):
        step = robot.step(x)
        assert frame["instruction"][x] == rows[x]["instruction"] == step["instruction"]
        assert frame["tokens"][x].tolist() == rows[x]["tokens"] == step["tokens"].tolist()
        assert rows[x]["obs.points"] == step["obs"]["points"].tolist()
        assert rows[x]["obs.camera"] == stored["obs"]["camera"][x].tolist()
    assert_same(without(imported(file, "flat")[1], "truncations"), without(stored, "ids"))


def test_to_a_url(interleaved, path, tmp_path):
    export_data(path, url := f"memory://{tmp_path}/out.zarr")
    with pytest.raises(FileExistsError):
        export_data(path, url)
    fsspec.filesystem("memory").pipe_file(f"{tmp_path}/out.zarr/stale", b"")
    export_data(path, url, replace=True)
    assert not fsspec.filesystem("memory").exists(f"{tmp_path}/out.zarr/stale")
    import_data(url, path)
    assert_same(without(mr.open(path, "r")["out"].read(), "ids"), interleaved)


def test_nothing_is_overwritten_unasked(buffer, path, tmp_path):
    buffer.task("a", capacity=5).extend(steps())
    buffer.snapshot(tmp_path / "other.zarr")
    (tmp_path / "out.npz").write_text("mine")
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis/main.tex").write_text("mine")
    before = contents(tmp_path)
    for dest, options, message in [
        ("out.npz", {}, "--replace"),
        ("thesis", {"format": "zarr", "replace": True}, "not replaced"),
        ("other.zarr", {"replace": True}, "not replaced"),
        ("replay.zarr", {"replace": True}, "are the same"),
        ("unknown.txt", {}, "format must be"),
    ]:
        with pytest.raises(mr.Error, match=message):
            export_data(path, tmp_path / dest, **options)
    assert contents(tmp_path) == before
    export_data(path, tmp_path / "out.npz", replace=True)
    with np.load(tmp_path / "out.npz") as archive:
        assert_same(archive["rewards"], steps()["rewards"][4:])
    buffer.task("b")
    with pytest.raises(ValueError, match="--task"):
        export_data(path, tmp_path / "new.npz")


def test_nothing_at_a_url_is_deleted_by_a_pattern_or_a_failed_look(interleaved, path, tmp_path, monkeypatch):
    fs = fsspec.filesystem("memory")
    fs.pipe_file(precious := f"{tmp_path}/run1.zarr/precious", b"mine")
    with pytest.raises(ValueError, match="pattern"):
        export_data(path, f"memory://{tmp_path}/run[1].zarr", replace=True)
    with monkeypatch.context() as patch:
        patch.setattr(type(fs), "info", mock.Mock(side_effect=TimeoutError))
        with pytest.raises(errors.StorageError, match="TimeoutError"):
            export_data(path, f"memory://{tmp_path}/run1.zarr")
    assert fs.cat_file(precious) == b"mine"


def test_links_in_a_source_are_followed(interleaved, path, tmp_path):
    export_data(path, source := tmp_path / "out.zarr")
    (source / "actions").rename(tmp_path / "elsewhere")
    (source / "actions").symlink_to(tmp_path / "elsewhere")
    (source / "loop").symlink_to(source)
    imported(source, "flat", interleaved)

    export_data(path, tmp_path / "target.npz")
    (folder := tmp_path / "folder").mkdir()
    (folder / "steps.npz").symlink_to(tmp_path / "target.npz")
    import_data(folder, path)
    os.utime(tmp_path / "target.npz", (1, 1))
    with pytest.raises(FileExistsError):
        import_data(folder, path)
