import multiprocessing
import pickle
import threading

import gymnasium as gym
import numpy as np
import pytest

import mmreplay as mr
from mmreplay.integrations.gymnasium import Record
from tests.helpers import assert_frequencies, extra, import_torchrl

torchrl = import_torchrl()
torch = extra("torch")

from tensordict import TensorDict  # noqa: E402
from tensordict.nn import TensorDictModule  # noqa: E402
from torchrl import collectors, envs, modules, objectives  # noqa: E402

from mmreplay.integrations.torchrl import replay_buffer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def spawning():
    method = multiprocessing.get_start_method()
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(method, force=True)


def pendulum():
    return envs.TransformedEnv(envs.GymEnv("Pendulum-v1"), envs.StepCounter(7))


def pendulums():
    return envs.SerialEnv(3, pendulum)


def steps(first, count, **more):
    numbers = torch.arange(first, first + count).float()[:, None]
    following = {"observation": numbers + 1, "reward": numbers, "done": numbers % 10 == 9}
    return TensorDict({"observation": numbers, "action": -numbers, "next": following, **more}, [count])


def test_a_rollout_comes_back_as_it_went_in_after_reopening(path):
    data = pendulum().rollout(20, break_when_any_done=False)
    for key in ("obs", "ids", "next_state", "torchrl.x", ("next", "rewards"), ("nested", "weights")):
        data[key] = torch.rand(20, 2)
    with mr.open(path) as buffer:
        replay_buffer(buffer.task("a", capacity=15)).extend(data)
    with mr.open(path) as buffer:
        replay = replay_buffer(buffer["a"], 64)
        assert (len(replay), replay.write_count) == (15, 20)
        assert buffer["a"].episodes()["lengths"].tolist() == [7]
        batch = replay.sample()
        for found, wanted in [
            (batch, data[batch["index"]]),
            (replay[batch["index"]], batch),
            (replay[:], data[5:]),
            (replay[-1], data[-1]),
            (replay[0], data[15]),
        ]:
            torch.testing.assert_close(
                found.exclude("index").to_dict(), wanted.exclude("index").to_dict(), rtol=0, atol=0
            )
        with pytest.raises(IndexError):
            replay[20]
        with pytest.raises(ValueError, match="not mutable"):
            replay[6] = data[6]
        replay.empty()
        assert len(replay) == 0


@pytest.mark.parametrize("way", ["batched", "flattened", "collector extends", "collector adds", "processes"])
@pytest.mark.slow
def test_collectors_keep_episodes_apart(buffer, way):
    replay = replay_buffer(buffer.task("a"), 200, view=mr.Sequence(3))
    options = {"frames_per_batch": 30, "total_frames": 90}
    if way == "processes":
        collector = collectors.MultiSyncCollector([pendulum] * 2, replay_buffer=replay, **options)
    elif way.startswith("collector"):
        extends = way.endswith("extends")
        collector = collectors.Collector(pendulums, replay_buffer=replay, extend_buffer=extends, **options)
    else:
        collector = collectors.Collector(pendulums, **options)
    try:
        for data in collector:
            if data is not None:
                replay.extend(data.reshape(-1) if way == "flattened" else data)
    finally:
        collector.shutdown()
    assert len(replay) == 90
    batch = replay.sample()
    assert (batch.shape, batch.names) == ((200, 3), [None, "time"])
    assert (batch["observation"][:, 1:] == batch["next", "observation"][:, :-1]).all()
    assert (batch["step_count"].diff(dim=1) == 1).all()
    if way != "flattened":
        assert buffer["a"].episodes()["lengths"].tolist() == [7] * 12


def test_trajectory_ids_cut_episodes_without_observations(buffer):
    data = TensorDict({"x": torch.arange(5), ("collector", "traj_ids"): torch.tensor([0, 0, 1, 1, 1])}, [5])
    replay_buffer(buffer.task("a")).extend(data)
    assert buffer["a"].read(view=mr.Sequence(2))["x"].tolist() == [[0, 1], [2, 3], [3, 4]]


class Critic(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, observation, action):
        return self.layer(torch.cat([observation, action], -1))


