"""Which field has which role: given, taken by a usual spelling, or asked about."""

import json
import re
import shlex

import numpy as np
import pytest
from hypothesis import given

import mmreplay as mr
from mmreplay._util.trees import flatten
from mmreplay.errors import AmbiguityError, ArgumentError
from mmreplay.formats import export_data, write_report
from tests.cli.test_commands import run
from tests.helpers import assert_same
from tests.sampling.expected import views

FLAG = np.arange(12) % 4 == 3
OBS = np.arange(24.0).reshape(12, 2)
VIEWS = [
    mr.NStep(2, 1),
    mr.History(2),
    mr.Sequence(2),
    mr.Episode(),
    mr.Offsets({"obs": [1]}),
    mr.Future(0.5),
]


def filled(buffer, name="a", roles=None, **fields):
    (task := buffer.task(name, roles=roles)).extend({"obs": OBS, "rewards": np.ones(12), **fields})
    task.end_episode()
    return task


def follow_advice(error):
    """Run the command that an error prints, and return the buffer that it makes."""
    words = shlex.split(re.search("mmreplay (repair .*)", str(error.value))[1])
    run(*words)
    return mr.open(words[2], "r")


def test_dones_end_episodes(buffer):
    (task := buffer.task("a")).extend(rewards=np.ones(6), dones=[0, 0, 1, 0, 0, 1])
    batch = task.read([1], view=mr.NStep(3, 1.0))
    assert (batch["rewards"].tolist(), batch["dones"].tolist(), batch["discounts"].tolist()) == (
        [2],
        [1],
        [0],
    )
    assert task.roles["terminals"] == "dones" and task.roles["truncations"] is None


