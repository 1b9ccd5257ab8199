"""Hindsight and prioritized replay for Stable-Baselines3."""

import os
import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

import mmreplay as mr
from tests.helpers import ROOT, eventually, extra

sb3 = extra("stable_baselines3")
torch = extra("torch")

from stable_baselines3.common.envs import BitFlippingEnv  # noqa: E402

from mmreplay.integrations.sb3 import DiskHerReplayBuffer, PrioritizedDQN  # noqa: E402

with_text = pytest.mark.skipif(not hasattr(np, "strings"), reason="text needs NumPy 2")
NUMBER = gym.spaces.Box(-1, 999, (1,))
GOALS = gym.spaces.Dict(observation=NUMBER, achieved_goal=NUMBER, desired_goal=NUMBER)


class Judge:
    """Stands in for the vector environment, of which a buffer calls one method."""

    def env_method(self, name, achieved, desired, infos, indices):
        self.infos = infos
        return [(desired - achieved)[:, 0] + np.array([info.get("bonus", 0) for info in infos])]


def fill(replay, times, info=lambda time, env: {"bonus": 1000 * (2 * time + env)}):
    """Two environments, with episodes of 3 and of 4 steps. Each observation is its step's number."""

    def obs(time):
        numbers = np.float32([[2 * time], [2 * time + 1]])
        return {"observation": numbers, "achieved_goal": numbers, "desired_goal": -np.ones_like(numbers)}

    for time in times:
        done = np.array([time % 3 == 2, time % 4 == 3])
        replay.add(
            obs(time), obs(time + 1), np.zeros(2), np.full(2, 0.5), done, [info(time, e) for e in (0, 1)]
        )
    return replay


def rows(batch):
    assert batch.observations["desired_goal"].equal(batch.next_observations["desired_goal"])
    columns = (
        batch.observations["observation"],
        batch.observations["desired_goal"],
        batch.rewards,
        batch.dones,
    )
    return [tuple(row) for row in torch.cat(columns, 1).tolist()]


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
@pytest.mark.parametrize("copy_info_dict", [False, pytest.param(True, marks=with_text)])
def test_hindsight_draws_as_the_stock_buffer_does(path, strategy, copy_info_dict):
    arguments = (20, GOALS, gym.spaces.Discrete(2), Judge(), "cpu", 2)
    options = {"n_sampled_goal": 3, "goal_selection_strategy": strategy, "copy_info_dict": copy_info_dict}
    stock = fill(sb3.HerReplayBuffer(*arguments, **options), range(14))
    ours = fill(DiskHerReplayBuffer(*arguments, **options, path=path), range(14))
    np.random.seed(0)
    wanted = rows(stock.sample(400))
    np.random.seed(0)
    assert rows(ours.sample(400)) == wanted
    assert [goal == -1 for _, goal, _, _ in wanted] == [True] * 100 + [False] * 300
    ours.close()


@with_text
def test_infos_come_back_as_they_were(path):
    info = {
        "a": np.float32(0.5),
        3: (1, [None, "é"]),
        "b": {"array": np.eye(2, dtype="i2"), "nan": float("inf")},
    }
    replay = DiskHerReplayBuffer(
        20, GOALS, gym.spaces.Discrete(2), judge := Judge(), copy_info_dict=True, path=path
    )
    with pytest.raises(RuntimeError, match="first episode"):
        fill(replay, range(2), lambda *_: info).sample(5)
    fill(replay, [2], lambda *_: info).sample(5)
    assert [repr(each) for each in judge.infos] == [repr(info)] * 4
    with pytest.raises(TypeError, match=r"info\['env'\] is a Judge"):
        fill(replay, [3], lambda *_: {"env": judge})
    assert replay.size() == 3


@pytest.mark.parametrize("truncate", [False, True])
def test_a_loaded_buffer_goes_on_with_its_episodes_or_ends_them(path, truncate):
    replay = fill(DiskHerReplayBuffer(20, GOALS, gym.spaces.Discrete(2), Judge(), path=path), range(2))
    saved = pickle.dumps(replay)
    replay.close()
    replay = pickle.loads(saved)
    if truncate:
        with pytest.warns(UserWarning, match="will be truncated"):
            replay.truncate_last_trajectory()
        assert replay.dones[1].all() and replay.timeouts[1].all()
    fill(replay, [2, 3])
    assert sorted(replay.task.episodes()["lengths"]) == ([1, 2, 2, 2] if truncate else [3, 4])
    replay.close()


