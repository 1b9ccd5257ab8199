"""A refusal has the cause, and then commands that work, or else the source's tree."""

import pickle
import shlex

import numpy as np
import pytest

import mmreplay as mr
from mmreplay.errors import ArgumentError, FormatError
from mmreplay.formats import import_data
from mmreplay.formats._reading import context
from tests.cli.test_commands import run
from tests.formats.advice import advice, commands_in, run_line, stored
from tests.formats.data import without
from tests.formats.layouts import joined, random_episodes, saved
from tests.helpers import extra

EPISODES = random_episodes(np.random.default_rng(0), (6,) * 4)
FLAT = joined(EPISODES)
STACKED = without(joined(EPISODES, np.stack), "next_obs", "done")


def test_the_command_prints_the_cause_and_whole_commands(tmp_path):
    np.savez(file := tmp_path / "it's [1].npz", **STACKED)
    lines = run("import", file, tmp_path / "my buffer", "--task", "a b", status=1).stderr.splitlines()
    assert lines[0].startswith("mmreplay: error: ") and "two leading axes" in lines[0]
    assert lines[1] == "If they are (episodes, steps) (24 steps, 4 episodes):"
    words = ["import", str(file), str(tmp_path / "my buffer"), "--task", "a b", "--second-axis", "steps"]
    assert shlex.split(lines[2]) == ["mmreplay", *words]
    run(*words)
    assert stored(tmp_path / "my buffer")[1] == [6] * 4


def test_the_likelier_axis_comes_first(tmp_path, path):
    walks = np.random.default_rng(0).normal(size=(40, 3, 2)).cumsum(axis=0) + 50 * np.arange(3)[:, None]
    for axes, first in (((0, 1, 2), "envs"), ((1, 0, 2), "steps")):
        arrays = {"obs": walks.transpose(axes), "actions": walks.transpose(axes) / 2}
        assert advice(saved(tmp_path, arrays), path)[0].endswith(f"--second-axis {first}")


def test_remedies_are_added_until_the_import_works(tmp_path, path):
    groups = {f"{split}/{name}": array for split in ("test", "train") for name, array in STACKED.items()}
    first, *_ = advice(saved(tmp_path, groups), path, "has steps under")
    assert first.endswith("--key test --second-axis steps")
    run_line(first)
    assert stored(path)[1] == [6] * 4


def test_a_remedy_that_fails_is_not_shown(tmp_path, path):
    good = {f"good/{name}": array for name, array in FLAT.items()}
    bad = {"bad/obs": np.ones((0, 3)), "bad/actions": np.ones(0)}
    commands = advice(saved(tmp_path, bad | good), path)
    assert commands[0].endswith("--key good") and not any("--key bad" in line for line in commands)


@pytest.mark.parametrize(
    ("values", "names"),
    [
        (("obs", "actions"), "--map 0=obs --map 1=actions"),
        (("obs", "actions", "next_obs"), "--map 0=obs --map 1=actions --map 2=next_obs"),
        (("obs", "actions", "rewards", "done"), "--map 0=obs --map 1=actions --map 2=rewards --map 3=done"),
    ],
)
def test_short_tuples(tmp_path, path, values, names):
    (file := tmp_path / "a.pkl").write_bytes(pickle.dumps(list(zip(*map(FLAT.get, values), strict=True))))
    (command,) = advice(file, path)
    assert command.endswith(names)
    run_line(command)
    assert all((stored(path)[0][name] == FLAT[name]).all() for name in values if name != "done")


def test_a_matrix_in_which_next_obs_shows(tmp_path, path):
    np.save(file := tmp_path / "a.npy", np.column_stack(list(FLAT.values())))
    run_line(*advice(file, path))
    steps, lengths = stored(path)
    assert lengths == [6] * 4 and all((steps[name] == FLAT[name]).all() for name in without(FLAT, "done"))


def test_without_evidence_there_is_the_tree(tmp_path, path):
    np.save(file := tmp_path / "a.npy", np.random.default_rng(0).random((50, 5)))
    with pytest.raises(FormatError, match=r"(?s)It holds:.*\(50, 5\) float64.*formats\.load\(") as refusal:
        import_data(file, path)
    assert not commands_in(refusal.value)


def test_a_value_inside_a_group_is_named_by_its_whole_path(tmp_path, path):
    rows = [{"obs": 1.5, "action": 1, "info": {"speed": None if row == 2 else 3.0}} for row in range(5)]
    extra("pandas").DataFrame(rows).to_parquet(file := tmp_path / "a.parquet")
    (command,) = advice(file, path, "'info/speed' in", dry_run=True)
    assert command.endswith("--dry-run --map info/speed=") and "5 steps" in run_line(command)
    assert advice(file, path, "empty in row 3", map={"speed": ""}) == [command.replace("--dry-run ", "")]