@pytest.mark.parametrize(
    ("fields", "terminated"),
    [
        ({"done": FLAG * 1.0}, [1, 1, 1]),
        ({"Terminated": FLAG}, [1, 1, 1]),
        ({"terminations": FLAG}, [1, 1, 1]),
        ({"dones": {"a": FLAG, "b": FLAG}}, [1, 1, 1]),
        ({"next": {"done": FLAG}}, [1, 1, 1]),
        ({"dones": FLAG, "timeouts": np.arange(12) == 7}, [1, 0, 1]),
        ({"done": FLAG, "info": {"TimeLimit.truncated": np.arange(12) == 3}}, [0, 1, 1]),
        ({"terminated": np.arange(12) == 7, "truncated": FLAG}, [0, 1, 0]),
        ({"terminals": np.arange(12) == 7, "dones": FLAG}, [0, 1, 0]),
        ({"is_terminal": np.arange(12) == 7, "is_last": FLAG, "is_first": np.roll(FLAG, 1)}, [0, 1, 0]),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_flags_are_taken_by_their_usual_spellings(buffer, fields, terminated):
    task = filled(buffer, **fields)
    assert task.episodes()["lengths"].tolist() == [4, 4, 4]
    assert task.episodes()["terminated"].tolist() == terminated
    assert task.read([2, 6, 10], view=mr.NStep(3, 1))["discounts"].tolist() == [1 - t for t in terminated]


@pytest.mark.parametrize(
    ("obs", "next_obs"),
    [("obs", "obs_next"), ("observations", "next_observations"), ("state", "next_state"), ("obs", "new_obs")],
)
def test_batches_keep_the_users_names(buffer, obs, next_obs):
    (task := buffer.task("a")).extend({obs: OBS, next_obs: OBS + 2, "reward": np.ones(12), "done": FLAG})
    batch = task.read([0], view=mr.NStep(3, 0.5))
    assert set(batch) == {obs, next_obs, "reward", "done", "discounts", "ids"}
    assert (batch[next_obs].tolist(), batch["reward"].tolist()) == ([[6, 7]], [1.75])
    assert task.episodes()["returns"].tolist() == [4, 4, 4]


@given(views)
@pytest.mark.slow
def test_a_view_gives_under_any_names_what_it_gives_under_the_standard_ones(tmp_path_factory, view):
    steps = {
        "obs": OBS,
        "next_obs": OBS + 2,
        "rewards": OBS[:, 0],
        "terminals": FLAG,
        "truncations": OBS[:, 0] == 10,
    }
    names = {role: f"my {role}" for role in steps}
    with mr.open(tmp_path_factory.mktemp("names"), sync_every=None) as buffer:
        buffer.task("standard").extend(steps)
        buffer.task("own", roles=names).extend({names[role]: values for role, values in steps.items()})
        state, expected = buffer.rng_state, flatten(buffer["standard"].read(view=view))
        buffer.rng_state = state
        if isinstance(view, mr.Offsets):
            view = mr.Offsets({names.get(name, name): own for name, own in view.offsets.items()})
        found = flatten(buffer["own"].read(view=view))
    assert_same(
        {tuple(key.removeprefix("my ") for key in path): rows for path, rows in found.items()}, expected
    )


def test_given_roles_outlast_reopening_and_copying(path, tmp_path):
    roles = {"obs": "here", "next_obs": "there", "rewards": ("score", "raw"), "terminals": "over"}
    with mr.open(path) as buffer:
        steps = {"here": OBS, "there": OBS + 2, "score": {"raw": np.ones(12)}, "over": FLAG}
        buffer.task("a", roles=roles).extend(steps)
        buffer.task("copy").extend_from(buffer["a"])
        buffer.snapshot(tmp_path / "snapshot")
    mr.repair(path, tmp_path / "repaired")
    for place in (path, tmp_path / "snapshot", tmp_path / "repaired"):
        with mr.open(place, "r") as buffer:
            for task in (buffer["a"], buffer["copy"]):
                assert task.roles == roles | {"actions": None, "truncations": None}
                batch = task.read([2], view=mr.NStep(3, 1))
                assert (batch["score"]["raw"].tolist(), batch["there"].tolist()) == ([2], [[8, 9]])


def test_none_says_that_no_field_has_the_role(buffer):
    task = filled(buffer, roles={"terminals": None}, dones=FLAG)
    assert task.episodes()["lengths"].tolist() == [12]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"not_done": ~FLAG}, "not_done seems to end an episode"),
        ({"is_first": np.roll(FLAG, 1)}, "is_first seems to begin an episode at step 8"),
        ({"terminated": FLAG, "is_terminal": FLAG}, "seems to end an episode"),
        ({"d": FLAG}, "d seems to end an episode"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_a_mark_without_a_role_stops_all_that_needs_episodes(buffer, path, tmp_path, fields, message):
    task = filled(buffer, **fields)
    assert len(task.sample(4)["ids"]) == 4 and len(task.read()["ids"]) == 12
    calls = [
        task.episodes,
        lambda: len(task.split(0.5)[0]),
        lambda: len(task.select(episodes=lambda table: table["lengths"] > 1)),
        lambda: buffer.sample(4, view=mr.NStep(2, 1)),
        lambda: export_data(path, tmp_path / "out.npz"),
        *(lambda view=view: task.sample(4, view=view) for view in VIEWS),
    ]
    for call in calls:
        with pytest.raises(AmbiguityError, match=message):
            call()
    assert message in write_report(path, tmp_path / "report.html")[0]
    assert buffer.task("a", roles={"terminals": None}).episodes()["lengths"].tolist() == [12]


def test_the_printed_command_gives_stored_steps_the_role(buffer):
    (task := buffer.task("a")).add(obs=0, d=False)
    task.label(0, quality=3)
    task.extend(obs=np.arange(1, 12), d=FLAG[1:])
    assert (
        "d seems to end an episode"
        in json.loads(run("info", buffer.path, "--json").stdout)["tasks"][0]["ambiguity"]
    )
    with pytest.raises(ArgumentError, match="step 3 would end its episode"):
        buffer.task("a", roles={"terminals": "d"})
    with pytest.raises(AmbiguityError) as error:
        task.episodes()
    with follow_advice(error) as repaired:
        assert repaired["a"].episodes()["lengths"].tolist() == [4, 4, 4]
        assert repaired["a"].episodes()["quality"].tolist() == [3, 3, 3]
        assert_same(repaired["a"].read(), task.read())


def test_the_advice_for_a_mark_of_first_steps_gives_the_episodes(buffer):
    task = filled(buffer, is_first=np.roll(FLAG, 1))
    task.add_field("ended", mr.Field((), "bool"), np.roll(task.read()["is_first"], -1))
    with pytest.raises(ArgumentError) as error:
        buffer.task("a", roles={"truncations": "ended"})
    with follow_advice(error) as repaired:
        assert repaired["a"].episodes()["lengths"].tolist() == [4, 4, 4]


def test_doubtful_rewards_and_next_observations_are_named_in_place(buffer):
    (task := buffer.task("a")).extend(obs=OBS, obs2=OBS + 2, r=np.ones(12), terminals=FLAG)
    with pytest.raises(AmbiguityError, match="r may be the rewards"):
        task.episodes()
    buffer.task("a", roles={"rewards": "r"})
    with pytest.raises(AmbiguityError, match="obs2 may be the next observation"):
        task.sample(4, view=mr.NStep(2, 1))
    buffer.task("a", roles={"next_obs": "obs2"})
    assert task.read([0], view=mr.NStep(3, 1))["obs2"].tolist() == [[6, 7]]


@pytest.mark.parametrize(
    "fields",
    [
        {"terminals": FLAG, "truncations": FLAG, "done": ~FLAG, "is_first": FLAG, "terminated": FLAG},
        {"terminals": FLAG, "next_obs": OBS + 2, "obs_next": OBS, "reward": OBS},
        {"terminals": FLAG, "camera": OBS, "camera2": OBS, "goal": OBS, "new_goal": OBS, "obs2": FLAG},
        {"terminals": FLAG, "d": OBS, "start": np.arange(12), "last": OBS},
    ],
    ids=" ".join,
)
def test_fields_in_their_own_right_are_left_alone(buffer, fields):
    task = filled(buffer, **fields)
    for view in VIEWS:
        task.sample(4, view=view)
    assert task.episodes()["returns"].tolist() == [4, 4, 4]


def test_nan_is_an_unset_flag(buffer):
    (task := buffer.task("a")).extend(rewards=np.ones(4), terminals=[np.nan, 0, 0, 1])
    assert task.episodes()["lengths"].tolist() == [4]
    assert task.read([0], view=mr.NStep(1, 0.5))["discounts"].tolist() == [0.5]


def test_roles_that_cannot_be_are_refused(buffer):
    for roles, message in [
        ({"dones": "terminals"}, "is no role"),
        ({"obs": "x", "next_obs": "x"}, "two roles"),
        (["terminals"], "must be a dict"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            buffer.task("a", roles=roles)
    with pytest.raises(ArgumentError, match="there is no field over"):
        buffer.task("a", roles={"terminals": "over"}, fields={"x": mr.Field((), "bool")})
    assert not buffer.tasks


def test_a_role_whose_field_never_came_can_be_put_right(buffer):
    task = filled(buffer, roles={"rewards": "scor"}, score=np.full(12, 2.0), terminals=FLAG)
    with pytest.raises(AmbiguityError, match="was told that scor is its rewards"):
        task.episodes()
    assert buffer.task("a", roles={"rewards": "score"}).episodes()["returns"].tolist() == [8, 8, 8]


def test_an_export_has_the_standard_names(buffer, path, tmp_path):
    steps = {"observation": OBS, "reward": np.ones(12), "done": FLAG, "timeouts": np.arange(12) == 7}
    buffer.task("a").extend(steps)
    export_data(path, tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as file:
        assert (file["terminals"].nonzero()[0].tolist(), file["rewards"].sum()) == ([3, 11], 12)


def test_attrs_are_not_changed_by_assignment(buffer):
    task = buffer.task("a", attrs={"nested": {"k": [0]}})
    for attrs in (task.attrs, task.attrs["nested"]):
        with pytest.raises(TypeError, match="update_attrs"):
            attrs["k"] = 1
    assert task.attrs == {"nested": {"k": [0]}}


def test_rewards_and_flags_inside_an_agents_group_are_asked_about(buffer):
    task = buffer.task("a")
    task.extend(agent={"reward": np.ones(4), "done": [False, True, False, True]})
    with pytest.raises(AmbiguityError, match="seems to end an episode at step 3"):
        task.read(view=mr.Sequence(2))
    task = buffer.task("b", roles={"terminals": "agent/done"})
    task.extend(agent={"reward": np.ones(4), "done": [False, True, False, True]})
    with pytest.raises(AmbiguityError, match="may be the rewards"):
        task.episodes()
    assert buffer.task("b", roles={"rewards": "agent/reward"}).episodes()["returns"].tolist() == [2, 2]


DONE = np.arange(6) % 3 == 2
TERMINAL = np.arange(6) == 2


def ends_of(task):
    discounts = task.read([1, 4], view=mr.NStep(3, 0.5))["discounts"]
    return task.episodes()["terminated"].tolist(), discounts.tolist()


def test_torchrls_flags_at_the_root_give_way_to_those_under_next(buffer):
    flags = {"done": DONE, "terminated": TERMINAL, "truncated": DONE & ~TERMINAL}
    (task := buffer.task("a")).extend(
        dict.fromkeys(flags, np.zeros(6, bool)), next=flags | {"reward": np.ones(6)}
    )
    assert ends_of(task) == ([True, False], [0, 0.25])


@pytest.mark.parametrize(
    ("steps", "lacking"),
    [
        ({"dones": DONE, "masks": 1.0 - TERMINAL}, "truncations"),
        ({"done": DONE, "done_no_max": TERMINAL}, "truncations"),
        ({"dones": DONE, "time_limit": DONE & ~TERMINAL}, "truncations"),
        ({"truncated": DONE, "discount": 1.0 - TERMINAL}, "terminals"),
    ],
)
def test_a_field_that_tells_time_limits_from_terminals_is_asked_about(buffer, steps, lacking):
    (task := buffer.task("a")).extend(steps, rewards=np.ones(6))
    with pytest.raises(AmbiguityError, match=rf"task.add_field\('{lacking}'"):
        ends_of(task)
    task.add_field(lacking, mr.Field((), bool), TERMINAL if lacking == "terminals" else DONE & ~TERMINAL)
    assert ends_of(task) == ([True, False], [0, 0.25])
    (task := buffer.task("b", roles={lacking: None})).extend(steps)
    assert task.episodes()["lengths"].tolist() == [3, 3]


@pytest.mark.parametrize(("obs", "next_obs"), [("obs", "real_next_obs"), ("obs_t", "obs_tp1")])
def test_a_transition_takes_these_next_observations_from_its_last_step(buffer, obs, next_obs):
    (task := buffer.task("a")).extend(
        {obs: np.arange(6), next_obs: np.arange(6) + 1}, rewards=np.ones(6), terminals=DONE
    )
    assert task.read([0], view=mr.NStep(3, 1.0))[next_obs].tolist() == [3]


def test_one_repair_mends_several_tasks(buffer, path, tmp_path):
    for name in "ab":
        buffer.task(name).extend(d=DONE)
    buffer.flush()
    run("repair", path, tmp_path / "repaired", "--task", "a", "--task", "b", "--role", "terminals=d")
    with mr.open(tmp_path / "repaired", "r") as repaired:
        assert [repaired[name].episodes()["lengths"].tolist() for name in "ab"] == [[3, 3]] * 2
