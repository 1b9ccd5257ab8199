"""The commands `episodes`, `label`, `discard` and `copy`, and selections in exports and reports."""

import json
import signal

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._cli import main
from mmreplay._engine.copies.steps import source as reading
from mmreplay._engine.copies.steps.copier import StepCopier
from mmreplay.formats import export_data, import_data, write_report
from tests.helpers import assert_same, die, extra, finish, start
from tests.sampling.test_selections import episodic


@pytest.fixture
def task(buffer):
    (task := buffer.task("a")).extend(episodic(0, 50))
    task.label(
        [0, 10, 20],
        operator=["left", "Right arm", "\x1b[0m"],
        success=[True, False, True],
        score=[0.5, -2, 3],
    )
    return task


@pytest.fixture
def run(command, task):
    def run(*arguments, status=0):
        output = command(*arguments, status=status)
        return output.err if status else output.out

    return run


def listed(run, *arguments):
    return [row["first_ids"] for row in json.loads(run("episodes", "--json", *arguments))]


def test_the_table(run):
    lines = run("episodes", "--sort", "Score", "--reverse", "--limit", 4).splitlines()
    assert lines[0].split() == [
        "first_ids",
        "lengths",
        "returns",
        "terminated",
        "operator",
        "success",
        "score",
    ]
    assert [line.split()[0] for line in lines[1:]] == ["20", "0", "10", "40"] and "\\x1b[0m" in lines[1]
    assert json.loads(run("episodes", "--json"))[3] == {
        "first_ids": 30,
        "lengths": 10,
        "returns": 345,
        "terminated": True,
        "operator": "",
        "success": False,
        "score": None,
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("returns > 200", [20, 30, 40]),
        ("  Returns>=2.45e2 AND NOT success ", [30, 40]),
        ("operator = left", [0]),
        ("operator == 'Right arm' || first_ids == 40", [10, 40]),
        ("operator=“Right arm”", [10]),
        ('operator != "" & !(score < 0)', [0, 20]),
        ("success = TRUE or success = no and score = -2", [0, 10, 20]),
        ("first_ids in [10, 30]", [10, 30]),
        ("operator not in (left, '')", [10, 20]),
        ("score = nan", [30, 40]),
    ],
)
def test_filters(run, text, expected):
    assert listed(run, "--where", text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "nothing where it needs a column's name"),
        ("return > 1", "no column 'return'; they have first_ids"),
        ("returns > 1,5", "',' where it needs and, or"),
        ("returns > high", "returns is a number"),
        ("lengths", "compare it with a value"),
        ("operator = 'left", "not closed"),
        ("(success", "')'"),
        ("(" * 5000, "nests at most"),
        ("__import__('os').mkdir('made')", "where it needs and, or"),
    ],
    ids=range(9),
)
def test_a_wrong_filter_is_explained_and_never_run(run, text, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in run("episodes", "--where", text, status=2) and not (tmp_path / "made").exists()


def test_label_and_discard(run, task):
    assert "labelled 2 episodes" in run(
        "label",
        3,
        4,
        35,
        "--set",
        "operator=7",
        "--set",
        "seen = Yes",
        "--set",
        "tries=2",
        "--set",
        "code='2'",
    )
    assert [task.episodes()[name].tolist()[3] for name in ("operator", "seen", "tries", "code")] == [
        "7",
        True,
        2,
        "2",
    ]
    assert "is bool, and 'maybe' is not" in run("label", 3, "--set", "seen=maybe", status=2)
    assert "either by the ids" in run("discard", status=2)
    assert "does not exist" in run("discard", 50, status=1)
    assert "discarded 3 episodes" in run("discard", "--where", "not seen")
    assert (listed(run), listed(run, "--all", "--where", "discarded")) == ([0, 30], [10, 20, 40])
    assert json.loads(run("info", "--json"))["tasks"][0][
        "discarded_steps"
    ] == 30 and "30 of those steps" in run("info")
    run("discard", 15, "--undo")
    assert len(task) == 30


def test_copy(run, buffer, tmp_path):
    assert "copied 20 steps" in run("copy", tmp_path / "other", "--where", "success")
    assert "--append" in run("copy", tmp_path / "other", status=1)
    assert "no episode that meets" in run("copy", tmp_path / "none", "--where", "score > 9", status=1)
    run("copy", tmp_path / "other", "--append", "--where", "first_ids = 10")
    with mr.open(tmp_path / "other", "r") as other:
        assert other["a"].episodes()["score"].tolist() == [0.5, 3, -2] and not (tmp_path / "none").exists()
    run("copy", buffer.path, "--as", "b")
    assert len(buffer["b"]) == 50 and "choose one with --task" in run("episodes", status=1)


@pytest.mark.parametrize("format", ["npz", "hdf5", "zarr", "diffusion-policy", "minari"])
def test_an_export_has_what_is_selected_with_its_labels(buffer, task, tmp_path, format):
    extra("h5py")
    task.add_field("next_obs", task.fields["obs"], task.read()["obs"] + 1)
    task.discard(10)
    task.update_attrs(stage=2)
    dest = tmp_path / f"exported.{format}"
    assert export_data(buffer.path, dest, format=format).steps == 40
    selection = task.select(lambda steps: (steps["actions"] < 30) & (steps["actions"] != 24))
    done = export_data(selection, dest, format=format, replace=True)
    import_data(dest, tmp_path / "back", task="a")
    with mr.open(tmp_path / "back", "r") as back:
        count = 1 if format == "diffusion-policy" else 3  # It holds only whole episodes.
        lengths, scores = [10, 4, 5][:count], [0.5, 3, 3][:count]
        assert back["a"].read()["actions"].tolist() == selection.read()["actions"][: sum(lengths)].tolist()
        episodes = back["a"].episodes()
        assert (episodes["lengths"].tolist(), episodes["score"].tolist()) == (lengths, scores)
        assert done.episodes == count
        assert back["a"].attrs["stage"] == 2
    with pytest.raises(errors.EmptyError, match="left out"):
        export_data(task.select([]), tmp_path / "none.npz")


def test_the_report_shows_labels_discards_and_a_selection(buffer, task, tmp_path):
    task.add_field("odd", mr.Field((), "float32"), np.where(np.arange(50) == 15, np.nan, np.arange(50)))
    task.label(0, **{"<script>": "<img>"})
    assert any("NaN" in text for text in write_report(buffer.path, tmp_path / "page.html"))
    task.discard(10)
    assert not any("NaN" in text for text in write_report(buffer.path, tmp_path / "page.html"))
    page = (tmp_path / "page.html").read_text()
    assert (
        "10 of them are discarded" in page
        and "left: 1" in page
        and "<script>" not in page
        and "<img>" not in page
    )
    write_report(task.select(episodes={"success": True}), tmp_path / "page.html", newest=5)
    assert (
        "20 are selected, by episodes=" in (page := (tmp_path / "page.html").read_text())
        and "cover 5 steps" in page
    )


def test_unrated_episodes_are_not_discarded(run, task):
    task.label([0, 10], quality=[2, 5])
    assert "discarded 1 episode " in run("discard", "--where", "quality < 3")
    assert listed(run, "--where", "not quality >= 3") == [] and listed(run) == [10, 20, 30, 40]
    assert [row["quality"] for row in json.loads(run("episodes", "--json"))] == [5, None, None, None]


def test_appending_again_copies_only_what_is_new(run, task, tmp_path):
    for count in (50, 0):
        assert f"copied {count} steps" in run("copy", tmp_path / "other", "--append")
    task.extend(episodic(50, 60))
    assert "copied 10 steps" in run("copy", tmp_path / "other", "--append")
    with mr.open(tmp_path / "other", "r") as other:
        assert_same(other["a"].read(), task.read())


def test_appending_finishes_a_copy_that_was_killed(run, task, path, tmp_path):
    def killed():
        store = StepCopier.store
        StepCopier.store = lambda *arguments: [store(*arguments), die()]
        reading._BLOCK_BYTES = 20 * reading._LEAST_ROW_BYTES
        main(["copy", str(path), str(tmp_path / "other"), "--append"])

    finish(start(killed), -signal.SIGKILL)
    with mr.open(tmp_path / "other", "r") as other:
        assert 0 < (had := len(other["a"])) < 50
    assert f"copied {50 - had} steps" in run("copy", tmp_path / "other", "--append")
    with mr.open(tmp_path / "other", "r") as other:
        assert_same(other["a"].read(), task.read())
        assert_same(other["a"].episodes(), task.episodes())


def test_a_source_of_another_rate_is_not_appended(run, task, tmp_path):
    task.update_attrs(fps=50)
    with mr.open(tmp_path / "other") as other:
        other.task("a", attrs={"fps": 10}).extend(episodic(0, 10))
        message = run("copy", tmp_path / "other", "--append", status=1)
        assert all(part in message for part in ("fps", "10", "50", "task 'a'")) and len(other["a"]) == 10


def test_copy_filters_thins_and_joins_steps(run, task, tmp_path):
    task.update_attrs(fps=50)
    other, trimmed = (
        tmp_path / "other",
        ("--where", "success", "--steps", "episode_positions between 2 and 6"),
    )
    assert "copied 10 steps" in run("copy", other, *trimmed, "--as", "cut")
    assert "copied 10 steps" in run("copy", other, *trimmed, "--join", "--as", "trimmed")
    for count in (25, 0):
        assert f"copied {count} steps" in run("copy", other, "--every", 2, "--join", "--append")
    with mr.open(other, "r") as copies:
        assert copies["cut"].episodes()["lengths"].tolist() == []
        assert copies["trimmed"].episodes()["score"].tolist() == [0.5, 3]
        assert copies["a"].read()["actions"].tolist() == [*range(0, 50, 2)]
        assert (copies["trimmed"].attrs["fps"], copies["a"].attrs["fps"]) == (50, 25)
    assert "needs --join" in run("copy", other, "--every", 2, status=2)
    assert "no field speed" in run("copy", other, "--steps", "speed > 0", status=2)
    assert "no step that meets" in run("copy", other, "--steps", "actions > 99", status=1)


def test_the_remedy_for_jumps_works(run, task, tmp_path):
    task.add_field("next_obs", task.fields["obs"], task.read()["obs"] + 1)
    command = ("copy", tmp_path / "other", "--every", 2, "--join")
    assert "--jumps allow" in run(*command, status=1)
    assert "copied 25 steps" in run(*command, "--jumps", "allow")


def test_export_takes_a_filter(run, tmp_path):
    assert "20 steps in 2 episodes" in run("export", tmp_path / "a.npz", "--task", "a", "--where", "success")
    assert np.load(tmp_path / "a.npz")["actions"].tolist() == [*range(10), *range(20, 30)]
    assert "no episode that meets" in run("export", tmp_path / "b.npz", "--where", "score > 9", status=1)
    assert "no column" in run("export", tmp_path / "b.npz", "--where", "grade = 1", status=2)
