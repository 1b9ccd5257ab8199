"""The options describe a layout whatever the arrays are called, and the summary gives them back."""

import pickle

import numpy as np
import pytest
from click.testing import CliRunner

from mmreplay._cli import command
from mmreplay.errors import ArgumentError
from mmreplay.formats import import_data
from tests.formats.advice import run_line, stored
from tests.formats.data import without
from tests.formats.layouts import assert_episodes, in_turns, joined, random_episodes, refused, saved, taken
from tests.helpers import assert_same, extra

EPISODES = random_episodes(np.random.default_rng(0), (5, 8, 4, 6))
EQUAL = random_episodes(np.random.default_rng(1), (6,) * 4)
BARE = without(joined(EPISODES), "done", "next_obs")
LENGTHS = np.array([5, 8, 4, 6])


def dumped(folder, value):
    (folder / "a.pkl").write_bytes(pickle.dumps(value))
    return folder / "a.pkl"


@pytest.mark.parametrize(
    ("way", "array"),
    [
        ("numbers", np.repeat([9, 3, 9, 4], LENGTHS)),
        ("numbers", np.repeat(list("abcd"), LENGTHS)),
        ("counter", np.concatenate([np.arange(length) for length in LENGTHS])),
        ("starts", LENGTHS.cumsum() - LENGTHS),
        ("ends", LENGTHS.cumsum()),
        ("lasts", LENGTHS.cumsum() - 1),
        ("lengths", LENGTHS),
    ],
)
def test_an_array_of_any_name_says_where_episodes_end(tmp_path, way, array):
    file = saved(tmp_path, BARE | {"book/x": array})
    assert import_data(file, tmp_path / "untold").episodes == 0
    assert assert_episodes(file, EPISODES, lacks=["next_obs"], episodes=f"{way}=book/x").terminated == 0


def test_bounds_that_do_not_fit_are_named(tmp_path):
    refused(
        saved(tmp_path, BARE | {"x": np.array([0, 5, 99])}), "x .* holds 99 in row 3", episodes="starts=x"
    )
    refused(saved(tmp_path, BARE), "no array 'x'", episodes="lengths=x")


def test_a_fixed_length_counts_within_each_environment(tmp_path):
    arrays = without(in_turns([joined(EQUAL[:2]), joined(EQUAL[2:])]), "done", "next_obs")
    assert_episodes(saved(tmp_path, arrays), EQUAL, lacks=["next_obs"], envs=2, episodes=6)
    file = saved(tmp_path, arrays | {"who": np.arange(24) % 2 * 7})
    assert_episodes(file, EQUAL, lacks=["next_obs"], envs="who", episodes=6)


def test_flags_says_that_nothing_else_ends_an_episode(tmp_path):
    file = saved(tmp_path, BARE | {"episode": np.repeat(np.arange(4), LENGTHS)})
    assert import_data(file, tmp_path / "a").episodes == 4
    assert import_data(file, tmp_path / "b", episodes="flags").episodes == 0


@pytest.mark.parametrize("options", [{"rows": 23}, {"rows": "n"}])
def test_written_rows_among_leftovers(tmp_path, options):
    arrays = {name: np.concatenate([array, array[::-1]]) for name, array in joined(EPISODES).items()}
    done = assert_episodes(saved(tmp_path, arrays | {"n": 23}), EPISODES, **options)
    assert "the last 23 rows are taken as unwritten" in done.notes


@pytest.mark.parametrize("oldest", [7, "head"])
def test_a_ring_whose_cursor_has_any_name(tmp_path, oldest):
    arrays = taken(without(joined(EPISODES), "next_obs"), np.roll(np.arange(23), 7))
    assert_episodes(saved(tmp_path, arrays | {"head": 7}), EPISODES, lacks=["next_obs"], oldest=oldest)


def test_a_number_that_only_sounds_like_a_size_or_a_cursor(tmp_path):
    for stated in ({"size": 7}, {"index": 7}):
        assert assert_episodes(saved(tmp_path, joined(EPISODES) | stated), EPISODES).layout == {}


def test_last_observations_in_an_array_of_any_name(tmp_path):
    lasts = np.array([episode["next_obs"][-1] for episode in EPISODES])
    file = saved(tmp_path, BARE | {"done": joined(EPISODES)["done"], "z": lasts})
    assert_episodes(file, EPISODES, last_obs="z")


