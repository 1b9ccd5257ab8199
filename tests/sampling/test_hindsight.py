import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from tests.helpers import assert_frequencies

SET_GOAL = -1


def reward(achieved, desired):
    return -(achieved != desired).any(axis=-1).astype(float)


@pytest.fixture
def task(buffer):
    """Each step achieves its own id. Three streams interleave irregularly; the oldest steps are evicted."""
    task = buffer.task("a", capacity=150, jumps="allow")
    writer = task.writer(3)
    rng = np.random.default_rng(0)
    task.runs, growing = [], [[], [], []]
    while task.stop < 200:
        where, ends = rng.random(3) < 0.9, rng.random(3) < 0.04
        ids = (task.stop + np.cumsum(where) - 1)[:, None].repeat(2, axis=1)
        goals = {"achieved_goal": ids, "desired_goal": np.full((3, 2), SET_GOAL)}
        writer.add(obs=goals, next_obs=goals, rewards=[5, 5, 5], terminals=ends, where=where)
        for env in np.flatnonzero(where):
            growing[env].append(int(ids[env, 0]))
            if ends[env]:
                task.runs.append((growing[env], True))
                growing[env] = []
    task.runs += [(ids, False) for ids in growing]
    task.open_writer = writer
    return task


@pytest.mark.parametrize("strategy", ["future", "episode", "final"])
def test_goals_come_from_the_same_episode_with_the_right_frequencies(task, strategy):
    expected = {}
    for ids, over in task.runs:
        stored = [id for id in ids if id >= task.start]
        for i, id in enumerate(stored if over or strategy != "final" else []):
            goals = {"future": stored[i:], "episode": stored, "final": stored[-1:]}[strategy]
            expected |= {1000 * id + goal: 0.8 / len(goals) for goal in goals} | {1000 * id + SET_GOAL: 0.2}
    batch = task.sample(300_000, view=mr.Hindsight(reward, strategy))
    goals = batch["obs"]["desired_goal"]
    assert_frequencies(1000 * batch["ids"] + goals[:, 0], expected)
    assert (batch["next_obs"]["desired_goal"] == goals).all()
    assert (batch["obs"]["achieved_goal"][:, 0] == batch["ids"]).all()
    assert (
        batch["rewards"] == np.where(goals[:, 0] == SET_GOAL, 5, -1.0 * (goals[:, 0] != batch["ids"]))
    ).all()
    assert (task.read()["obs"]["desired_goal"] == SET_GOAL).all()


def test_with_other_picks_keys_and_fields(buffer):
    task = buffer.task("b", jumps="allow")
    goals = {"is": [1.0, 2.0], "wants": [9.0, 9.0]}
    task.extend(obs=goals, next_obs=goals, rewards=[[0], [0]], terminals=[0, 1])
    task.prioritize()
    view = mr.Hindsight(lambda a, d: a - d, "final", 1, achieved_key="is", desired_key="wants")
    for pick in (mr.Prioritized(), mr.Shuffled(), mr.Recent(2)):
        batch = buffer.sample(20, view=view, pick=pick, fields="rewards")
        assert (batch["rewards"][:, 0] == batch["ids"] - 1).all() and "obs" not in batch


def test_refusals(task):
    for make in (
        lambda: mr.Hindsight(3),
        lambda: mr.Hindsight(reward, "past"),
        lambda: mr.Hindsight(reward, ratio=2),
    ):
        with pytest.raises(errors.ArgumentError):
            make()
    with pytest.raises(errors.ArgumentError, match=r"needs a field next_obs\['goal'\]"):
        task.sample(8, view=mr.Hindsight(reward, achieved_key="goal"))
    with pytest.raises(errors.ArgumentError, match="rewards has shape"):
        task.sample(8, view=mr.Hindsight(lambda achieved, desired: 0.0, ratio=1))


def test_no_finished_episode_among_long_irregular_ones_is_an_error_and_no_hang(buffer):
    task = buffer.task("b")
    writer, rng = task.writer(256), np.random.default_rng(0)
    goals = {"achieved_goal": np.zeros(256), "desired_goal": np.zeros(256)}
    for _ in range(3000):
        writer.add(obs=goals, next_obs=goals, rewards=np.zeros(256), where=rng.random(256) < 0.9)
    with pytest.raises(errors.EmptyError, match="no episode that is over"):
        task.sample(1, view=mr.Hindsight(reward, "final"))
