"""The recorders and the replay buffers of other libraries, on tasks that have a `keep` or erased steps."""

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from tests.helpers import assert_same, extra, import_torchrl

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.mark.parametrize("num_envs", [None, 3])
def test_gymnasium_records_the_best_episodes(buffer, num_envs):
    gym = extra("gymnasium")
    from mmreplay.integrations.gymnasium import Record, VectorRecord

    everything, best = buffer.task("all"), buffer.task("best", 100, keep=mr.Best("returns"))
    if num_envs is None:
        env = Record(Record(gym.make("CartPole-v1"), everything), best)
    else:
        env = VectorRecord(gym.make_vec("CartPole-v1", num_envs, vectorization_mode="sync"), everything)
        with pytest.raises(errors.ArgumentError, match=r"until=.* has keep=Best"):
            VectorRecord(env, best, until=10)
        env = VectorRecord(env, best)
    env.action_space.seed(0)
    env.reset(seed=0)
    for _ in range(400):
        has_ended = env.step(env.action_space.sample())[2]
        if num_envs is None and has_ended:
            env.reset()
    returns = np.sort(everything.episodes()["returns"])[::-1]
    assert best.offered == len(returns)
    assert sorted(best.episodes()["returns"], reverse=True) == returns[returns.cumsum() <= 100].tolist()


@pytest.mark.parametrize("in_turns", [False, True])
def test_pettingzoo_records_into_a_reservoir(buffer, in_turns):
    extra("pettingzoo")
    from pettingzoo.utils import parallel_to_aec

    from mmreplay.integrations.pettingzoo import ParallelRecord, TurnRecord
    from tests.integrations.test_pettingzoo import Relay

    def play(task, count):
        env = TurnRecord(parallel_to_aec(Relay()), task) if in_turns else ParallelRecord(Relay(), task)
        for _ in range(count):
            env.reset()
            while env.agents:
                if in_turns:
                    env.step(None if any(env.last()[2:4]) else 1)
                else:
                    env.step(dict.fromkeys(env.agents, 1))
        env.close()
        return task

    one = play(buffer.task("one"), 1)
    kept = play(buffer.task("kept", 2 * len(one), keep=mr.Reservoir()), 6)
    assert kept.offered == 6 and len(kept) == 2 * len(one)
    assert_same(kept[: len(one)] | {"ids": 0}, one.read() | {"ids": 0})


def test_sb3_skips_erased_steps_and_refuses_a_keep(buffer, path):
    extra("stable_baselines3")
    from gymnasium.spaces import Box

    from mmreplay.integrations.sb3 import DiskReplayBuffer

    space = Box(-99, 99, (1,))
    replay = DiskReplayBuffer(12, space, space, "cpu", path=path, n_steps=2)
    for x in np.arange(1, 16, dtype=np.float32).reshape(-1, 1, 1):
        replay.add(x, x + 1, x, x[0], x[0] % 5 == 0, [{}])
    replay.task.discard(5)
    replay.task.purge()
    assert set(replay.sample(300).observations.ravel().tolist()) == {4, 5, *range(11, 16)}
    assert replay.observations[:].ravel().tolist() == [13, 14, 15, 4, 5, 0, 0, 0, 0, 0, 11, 12]
    assert replay.dones[:].sum() == 2
    replay.close()
    kept = buffer.task("kept", 5, keep=mr.Reservoir())
    with pytest.raises(errors.ArgumentError, match=r"has keep=Reservoir.* ring of the newest"):
        DiskReplayBuffer(12, space, space, "cpu", path=path, task="kept").size()
    assert kept.capacity == 5


@pytest.mark.parametrize("pick", [None, mr.Prioritized()], ids=repr)
@pytest.mark.parametrize("keep", [None, mr.Best("returns"), mr.Best("rewards", unit="step")], ids=str)
def test_torchrl_draws_only_what_is_held(buffer, keep, pick):
    import_torchrl()
    from mmreplay.integrations.torchrl import replay_buffer
    from tests.integrations.test_torchrl import steps, torch

    task = buffer.task("a", 20 if keep else None, keep=keep)
    replay = replay_buffer(task, 600, pick=pick)
    indices = [replay.extend(steps(first, 10, td_error=torch.ones(10))) for first in (50, 20, 60, 0)]
    if keep is None:
        task.discard(torch.cat(indices[1::2]))
    else:
        assert indices[3].tolist() == [-1] * 10
    assert task.purge().steps
    batch = replay.sample()
    replay.update_tensordict_priority(batch)
    assert len(replay) == 20 and set(batch["observation"].ravel().tolist()) == set(range(50, 70))
    assert replay[:]["observation"].ravel().tolist() == list(range(50, 70))
    assert replay[batch["index"]]["observation"].tolist() == batch["observation"].tolist()
    assert replay.storage.contains([9, 10, 20]).tolist() == [True, False, True]
    with pytest.raises(errors.IdError, match="erased"):
        replay[10]
