"""The names of a vector's elements through imports, exports, the report and `info`."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import mmreplay as mr
from mmreplay._cli import command
from mmreplay.errors import ArgumentError
from mmreplay.formats import export_data, import_data, load, write_report
from tests.helpers import extra

JOINTS = ("hip", "knee", "fuß")
SWAPPED = ("hip", "fuß", "knee")


def lerobot(folder, names, width=3):
    """Write a data set of LeRobot v2 with one episode, whose state has those `names`."""
    pyarrow, parquet = extra("pyarrow"), extra("pyarrow.parquet")
    values = np.random.default_rng(list(folder.name.encode())).random((4, width)).tolist()
    table = {"observation.state": values, "action": values, "episode_index": [0] * 4, "frame_index": range(4)}
    for name in ("meta", "data"):
        (folder / name).mkdir(parents=True)
    parquet.write_table(pyarrow.table(table), folder / "data/episode_000000.parquet")
    features = {"observation.state": {"dtype": "float64", "shape": [width], "names": names}}
    (folder / "meta/info.json").write_text(json.dumps({"fps": 10, "features": features}))
    return folder


def stored(path, task):
    with mr.open(path, "r") as buffer:
        return buffer[task].fields, len(buffer[task])


def arm(buffer, name="arm", names=JOINTS):
    task = buffer.task(
        name,
        fields={
            "obs": {"joints": mr.Field(3, "float32", names=names)},
            "actions": mr.Field(1, "float32", names=["action"]),
            "rewards": mr.Field((), "float32"),
            "next_obs": {"joints": mr.Field(3, "float32")},
            "terminals": mr.Field((), bool),
        },
    )
    obs = np.arange(5.0)[:, None] * [1, 0, -10]
    values = {"obs": {"joints": obs[:-1]}, "next_obs": {"joints": obs[1:]}, "terminals": np.arange(4) == 3}
    task.extend(values, actions=obs[1:, :1], rewards=np.arange(4.0))
    return task


@pytest.mark.parametrize(
    ("names", "width", "expected"),
    [
        (JOINTS, 3, JOINTS),
        ([JOINTS], 3, JOINTS),
        ({"motors": JOINTS}, 3, JOINTS),
        ({"leg": JOINTS[:2], "end": JOINTS[2:]}, 3, JOINTS),
        ({"fuß": 2, "hip": 0, "knee": 1}, 3, JOINTS),
        ({"motors": ["x", "pad", "pad"]}, 3, ("x", "pad", "pad")),
        ({"right": ["a"], "left": ["a"]}, 2, ("right.a", "left.a")),
        (["gripper"], 1, ("gripper",)),
        (["state"], 1, None),
        (["joints"], 3, None),
        ({"a": 0, "b": 1, "c": 3}, 3, None),
        (None, 3, None),
    ],
)
def test_lerobots_ways_to_write_names(tmp_path, path, names, width, expected):
    done = import_data(lerobot(tmp_path / "in", names, width), path, dry_run=True)
    assert done.fields["obs"]["state"].names == expected
    assert not [note for note in done.notes if "names" in note]


@pytest.mark.parametrize("names", [["a", "b"], ["a", None, "c"]])
def test_names_that_do_not_fit_are_left_out_with_a_note(tmp_path, path, names):
    done = import_data(lerobot(tmp_path / "in", names), path, dry_run=True)
    assert done.fields["obs"]["state"].names is None
    assert any("elements of observation.state are not kept" in note for note in done.notes)


def test_names_follow_the_options(tmp_path, path):
    source = lerobot(tmp_path / "in", JOINTS)
    fields = import_data(
        source, path, dry_run=True, map={"observation.state": "obs"}, derive_next_obs=True
    ).fields
    assert fields["obs"].names == fields["next_obs"].names == JOINTS
    fields = import_data(source, path, dry_run=True, bgr=["observation.state"]).fields
    assert fields["obs"]["state"].names == JOINTS[::-1]


def test_lerobots_names_survive_an_import_and_an_export(tmp_path, path):
    import_data(lerobot(tmp_path / "in", {"motors": JOINTS}), path)
    export_data(path, tmp_path / "out", format="lerobot")
    features = json.loads((tmp_path / "out/meta/info.json").read_text())["features"]
    assert (features["observation.state"]["names"], features["action"]["names"]) == (list(JOINTS), None)


@pytest.mark.parametrize(
    "format", ["hdf5", "npz", "zarr", "parquet", "minari", "diffusion-policy", "lerobot"]
)
def test_an_export_gives_them_back(buffer, tmp_path, format):
    extra("h5py"), extra("pyarrow")
    options = {"fps": 10} if format == "lerobot" else {}
    export_data(arm(buffer), tmp_path / "out-v0", format=format, **options)
    fields = import_data(tmp_path / "out-v0", tmp_path / "again", dry_run=True).fields
    assert (fields["obs"]["joints"].names, fields["actions"].names) == (JOINTS, ("action",))
    assert format == "lerobot" or fields["next_obs"]["joints"].names == JOINTS


@pytest.mark.parametrize(("first", "second"), [(None, JOINTS), (JOINTS, None), (JOINTS, JOINTS)])
def test_an_append_needs_no_names_on_either_side(tmp_path, path, first, second):
    import_data(lerobot(tmp_path / "a", first), path)
    done = import_data(lerobot(tmp_path / "b", second), path, append=True)
    fields, count = stored(path, "a")
    assert (fields["obs"]["state"].names, count) == (first, 8)
    assert any("the task has no names" in text for text in done.unchecked) == (first is None)


def test_another_order_is_refused_before_anything_is_stored(tmp_path, path):
    plain, named = lerobot(tmp_path / "a", None), lerobot(tmp_path / "b", JOINTS)
    swapped = lerobot(tmp_path / "c", SWAPPED)
    with pytest.raises(ArgumentError, match=r"is 'knee' in \S+/b, but 'fuß' in \S+/c "):
        import_data([plain, named, swapped], path, task="t")
    assert not path.exists()
    import_data(named, path, task="t")
    with pytest.raises(ArgumentError, match=r"element 1 of obs\['state'\] is 'knee' in task 't', but 'fuß'"):
        import_data([plain, swapped], path, append=True)
    assert stored(path, "t")[1] == 4


def test_an_append_compares_by_the_tasks_own_name_for_a_role(buffer, path, tmp_path):
    buffer.task("t", fields={"q": {"state": mr.Field(3, "f8", names=JOINTS)}}, roles={"obs": "q"})
    left_out = dict.fromkeys(["action", "episode_index", "frame_index"], "")
    with pytest.raises(ArgumentError, match=r"element 1 of q\['state'\]"):
        import_data(lerobot(tmp_path / "a", SWAPPED), path, append=True, map=left_out)


def test_the_files_of_one_folder_must_agree(buffer, tmp_path):
    (tmp_path / "in").mkdir()
    export_data(arm(buffer, "a"), tmp_path / "in/a.npz")
    export_data(arm(buffer, "b", SWAPPED), tmp_path / "in/b.npz")
    with pytest.raises(ArgumentError, match=r"'knee' in .*, but 'fuß' in"):
        import_data(tmp_path / "in", tmp_path / "again")


def test_load_gives_them_in_the_attrs(buffer, path, tmp_path):
    extra("h5py")
    export_data(arm(buffer), tmp_path / "out.h5")
    description = json.loads(load(tmp_path / "out.h5").attrs["mmreplay_export"])
    assert description["element_names"]["observations/joints"] == list(JOINTS)


def test_the_report_labels_elements_with_text(buffer, path, tmp_path):
    arm(buffer, names=["hip", "<script>", "fuß"])
    (warning,) = write_report(path, tmp_path / "report.html")
    assert warning.endswith("obs['joints'] is constant in its elements 1 ('<script>').")
    page = (tmp_path / "report.html").read_text()
    assert "<th>fuß</th><td>2</td><td>-30</td>" in page
    assert "<th>&lt;script&gt;</th>" in page and "<script>" not in page


def test_info_shows_a_few_and_its_json_all(buffer, path):
    names = ["\x1b[2Ja", *"bcdef"]
    buffer.task("t", fields={"obs": mr.Field(6, "float32", names=names)})
    text = CliRunner().invoke(command, ["info", str(path)]).output
    assert "a, b, c, d and 2 more" in text and "\x1b" not in text
    summary = json.loads(CliRunner().invoke(command, ["info", str(path), "--json"]).output)
    assert summary["tasks"][0]["fields"][0]["names"] == names


def test_an_append_to_a_task_whose_next_obs_is_older_than_its_named_obs(buffer, path, tmp_path):
    task = buffer.task("t", fields={"next_obs": mr.Field(3, "f8"), "actions": mr.Field((), "f8")})
    task.add_field("obs", mr.Field(3, "f8", names=JOINTS))
    np.savez(tmp_path / "a.npz", obs=np.eye(3)[:2], next_obs=np.eye(3)[1:], actions=np.ones(2))
    import_data(tmp_path / "a.npz", path, append=True)
    assert len(task) == 2
