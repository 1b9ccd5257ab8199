"""Real PettingZoo environments, against plain lists of what each agent saw and did."""

import copy
import importlib
import pkgutil
from collections import defaultdict
from functools import partial

import numpy as np
import pytest

import mmreplay as mr
from tests.helpers import assert_same, extra, nested_items

pettingzoo = extra("pettingzoo")

from gymnasium import spaces  # noqa: E402

from mmreplay.integrations.pettingzoo import ParallelRecord, TurnRecord  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning:pygame")


class Relay(pettingzoo.ParallelEnv):
    """Runners join and leave: `SHIFTS` has the step before each one's first, and its last."""

    SHIFTS = {"first": (0, 3), 2: (3, 7), "late": (5, 9), "idle": (50, 60)}  # noqa: RUF012
    metadata, render_mode = {"name": "relay"}, None
    possible_agents, state_space = list(SHIFTS), spaces.Box(0, 99, (1,))

    def observation_space(self, agent):
        return spaces.Box(-99, 99, (1 + len(str(agent)),))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def state(self):
        return np.float32([self.time])

    def seen(self, agents):
        self.agents = [agent for agent, (a, b) in self.SHIFTS.items() if a <= self.time < b]
        agents = dict.fromkeys([*agents, *self.agents])
        return {a: np.full(self.observation_space(a).shape, self.time + 1, np.float32) for a in agents}

    def reset(self, seed=None, options=None):
        self.time = 0
        return self.seen([]), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.time += 1
        obs = self.seen(actions)
        left = {agent: agent not in self.agents for agent in obs}
        flags = ({a: done and (a == 2) == timed for a, done in left.items()} for timed in (False, True))
        return obs, {a: float(self.time) * (a in actions) for a in obs}, *flags, {a: {} for a in obs}


def made(name, kind):
    if name == "relay":
        return Relay()
    extra("pygame")
    if "butterfly" in name:
        extra("pymunk")
    options = {"max_cycles": 150, "spawn_delay": 2} if "knights" in name else {}
    options = {"max_cycles": 6} if name.startswith(("sisl", "classic.rps")) else options
    family, _, game = f"pettingzoo.{name}".rpartition(".")  # In whichever version this release has.
    modules = pkgutil.iter_modules(importlib.import_module(family).__path__)
    module = next(each.name for each in modules if each.name.startswith(f"{game}_v"))
    options = {
        key: value for key, value in options.items() if key != "spawn_delay" or not module.endswith("v10")
    }
    return getattr(importlib.import_module(f"{family}.{module}"), kind)(**options)


def act(env, agent, obs, rng):
    space = env.action_space(agent)
    if isinstance(obs, dict) and "action_mask" in obs:
        return int(rng.choice(np.flatnonzero(obs["action_mask"])))
    return int(rng.integers(space.n))


def play_parallel(env, seed, most=1000):
    """Each agent's moves: (obs, action, reward, next_obs, terminated, truncated)."""
    obs, moves, rng = copy.deepcopy(env.reset(seed=seed)[0]), defaultdict(list), np.random.default_rng(seed)
    while env.agents and (most := most - 1) >= 0:
        actions = {agent: act(env, agent, obs[agent], rng) for agent in env.agents}
        following, rewards, terminated, truncated, _ = copy.deepcopy(env.step(actions))
        for a in actions:
            moves[a].append((obs[a], actions[a], rewards[a], following[a], terminated[a], truncated[a]))
        obs = following
    return moves


def play_turns(env, seed, most=10_000):
    env.reset(seed=seed)
    moves, last, rng = defaultdict(list), {}, np.random.default_rng(seed)
    for agent in env.agent_iter(most):
        obs, reward, terminated, truncated, _ = copy.deepcopy(env.last())
        if agent in last:
            moves[agent].append((*last.pop(agent), reward, obs, terminated, truncated))
        if action := None if terminated or truncated else (obs, act(env, agent, obs, rng)):
            last[agent] = action
        env.step(action and action[1])
    return moves


def assert_transitions(task, episodes, n):
    batch = dict(nested_items(task.read(view=mr.NStep(n, 0.5))))
    for agent in {agent for moves in episodes for agent in moves}:
        rows = iter(np.flatnonzero(batch[f"active/{agent}"]))
        for own in (moves[agent] for moves in episodes):
            for first in range(len(own)):
                window, row = own[first : first + n], next(rows)
                total = sum(0.5**k * move[2] for k, move in enumerate(window))
                wanted = {"obs": window[0][0], "actions": window[0][1], "rewards": total}
                wanted |= dict(zip(("next_obs", "terminals", "truncations"), window[-1][3:], strict=True))
                wanted["agent_discounts"] = 0.5 ** len(window) * (not window[-1][4])
                for key, value in nested_items({name: {str(agent): value} for name, value in wanted.items()}):
                    np.testing.assert_allclose(batch[key][row], value, rtol=1e-5, err_msg=key)
        assert next(rows, None) is None


@pytest.mark.parametrize("name", ["relay", "butterfly.knights_archers_zombies", "sisl.pursuit"])
def test_parallel_environments(buffer, name):
    env = ParallelRecord(made(name, "parallel_env"), task := buffer.task("game"))
    episodes = [play_parallel(env, seed) for seed in range(3)]
    while not name.startswith("sisl") and all(len({*map(len, moves.values())}) == 1 for moves in episodes):
        assert len(episodes) < 30, "no agent leaves early"
        episodes.append(play_parallel(env, len(episodes)))
    env.close()
    assert len(task.episodes()["lengths"]) == len(episodes)
    for n in (1, 4):
        assert_transitions(task, episodes, n)


