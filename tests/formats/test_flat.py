import bz2
import gzip
import os
import pickle
import signal
import subprocess
import sys
import types
import zipfile

import fsspec
import numpy as np
import pytest
import zarr

import mmreplay as mr
from mmreplay.formats import import_data
from mmreplay.formats._containers import columns
from mmreplay.formats._importing import passes
from tests.cli.test_commands import run
from tests.formats.data import imported, steps, without
from tests.formats.test_unpickling import Calls
from tests.helpers import assert_same, contents, die, extra, finish, nested_items, start

h5py = extra("h5py")


@pytest.fixture(autouse=True)
def tiny_blocks(monkeypatch):
    for module in (columns, passes):
        monkeypatch.setattr(module, "BLOCK_BYTES", 100)


def write(file, arrays):
    kind = file.name.partition(".")[2]
    if kind == "h5":
        with h5py.File(file, "w") as opened:
            opened.update(arrays)
    elif kind == "npz":
        np.savez_compressed(file, **arrays)
    elif kind == "npy":
        np.save(file, arrays)
    elif kind == "folder":
        file.mkdir()
        for name, array in arrays.items():
            np.save(file / name, np.asfortranarray(array))
    elif kind == "zarr":
        group = zarr.create_group(file)
        for name, array in arrays.items():
            group.create_array(name, shape=array.shape, dtype=array.dtype, chunks=(2, *array.shape[1:]))[
                :
            ] = array
    elif kind == "parquet":
        table = extra("pyarrow").table({name: list(array) for name, array in arrays.items()})
        extra("pyarrow.parquet").write_table(table, file, row_group_size=4)
    else:
        content = pickle.dumps(types.SimpleNamespace(data=arrays) if kind == "object" else arrays)
        file.write_bytes({"gz": gzip.compress, "bz2": bz2.compress}.get(kind, bytes)(content))
    return file


@pytest.mark.parametrize(
    "kind", ["h5", "npz", "npy", "folder", "zarr", "parquet", "pkl", "gz", "bz2", "object"]
)
def test_every_container_is_known_by_its_content(tmp_path, kind):
    file = write(tmp_path / f"data.{kind}", steps()).rename(tmp_path / "unnamed")
    imported(file, "flat", steps())


@pytest.mark.parametrize(
    "names",
    [
        "observations actions rewards terminals timeouts next_observations",
        "State Action Reward Terminated Truncated Next_State",
        "OBS act rew terminations truncations obs_next",
        "obs_buf acts_buf rews_buf terminal TimeLimit.truncated obs2_buf",
        "s a r term trunc s2",
        "obses actions rewards terminals timeouts next_obses",
        "s a r term trunc s_",
    ],
)
@pytest.mark.parametrize("flag", [bool, np.float32, np.int8])
def test_names_shapes_and_dtypes_vary(tmp_path, names, flag):
    arrays = steps()
    arrays |= {name: arrays[name][:, None].astype(flag) for name in ("terminals", "truncations")}
    arrays |= {"rewards": arrays["rewards"][:, None], "obs": arrays["obs"].astype(">f4")}
    imported(
        write(tmp_path / "a.npz", dict(zip(names.split(), arrays.values(), strict=True))), "flat", steps()
    )


ENDS = steps()["terminals"] | steps()["truncations"]