@pytest.mark.parametrize(
    "options",
    [
        {"map": {"idx": "ptr"}},
        {"map": {"typo": "x"}},
        {"derive_next_obs": True},
        {"codec": "zstd"},
        {"last_obs": "row"},
        {"episodes": "group"},
        {"text": "obs"},
        {"ragged": "rewards"},
        {"bgr": "actions"},
        {"padding": "zeros"},
        {"padding": "repeats"},
        {"relink": True},
        {"episodes": 1000},
        {"episodes": "jumps"},
    ],
    ids=str,
)
def test_an_option_without_effect_is_an_error(tmp_path, path, options):
    file = saved(tmp_path, FLAT | {"idx": 24})
    with pytest.raises(ArgumentError, match=r"has no effect|--map names") as refusal:
        import_data(file, path, **options)
    assert commands_in(refusal.value)[0] == f"mmreplay import {file} {path}" and not path.exists()


def test_the_options_of_the_first_source_need_no_effect_on_one_that_is_appended(tmp_path, path):
    import_data(saved(tmp_path, without(FLAT, "done")), path, episodes="jumps")
    file = saved(tmp_path, without(EPISODES[0], "done"))
    assert import_data(file, path, episodes="jumps", append=True).steps == 6


def test_options_that_a_librarys_format_has_no_use_for(tmp_path, path):
    file = saved(tmp_path, {f"data/demo_0/{name}": array for name, array in FLAT.items()}, "a.h5")
    for options in ({"rows": 3}, {"oldest": 3}, {"second_axis": "steps"}):
        assert advice(file, path, "has no effect", **options) == [f"mmreplay import {file} {path}"]


def test_only_the_beginning_of_a_large_source_is_tried(tmp_path, path, monkeypatch):
    monkeypatch.setattr(context, "_TRIED_ROWS", 12)
    with pytest.raises(FormatError, match=r"\(12 steps, 2 episodes, in the part that was tried\)"):
        import_data(saved(tmp_path, STACKED), path)


def test_a_name_in_the_file_cannot_forge_a_command(tmp_path, path):
    forged = "x\nmmreplay import evil\x1b[2J"
    arrays = {f"{group}/{name}": array for group in (forged, "ok") for name, array in FLAT.items()}
    with pytest.raises(FormatError) as refusal:
        import_data(file := saved(tmp_path, arrays), path)
    assert "\x1b" not in str(refusal.value)
    assert all(shlex.split(line)[2] == str(file) for line in commands_in(refusal.value))


def test_a_command_has_no_credentials(web, path):
    np.savez(web.folder / "a.npz", **STACKED)
    with pytest.raises(FormatError, match="Add your credentials") as refusal:
        import_data(f"{web.url}/a.npz?Signature=secret", path)
    assert commands_in(refusal.value) and "secret" not in str(refusal.value)
    assert "secret" not in str(pickle.loads(pickle.dumps(refusal.value)))


def test_last_actions_of_zero_are_steps_if_nothing_is_known_as_obs(tmp_path):
    file = saved(tmp_path, {"height": np.arange(30.0) + 1, "action": np.arange(30) < 10})
    assert import_data(file, tmp_path / "buffer").steps == 30
    file = saved(tmp_path, {"height": np.arange(30) < 20, "action": np.arange(30) < 10})
    assert import_data(file, tmp_path / "other").steps == 20


def test_old_and_new_are_no_observations_without_an_action(tmp_path):
    turns = np.arange(31) % 4
    file = saved(tmp_path, {"x": np.arange(30.0), "old_direction": turns[:-1], "new_direction": turns[1:]})
    with pytest.raises(FormatError, match="named like observations"):
        import_data(file, tmp_path / "buffer")


def test_sampled_tuples_with_further_values_get_a_command(tmp_path):
    rng = np.random.default_rng(0)
    steps = [(rng.random(4), row % 3, row + 0.5, rng.random(4), False, rng.random(7)) for row in range(20)]
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(steps))
    run_line(advice(tmp_path / "a.pkl", tmp_path / "buffer")[0])
    with mr.open(tmp_path / "buffer", "r") as buffer:
        np.testing.assert_array_equal(buffer["a"].read()["next_obs"], [step[3] for step in steps])


def test_numbers_and_then_a_word_get_a_command(tmp_path):
    extra("duckdb"), extra("pyarrow")
    (tmp_path / "a.csv").write_text("".join(f"{row},4.5,7,{'wasd'[row % 4]}\n" for row in range(8)))
    run_line(advice(tmp_path / "a.csv", tmp_path / "buffer")[0])
    values = stored(tmp_path / "buffer")[0]
    assert values["obs"].shape == (8, 3) and "".join(values["actions"]) == "wasdwasd"
