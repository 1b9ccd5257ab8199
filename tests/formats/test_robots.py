"""Images, text and ragged values through imports, exports and the report; and LeRobot."""

import io
import json
import os
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import mmreplay as mr
from mmreplay import errors
from mmreplay._cli import command
from mmreplay.formats import export_data, import_data, write_report
from mmreplay.formats._datasets import lerobot_writing
from tests.fields import robot
from tests.fields.test_images import file_of, picture
from tests.helpers import ROOT, assert_same, extra


@pytest.fixture
def task(buffer):
    (task := buffer.task("robot", fields=robot.fields())).extend(robot.steps(0, 21))
    return task


def imported(source, tmp_path, **options):
    done = import_data(source, tmp_path / "imported.zarr", **options)
    with mr.open(tmp_path / "imported.zarr") as buffer:
        assert buffer.verify() == []
        return done, buffer[done.task].read(), buffer[done.task].fields


@pytest.mark.parametrize("format", ["hdf5", "npz", "zarr", "diffusion-policy"])
def test_an_export_keeps_them_or_says_so(task, tmp_path, format):
    notes = export_data(task, tmp_path / "out", format=format).notes
    _, found, fields = imported(tmp_path / "out", tmp_path)
    wanted = task.read() | {"truncations": np.zeros(21, bool)}
    if format == "diffusion-policy":
        assert notes == [
            "left out, since this format holds no ragged values: obs['points'], next_obs['points'], tokens"
        ]
        del wanted["tokens"], wanted["obs"]["points"], wanted["next_obs"]["points"]
    else:
        assert not notes and fields["obs"]["points"] == task.fields["obs"]["points"]
    assert_same(found, wanted)


def test_what_the_libraries_find(task, tmp_path):
    h5py, xarray, wanted = extra("h5py"), extra("xarray"), robot.steps(0, 21)
    for name in ("out.h5", "out.npz", "out.zarr"):
        export_data(task, tmp_path / name)
    with h5py.File(tmp_path / "out.h5") as hdf5, np.load(tmp_path / "out.npz") as npz:
        dense = xarray.open_zarr(tmp_path / "out.zarr")
        for texts in (hdf5["instruction"].asstr()[:], npz["instruction"], dense["instruction"].values):
            assert texts.tolist() == wanted["instruction"]
        for values in (hdf5["tokens/values"][:], npz["tokens/values"], dense["tokens.values"].values):
            assert (values == np.concatenate(wanted["tokens"])).all()


def test_text_with_a_nul_and_values_that_are_all_empty(buffer, tmp_path):
    task = buffer.task("a", fields={"obs": mr.Field((None,), "f"), "x": mr.Field((), str)})
    task.extend(obs=[[], []], x=["a\0", ""])
    for name in ("out.h5", "out.npz", "out.zarr"):
        notes = export_data(task, tmp_path / name).notes
        found = imported(tmp_path / name, tmp_path, task=name)[1]
        assert found["obs"]["values"].shape == (2, 0)
        assert (
            found["x"].tolist() == ["a\0", ""] if name == "out.zarr" else "cannot hold a NUL: x" in notes[0]
        )


def test_minari_has_text_spaces(buffer, tmp_path):
    texts = ["go", "left", "", "süd"]
    (task := buffer.task("a")).extend(
        obs={"say": texts[:-1]},
        next_obs={"say": texts[1:]},
        actions=list("abc"),
        rewards=[0, 0, 1],
        terminals=[False, False, True],
    )
    export_data(task, tmp_path / "talk-v0", format="minari")
    (tmp_path / "talk-v0/data/metadata.json").write_text(
        json.dumps(
            json.loads((tmp_path / "talk-v0/data/metadata.json").read_text()) | {"mmreplay_export": None}
        )
    )
    assert_same(imported(tmp_path / "talk-v0", tmp_path)[1], task.read() | {"truncations": np.zeros(3, bool)})
    episode = extra("minari").MinariDataset(tmp_path / "talk-v0/data")[0]
    assert (episode.observations["say"], episode.actions) == (texts, list("abc"))


