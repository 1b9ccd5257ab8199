"""Imports, exports and the report go by a task's roles, and join nothing across a jump."""

import re
import shlex

import numpy as np
import pytest

import mmreplay as mr
from mmreplay.errors import AmbiguityError, ArgumentError
from mmreplay.formats import export_data, import_data, write_report
from mmreplay.formats._exporting import WRITERS
from tests.cli.test_commands import run
from tests.formats.data import steps, without
from tests.formats.layouts import joined, random_episodes, saved
from tests.helpers import assert_same, extra

LENGTHS = [5, 8, 4, 6]


def read_back(export):
    import_data(export, path := export.with_name(f"{export.name}.buffer"), task="again")
    with mr.open(path, "r") as buffer:
        return buffer["again"].read(), buffer["again"].episodes()["lengths"].tolist()


def noised():
    arrays = joined(random_episodes(np.random.default_rng(0), LENGTHS))
    return arrays | {"obs": arrays["obs"] + np.float32(0.5)}


def follow(error):
    """Run the command at the end of a message, and return the buffer that it has made."""
    words = shlex.split(re.search(r"mmreplay (repair .*)$", str(error.value))[1])
    run(*words)
    return mr.open(words[2])


@pytest.mark.parametrize("format", WRITERS)
def test_any_names_export_as_the_standard_ones(buffer, tmp_path, format):
    extra("h5py"), extra("pyarrow")
    flat, attrs = steps(ended=True), {"fps": 5}
    usual = {"observation": flat["obs"], "action": flat["actions"], "reward": flat["rewards"]}
    usual |= {"next_observation": flat["next_obs"], "timeouts": flat["truncations"]}
    buffer.task("standard", attrs=attrs).extend(flat)
    buffer.task("usual", attrs=attrs).extend(usual, dones=flat["terminals"] | flat["truncations"])
    roles = {role: f"my_{number}" for number, role in enumerate(flat)}
    buffer.task("own", attrs=attrs, roles=roles).extend({roles[role]: flat[role] for role in flat})
    for name in buffer.tasks:
        export_data(buffer[name], tmp_path / name, format=format)
    wanted, lengths = read_back(tmp_path / "standard")
    assert lengths == [3, 4, 2]
    for name in ("usual", "own"):
        assert_same(read_back(tmp_path / name)[0], wanted)


@pytest.mark.parametrize("format", ["minari", "d3rlpy", "lerobot"])
def test_rewards_that_are_in_doubt_are_not_exported(buffer, tmp_path, format):
    extra("h5py"), extra("pyarrow")
    flat = steps(ended=True)
    buffer.task("a", attrs={"fps": 5}).extend(without(flat, "rewards"), r=flat["rewards"])
    with pytest.raises(AmbiguityError, match="r may be the rewards"):
        export_data(buffer["a"], tmp_path / "out", format=format)
    export_data(buffer.task("a", roles={"rewards": "r"}), tmp_path / "out", format=format)
    assert read_back(tmp_path / "out")[0]["rewards"].tolist() == flat["rewards"].tolist()


@pytest.mark.parametrize("name", ["reward", "rewards"])
def test_a_field_that_was_denied_its_role_does_not_get_it_back(buffer, tmp_path, name):
    task = buffer.task("a", roles={"rewards": None})
    task.extend(without(steps(), "rewards") | {name: np.ones(9)})
    export_data(task, tmp_path / "out.npz")
    import_data(tmp_path / "out.npz", buffer.path)
    assert buffer["out"].roles["rewards"] is None


def test_an_export_stops_at_a_jump(buffer, tmp_path):
    buffer.task("a").extend(without(steps(), "truncations"))
    export_data(buffer["a"], tmp_path / "out.npz")
    assert np.load(tmp_path / "out.npz")["timeouts"].tolist() == steps()["truncations"].tolist()