@pytest.mark.parametrize(
    "name",
    [
        "classic.tictactoe",
        "classic.connect_four",
        "classic.rps",
        "butterfly.knights_archers_zombies",
    ],
)
def test_turn_based_environments(buffer, name):
    env = TurnRecord(made(name, "env"), task := buffer.task("game"))
    episodes = [play_turns(env, seed) for seed in range(2)]
    assert len(task.episodes()["lengths"]) == 2
    for n in (1, 4):
        assert_transitions(task, episodes, n)
    first = task.read(task.episodes()["first_ids"])["turns"]
    assert [first[agent].tolist() for agent in env.possible_agents[:2]] == [[0, 0], [1, 1]]


def test_who_is_away_is_masked_and_the_state_is_kept(buffer):
    env = ParallelRecord(Relay(), task := buffer.task("relay"))
    play_parallel(env, 0), play_parallel(env, 0, most=2), env.reset()
    steps = task.read()
    assert task.episodes()["lengths"].tolist() == [9, 2]
    assert steps["state"][:, 0].tolist() == (steps["next_state"][:, 0] - 1).tolist() == [*range(9), 0, 1]
    assert np.flatnonzero(steps["active"]["2"]).tolist() == [3, 4, 5, 6] and not steps["active"]["idle"].any()
    assert not steps["obs"]["2"][~steps["active"]["2"]].any()
    ParallelRecord(Relay(), buffer.task("bare"), state=False)
    assert "state" not in buffer["bare"].fields


def test_a_game_that_is_left_early_keeps_its_moves(buffer):
    env = TurnRecord(made("classic.tictactoe", "env"), task := buffer.task("game"))
    for moves in (
        [0, 3, 1, 4, 2],
        [0, 3, 1],
    ):  # A win, without the steps that take the players out; and a stop.
        env.reset()
        for move in moves:
            env.step(move)
    env.close()
    steps = task.read()
    assert task.episodes()["lengths"].tolist() == [3, 2]
    assert (steps["rewards"]["player_1"].tolist(), steps["rewards"]["player_2"].tolist()) == (
        [0, 0, 1, 0, 0],
        [0, -1, 0, 0, 0],
    )
    assert steps["active"]["player_2"].tolist() == [True, True, False, True, False]
    assert steps["truncations"]["player_2"].tolist() == [False] * 3 + [True] * 2


def test_what_cannot_be_recorded_is_refused(buffer):
    env = ParallelRecord(Relay(), task := buffer.task("relay"))
    with pytest.raises(ValueError, match="call reset"):
        env.step({})
    env.reset()
    with pytest.raises(ValueError, match="has no action"):
        env.step({})
    with pytest.raises(ValueError, match="takes a parallel"):
        TurnRecord(Relay(), task)
    with pytest.raises(ValueError, match="ends is 'all'"):
        ParallelRecord(Relay(), buffer.task("other", ends="any"))
    env.env.possible_agents = ["first"]
    env = ParallelRecord(env.env, buffer.task("short"))
    with pytest.raises(ValueError, match="has no fields"):
        play_parallel(env, 0)
    assert len(task) == 0 and len(buffer["short"]) == 2


@pytest.mark.parametrize("kind", ["env", "parallel"])
def test_pettingzoos_own_environment_of_agents_that_come_and_go(buffer, kind):
    module = importlib.import_module(f"pettingzoo.test.example_envs.generated_agents_{kind}_v0")
    make, play, record = (
        (module.raw_env, play_turns, TurnRecord)
        if kind == "env"
        else (module.parallel_env, partial(play_parallel, most=20), ParallelRecord)
    )
    env, known = make(max_cycles=12), make(max_cycles=12)
    env.possible_agents = sorted(play(known, 4))  # It makes its agents up as it goes, by its seed.
    env.observation_space, env.action_space = known.observation_space, known.action_space
    moves = play(env := record(env, task := buffer.task("a"), state=False), 4)
    env.close()
    assert len({*map(len, moves.values())}) > 2
    assert_transitions(task, [moves], 3)


@pytest.mark.parametrize("in_turns", [False, True])
def test_a_restored_recorder_goes_on_with_its_episode(path, in_turns):
    def play(env, most):
        for _ in range(most):
            if env.agents and in_turns:
                obs, _, terminated, truncated, _ = env.last()
                env.step(None if terminated or truncated else int(obs["action_mask"].argmax()))
            elif env.agents:
                env.step(dict.fromkeys(env.agents, 1))

    record = TurnRecord if in_turns else ParallelRecord
    with mr.open(path) as buffer:
        env = record(made("classic.connect_four", "env") if in_turns else Relay(), buffer.task("game"))
        env.reset()
        play(env, 8)
        restored, state = made("classic.connect_four", "env") if in_turns else Relay(), env.recorder_state
        restored.reset()
        play(restored, 8)
        buffer.checkpoint()
        play(env, 50)
        expected = buffer["game"].read(), buffer["game"].episodes()
    with mr.open(path) as buffer:
        buffer.rewind(continue_episodes=True)
        env = record(restored, buffer["game"])
        env.recorder_state = state
        play(env, 50)
        assert len(expected[1]["lengths"]) == 1
        assert_same(buffer["game"].read(), expected[0])
        assert_same(buffer["game"].episodes(), expected[1])