@pytest.mark.parametrize("view", [None, mr.NStep(3, 0.9), mr.Sequence(4, pad=True), mr.History(2)], ids=str)
def test_a_loss_trains_on_what_gymnasium_recorded(buffer, view):
    env = Record(gym.make("Pendulum-v1", max_episode_steps=10), task := buffer.task("a"))
    for seed in range(3):
        env.reset(seed=seed)
        for _ in range(10):
            env.step(env.action_space.sample())
    replay = replay_buffer(task, 32, view=view, pick=mr.Prioritized())
    actor = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"])
    loss = objectives.DDPGLoss(actor, modules.ValueOperator(Critic(), ["observation", "action"]))
    objectives.SoftUpdate(loss, tau=0.1)
    batch = replay.sample()
    assert (batch["priority_weight"] == 1).all()
    if isinstance(view, mr.NStep):
        assert (batch["steps_to_next_obs"][:, 0] == (10 - batch["index"] % 10).clamp(max=3)).all()
    else:
        assert (batch["next", "done"][..., 0] == (batch["index"].clamp(min=0) % 10 == 9)).all()
    loss(batch)["loss_value"].backward()
    replay.update_tensordict_priority(batch)
    assert replay.sample()["priority_weight"].min() < 1


def test_priorities_and_checkpoints_resume(path, tmp_path):
    with mr.open(path) as buffer:
        task = buffer.task("a")
        task.prioritize(alpha=1)
        replay = replay_buffer(task, pick=mr.Prioritized())
        replay.extend(steps(0, 3, td_error=torch.tensor([1.0, 2, 3])))
        replay.update_priority(torch.tensor([0]), torch.tensor([5.0]))
        replay.dumps(tmp_path / "checkpoint")
        state = replay.state_dict()
    with mr.open(path, seed=0) as buffer:
        replay = replay_buffer(buffer["a"], pick=mr.Prioritized())
        replay.loads(tmp_path / "checkpoint")
        replay.load_state_dict(state)
        assert_frequencies(replay.sample(5000)["index"].numpy(), {0: 5, 1: 2, 2: 3})
        assert len(pickle.loads(pickle.dumps(replay)).sample(4)) == 4
        with pytest.raises(mr.errors.ArgumentError, match="saved from the tasks"):
            replay_buffer(buffer.task("empty")).loads(tmp_path / "checkpoint")


@pytest.mark.parametrize("prefetch", [None, 2])
@pytest.mark.parametrize("selected", [False, True])
def test_a_checkpoint_holds_the_pass_of_a_pick(buffer, tmp_path, prefetch, selected):
    replay_buffer(task := buffer.task("a")).extend(steps(0, 40))
    source = task.select(np.arange(40)) if selected else task
    first, second = (replay_buffer(source, 5, pick=mr.Shuffled(), prefetch=prefetch) for _ in range(2))
    ids = [first.sample()["index"] for _ in range(3)]
    first.dumps(tmp_path / "checkpoint")
    second.loads(tmp_path / "checkpoint")
    ids += [second.sample()["index"] for _ in range(5)]
    second.synchronize()
    assert sorted(torch.cat(ids).tolist()) == list(range(40))


def test_transforms_prefetching_and_waiting(buffer):
    transform = envs.RewardScaling(0, 2, in_keys=[("next", "reward")])
    replay = replay_buffer(buffer.task("a"), 8, transform=transform, prefetch=2)
    threading.Timer(0.2, replay_buffer(buffer["a"]).extend, [steps(0, 20)]).start()
    batch = replay.sample(wait=True)
    assert (batch["next", "reward"] == 2 * batch["observation"]).all()
    assert (batch["next", "terminated"] == (batch["observation"] % 10 == 9)).all()
    replay.synchronize()


def test_what_cannot_be_stored_is_named(buffer):
    replay = replay_buffer(buffer.task("a"))
    with pytest.raises(TypeError, match="instruction is"):
        replay.extend(steps(0, 2, instruction=object()))
    with pytest.raises(ValueError, match="writer= is not supported"):
        replay_buffer(buffer["a"], writer=extra("torchrl.data").RoundRobinWriter())
    assert len(replay) == 0
    assert np.ndim(replay.add(steps(0, 1)[0])) == 0


def test_flags_by_agent_give_done_by_agent(buffer):
    (task := buffer.task("a")).extend(terminals={"a": [1, 1], "b": [0, 0]}, truncations=[0, 1])
    done = replay_buffer(task)[:]["next", "done"]
    assert (done["a"].tolist(), done["b"].tolist()) == ([[True], [True]], [[False], [True]])