@pytest.mark.parametrize(
    ("codec", "stored"), [("keep", "jpeg"), ("jpeg:75", "jpeg:75"), ("png", "png"), (None, None)]
)
def test_encoded_images_can_stay_as_they_are(tmp_path, codec, stored):
    robot.fields()
    files = [file_of(picture(number)) for number in range(4)]
    with extra("h5py").File(tmp_path / "demo.h5", "w") as hdf5:
        rows = np.array([list(file.ljust(3000, b"\0")) for file in files], np.uint8)  # As ALOHA pads them.
        hdf5["data/demo_0/obs/top"], hdf5["data/demo_0/actions"] = rows, np.arange(3.0)
    arguments = ["import", str(tmp_path / "demo.h5"), str(tmp_path / "b"), *["--codec", codec] * bool(codec)]
    assert CliRunner().invoke(command, arguments).exit_code == 0
    with mr.open(tmp_path / "b") as buffer:
        task = buffer["demo"]
        assert (task.fields["obs"]["top"].codec, task.fields["next_obs"]["top"].dedupe) == (stored, True)
        assert (task[2]["next_obs"]["top"] == np.asarray(Image.open(io.BytesIO(files[3])))).all()
        if str(stored).startswith("jpeg"):
            assert (
                task._handle.log().values.read_as_stored(("obs", "top"), 0, 3).ravel().tolist() == files[:3]
            )


def test_a_codec_is_used_where_it_can_be(tmp_path):
    robot.fields()
    np.savez(
        tmp_path / "a.npz",
        obs=np.ones((3, 4, 30, 30), "u1"),
        top=np.ones((3, 30, 30, 3), "u1"),
        actions=np.ones(3),
    )
    done, _, fields = imported(tmp_path / "a.npz", tmp_path, codec="jpeg")
    assert (fields["obs"].codec, fields["top"].codec) == ("zstd", "jpeg") and "so it has zstd" in done.notes[
        -1
    ]
    assert "none of zstd" in CliRunner().invoke(command, ["import", "a", "b", "--codec", "jpeg:500"]).output


def test_the_report_shows_text_as_text(task, tmp_path):
    task.add(robot.step(21) | {"instruction": "<script>" + "x" * 300})
    assert not [text for text in write_report(task, tmp_path / "page.html") if "jumps" in text]
    page = (tmp_path / "page.html").read_text()
    assert "<td>7</td><td>füge Teil 1 ein 🙂</td>" in page and "&lt;script&gt;xxx" in page and "x…" in page
    assert "<script" not in page and "tokens[&#x27;lengths&#x27;]" in page and 'alt="obs[&#x27;camera' in page


# LeRobot


def grey(number):
    return np.full((32, 48, 3), 10 + 8 * number, np.uint8)


def numbers_of(frames):
    return np.round((frames.mean(axis=(1, 2, 3)) - 10) / 8).astype(int).tolist()


@pytest.fixture
def version_2(tmp_path):
    """Episodes of 5 and 3 rows, at 10 Hz. The second's rows have missed its video's frames 1 and 2."""
    robot.fields(), extra("av")
    from mmreplay.formats._containers.videos import VideoWriter

    arrow, parquet, root = extra("pyarrow"), extra("pyarrow.parquet"), tmp_path / "robot"
    for folder in ("meta", "data/chunk-000", "videos/chunk-000/observation.images.top"):
        (root / folder).mkdir(parents=True)
    features = {"observation.images.top": {"dtype": "video", "shape": [32, 48, 3]}}
    name = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    (root / "meta/info.json").write_text(json.dumps({"fps": 10, "features": features, "video_path": name}))
    (root / "meta/tasks.jsonl").write_text(
        '{"task_index": 1, "task": "heb ihn auf"}\n\n{"task_index": 0, "task": "go"}\n'
    )
    for episode, frames in enumerate(([0, 1, 2, 3, 4], [0, 3, 4])):
        same = np.full(len(frames), episode)
        table = {
            "action": np.float32(frames),
            "timestamp": np.float32(frames) / 10,
            "episode_index": same,
            "task_index": same,
        }
        parquet.write_table(arrow.table(table), root / f"data/chunk-000/episode_{episode:06}.parquet")
        file = root / name.format(episode_chunk=0, video_key="observation.images.top", episode_index=episode)
        with VideoWriter(str(file), 32, 48, 10) as video:
            for number in range(5):
                video.add(grey(10 * episode + number))
    return root


