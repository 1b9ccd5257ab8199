"""Flags and rewards by agent."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mmreplay as mr
from mmreplay._engine.live import appender_setup
from mmreplay._schema import flags
from mmreplay._util.trees import nest
from mmreplay.errors import AmbiguityError, ArgumentError
from tests.helpers import assert_same, extra


def two_agents(task):
    """Episodes of 4: in the first both terminate, at different times; in the second one is truncated."""
    for step in range(8):
        task.add(
            obs=step,
            next_obs=step + 1,
            rewards={"a": 1.0, "b": 2},
            terminals={"a": step % 4 >= 1, "b": step == 3},
            truncations={"a": False, "b": step == 7},
        )
    return task


def test_the_episode_ends_when_every_agent_is_done(buffer):
    task = two_agents(buffer.task("a"))
    episodes = {name: array.tolist() for name, array in task.episodes().items()}
    assert episodes == {
        "first_ids": [0, 4],
        "lengths": [4, 4],
        "returns": [12, 12],
        "terminated": [True, False],
    }
    batch = task.read(view=mr.NStep(2, 0.5))
    assert batch["rewards"]["a"].tolist() == [1.5, 1, 1, 1] * 2
    assert batch["rewards"]["b"].tolist() == [3, 3, 3, 2] * 2
    assert batch["next_obs"].tolist() == [2, 3, 4, 4, 6, 7, 8, 8]
    assert batch["discounts"].tolist() == [0.25, 0.25, 0, 0, 0.25, 0.25, 0.25, 0.5]
    assert task.read(view=mr.Episode())["ids"].tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert task.read(view=mr.Sequence(4))["ids"][:, 0].tolist() == [0, 4]
    assert task.read(4, view=mr.History(1))["history"]["mask"].tolist() == [False]


def test_flags_by_agent_beside_one_reward(buffer):
    (task := buffer.task("a")).extend(rewards=[1, 1], terminals={"a": [1, 1], "b": [0, 1]})
    assert set(task.sample(20, view=mr.NStep(2, 0.5))["discounts"]) == {0}


@pytest.mark.parametrize(
    ("terminals", "truncations", "ends", "terminated"),
    [
        ({"a": 1, "b": 0}, {"a": 0, "b": 0}, False, False),
        ({"a": 1, "b": 0}, 1, True, False),
        ({"a": 1, "b": 1}, 0, True, True),
        (1, {"a": 0, "b": 0}, True, True),
        ({"a": 0, "__all__": 1}, {"a": 0, "__all__": 0}, True, True),
        ({"a": 1, "b": 0, "__all__": 0}, {"__all__": 1}, True, False),
        ({"team": [1, 0]}, {"team": [0, 0]}, False, False),
        ({"team": [1, 0]}, {"team": [0, 1]}, True, False),
        ({"team": [0, 0]}, {"team": 1}, True, False),
        ({"red": {"a": 1.0, "b": -0.0}}, 0, False, False),
        ([1, 1], [0, 0], True, True),
        ([1, 0], 1, True, True),
    ],
    ids=str,
)
def test_the_forms_of_flags(buffer, terminals, truncations, ends, terminated):
    (task := buffer.task("a")).add(terminals=terminals, truncations=truncations)
    assert task.episodes()["terminated"].tolist() == [terminated] * ends


@given(st.data())
@pytest.mark.slow
def test_appending_and_reading_agree_on_the_rule(tmp_path_factory, data):
    owners = st.sampled_from([[()], [("a",)], [("a",), ("b",)], [("b",), ("__all__",)]])
    random, rows = np.random.default_rng(data.draw(st.integers(0, 9))), {}
    for name in flags.END_FLAGS:
        for owner in data.draw(owners):
            shape, dtype = data.draw(st.sampled_from([(), (2,), (3,)])), data.draw(st.sampled_from("?bfD"))
            rows[name, *owner] = (random.random((40, *shape)) < 0.4).astype(dtype)
    ends = data.draw(st.sampled_from(["any", "all"]))
    with mr.open(tmp_path_factory.mktemp("rule"), sync_every=None) as buffer:
        (task := buffer.task("a", ends=ends)).extend(nest(rows.items()))
        episodes = task.episodes()
    assert_same(episodes["first_ids"] + episodes["lengths"] - 1, np.flatnonzero(flags.ended(rows, 40, ends)))


@pytest.mark.parametrize("write", ["add", "extend", "vector"])
def test_flags_of_which_only_some_are_set_need_a_rule(buffer, write):
    task = buffer.task("a")
    writer = task.writer(1) if write == "vector" else task

    def store(row):
        row = np.array(row if write == "add" else [row], bool)
        (task.extend if write == "extend" else writer.add)(terminals=row)

    store([0, 0])
    store([1, 1])
    assert task.episodes()["lengths"].tolist() == [2]
    store([1, 0])
    store([0, 1])
    assert len(task.sample(4)["ids"]) == 4
    for call in (task.episodes, lambda: task.sample(4, view=mr.Sequence(1)), lambda: len(task.split(0.5)[0])):
        with pytest.raises(AmbiguityError, match=r'in step 3 are set.*ends="any".*--ends all'):
            call()
    buffer.task("a", ends="any")
    assert task.episodes()["lengths"].tolist() == [2, 1, 1]


def test_an_agent_whose_flag_is_not_kept_set_is_asked_about(buffer):
    (task := buffer.task("a")).extend(terminals={"a": [0, 1, 0, 0], "b": [0, 0, 0, 1]})
    with pytest.raises(AmbiguityError, match=r"no longer so in step 2.*default=True"):
        task.episodes()
    assert buffer.task("a", ends="all").episodes()["lengths"].tolist() == []


def test_new_episodes_and_other_environments_are_no_revival(buffer):
    task = buffer.task("a")
    with task.writer(2) as writer:
        writer.extend(terminals={"a": [[1, 0], [1, 0], [0, 1]], "b": [[0, 0], [1, 0], [0, 0]]})
        writer.end_episode([False, True])
        writer.add(terminals={"a": [0, 0], "b": [0, 0]})
    assert task.episodes()["lengths"].tolist() == [2, 3]


def test_weights_broadcast_against_each_agents_rewards(buffer):
    (task := buffer.task("a")).add(rewards={"a": [1.0], "b": [2.0]})
    task.prioritize()
    assert task.sample(5, pick=mr.Prioritized())["weights"].shape == (5, 1)
    (task := buffer.task("b")).add(rewards={"a": [1.0, 2.0], "b": 3.0}, terminals=True)
    assert task.episodes()["returns"].tolist() == [6]
    with pytest.raises(AmbiguityError, match="axes"):
        task.sample(5, view=mr.NStep(2, 1))


def test_a_flag_cannot_be_updated(buffer):
    task = buffer.task("a", fields={"terminals": {"a": mr.Field((), "bool", mutable=True)}})
    task.add(terminals={"a": False})
    with pytest.raises(ArgumentError, match="ends cannot move"):
        task.update([0], terminals={"a": [True]})


def test_steps_whose_flags_ended_nothing_are_refused_and_repaired(buffer, path, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(appender_setup, "pair_flags", lambda paths, ends: [])  # As release 1 appended them.
        task = two_agents(buffer.task("a"))
    with pytest.raises(AmbiguityError, match=r"every agent is done in step 3.*mmreplay repair.*--task a"):
        task.sample(4, view=mr.NStep(2, 1))
    buffer.close()
    assert mr.repair(path, tmp_path / "repaired", task="a") == []
    with mr.open(tmp_path / "repaired") as repaired:
        assert repaired["a"].episodes()["lengths"].tolist() == [4, 4]


@pytest.mark.parametrize("format", ["npz", "zarr", "hdf5", "diffusion-policy"])
def test_an_export_has_the_episodes_flags_and_keeps_the_agents(buffer, path, tmp_path, format):
    from mmreplay.formats import export_data, import_data

    extra("h5py")
    steps = two_agents(buffer.task("a")).read()
    done = export_data(path, tmp_path / "out", format=format)
    assert done.episodes == 2 and "agent_terminals" in done.notes[0]
    import_data(tmp_path / "out", path, task="again")
    again = buffer["again"].read()
    assert (again["terminals"].nonzero()[0].tolist(), again["truncations"].nonzero()[0].tolist()) == (
        [3],
        [7],
    )
    assert_same(again["agent_terminals"], steps["terminals"])
    assert_same(buffer["again"].episodes(), buffer["a"].episodes())


def test_what_cannot_hold_them_says_so(buffer, path, tmp_path):
    from mmreplay.formats import export_data, import_data

    extra("h5py")
    two_agents(buffer.task("a")).add_field("actions", mr.Field((), "int8", default=0))
    with pytest.raises(mr.errors.ArgumentError, match="has a group of them"):
        export_data(path, tmp_path / "out", format="minari")
    with pytest.raises(mr.errors.ArgumentError, match="rewards that is no group"):
        buffer["a"].sample(1, view=mr.Hindsight(max))
    arrays = {"obs": np.arange(1, 5), "actions": np.ones(4), "dones/a": [0, 1, 0, 1], "dones/b": [1, 1, 0, 1]}
    np.savez(tmp_path / "theirs.npz", **arrays)
    with pytest.raises(mr.errors.FormatError, match="is a group"):
        import_data(tmp_path / "theirs.npz", path)
    mapping = {"dones/a": "terminals", "dones": "agent_flags"}
    assert import_data(tmp_path / "theirs.npz", path, map=mapping).episodes == 2


def test_agents_that_leave_the_dicts_as_in_pettingzoo(buffer):
    def each(dtype, default):
        return dict.fromkeys(lifetimes, mr.Field((), dtype, default=default))

    lifetimes = {"hare": 4, "tortoise": 8}
    fields = {"rewards": each("f4", 0), "terminals": each("?", True), "truncations": each("?", False)}
    task = buffer.task("race", fields=fields)
    for time in [*range(1, 9)] * 2:
        done = {agent: time == last for agent, last in lifetimes.items() if time <= last}
        task.add(rewards=dict.fromkeys(done, 1.0), terminals=done, truncations=dict.fromkeys(done, False))
    assert (task.episodes()["lengths"].tolist(), task.episodes()["returns"].tolist()) == ([8, 8], [12, 12])