def test_bfloat16_is_stored_and_a_done_at_the_root_ends_the_episode(buffer):
    replay = replay_buffer(buffer.task("a"), view=mr.Sequence(2))
    values = {"observation": torch.full([4], 0.5, dtype=torch.bfloat16), "done": torch.arange(4) % 2 == 1}
    replay.extend(TensorDict(values, [4]))
    batch = replay.sample(50)
    assert batch["observation"].unique().tolist() == [0.5] and set(batch["index"][:, 0].tolist()) == {0, 2}
    (named := buffer.task("with the field done")).extend(obs=[0.5] * 2, done=[False, True])
    (replay := replay_buffer(named, 50, view=mr.Sequence(2))).extend(TensorDict(values, [4]))
    assert set(replay.sample()["index"][:, 0].tolist()) == {0, 2, 4}


def test_what_is_accepted_is_obeyed(buffer):
    data = extra("torchrl.data")
    first, second = (replay_buffer(buffer.task(name), 8, pick=mr.Recent(2)) for name in "ab")
    first.extend(steps(0, 50)), second.extend(steps(0, 50))
    second.pick = mr.Recent(1)
    ensemble = data.ReplayBufferEnsemble(first, second, batch_size=200, sample_from_all=True)
    drawn = ensemble.sample()["observation"]
    assert [len(each.unique(dim=0)) for each in drawn] == [2, 1]
    second.view = mr.NStep(2, 0.9)
    with pytest.raises(ValueError, match="Mix"):
        ensemble.sample()
    for sampler, ours in (
        (data.SliceSamplerWithoutReplacement(slice_len=2), r"Sequence.* and pick=mr.Shuffled"),
        (data.SliceSampler(slice_len=2, strict_length=False), "pad=True"),
        (data.SliceSampler(slice_len=2, span=True), "pad="),
        (data.SliceSampler(slice_len=2, end_key="over"), "end_key"),
        (data.SliceSampler(slice_len=2, ends=torch.arange(9) == 4, cache_values=True), "ends="),
        (data.SamplerWithoutReplacement(shuffle=False), "consumer"),
    ):
        with pytest.raises(ValueError, match=ours):
            first.set_sampler(sampler)
    before = first.set_sampler(data.RandomSampler())
    assert first.pick is None and first.set_sampler(before) and first.pick == mr.Recent(2)
    saved = first.set_sampler(first.sampler)
    first.pick = mr.Recent(3)
    assert first.set_sampler(saved).pick == mr.Recent(3) and first.pick == mr.Recent(2)
    first.set_sampler(data.RandomSampler())
    draws = []
    for seed in (1, 1, 2):
        first.set_rng(torch.Generator().manual_seed(seed))
        draws.append(first.sample()["index"].tolist())
    assert draws[0] == draws[1] != draws[2] and min(draws[0]) < 48


def stock(sampler, **options):
    data = extra("torchrl.data")
    return data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(100), sampler=sampler, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"slice_len": 4},
        {"num_slices": 50, "truncated_key": None},
        {"slice_len": 4, "traj_key": "episode"},
        {"num_slices": 50, "traj_key": None},
        {"slice_len": 4, "output_layout": "batch_time"},
        {"slice_len": 4, "end_key": "done"},
    ],
    ids=str,
)
def test_slices_are_those_of_the_stock_sampler(buffer, options):
    def slices(replay):
        replay.extend(data.clone())
        batches = torch.cat([replay.sample().exclude("index", "index_generation") for _ in range(10)])
        return batches.shape, {int(each["observation"][0]): each for each in batches.reshape(-1, 4)}

    data, make = steps(0, 20), extra("torchrl.data").SliceSampler
    data["next", "terminated"], data["next", "truncated"] = (
        data["next", "done"],
        torch.zeros(20, 1, dtype=bool),
    )
    if "traj_key" in options:
        data["episode"], data["next", "observation"] = torch.arange(20) // 5, torch.rand(20, 1)
    if "end_key" in options:
        data = data.exclude("next").set("done", data["next", "done"])
    shape, wanted = slices(stock(make(**options), batch_size=200))
    found = slices(replay_buffer(buffer.task("a"), 200, sampler=make(**options)))
    assert (found[0], found[1].keys()) == (shape, wanted.keys())
    for first, window in wanted.items():
        if "end_key" in options:  # It ends the episode, so it is under "next" too.
            window["next", "terminated"] = window["done"]
        assert (found[1][first].select(*window.keys(True, True)) == window).all()


