"""Text, lists of varying length, nested values, and the names that people give their arrays."""

import collections
import enum
import json
import pickle
import types

import numpy as np
import pytest

import mmreplay as mr
from mmreplay.formats import import_data
from tests.formats.advice import advice, run_line, stored
from tests.formats.data import without
from tests.formats.layouts import assert_episodes, joined, random_episodes, saved
from tests.helpers import extra

pd, _ = extra("pandas"), extra("duckdb")

EPISODES = random_episodes(np.random.default_rng(0), (5, 8, 4))
FLAT = joined(EPISODES)
Move = enum.Enum("Move", "LEFT RIGHT")


def written(folder, kind, steps):
    """Save a list of dicts as a pickle, a table or a JSON document."""
    file = folder / f"a.{kind}"
    if kind == "pkl":
        file.write_bytes(pickle.dumps(steps))
    elif kind == "json":
        file.write_text(json.dumps({"name": "run", "steps": steps}, indent=1))
    elif kind == "jsonl":
        file.write_text("".join(json.dumps(step) + "\n" for step in steps))
    elif kind == "frame":
        pd.DataFrame(steps).to_pickle(file)
    else:
        getattr(pd.DataFrame(steps), f"to_{kind}")(file, index=False)
    return file


@pytest.mark.parametrize("kind", ["pkl", "json", "jsonl", "csv", "parquet", "frame"])
def test_text(tmp_path, path, kind):
    rooms = ["hall", 'the "red" room, or\n\n  is it?', "=1+1", "süd"]
    steps = [
        {"obs": rooms[t], "action": " go north", "reward": t, "next_obs": rooms[t + 1], "done": t == 2}
        | {"note": "" if t else "first"}
        for t in range(3)
    ]
    import_data(written(tmp_path, kind, steps), path)
    found, lengths = stored(path)
    assert (found["obs"].tolist(), found["next_obs"].tolist(), lengths) == (rooms[:-1], rooms[1:], [3])
    assert (found["actions"].tolist(), found["note"].tolist()) == ([" go north"] * 3, ["first", "", ""])


@pytest.mark.parametrize("kind", ["pkl", "json", "jsonl", "csv", "parquet", "frame"])
def test_lists_of_varying_length(tmp_path, path, kind):
    prompts, answers = [[1, 2, 3], [4], [5, 6, 7, 8, 9], [1, 1]], [[7], [8, 9, 9, 9], [], [3]]
    steps = [{"obs": p, "action": a, "reward": 0.5} for p, a in zip(prompts, answers, strict=True)]
    fields = import_data(written(tmp_path, kind, steps), path).fields
    assert fields["obs"] == fields["actions"] == mr.Field((None,), "int64")
    for name, wanted in (("obs", prompts), ("actions", answers)):
        found = stored(path)[0][name]
        assert [row[:n].tolist() for row, n in zip(found["values"], found["lengths"], strict=True)] == wanted


def test_lists_that_vary_only_between_episodes(tmp_path, path):
    episodes = [[{"obs": [0.5] * size, "action": 1, "reward": 0}] * 3 for size in (2, 4)]
    (file := tmp_path / "a.pkl").write_bytes(pickle.dumps(episodes))
    run_line(advice(file, path, "has the shape (4,)")[0])
    assert stored(path)[0]["obs"]["lengths"].tolist() == [2, 2, 2, 4, 4, 4]


@pytest.mark.parametrize("kind", ["pkl", "json", "jsonl", "parquet"])
def test_dicts_as_observations_and_a_null_at_the_end(tmp_path, path, kind):
    states = [{"day": t, "stock": {"name": f"n{t}", "cash": 0.5 * t}} for t in range(4)] + [None]
    steps = [{"obs": states[t], "action": 1, "next_obs": states[t + 1], "done": t == 3} for t in range(4)]
    import_data(written(tmp_path, kind, steps), path)
    found, lengths = stored(path)
    assert (found["next_obs"]["day"].tolist(), lengths) == ([1, 2, 3, 3], [4])
    assert found["next_obs"]["stock"]["name"].tolist() == ["n1", "n2", "n3", "n3"]


def test_tuples_of_numbers_text_and_objects(tmp_path, path):
    def state(t):
        return (t, f"phase {t}", types.SimpleNamespace(x=t / 2))

    steps = [(state(t), Move(t % 2 + 1), 1.5, state(t + 1), t == 4) for t in range(5)]
    (file := tmp_path / "a.pkl").write_bytes(pickle.dumps(collections.deque(steps)))
    import_data(file, path)
    found, lengths = stored(path)
    assert (found["obs"]["1"][2], found["next_obs"]["2"]["x"][4], lengths) == ("phase 2", 2.5, [5])
    assert found["actions"].tolist() == [1, 2, 1, 2, 1]


@pytest.mark.parametrize("kind", ["pkl", "jsonl", "csv"])
def test_text_among_numbers_is_refused_unless_it_is_meant(tmp_path, path, kind):
    file = written(tmp_path, kind, [{"obs": 1.5, "action": action} for action in ("4", "07", "NA", "5")])
    command = advice(file, path, "row 3 holds the text 'NA'")[0]
    assert command.endswith("--text action")
    run_line(command)
    assert stored(path)[0]["actions"].tolist() == ["4", "07", "NA", "5"]


def test_one_word_in_a_list_of_numbers_is_named(tmp_path, path):
    steps = [{"obs": 1.5, "action": 1, "reward": reward} for reward in (1.0, 2.0, "NA")]
    advice(written(tmp_path, "pkl", steps), path, "row 3 holds 'NA'")