def test_frames_are_matched_by_their_times(version_2, tmp_path):
    _, found, fields = imported(version_2, tmp_path)
    assert numbers_of(found["obs"]["images.top"]) == [0, 1, 2, 3, 4, 10, 13, 14]
    assert found["instruction"].tolist() == ["go"] * 5 + ["heb ihn auf"] * 3
    assert fields["obs"]["images.top"] == mr.Field((32, 48, 3), "uint8", codec="jpeg")
    _, found, fields = imported(version_2, tmp_path, task="derived", derive_next_obs=True, codec="jpeg:70")
    assert numbers_of(found["next_obs"]["images.top"]) == [1, 2, 3, 4, 13, 14]
    assert fields["next_obs"]["images.top"] == mr.Field((32, 48, 3), "uint8", codec="jpeg:70", dedupe=True)


def test_version_2_with_the_placeholder_of_version_3(version_2, tmp_path):
    info = version_2 / "meta/info.json"
    info.write_text(info.read_text().replace("{episode_chunk:", "{chunk_index:"))
    assert numbers_of(imported(version_2, tmp_path)[1]["obs"]["images.top"]) == [0, 1, 2, 3, 4, 10, 13, 14]


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        ("late", "has no frame at 0.5"),
        ("cut", "cannot be decoded|holds no video"),
        ("playlist", "cannot be decoded"),
        ("size", "has frames of 32 by 48"),
    ],
)
def test_a_video_that_does_not_fit_is_refused(version_2, tmp_path, harm, message):
    video, parquet = next(version_2.rglob("*1.mp4")), extra("pyarrow.parquet")
    if harm == "late":
        table = parquet.read_table(file := next(version_2.rglob("*1.parquet")))
        parquet.write_table(table.set_column(1, "timestamp", [[0, 0.4, 0.5]]), file)
    elif harm == "size":
        (version_2 / "meta/info.json").write_text(
            (version_2 / "meta/info.json").read_text().replace("48", "40")
        )
    else:
        video.write_bytes(
            video.read_bytes()[:900] if harm == "cut" else b"ffconcat version 1.0\nfile episode_000000.mp4\n"
        )
    with pytest.raises(errors.FormatError, match=message):
        import_data(version_2, tmp_path / "imported.zarr")
    assert not (tmp_path / "imported.zarr").exists()


def test_a_row_gets_the_nearest_of_several_frames(version_2, tmp_path):
    (version_2 / "meta/info.json").write_text((version_2 / "meta/info.json").read_text().replace("10", "3"))
    assert numbers_of(imported(version_2, tmp_path)[1]["obs"]["images.top"]) == [0, 1, 2, 3, 4, 10, 13, 14]


def test_one_long_text_makes_no_small_chunks(buffer, tmp_path):
    (task := buffer.task("a")).extend(x=["a"] * 2000 + ["b" * (1 << 20)])
    export_data(task, tmp_path / "out.zarr")
    assert len(list((tmp_path / "out.zarr/x/c").iterdir())) == 1


def test_a_missing_video_is_named(version_2, tmp_path):
    next(version_2.rglob("*1.mp4")).unlink()
    with pytest.raises(errors.FormatError, match=r"episode_000001\.mp4 is missing"):
        imported(version_2, tmp_path)
    assert "obs" not in imported(version_2, tmp_path, map={"observation.images.top": ""})[1]


