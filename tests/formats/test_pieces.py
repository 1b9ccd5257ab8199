"""Data that lies in several pieces, or beside the steps, is stored in its place or is named."""

import json
import pickle

import numpy as np
import pytest

import mmreplay as mr
from mmreplay.formats import import_data, load
from tests.formats.advice import advice, run_line, stored
from tests.formats.data import without
from tests.formats.layouts import assert_episodes, in_turns, joined, random_episodes, refused, saved, taken
from tests.helpers import extra

EPISODES = random_episodes(np.random.default_rng(0), (5, 7, 4, 6, 8))
FLAT = joined(EPISODES)


def finals(episodes):
    return np.array([episode["next_obs"][-1] for episode in episodes])


@pytest.mark.parametrize(
    ("name", "save"), [("a.pkl", pickle.dump), ("a.npy", lambda value, file: np.save(file, value))]
)
def test_objects_that_were_saved_one_after_another_are_all_read(tmp_path, name, save):
    with open(tmp_path / name, "wb") as file:
        for episode in EPISODES:
            save(episode, file)
    assert_episodes(tmp_path / name, EPISODES)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    refused(tmp_path / name, name)


def test_arrays_that_were_saved_one_after_another_are_a_list(tmp_path):
    with open(tmp_path / "a.npy", "wb") as file:
        for array in FLAT.values():
            np.save(file, array)
    assert [array.shape for array in load(tmp_path / "a.npy")] == [array.shape for array in FLAT.values()]
    assert_episodes(tmp_path / "a.npy", EPISODES)


def test_a_line_end_after_a_pickle_is_no_second_object(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(FLAT, protocol=0) + b"\n")
    assert_episodes(tmp_path / "a.pkl", EPISODES)


@pytest.mark.parametrize("kind", ["npz", "torch", "old torch"])
def test_archives_that_were_saved_one_after_another_are_refused(tmp_path, kind):
    with open(tmp_path / "a.bin", "wb") as file:
        for episode in EPISODES:
            if kind == "npz":
                np.savez(file, **episode)
            else:
                extra("torch").save(episode, file, _use_new_zipfile_serialization=kind == "torch")
    refused(tmp_path / "a.bin", "saved to several times")


def test_an_episode_goes_on_in_the_next_file_only_where_next_obs_proves_it(tmp_path):
    (folder := tmp_path / "chunks").mkdir()
    for number in range(3):
        np.savez(folder / f"chunk_{number}.npz", **taken(FLAT, slice(10 * number, 10 * number + 10)))
    assert_episodes(folder, EPISODES)
    (folder / "chunk_1.npz").unlink()
    import_data(folder, tmp_path / "gap")
    with mr.open(tmp_path / "gap", "r") as buffer:
        assert (np.diff(buffer["chunks"].read(view=mr.Sequence(2))["rewards"]) == 1).all()


def test_groups_that_are_whole_runs_keep_their_flags(tmp_path):
    runs = {"seed_0": joined(EPISODES[:3]), "seed_1": joined(EPISODES[3:])}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(runs))
    assert assert_episodes(tmp_path / "a.pkl", EPISODES).terminated == 5


def test_last_observations_are_listed_in_the_order_in_which_episodes_end(tmp_path):
    streams = [joined([EPISODES[1], EPISODES[0]]), joined([EPISODES[2], EPISODES[4]])]
    arrays = without(in_turns(streams), "next_obs")
    listed = [EPISODES[number] for number in (2, 1, 0, 4)]
    assert_episodes(saved(tmp_path, arrays | {"x": finals(listed)}), listed, envs=2, last_obs="x")
    each_step = in_turns(streams)["next_obs"] * arrays["done"][:, None]
    assert_episodes(saved(tmp_path, arrays | {"x": each_step}), listed, envs=2, last_obs="x")


def test_last_observations_that_may_be_listed_by_environment_are_refused(tmp_path):
    arrays = without(in_turns([EPISODES[1], EPISODES[0]]), "next_obs") | {
        "who": np.minimum(np.arange(12), 10) % 2
    }
    file = saved(tmp_path, arrays | {"x": finals(EPISODES[:2])})
    refused(file, "a row for each environment, or for each end", envs="who", last_obs="x")


def test_a_ring_s_last_observations_lie_in_the_order_of_its_rows(tmp_path):
    ring = [EPISODES[number] for number in (3, 4, 0, 1, 2)]
    file = saved(tmp_path, without(joined(ring), "next_obs") | {"x": finals(ring), "ptr": 14})
    assert assert_episodes(file, EPISODES, last_obs="x").layout["oldest"] == "ptr"


def test_each_episode_may_hold_its_own_last_observation(tmp_path):
    episodes = [without(each, "next_obs") | {"x": each["next_obs"][-1]} for each in EPISODES]
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(episodes))
    assert_episodes(tmp_path / "a.pkl", EPISODES, last_obs="x")


