"""An export passes no part of an episode for a whole one, and holds what its readers rely on."""

import json
import tracemalloc

import numpy as np
import pytest
import zarr

import mmreplay as mr
from mmreplay.errors import ArgumentError
from mmreplay.formats import export_data
from mmreplay.formats._datasets import lerobot_writing
from tests.cli.test_commands import run
from tests.formats.data import imported
from tests.helpers import extra


def demonstrations(buffer, lengths, attrs=None, **options):
    """A step's action is its id."""
    ids = np.arange(sum(lengths))
    task = buffer.task("arm", attrs=attrs or {"fps": 30}, **options)
    task.extend(obs=np.float32([ids, -ids]).T, actions=ids, terminals=np.isin(ids + 1, np.cumsum(lengths)))
    return task


def table(folder):
    return extra("pyarrow.parquet").read_table(sorted(map(str, folder.rglob("*.parquet")))).to_pydict()


@pytest.mark.parametrize("format", ["lerobot", "diffusion-policy"])
def test_formats_of_demonstrations_get_only_whole_episodes(buffer, tmp_path, format):
    extra("pyarrow")
    task = demonstrations(buffer, [10] * 4, capacity=41)
    with task.writer(1) as killed:
        killed.extend(obs=np.zeros((4, 1, 2), "f"), actions=[[40]] * 4, terminals=[[False]] * 4)
    task.add(obs=[0, 0], actions=44, terminals=False)
    chosen = task.select(lambda steps: steps["actions"] != 25)
    done = export_data(chosen, dest := tmp_path / "out", format=format)
    assert (done.steps, done.episodes) == (20, 2) and "20 steps of 4 episodes" in done.notes[0]
    if format == "lerobot":
        actions, stops = table(dest / "data")["action"], table(dest / "meta/episodes")["dataset_to_index"]
    else:
        actions, stops = (zarr.open(dest)[key][:].tolist() for key in ("data/action", "meta/episode_ends"))
    assert (actions, stops) == ([*range(10, 20), *range(30, 40)], [10, 20])


@pytest.mark.parametrize("format", ["lerobot", "diffusion-policy"])
def test_every_third_frame_is_no_demonstration(buffer, tmp_path, format):
    thinned = demonstrations(buffer, [21] * 4).select(lambda steps: steps["actions"] % 3 == 0)
    with pytest.raises(ArgumentError, match="only whole episodes, and none of the 28 steps"):
        export_data(thinned, tmp_path / "out", format=format)
    assert not (tmp_path / "out").exists()
    assert "28 of the 28 episodes lack" in export_data(thinned, tmp_path / "out.npz").notes[0]


@pytest.mark.parametrize(("fps", "lengths"), [(0.3, (90, 700, 5)), (0.7, (301,) * 4), (0.012345, (5, 9))])
def test_lerobot_finds_every_frame_within_its_tolerance(buffer, tmp_path, fps, lengths):
    """The rates are low, so that few frames take as long as a real recording."""
    av = extra("av")
    task = demonstrations(buffer, lengths, {"fps": fps})
    task.add_field("top", mr.Field((32, 32, 3), "uint8"), np.zeros((len(task), 32, 32, 3), "uint8"))
    export_data(task, dest := tmp_path / "out", format="lerobot")
    times, episodes = np.array(table(dest / "data")["timestamp"]), table(dest / "meta/episodes")
    frames = []
    for file in sorted(dest.rglob("*.mp4")):
        with av.open(file) as video:
            frames += [frame.time for frame in video.decode(video=0)]
    offsets = np.repeat(episodes["videos/observation.images.top/from_timestamp"], lengths)
    assert np.abs(np.float32(offsets + times) - np.float32(frames)).max() < 1e-4


def test_lerobot_has_the_statistics_of_each_episode(buffer, tmp_path, monkeypatch):
    extra("av"), extra("pyarrow")
    monkeypatch.setattr(lerobot_writing, "_EPISODES_A_GROUP", 2, raising=False)
    task = demonstrations(buffer, lengths := (5, 1, 8))
    frames = np.repeat(np.uint8([51, 102, 255]), lengths)[:, None, None, None] + np.zeros((32, 32, 3), "u1")
    task.add_field("top", mr.Field((32, 32, 3), "uint8"), frames)
    export_data(task, dest := tmp_path / "out", format="lerobot")
    episodes, whole = table(dest / "meta/episodes"), json.loads((dest / "meta/stats.json").read_text())
    wanted = {f"stats/{key}/{name}" for key, figures in whole.items() for name in figures}
    assert {key for key in episodes if key.startswith("stats/")} == wanted
    assert episodes["stats/action/count"] == [[5], [1], [8]]
    assert episodes["stats/observation.state/min"] == [[0, -4], [5, -5], [6, -13]]
    assert episodes["stats/action/q50"] == episodes["stats/index/mean"] == [[2], [5], [9.5]]
    np.testing.assert_allclose(episodes["stats/action/std"], [[np.arange(n).std()] for n in lengths])
    np.testing.assert_allclose(
        episodes["stats/observation.images.top/mean"], [np.full((3, 1, 1), x) for x in (0.2, 0.4, 1)]
    )


def test_lerobot_gets_no_rate_and_no_task_by_a_guess(buffer, tmp_path):
    extra("pyarrow")
    task, dest = buffer.task("arm"), tmp_path / "out"
    task.extend(actions=[0, 1], thought=["hm", "so"], prompt=["lift"] * 2, terminals=[False, True])
    for options, remedy in (({}, "--fps"), ({"fps": 10}, r"\['thought', 'prompt'\].*--instruction")):
        with pytest.raises(ArgumentError, match=remedy):
            export_data(task, dest, format="lerobot", **options)
    run("export", buffer.path, dest, "--format", "lerobot", "--fps", "4", "--instruction", "prompt")
    assert table(dest / "data")["timestamp"] == [0, 0.25]
    assert table(dest / "meta/episodes")["tasks"] == [["lift"]]


def test_one_long_text_takes_its_own_room_in_npz(buffer, tmp_path):
    texts = ["süd", ""] * 2500 + ["é" * 20_000]
    (task := buffer.task("a")).extend(say={"aloud": texts}, short=["go"] * 5001)
    tracemalloc.start()
    try:
        done = export_data(task, file := tmp_path / "out.npz")
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()
    assert file.stat().st_size < 200_000 and "say/aloud/values" in done.notes[0]
    with np.load(file) as archive:
        assert archive["say/aloud/values"][: archive["say/aloud/lengths"][0]].tobytes().decode() == "süd"
        assert archive["short"][0] == "go"
    assert imported(file, "flat")[1]["say"]["aloud"].tolist() == texts


def test_npz_keeps_attrs_and_labels_that_outgrow_its_comment(buffer, tmp_path):
    task = demonstrations(buffer, [2] * 100, {"config": "x" * 60_000})
    task.label(np.arange(0, 200, 2), remark=(remarks := [f"{number:0500}" for number in range(100)]))
    export_data(task, tmp_path / "out.npz")
    imported(tmp_path / "out.npz", "flat")
    with mr.open(next(tmp_path.glob("*.buffer")), "r") as again:
        assert again["out"].attrs["config"] == "x" * 60_000
        assert again["out"].episodes()["remark"].tolist() == remarks
