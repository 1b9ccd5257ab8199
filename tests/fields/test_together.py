"""Images, text and ragged values under everything that reads or writes steps."""

import pickle

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._util.trees import flatten, nest
from tests.fields import robot
from tests.fields.robot import VIEWS, assert_right, assert_view_is_right, stacked, step, steps
from tests.helpers import assert_same, extra, finish, import_torchrl, start
from tests.sampling.expected import shares_priorities


@pytest.fixture
def task(buffer, tiny_chunks):
    task = buffer.task("robot", capacity=150, fields=robot.fields())
    task.prioritize()
    task.extend(steps(0, 98))
    with task.writer(2) as writer:
        writer.extend(stacked([stacked([step(x), step(x + 49)]) for x in range(98, 120)]))
        for x in range(120, 145):
            writer.add(stacked([step(x), step(x + 49)]))
    return task


@pytest.mark.parametrize("view", VIEWS, ids=str)
def test_every_view_and_pick(buffer, task, view):
    (other := buffer.task("other")).extend_from(task.select(episodes=True))
    other.prioritize()
    for pick in (None, mr.Prioritized(), mr.Shuffled(), mr.Recent(30)):
        if pick == mr.Prioritized() and shares_priorities(view):
            continue
        for source in (task, buffer, mr.Mix({task.select({"instruction": ""}): 1, other: 2})):
            assert_view_is_right(source.sample(6, view=view, pick=pick), view)
    assert_view_is_right(task.sample((2, 3), view=view), view)
    assert_view_is_right(buffer.sample_tasks(2, 3, view=view), view)
    assert_view_is_right(task.sample(0, view=view), view)
    assert_view_is_right(task.read(view=view), view)
    out = task.sample(30, view=view)
    camera = out["obs"]["camera"]
    assert task.sample(30, view=view, out=out) is out and out["obs"]["camera"] is camera
    assert_view_is_right(out, view)


def test_offsets(task):
    batch = task.read(
        [50], view=mr.Offsets({"tokens": [-3, 1], "instruction": [0, 1], ("obs", "camera"): [-1]})
    )
    assert batch["tokens"]["lengths"].tolist() == [[5, 7]] and batch["tokens"]["values"][
        0, :, 0
    ].tolist() == [49, 51]
    assert batch["instruction"].tolist() == [[step(50)["instruction"]] * 2]
    assert (batch["obs"]["camera"] == robot.camera(49)).all()


@pytest.mark.parametrize("goal", ["ab".__mul__, np.ones], ids=["text", "ragged"])
def test_goals_in_hindsight(buffer, goal):
    field = mr.Field((), str) if isinstance(goal(1), str) else mr.Field((None,), "float32")
    goals = dict.fromkeys(("achieved_goal", "desired_goal"), field)
    task = buffer.task("a", fields={"obs": goals, "next_obs": goals, "rewards": mr.Field((), "float32")})
    obs = {"achieved_goal": [goal(1), goal(2)], "desired_goal": [goal(9), goal(9)]}
    next_obs, obs["achieved_goal"] = dict(obs), [goal(3), goal(1)]
    task.extend(obs=obs, next_obs=next_obs, rewards=[0, 0])
    task.end_episode()

    def sizes(values):
        return values["lengths"] if isinstance(values, dict) else np.strings.str_len(values) // 2

    view = mr.Hindsight(lambda achieved, desired: sizes(achieved) == sizes(desired), "final", 1)
    for ids in ([0, 1], [[0, 1]]):
        batch = task.read(ids, view=view)
        assert sizes(batch["obs"]["desired_goal"]).ravel().tolist() == [2, 2]
        assert batch["rewards"].ravel().tolist() == [0, 1]
    assert len(sizes(task.sample(0, view=view)["obs"]["desired_goal"])) == 0


def test_selections_consumers_and_statistics(task):
    numbers = task.read()["x"]
    long = task.select(lambda steps: steps["tokens"]["lengths"] > 8)
    assert long.read()["x"].tolist() == [x for x in numbers if x % 11 > 8]
    assert set(task.select({"instruction": step(70)["instruction"]}).read()["x"]) == set(range(70, 77))
    assert_right(task.consumer("learner").take(20))
    tokens = np.concatenate([step(x)["tokens"] for x in numbers])
    stats = task.stats("tokens")
    assert (stats["mean"], stats["std"], stats["max"]) == pytest.approx(
        (tokens.mean(), tokens.std(), tokens.max())
    )
    assert task.stats("obs")["points"]["mean"].shape == (2,)
    for call, message in (
        (lambda: task.stats("instruction"), "is text"),
        (lambda: task.stats("tokens", 0.5), "no quantiles"),
        (lambda: task.select({"tokens": [1]}), "ragged"),
        (lambda: task.select({"instruction": 3}), "but the column is"),
    ):
        with pytest.raises(errors.ArgumentError, match=message):
            call()


def test_a_batch_can_be_written_again(buffer, task):
    batch = task[:20]
    del batch["ids"]
    (copy := buffer.task("copy", fields=task.fields)).extend(batch)
    copy.add(nest((path, array[0]) for path, array in flatten(batch).items()))
    assert_right(copy.read())
    assert copy.read()["x"].tolist() == [*batch["x"], batch["x"][0]]