def test_lengths_say_how_much_of_each_row_is_used(tmp_path):
    rows = [taken(without(each, "done"), np.arange(8) % len(each["done"])) for each in EPISODES]
    arrays, lengths = joined(rows, np.stack), np.array([5, 7, 4, 6, 8])
    assert_episodes(
        saved(tmp_path, arrays | {"n": lengths}), EPISODES, second_axis="steps", episodes="lengths=n"
    )
    assert_episodes(saved(tmp_path, arrays | {"lengths": lengths}), EPISODES, second_axis="steps")
    file = saved(tmp_path, arrays | {"n": lengths + 1})
    refused(file, "holds 9 in row 5", second_axis="steps", episodes="lengths=n")
    refused(file, "two leading axes", second_axis="steps", episodes="starts=n")


@pytest.mark.parametrize(
    ("numbers", "options"), [({"ptr": 63}, {}), ({"ptr": 3, "size": 30}, {"rows": "size"})]
)
def test_a_ring_without_next_obs_begins_at_its_cursor(tmp_path, numbers, options):
    ring = taken(without(FLAT, "next_obs"), np.roll(np.arange(30), 3))
    assert_episodes(saved(tmp_path, ring | numbers), EPISODES, lacks=["next_obs"], **options)


def test_values_beside_an_episode_s_steps_are_stored_or_named(tmp_path):
    steps = [{"obs": 0, "action": 1}, {"obs": 1, "action": 0}]
    episodes = [
        {"instruction": word, "terminated": word == "go", "plan": [1], "steps": steps}
        for word in ("go", "stay")
    ]
    (tmp_path / "a.json").write_text(json.dumps(episodes))
    done = import_data(tmp_path / "a.json", tmp_path / "buffer")
    values, lengths = stored(tmp_path / "buffer")
    assert list(values["instruction"]) == ["go", "go", "stay", "stay"] and lengths == [2, 2]
    assert values["terminals"].tolist() == [False, True, False, False] and "plan" in done.skipped


def test_a_group_that_a_pattern_misses_is_named(tmp_path):
    groups = {"ep_0": EPISODES[0], "ep_1": EPISODES[1], "ep_1_retry": EPISODES[2]}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(groups))
    assert list(assert_episodes(tmp_path / "a.pkl", EPISODES[:2], key="ep_{episode}").skipped) == [
        "ep_1_retry"
    ]


@pytest.mark.parametrize("index", ["episode", ["episode", "step"]])
def test_a_data_frame_s_index_is_read(tmp_path, index):
    columns = {"episode": [7, 7, 7, 3, 3], "step": [0, 1, 2, 0, 1], "obs": range(5), "action": range(5)}
    extra("pandas").DataFrame(columns).set_index(index).to_pickle(tmp_path / "a.pkl")
    import_data(tmp_path / "a.pkl", tmp_path / "buffer")
    values, lengths = stored(tmp_path / "buffer")
    assert values["episode"].tolist() == columns["episode"] and lengths == [3, 2]


def test_an_option_for_obs_needs_next_obs_too(tmp_path):
    images = np.random.default_rng(0).integers(0, 255, (6, 8, 8, 3), np.uint8)
    file = saved(tmp_path, {"obs": images[:-1], "next_obs": images[1:], "actions": np.ones(5)})
    run_line(advice(file, tmp_path / "buffer", "only one of obs and next_obs", bgr="obs")[0])
    np.testing.assert_array_equal(stored(tmp_path / "buffer")[0]["next_obs"], images[1:, ..., ::-1])


def test_a_row_for_each_agent_is_not_taken_for_one_stream(tmp_path):
    rows = np.arange(24)
    arrays = {"episode": rows // 12, "step": rows % 12 // 2, "obs": rows % 2, "actions": rows}
    run_line(advice(saved(tmp_path, arrays), tmp_path / "buffer", "2 rows a step")[0])
    values, lengths = stored(tmp_path / "buffer")
    assert lengths == [6] * 4 and values["obs"].tolist() == [0] * 12 + [1] * 12


def test_text_inside_one_vector_is_named(tmp_path):
    steps = [{"obs": [1.0, "n/a" if row == 2 else 2.0], "action": row} for row in range(5)]
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(steps))
    refused(tmp_path / "a.pkl", r"row 3 holds \[1, 'n/a'\]")


def test_text_and_lists_may_be_missing_from_pickled_steps(tmp_path):
    steps = [
        {"obs": 0, "action": 0, "hint": "up", "valid": [1, 2]},
        {"obs": 1, "action": 0, "hint": None, "valid": None},
    ]
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(steps))
    import_data(tmp_path / "a.pkl", tmp_path / "buffer", text="hint", ragged="valid")
    values = stored(tmp_path / "buffer")[0]
    assert list(values["hint"]) == ["up", ""] and "valid" in values


def test_positions_past_a_matrix_s_last_column_are_refused(tmp_path):
    file = saved(tmp_path, {"table": np.random.default_rng(0).random((20, 5))})
    refused(file, "table/1:80", map={"table/0": "actions", "table/1:80": "obs"})


def test_a_separator_at_the_end_of_each_line_makes_no_column(tmp_path):
    file = saved(tmp_path, FLAT, "wide.csv")
    fields = assert_episodes(file, EPISODES).fields
    file.write_text(file.read_text().replace("\n", ",\n"))
    assert assert_episodes(file, EPISODES).fields == fields
    file.write_text(file.read_text().splitlines()[0])
    refused(file, "has headings, but no rows")