@pytest.mark.parametrize(
    "marks",
    [
        {"dones": ENDS, "timeouts": steps()["truncations"]},
        {"done": ENDS, "terminated": steps()["terminals"]},
        {"terminals": steps()["terminals"], "episode_starts": np.append(True, ENDS[:-1])},
        {"terminals": np.arange(9) // 2 + np.arange(9) % 2 == 1, "episode_terminals": ENDS},
        {"masks": 1.0 - steps()["terminals"], "dones_float": ENDS * 1.0},
        {"not_done": 1.0 - steps()["terminals"], "timeouts": steps()["truncations"]},
    ],
    ids=lambda marks: " ".join(marks),
)
def test_ends_are_marked_in_many_ways(tmp_path, marks):
    arrays = without(steps(), "terminals", "truncations", "next_obs") | marks
    imported(write(tmp_path / "a.h5", arrays), "flat", without(steps(), "next_obs"))


def test_an_unmarked_reset_is_found(tmp_path):
    done, _ = imported(write(tmp_path / "a.npz", without(steps(), "truncations")), "flat", steps())
    assert "1 steps are marked as truncated" in done.notes[0]


def test_d4rl_without_next_observations(tmp_path):
    arrays = without(steps(), "next_obs") | {"infos/qpos": np.arange(9), "metadata/weights": np.ones((9, 9))}
    file = write(
        tmp_path / "a.h5", arrays | {"seed": 1, "per_episode": [1, 2, 3], "task": ["lift"] * 9, "ids": ENDS}
    )
    done, stored = imported(file, "flat")
    assert stored.pop("task").tolist() == ["lift"] * 9
    assert_same(stored, without(steps(), "next_obs") | {"infos": {"qpos": np.arange(9)}, "source_ids": ENDS})
    assert done.skipped.keys() == {"seed", "per_episode", "metadata/weights"}
    _, stored = imported(file, "flat", derive_next_obs=True)
    kept = [0, 1, 3, 4, 5, 7]
    assert all(
        (stored[name] == steps()[name][kept]).all() for name in ("obs", "next_obs", "actions", "rewards")
    )
    assert (np.flatnonzero(stored["truncations"]).tolist(), stored["terminals"].any()) == ([1, 4], False)


def test_preallocated_arrays_and_rings(tmp_path):
    padded = {name: np.concatenate([a, np.zeros_like(a)]) for name, a in steps().items()}
    padded["terminals"] = np.resize(padded["terminals"], 99) & (np.arange(99) < 9)
    done, _ = imported(
        write(tmp_path / "a.npz", padded | {"mask": np.ones(500)}), "flat", steps() | {"mask": np.ones(9)}
    )
    assert "last 9 rows" in done.notes[0]
    assert imported(tmp_path / "a.npz", "flat", rows=12)[0].steps == 12
    rolled = {name: np.roll(array, 4, axis=0) for name, array in steps().items()}
    imported(write(tmp_path / "b.object", rolled | {"ptr": 4, "size": 9}), "flat", steps())


@pytest.mark.parametrize(
    ("filler", "stated"), [(7, {"size": 9}), (7, {"idx": 9, "full": False}), (0, {"ptr": 9, "size": 18})]
)
def test_a_stated_fill(tmp_path, filler, stated):
    padded = {name: np.concatenate([a, np.full_like(a, filler)]) for name, a in steps().items()}
    imported(write(tmp_path / "a.npz", padded | stated), "flat", steps())


@pytest.mark.parametrize(
    "bounds", [{"episode_ends": np.array([3, 7, 9])}, {"traj_lengths": np.array([3, 4, 2])}]
)
def test_listed_bounds(tmp_path, bounds):
    imported(write(tmp_path / "a.npz", without(steps(), "truncations") | bounds), "flat", steps(ended=True))


def test_a_time_limit_that_is_noted_only_when_it_strikes(tmp_path):
    infos = [{"TimeLimit.truncated": True} if flag else {} for flag in steps()["truncations"]]
    arrays = without(steps(), "terminals", "truncations") | {"dones": ENDS, "infos": infos}
    assert imported(write(tmp_path / "a.pkl", arrays), "flat")[0].terminated == 1


def test_ogbench(tmp_path):
    ends = np.array([0, 0, 1, 0, 1], np.float32)
    file = write(
        tmp_path / "a.npz", {"observations": np.arange(5), "actions": -np.arange(5), "terminals": ends}
    )
    with pytest.raises(mr.errors.FormatError, match=r"(?s)--format flat.*--format ogbench"):
        import_data(file, tmp_path / "refused")
    import_data(file, tmp_path / "told", format="ogbench")
    stored = mr.open(tmp_path / "told", "r")["a"].read()
    assert [stored[name].tolist() for name in ("obs", "actions", "next_obs", "terminals", "truncations")] == [
        [0, 1, 3], [0, -1, -3], [1, 2, 4], [0, 0, 0], [0, 1, 1],
    ]  # fmt: skip
    even = {"observations": np.arange(6), "actions": -np.arange(6), "terminals": np.arange(6) % 3 == 2}
    assert imported(write(tmp_path / "b.npz", even), "ogbench", map={"actions": "actions"})[0].steps == 4
    assert import_data(file, tmp_path / "plain", format="flat").terminated == 2


def test_what_is_ambiguous_names_the_option_that_decides(tmp_path):
    twice = {
        name: np.stack([array, -array if name == "obs" else array], axis=1)
        for name, array in without(steps(), "next_obs").items()
    }
    groups = dict(nested_items({"train": steps(), "test": steps((3,))}))
    for number, (arrays, message, options, count) in enumerate(
        [
            (steps() | {"observations": np.ones(9)}, "--map", {"map": {"obs": "obs"}}, 9),
            ({"x": np.ones(4), "u": np.ones(4)}, "--help", {"map": {"x": "obs", "u": "actions"}}, 4),
            (twice, "--second-axis", {"second_axis": "envs"}, 18),
            (twice, "--second-axis", {"second_axis": "steps"}, 18),
            (without(twice, "terminals", "truncations"), "--second-axis", {"second_axis": "envs"}, 18),
            (groups, "--key", {"key": "test"}, 3),
            (steps() | {"rewards": np.ones(8)}, "--rows", {"rows": 8}, 8),
            (steps() | {"terminals": np.arange(9)}, "--map", {"map": {"terminals": "level"}}, 9),
        ]
    ):
        file = write(tmp_path / f"{number}.h5", arrays)
        with pytest.raises(mr.errors.FormatError, match=message):
            import_data(file, tmp_path / "refused")
        assert imported(file, "flat", **options)[0].steps == count
    with pytest.raises(ValueError, match="--map names 'typo'"):
        import_data(write(tmp_path / "good.h5", steps()), tmp_path / "refused", map={"typo": "x"})
    assert not (tmp_path / "refused").exists()


@pytest.mark.parametrize("kind", ["h5", "npz", "npy", "pkl", "gz", "parquet"])
@pytest.mark.parametrize("share", [0, 0.5, 0.9])
def test_cut_files(tmp_path, buffer, kind, share):
    file = write(tmp_path / f"a.{kind}", steps())
    os.truncate(file, int(file.stat().st_size * share))
    with pytest.raises(mr.errors.FormatError, match=rf"a\.{kind} (is empty|cannot be read)"):
        import_data(file, buffer.path)
    assert buffer.tasks == []


def test_a_lost_chunk_is_not_read_as_zeros(tmp_path):
    store = write(tmp_path / "a.zarr", without(steps(), "actions") | {"act": steps()["actions"]})
    (store / "act/c/1/0").unlink()
    with pytest.raises(mr.errors.FormatError, match=r"(?s)act in .* lacks 1 chunk files.*--map act=actions"):
        import_data(store, tmp_path / "refused")
    assert not imported(store, "flat", map={"act": "actions"})[1]["actions"][2:4].any()


def test_unrelated_and_hostile_files(tmp_path):
    (text := tmp_path / "notes.md").write_text("obs,actions\n1,2\n")
    with zipfile.ZipFile(archive := tmp_path / "a.zip", "w") as opened:
        opened.write(text)
    mark = Calls(os.system, (f"touch {tmp_path}/ran",))
    store = write(tmp_path / "a.zarr", steps())
    document = store / "obs/zarr.json"
    document.write_text(document.read_text().replace('"zstd"', '"numcodecs.pickle"'))
    with h5py.File(linking := write(tmp_path / "link.h5", without(steps(), "obs")), "a") as opened:
        opened["obs"] = h5py.ExternalLink(write(tmp_path / "private.h5", steps()), "obs")
    mr.open(tmp_path / "buffer").close()
    cases = {
        text: "no data set of a known kind",
        archive: "unpack it",
        store: "not among the safe",
        linking: "another file",
        tmp_path / "buffer": "is an mmreplay buffer",
        tmp_path / "absent": "no file",
        write(tmp_path / "weights.npz", {"layer1": np.ones(3)}): "layer1",
        write(tmp_path / "number.pkl", 5): "int +5",
        write(tmp_path / "none.npz", {name: array[:0] for name, array in steps().items()}): "no steps",
        write(tmp_path / "evil.pkl", steps() | {"note": mark}): "asks to run",
        write(tmp_path / "evil.npz", steps() | {"note": np.array(mark)}): "asks to run",
    }
    before = sorted(os.listdir(tmp_path))
    for source, message in cases.items():
        with pytest.raises(mr.Error, match=message):
            import_data(source, tmp_path / "new")
    assert sorted(os.listdir(tmp_path)) == before


@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_import_leaves_nothing_and_a_rerun_does_not_double(tmp_path, path, exists):
    file = write(tmp_path / "a.npz", steps())
    if exists:
        import_data(file, path, task="first")
    finish(
        start(lambda: import_data(file, path, progress=lambda done, _: done > 4 and die())), -signal.SIGKILL
    )
    assert path.exists() == (path / "first").exists() == exists and not (path / "a").exists()
    assert import_data(file, path).is_new
    before = contents(path)
    assert (again := import_data(file, path)).steps == 9 and not again.is_new
    with pytest.raises(FileExistsError, match="--task"):
        import_data(write(file, steps((5,))), path)
    assert contents(path) == before and not list(tmp_path.rglob("*.partial"))
    with mr.open(path) as buffer:
        buffer["a"].extend(steps())
        assert (len(buffer["a"]), buffer["a"].id, buffer.verify()) == (18, exists, [])


@pytest.mark.parametrize("kind", ["h5", "npz", "zarr", "parquet", "folder"])
def test_from_a_url(tmp_path, path, kind):
    fsspec.filesystem("memory").put(
        str(write(tmp_path / f"a.{kind}", steps())), f"{tmp_path}/a", recursive=True
    )
    assert import_data(f"memory://{tmp_path}/a", path).episodes == 2


def test_a_folder_of_files_keeps_them_apart(tmp_path):
    (folder := tmp_path / "runs").mkdir()
    write(folder / "part10.npz", steps() | {"rewards": np.full(9, 0.5)})
    write(folder / "part9.npz", steps() | {"rewards": np.ones(9, int), "odd": np.ones(9)})
    done = import_data(folder, tmp_path / "buffer")
    task = mr.open(tmp_path / "buffer", "r")["runs"]
    assert task.read()["rewards"].tolist() == [1] * 9 + [0.5] * 9
    assert (task.episodes()["lengths"].tolist(), list(done.skipped)) == ([3, 4, 3, 4], ["odd"])


def test_the_command(tmp_path, path):
    file = write(tmp_path / "a.h5", without(steps(), "obs") | {"x": steps()["obs"], "note": "text"})
    output = run("import", file, path, "--task", "offline", "--map", "x=obs").stdout
    assert all(text in output for text in ("format: flat", "x -> obs", "skipped note", "9 steps, 2 episodes"))
    assert "9 steps in 3 episodes" in run("export", path, tmp_path / "out.npz").stdout
    code = "import sys, mmreplay._cli as cli; sys.modules['h5py'] = None; cli.main(['import', 'a.h5', 'x'])"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 1 and 'pip install "h5py"' in result.stderr