def test_positions_in_a_matrix(tmp_path):
    matrix = np.column_stack(list(joined(EPISODES).values()))
    names = {"0:3": "obs", "3,4": "actions", "5": "rewards", "6:9": "next_obs", "-1": "done"}
    np.save(tmp_path / "a.npy", matrix)
    np.savetxt(tmp_path / "a.txt", matrix)
    extra("duckdb")
    for source in (tmp_path / "a.npy", tmp_path / "a.txt", dumped(tmp_path, matrix.tolist())):
        assert_episodes(source, EPISODES, map=names)
    inside = {f"table/{key.replace(',4', ':5')}": ours for key, ours in names.items()}
    assert_episodes(saved(tmp_path, {"table": matrix, "other": np.ones(3)}), EPISODES, map=inside)


def test_several_columns_make_a_vector(tmp_path):
    arrays = joined(EPISODES)
    columns = dict(zip(("x", "y", "angle"), arrays["obs"].T, strict=True))
    columns |= dict(zip(("motor left", "motor right"), arrays["actions"].T, strict=True))
    file = saved(tmp_path, columns | {"rewards": arrays["rewards"], "done": arrays["done"]})
    assert_episodes(file, EPISODES, lacks=["next_obs"], map={"x,y,angle": "obs", "motor*": "actions"})


def test_patterns_for_arrays_and_for_groups(tmp_path):
    theirs = {"obs": "x", "actions": "u", "rewards": "gain"}
    flat = {f"{theirs[name]}{number * 5}": e[name] for number, e in enumerate(EPISODES) for name in theirs}
    patterns = {f"{short}{{episode}}": name for name, short in theirs.items()}
    assert_episodes(saved(tmp_path, flat), EPISODES, lacks=["next_obs"], map=patterns)
    refused(saved(tmp_path, without(flat, "u10")), "lacks u10", map=patterns)
    groups = {
        name: {"log": episode} for name, episode in zip(("ann", "bo", "cy", "di"), EPISODES, strict=True)
    }
    assert_episodes(dumped(tmp_path, groups), EPISODES, key="{episode}/log")
    refused(dumped(tmp_path, groups | {"ed": {"lgo": 1}}), "ed in .* has no log", key="{episode}/log")


def test_files_that_hold_a_field_each(tmp_path):
    (folder := tmp_path / "run").mkdir()
    for name, array in {"states": BARE["obs"], "actions": BARE["actions"], "score": BARE["rewards"]}.items():
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(array))
    assert import_data(folder, tmp_path / "untold").skipped == {"score.pkl": "it lies beside the steps"}
    assert_episodes(folder, [], [joined(EPISODES)], ["next_obs"], map={"score.pkl": "rewards"})


def test_the_printed_layout_gives_the_same_task(tmp_path):
    arrays = in_turns([joined(EQUAL[:2]), joined(EQUAL[2:])])
    arrays = {name: np.concatenate([array, 0 * array]) for name, array in arrays.items()}
    file = saved(tmp_path, without(arrays, "obs") | {"States": arrays["obs"], "ptr": 24})
    output = run_line(f"mmreplay import {file} {tmp_path}/a")
    (layout,) = (line.removeprefix("layout: ") for line in output.splitlines() if line.startswith("layout: "))
    assert layout == "--map States=obs --rows ptr --envs 2"
    run_line(f"mmreplay import {file} {tmp_path}/b {layout}")
    assert_same(stored(tmp_path / "b")[0], stored(tmp_path / "a")[0])


def test_the_summary_says_what_was_not_checked(tmp_path):
    output = run_line(f"mmreplay import {saved(tmp_path, BARE)} {tmp_path}/a")
    assert "not checked: the order of the rows" in output and "not checked: where episodes end" in output
    arrays = without(joined(EPISODES), "done") | {"terminals": joined(EPISODES)["done"]}
    assert import_data(saved(tmp_path, arrays), tmp_path / "b").unchecked == []


def test_other_options_make_another_import(tmp_path):
    file = saved(tmp_path, BARE)
    assert import_data(file, tmp_path / "a", episodes=5).is_new
    assert not import_data(file, tmp_path / "a", episodes=5).is_new
    with pytest.raises(FileExistsError):
        import_data(file, tmp_path / "a", episodes=6)


@pytest.mark.parametrize(
    "options",
    [{"episodes": "often"}, {"episodes": 0}, {"rows": 0}, {"shift": {"done": 2}}, {"padding": "ones"}],
    ids=str,
)
def test_a_description_that_means_nothing(tmp_path, options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        import_data(saved(tmp_path, BARE), tmp_path / "a", **options)


def test_one_array_cannot_be_given_two_names(tmp_path):
    words = ["import", str(saved(tmp_path, BARE)), str(tmp_path / "a"), "--map=obs=obs", "--map=obs=actions"]
    result = CliRunner().invoke(command, words)
    assert result.exit_code == 2 and "'obs' is given twice" in result.output