def test_a_mix_takes_the_first_dtypes(buffer):
    tasks = [buffer.task(dtype, fields={"a": mr.Field((None,), dtype)}) for dtype in ("int8", "int64")]
    tasks[0].add(a=[1]), tasks[1].add(a=[2, 3])
    values = mr.Mix(dict.fromkeys(tasks, 1)).sample(2)["a"]["values"]
    assert (values.tolist(), values.dtype) == ([[1, 0], [2, 3]], np.int8)
    (text := buffer.task("text")).add(a="1"), (number := buffer.task("number")).add(a=1)
    with pytest.raises(errors.ArgumentError, match="is str"):
        mr.Mix({text: 1, number: 1}).sample(2)


def test_jumps_are_found_in_every_kind(buffer):
    task = buffer.task("a", fields=robot.fields())
    with task.writer(cut_on_jump=True) as writer:
        writer.add(step(0)), writer.extend(steps(1, 3))
        after = writer.last_ids
    with task.writer(cut_on_jump=True, after=after) as writer:
        writer.add(step(3))
        writer.add(step(4) | {"obs": {"camera": robot.camera(4), "points": robot.points(5)}})
        writer.add(step(5) | {"obs": {"camera": robot.camera(9), "points": robot.points(5)}})
    assert task.read(view=mr.History(4))["history"]["mask"].sum(axis=1).tolist() == [0, 1, 2, 3, 0, 0]


def test_processes_write_side_by_side(buffer, task):
    def write(first):
        own = pickle.loads(pickle.dumps(task))
        for x in range(first, first + 300):
            own.add(step(x))

    writers = [start(write, first) for first in (0, 1000)]
    for _ in range(100):
        assert_right(task.sample(5))
    for writer in writers:
        finish(writer)
    assert_right(task.read())
    assert buffer.verify() == []


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("view", VIEWS, ids=str)
def test_on_a_device(buffer, task, view, resident):
    torch = extra("torch")
    from mmreplay.integrations.torch import OnDevice

    buffer.task("other").extend_from(task)
    for source in (task, buffer):
        state, wanted = buffer.rng_state, source.sample(9, view=view)
        buffer.rng_state = state
        found = flatten(
            OnDevice(source, "cuda" if torch.cuda.is_available() else "cpu", resident=resident).sample(
                9, view=view
            )
        )
        assert [path for path in found if not torch.is_tensor(found[path])] == [
            p for p in found if "instruction" in p
        ]
        assert_same(nest((p, v.cpu().numpy() if torch.is_tensor(v) else v) for p, v in found.items()), wanted)


def test_through_a_loader(task):
    torch = extra("torch")
    from mmreplay.integrations.torch import ReplayDataset

    for batch in torch.utils.data.DataLoader(ReplayDataset(task, 5, length=2), None, num_workers=1):
        assert_right(batch)
        assert torch.is_tensor(batch["tokens"]["values"])


def test_through_torchrl(buffer, task):
    import_torchrl()
    from mmreplay.integrations.torchrl import replay_buffer

    data = replay_buffer(task, 4, view=mr.Sequence(3)).sample()
    assert data["instruction"] == [[step(x)["instruction"] for x in row] for row in data["x"].tolist()]
    assert (data["tokens", "lengths"] == data["x"] % 11).all()
    fields = task.fields | {
        "rewards": mr.Field(1, "float32"),
        "terminals": mr.Field(1, "bool"),
        "truncations": mr.Field(1, "bool"),
    }
    replay = replay_buffer(copy := buffer.task("copy", fields=fields))
    replay.extend(data)
    replay.add(data[0, 0])
    assert_right(copy.read())
    assert (
        len(copy) == 13
        and replay[:2]["instruction"] == data["instruction"][0][:1] + data["instruction"][1][:1]
    )


def test_gymnasiums_spaces(buffer):
    gymnasium = extra("gymnasium")
    from gymnasium.spaces import Box, Dict, Discrete, Sequence, Text

    from mmreplay.integrations.gymnasium import Record, VectorRecord, space_fields

    class Talk(gymnasium.Env):
        action_space = Text(9, min_length=0, charset="ab")
        things = Sequence(Dict(at=Box(0, 9, (2,)), kind=Discrete(9)))
        observation_space = Dict(mission=action_space, things=things, seen=Sequence(Discrete(9), stack=True))

        def reset(self, seed=None, options=None):
            super().reset(seed=seed)
            self.count = -1
            return self.step("")[0], {}

        def step(self, action):
            count = self.count = self.count + 1
            things = tuple({"at": np.full(2, count, "f"), "kind": kind} for kind in range(count))
            return (
                {"mission": "a" * count, "things": things, "seen": np.arange(count)},
                1,
                count == 3,
                False,
                {},
            )

    (env := Record(Talk(), buffer.task("one"))).reset()
    for count in range(3):
        env.step("b" * count)
    for mode in ("NextStep", "SameStep"):
        envs = VectorRecord(
            gymnasium.vector.SyncVectorEnv([Talk] * 2, autoreset_mode=mode), buffer.task(mode)
        )
        envs.reset()
        for count in range(3):
            envs.step(("b" * count,) * 2)
    for name in buffer.tasks:
        batch = buffer[name].read([0], view=mr.Episode())
        assert batch["actions"].tolist() == [["", "b", "bb"]] and batch["next_obs"]["mission"][0, 2] == "aaa"
        assert batch["obs"]["things"]["kind"]["values"].tolist() == [[[0, 0], [0, 0], [0, 1]]]
        assert batch["next_obs"]["things"]["at"]["values"].shape == (1, 3, 3, 2)
        assert batch["next_obs"]["seen"]["lengths"].tolist() == [[1, 2, 3]]
    with pytest.raises(errors.ArgumentError, match="Sequence of numbers"):
        space_fields(Sequence(Text(3)))