def test_a_jump_that_no_append_has_cut_is_not_exported(buffer, tmp_path):
    task = buffer.task("a", fields={"obs": mr.Field((), "f4", mutable=True), "next_obs": mr.Field((), "f4")})
    task.extend(obs=np.arange(9), next_obs=np.arange(9) + 1)
    task.update([4], obs=[40])
    with pytest.raises(AmbiguityError, match="obs of step 4 is not the next_obs") as error:
        export_data(task, tmp_path / "out.npz")
    assert export_data(task.select(lambda steps: steps["next_obs"] > 4), tmp_path / "part.npz").steps == 5
    buffer.close()
    with follow(error) as repaired:
        assert export_data(repaired["a"], tmp_path / "out.npz").episodes == 2


def test_noised_observations_come_in_whole_and_the_error_has_the_remedy(tmp_path, path):
    file = saved(tmp_path, noised())
    assert import_data(file, path).steps == 23 and not import_data(file, path).is_new
    with mr.open(path, "r") as buffer:
        assert_same(buffer["a"].read()["obs"], noised()["obs"])
        with pytest.raises(AmbiguityError) as error:
            export_data(buffer["a"], tmp_path / "out.npz")
    with follow(error) as repaired:
        assert repaired["a"].episodes()["lengths"].tolist() == LENGTHS
        export_data(repaired["a"], tmp_path / "out.npz")
    assert read_back(tmp_path / "out.npz")[1] == LENGTHS


def test_appending_noised_observations(tmp_path, buffer):
    file = saved(tmp_path, noised())
    import_data(saved(tmp_path, joined(random_episodes(np.random.default_rng(1), [3, 4]))), buffer.path)
    with pytest.raises(ArgumentError, match='jumps="allow"'):
        import_data(file, buffer.path, append=True, envs=1)
    buffer.task("a", jumps="allow")
    import_data(file, buffer.path, append=True)
    assert buffer["a"].episodes()["lengths"].tolist() == [3, 4, *LENGTHS]


def test_the_report_sees_a_reset_inside_a_transition(buffer, tmp_path):
    obs = np.arange(101.0) + 1000 * (np.arange(101) > 60)
    buffer.task("a").extend(obs=obs[:-1], next_obs=obs[1:])
    (warning,) = write_report(buffer["a"], tmp_path / "report.html")
    assert warning.endswith("times its usual move, in step 60.")


def test_appending_to_a_task_with_names_of_its_own(tmp_path, buffer):
    flat = steps(ended=True)
    own = {"state": flat["obs"], "action": flat["actions"], "score": flat["rewards"]}
    own |= {"next_state": flat["next_obs"], "terminated": flat["terminals"], "truncated": flat["truncations"]}
    (task := buffer.task("a", roles={"rewards": "score"})).extend(own)
    import_data(saved(tmp_path, flat), buffer.path, append=True)
    assert_same(without(task.read(np.arange(9, 18)), "ids"), own)
    assert task.episodes()["lengths"].tolist() == [3, 4, 2] * 2


def test_each_export_in_a_folder_keeps_its_own_labels(tmp_path, buffer):
    (folder := tmp_path / "runs").mkdir()
    for name, id in (("left", 0), ("right", 3)):
        (task := buffer.task(name)).extend(steps(ended=True))
        task.label(id, hand=name)
        export_data(task, folder / f"{name}.npz")
    import_data(folder, buffer.path)
    assert buffer["runs"].episodes()["hand"].tolist() == ["left", "", "", "", "right", ""]


def test_transitions_that_release_2_imported_in_no_order_still_give_views(tmp_path):
    as_release_2_noted = {"from": "a.npz", "options": "([], False, None, None, None, None, True)"}
    with mr.open(tmp_path / "buffer") as buffer:
        task = buffer.task("a", attrs={"imported": as_release_2_noted})
        task.writer(cut_on_jump=True).extend(obs=np.arange(9), next_obs=np.arange(9) + 20, rewards=np.ones(9))
    with mr.open(tmp_path / "buffer", "r") as buffer:
        assert buffer["a"].read(np.arange(8), view=mr.NStep(3, 1.0))["rewards"].tolist() == [1] * 8
