"""Real Atari steps: stacks of four 84x84 grey frames, under random actions."""

import ale_py
import gymnasium
import numpy as np
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

GAMES = ("Pong", "Breakout", "MsPacman", "Seaquest")


def play(game: str, count: int) -> dict[str, np.ndarray]:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = FrameStackObservation(AtariPreprocessing(gymnasium.make(f"ALE/{game}-v5", frameskip=1)), 4)
    env.action_space.seed(0)
    obs, _ = env.reset(seed=0)
    steps = []
    for _ in range(count):
        action = env.action_space.sample()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        steps.append((obs, action, np.float32(reward), next_obs, terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else next_obs
    env.close()
    names = ("obs", "actions", "rewards", "next_obs", "terminals", "truncations")
    return {name: np.array(column) for name, column in zip(names, zip(*steps, strict=True), strict=True)}