def test_a_trajectory_key_that_came_too_late_is_not_passed_over(buffer):
    (replay := replay_buffer(buffer.task("a"), 400)).extend(steps(0, 10, episode=torch.arange(10) // 5))
    replay.set_sampler(extra("torchrl.data").SliceSampler(slice_len=4, traj_key="episode"))
    with pytest.raises(ValueError, match="changes inside a stored episode"):
        replay.sample()


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("prefetch", [None, 2])
def test_passes_end_as_with_the_stock_sampler(buffer, drop_last, prefetch):
    make, options = extra("torchrl.data").SamplerWithoutReplacement, {"batch_size": 8, "prefetch": prefetch}
    ours = replay_buffer(buffer.task("a"), sampler=make(drop_last), **options)
    theirs = stock(make(drop_last), batch_size=8)
    for first in (0, 20):
        ours.extend(steps(first, 20)), theirs.extend(steps(first, 20))
        batches = [batch["index"].tolist() for batch in ours]
        assert [*map(len, batches)] == [*map(len, theirs)]
        assert len({id for ids in batches for id in ids}) == sum(map(len, batches))


def test_a_prioritized_sampler_gives_its_settings(buffer, monkeypatch):
    make = extra("torchrl.data").PrioritizedSampler
    monkeypatch.setattr(make, "_init", lambda self: None)  # Its tree is compiled for one release of PyTorch.
    replay = replay_buffer(
        task := buffer.task("a"), 3000, sampler=(given := make(9, 0.5, 1, eps=1, reduction="mean"))
    )
    replay.extend(steps(0, 2))
    replay.update_tensordict_priority(replay[:].set("td_error", torch.tensor([[0.0, 0], [2, 4]])))
    assert task.priorities().round(4).tolist() == [1, 4]
    replay.sampler.beta = 0.5
    batch = replay.sample()
    assert_frequencies(batch["index"].tolist(), {0: 1, 1: 2})
    torch.testing.assert_close(batch["priority_weight"], 0.5 ** (batch["index"] / 2))
    given.beta = 0
    given.update_priority(torch.tensor([0]), torch.tensor([8.0]))
    assert task.priorities().round(4).tolist() == [9, 4] and (replay.sample()["priority_weight"] == 1).all()


@pytest.mark.filterwarnings("ignore:PettingZoo", "ignore::UserWarning:pygame")
def test_the_keys_of_groups_of_agents(buffer):
    extra("pygame")
    env = envs.PettingZooWrapper(extra("pettingzoo.classic.rps_v2").parallel_env(max_cycles=5))
    data = env.rollout(12, break_when_any_done=False)
    (replay := replay_buffer(task := buffer.task("a"), 32)).extend(data.clone())
    batch = replay.sample()
    with pytest.raises(mr.errors.AmbiguityError, match="next_player"):  # Its returns would be zeros.
        task.episodes()
    buffer.task("a", roles={"rewards": "next_player/reward"})
    assert task.episodes()["lengths"].tolist() == [5, 5]
    assert (batch.exclude("index") == data[batch["index"]]).all()
    again = replay_buffer(task.select(episodes=True), 3, view=mr.Sequence(4)).sample()
    assert (batch["player"].batch_size, again["next", "player"].batch_size) == ((32, 2), (3, 4, 2))
    replay.view = mr.NStep(2, 0.9)
    with pytest.raises(ValueError, match="MultiStepTransform"):
        replay.sample()


def test_a_pass_goes_on_from_a_checkpoint(buffer, tmp_path):
    make = extra("torchrl.data").SamplerWithoutReplacement
    first, second, third = (replay_buffer(buffer.task("a"), 8, sampler=make()) for _ in range(3))
    with pytest.raises(RuntimeError, match="empty storage"):
        first.sample()
    first.extend(steps(0, 30)), first.sample(), first.dumps(tmp_path / "saved")
    second.loads(tmp_path / "saved"), third.load_state_dict(first.state_dict())
    rests = [[batch["index"].tolist() for batch in replay] for replay in (first, second, third)]
    assert rests[0] == rests[1] == rests[2] and [*map(len, rests[0])] == [8, 8, 6]
    first.sample(), first.empty(), first.extend(steps(0, 30))
    assert sum(map(len, first)) == 30