@pytest.mark.parametrize(
    "cell", ["(14, 10, False)", "array([14, 10,  0], dtype=int32)", "tensor([14., 10.,  0.])", "[14 10 0]"]
)
def test_cells_as_libraries_print_them(tmp_path, path, cell):
    import_data(written(tmp_path, "csv", [{"obs": cell, "action": 1}] * 2), path)
    assert stored(path)[0]["obs"].tolist() == [[14, 10, 0]] * 2


@pytest.mark.parametrize(
    ("line", "found"), [("```json", "'```json'"), ('{"obs": 1, "action": oops}', "'oops}'")]
)
def test_a_line_that_is_no_json_is_named(tmp_path, path, line, found):
    (file := tmp_path / "a.jsonl").write_text('{"obs": 1, "action": 2}\n' * 3 + line + "\n")
    advice(file, path, f"line 4 of {file} is no JSON at {found}")


def test_an_episodes_instruction_goes_to_each_step(tmp_path, path):
    episodes = [episode | {"instruction": f"task {number}"} for number, episode in enumerate(EPISODES)]
    import_data(written(tmp_path, "pkl", episodes), path)
    assert (
        stored(path)[0]["instruction"].tolist()
        == np.repeat(["task 0", "task 1", "task 2"], [5, 8, 4]).tolist()
    )


def test_text_is_left_out_of_a_task_that_has_no_such_field(tmp_path, path):
    import_data(saved(tmp_path, FLAT), path)
    done = import_data(saved(tmp_path, FLAT | {"note": np.full(17, "x")}), path, append=True)
    assert (done.steps, done.skipped) == (17, {"note": "the task has no such field"})


@pytest.mark.parametrize(
    "names",
    ["stateBefore chosenAction step_reward stateAfter game_over", "board act rew next_board finished"],
)
def test_names_that_only_suggest_their_roles(tmp_path, names):
    assert_episodes(saved(tmp_path, dict(zip(names.split(), FLAT.values(), strict=True))), EPISODES)


def test_such_names_stay_in_a_task_that_has_them(tmp_path, path):
    arrays = {"obs_joint": FLAT["obs"], "actions": FLAT["actions"]}
    with mr.open(path) as buffer:
        buffer.task("a").extend(arrays)
    assert import_data(saved(tmp_path, arrays), path, append=True).mapping["obs_joint"] == "obs_joint"


def test_a_previous_state_beside_a_state(tmp_path, path):
    arrays = without(FLAT, "obs", "next_obs") | {"prev_state": FLAT["obs"], "state": FLAT["next_obs"]}
    run_line(advice(saved(tmp_path, arrays), path, "could be the observation before the action")[0])
    assert (stored(path)[0]["obs"] == FLAT["obs"]).all() and stored(path)[1] == [5, 8, 4]


def test_files_of_one_episode_that_may_reach_their_time_limit(tmp_path, path):
    (folder := tmp_path / "runs").mkdir()
    for number, e in enumerate(EPISODES):
        obs = np.vstack([e["obs"], e["next_obs"][-1:]])
        np.savez(
            folder / str(number),
            obs_arm=obs,
            obs_goal=-obs,
            actions=e["actions"],
            dones=e["done"] * (number == 1),
        )
    assert import_data(folder, path).terminated == 1
    found, lengths = stored(path)
    assert lengths == [5, 8, 4] and (found["next_obs"]["goal"] == -FLAT["next_obs"]).all()


def test_sarsa_tuples_have_no_flag(tmp_path, path):
    actions = np.random.default_rng(0).integers(0, 2, 41)
    steps = [
        (np.array([t, 0.5]), actions[t], -0.5, np.array([t + 1, 0.5]), actions[t + 1]) for t in range(40)
    ]
    assert import_data(written(tmp_path, "pkl", steps), path).episodes == 0
    assert (stored(path)[0]["next_actions"] == actions[1:]).all()


def test_a_list_of_steps_from_several_environments(tmp_path):
    episodes = random_episodes(np.random.default_rng(0), (6,) * 4)
    rounds = zip(*(array.swapaxes(0, 1) for array in joined(episodes, np.stack).values()), strict=True)
    assert_episodes(written(tmp_path, "pkl", list(rounds)), episodes)


def test_lists_of_lists_of_short_episodes(tmp_path, path):
    hand = [{"obs": 1.5, "action": 0, "reward": 0}, {"obs": 2.5, "action": 1, "reward": 1}]
    assert (
        import_data(written(tmp_path, "pkl", [[hand] * 4] * 3), path).layout["key"] == "{episode}/{episode}"
    )
    assert stored(path)[1] == [2] * 12


def test_a_counter_that_begins_again_within_one_episode_number(tmp_path, path):
    arrays = {"obs": np.arange(10.0), "action": np.ones(10), "episode": np.arange(10) // 7}
    import_data(saved(tmp_path, arrays | {"step": np.array([1, 2, 3, 1, 2, 3, 4, 1, 2, 3])}), path)
    assert stored(path)[1] == [3, 4, 3]


def test_exact_repeats_without_flags_are_counted(tmp_path, path):
    rows = np.minimum(np.arange(20), 4)
    done = import_data(saved(tmp_path, {"obs": FLAT["obs"][rows], "actions": FLAT["actions"][rows]}), path)
    assert any(note.startswith("15 rows repeat") for note in done.notes)


def test_columns_with_other_names_are_not_read_by_their_order(tmp_path, path):
    assert not advice(
        written(tmp_path, "csv", [{"log": f"a{n}", "type": "x", "size": n} for n in range(9)]), path
    )