def bit_flipper(path, **options):
    return sb3.DQN(
        "MultiInputPolicy",
        BitFlippingEnv(10, max_steps=10),
        replay_buffer_class=DiskHerReplayBuffer,
        replay_buffer_kwargs={"path": path},
        **{"learning_rate": 2e-3, "train_freq": 1, "target_update_interval": 100, "gamma": 0.9, **options},
    )


@pytest.mark.slow
def test_hindsight_learns_to_flip_bits_from_the_steps_of_a_killed_run(path):
    program = (
        f"from {__name__} import *; bit_flipper({str(path)!r}, seed=1, learning_starts=10**9).learn(10**9)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": str(ROOT)}
    ) as first:
        try:
            eventually(
                lambda: DiskHerReplayBuffer(10**6, *spaces_of_bits(), None, path=path).size() > 1000, 60
            )
        finally:
            first.kill()
    model = bit_flipper(path, seed=0, learning_starts=0)
    before = model.replay_buffer.size()
    model.learn(2000)
    assert model.replay_buffer.size() == before + 2000 and np.mean(model.ep_success_buffer) > 0.8
    model.replay_buffer.close()


def spaces_of_bits():
    env = BitFlippingEnv(10)
    return env.observation_space, env.action_space


def dqn(path, **options):
    return PrioritizedDQN(
        "MlpPolicy", "CartPole-v1", seed=0, learning_starts=50, replay_buffer_kwargs={"path": path}, **options
    )


def test_prioritized_dqn_weighs_its_loss_and_stores_the_errors(path):
    model = dqn(path, alpha=1, beta=1, n_steps=2, gamma=0.5, learning_rate=0, max_grad_norm=1e9)
    model.learn(40)
    task, batch = model.replay_buffer.task, model.replay_buffer.read(np.arange(40))
    task.prioritize(1)
    task.update_priorities([0, 1], [100, 400]), task.update_priorities(np.arange(2, 40), np.zeros(38))
    best = model.q_net_target(batch.next_observations).max(1, keepdim=True).values
    errors = (batch.rewards + 0.25 * best - model.q_net(batch.observations).gather(1, batch.actions))[
        :2, 0
    ].detach()
    assert batch.rewards[:2].tolist() == [[1.5]] * 2
    model.train(1, 20_000)
    losses = torch.nn.functional.huber_loss(errors, 0 * errors, reduction="none")
    wanted = 0.2 * losses[0] + 0.8 * losses[1] / 4
    assert model.logger.name_to_value["train/loss"] == pytest.approx(wanted.item(), rel=0.03)
    np.testing.assert_allclose(task.priorities([0, 1, 2]), [*errors.abs(), 0], rtol=1e-3)
    model.replay_buffer.close()


def test_prioritized_dqn_repeats_by_its_seed_and_resumes_with_its_priorities(tmp_path):
    first, second = (dqn(tmp_path / name, n_steps=3).learn(120) for name in "ab")
    torch.testing.assert_close(first.policy.state_dict(), second.policy.state_dict(), rtol=0, atol=0)
    assert first.logger.name_to_value["train/beta"] == 1
    priorities = first.replay_buffer.task.priorities()
    first.save(tmp_path / "model"), first.replay_buffer.close(), second.replay_buffer.close()
    model = PrioritizedDQN.load(tmp_path / "model", first.env)
    assert model.replay_buffer.n_steps == 3 and len(set(priorities)) > 50
    assert model.replay_buffer.task.priorities().tolist() == priorities.tolist()
    assert model.learn(8, reset_num_timesteps=False).replay_buffer.size() == 128
    model.replay_buffer.close()
    with pytest.raises(mr.errors.ArgumentError, match="path"):
        PrioritizedDQN("MlpPolicy", "CartPole-v1")