@pytest.fixture
def exported(buffer, tmp_path, monkeypatch):
    robot.fields(), extra("av"), extra("pyarrow")
    monkeypatch.setattr(lerobot_writing, "FILE_STEPS", 10)
    x = np.arange(26)
    obs = {
        "top": np.stack([grey(n) for n in x]),
        "wrist": np.stack([grey(25 - n)[1:].transpose(2, 0, 1) for n in x]),
        "state": np.float32([x, -x]).T,
    }
    (task := buffer.task("arm", attrs={"fps": 15}, jumps="allow")).extend(
        obs=obs,
        next_obs=obs,
        actions=np.float32([x, x, x]).T,
        rewards=x / 2,
        task=x[:, None],
        grid=np.arange(26 * 6).reshape(26, 2, 3),
        instruction=[f"stack {n // 14} é" for n in x],
        remark=list(map(str, x)),
        terminals=x % 7 == 6,
    )
    task.add_field("tokens", mr.Field((None,), int, default=[]))
    task.end_episode()
    task.label(7, operator="left")
    return task, export_data(task, tmp_path / "arm", format="lerobot")


def test_an_export_comes_back(exported, tmp_path):
    task, done = exported
    assert [note.rpartition(": ")[2] for note in done.notes[1:3]] == ["tokens", "obs['top'], obs['wrist']"]
    assert len(list((tmp_path / "arm/videos").rglob("*.mp4"))) == 4
    found, wanted = (
        imported(tmp_path / "arm", tmp_path)[1],
        task.read() | {"truncations": np.arange(26) == 25},
    )
    for name in ("top", "wrist"):
        assert numbers_of(found["obs"].pop(name)) == numbers_of(wanted["obs"].pop(name))
    del wanted["next_obs"], wanted["tokens"]
    assert_same(found, wanted)
    with mr.open(tmp_path / "imported.zarr") as buffer:
        assert buffer["arm"].episodes()["operator"].tolist() == ["", "left", "", ""]
    stats = json.loads((tmp_path / "arm/meta/stats.json").read_text())
    assert (
        stats["action"]["std"] == pytest.approx([np.arange(26).std()] * 3)
        and stats["action"]["q50"][0] == 12.5
    )
    assert np.array(stats["observation.images.top"]["mean"]) == pytest.approx(np.full((3, 1, 1), 110 / 255))


def lerobot(*arguments):
    if not (python := os.environ.get("MMREPLAY_LEROBOT_PYTHON")):
        pytest.skip("LeRobot needs an environment of its own: see scripts/lerobot_peer.py")
    subprocess.run([python, ROOT / "scripts/lerobot_peer.py", *arguments], check=True)


def test_lerobot_opens_an_export(exported, tmp_path):
    lerobot("read", tmp_path / "arm", tmp_path / "items.npz")
    wanted = exported[0].read()
    with np.load(tmp_path / "items.npz") as items:
        assert numbers_of(items["observation.images.top"] * 255) == list(range(26))
        assert numbers_of(items["observation.images.wrist"] * 255) == list(range(26))[::-1]
        pairs = {
            "action": "actions",
            "next.reward": "rewards",
            "task": "instruction",
            "grid": "grid",
            "remark": "remark",
        }
        for theirs, ours in pairs.items():
            assert items[theirs].tolist() == wanted[ours].tolist()
        assert (items["observation.state"] == wanted["obs"]["state"]).all()
        assert items["episode_index"].tolist() == [n // 7 for n in range(26)]


def test_what_lerobot_records_is_imported(tmp_path):
    np.savez(tmp_path / "steps.npz", frames=[grey(number) for number in range(25)], episode_steps=10)
    lerobot("record", tmp_path / "theirs", tmp_path / "steps.npz")
    found = imported(tmp_path / "theirs", tmp_path)[1]
    assert numbers_of(found["obs"]["images.top"]) == found["actions"][:, 0].tolist() == list(range(25))
    assert found["instruction"].tolist() == [f"task {n // 10}" for n in range(25)]
    assert np.flatnonzero(found["truncations"]).tolist() == [9, 19, 24]
