"""Fields whose names nearly have a meaning."""

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay.errors import DataWarning
from mmreplay.formats import export_data, write_report

FLAG = np.arange(12) % 4 == 3
OBS = np.arange(24.0).reshape(12, 2)
VIEWS = [mr.NStep(2, 1), mr.History(2), mr.Sequence(2), mr.Episode()]


def filled(buffer, name="a", **fields):
    (task := buffer.task(name)).extend({"obs": OBS, "rewards": np.ones(12), **fields})
    task.end_episode()
    return task


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dones": FLAG}, "dones ends no episode.*as terminals"),
        ({"done": FLAG * 1.0, "truncations": FLAG}, "done ends no episode.*as terminals"),
        ({"dones": {"a": FLAG, "b": FLAG}}, "dones ends no episode"),
        ({"Terminated": FLAG}, "Terminated ends no episode.*as terminals"),
        ({"terminations": FLAG}, "terminations ends"),
        ({"terminals": FLAG, "timeouts": FLAG}, "timeouts ends no episode.*as truncations"),
        ({"not_done": ~FLAG}, "its opposite as terminals"),
        ({"is_first": FLAG}, "is_first ends no episode"),
        ({"next_done": FLAG}, "next_done ends no episode"),
        ({"next": {"obs": OBS, "done": FLAG}}, r"next\['done'\] ends no episode"),
        ({"terminals": FLAG, "info": {"TimeLimit.truncated": FLAG}}, "as truncations"),
        ({"terminals": FLAG & False, "dones": FLAG}, "dones is set in step 3.*as truncations"),
        ({"obs_next": OBS}, "NStep takes obs_next from the first.*as next_obs"),
        ({"new_observations": OBS}, "new_observations.*as next_obs"),
        ({"obs2": OBS}, "obs2.*as next_obs"),
        ({"Next_obs": OBS}, "Next_obs.*as next_obs"),
        ({"goal": OBS, "goal_next": OBS}, "goal_next.*as next_goal"),
        ({"next_agents": {"reward": OBS}}, "is not summed over the steps"),
        ({"dones": FLAG, "obs_next": OBS}, "as terminals.*as next_obs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_warning_names_the_field_and_the_standard_name(buffer, fields, message):
    task = filled(buffer, **fields)
    task.sample(4)
    with pytest.warns(DataWarning, match=message) as caught:
        for view in VIEWS:
            task.sample(4, view=view)
            task.sample(4, view=view, fields=["rewards"])
            task.read(view=view)
        task.episodes()
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    "fields",
    [
        {"terminals": FLAG, "dones": FLAG},
        {"terminals": FLAG, "truncations": FLAG, "done": ~FLAG, "is_first": FLAG, "terminated": FLAG},
        {"next_obs": OBS, "obs_next": OBS, "reward": OBS},
        {"camera": OBS, "camera2": OBS, "goal": OBS, "new_goal": OBS, "obs2": FLAG},
        {"d": OBS, "start": np.arange(12), "last": OBS, "action": OBS, "next_observation": OBS},
    ],
    ids=list,
)
def test_fields_in_their_own_right_are_left_alone(buffer, recwarn, fields):
    task = filled(buffer, **fields)
    for view in VIEWS:
        task.sample(4, view=view)
    task.episodes()
    assert not recwarn


@pytest.mark.parametrize("view", VIEWS[1:], ids=repr)
def test_each_view_warns_of_what_it_depends_on(buffer, view):
    with pytest.warns(DataWarning, match="dones") as caught:
        filled(buffer, dones=FLAG, obs_next=OBS).sample(4, view=view)
    assert "obs_next" not in str(caught[0].message)


def test_tasks_that_are_sampled_together_give_one_warning(buffer):
    for name in "abc":
        filled(buffer, name, dones=FLAG)
    with pytest.warns(DataWarning) as caught:
        buffer.sample(8, view=mr.NStep(2, 1))
        buffer.sample_tasks(4, 2, view=mr.NStep(2, 1))
    assert len(caught) == 1


def test_a_reward_under_another_name(buffer):
    (task := buffer.task("a")).extend(reward=np.ones(12), terminals=FLAG)
    with pytest.raises(errors.ArgumentError, match="reward is not summed into returns; store it as rewards"):
        task.sample(4, view=mr.NStep(2, 1))
    with pytest.warns(DataWarning, match="store it as rewards"):
        task.episodes()


def test_the_report_and_exports_say_it(buffer, path, tmp_path):
    filled(buffer, dones=FLAG)
    assert "dones ends no episode" in write_report(path, tmp_path / "report.html")[0]
    assert "dones ends no episode" in export_data(path, tmp_path / "out.npz").notes[0]
