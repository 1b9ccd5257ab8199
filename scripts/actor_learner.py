"""Q-learning on FrozenLake, by actors and a learner that share nothing but a directory.

    pip install ".[gymnasium]"
    python scripts/actor_learner.py                  # all of it, with two of them killed and started again
    python scripts/actor_learner.py actor PATH       # or each in a terminal of its own, in any order
    python scripts/actor_learner.py learner PATH

Steps go one way, in a task. The table of values goes the other way, as the newest row of another. The
learner takes the checkpoints. When it starts again, it rewinds both tasks, and the actors simply go on.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from typing import BinaryIO

import gymnasium as gym
import numpy as np

import mmreplay as mr
from mmreplay.integrations.gymnasium import Record, env_fields

CAPACITY = 100_000
GAMMA, RATE, EXPLORATION = 0.95, 0.5, 0.5
BATCH, BATCHES, ROWS_A_STEP = 64, 3000, 2
PUBLISH_EVERY, SAVE_EVERY = 10, 500


def make_env() -> gym.Env:
    return gym.make("FrozenLake-v1", is_slippery=False)


def attach(buffer: mr.Buffer) -> tuple[mr.Task, mr.Task]:
    """Whoever comes first creates the tasks."""
    steps = buffer.task("steps", capacity=CAPACITY, fields=env_fields(make_env()))
    return steps, buffer.task("values", capacity=10, fields={"q": mr.Field((16, 4), "float64")})


def play(env: gym.Env, q: np.ndarray, exploration: float, rng: np.random.Generator) -> float:
    """One episode's return."""
    (state, _), ended = env.reset(), False
    while not ended:
        greedy = np.flatnonzero(q[state] == q[state].max())
        action = rng.integers(4) if rng.random() < exploration else rng.choice(greedy)
        state, reward, terminated, truncated, _ = env.step(int(action))
        ended = terminated or truncated
    return float(reward)


def actor(path: str) -> int:
    steps, values = attach(mr.open(path))
    env, rng = Record(make_env(), steps), np.random.default_rng()
    while True:
        q = values.sample(1, pick=mr.Recent(1))["q"][0] if len(values) else np.zeros((16, 4))
        play(env, q, EXPLORATION, rng)


def learner(path: str) -> int:
    buffer, q, updates = mr.open(path), np.zeros((16, 4)), 0
    if saved := buffer.rewind():
        with np.load(saved.files["model.npz"]) as model:
            q, updates = model["q"], int(model["updates"])
        print(f"The learner is back at update {updates}, and the buffer at step {saved.stop['steps']}.")
    steps, values = attach(buffer)

    def write_model(file: BinaryIO) -> None:
        np.savez(file, q=q, updates=updates)

    # The ratio makes it wait for the actors.
    with steps.batches(BATCH, replay_ratio=ROWS_A_STEP, sampled=updates * BATCH) as batches:
        while updates < BATCHES:
            batch = next(batches)
            targets = batch["rewards"] + GAMMA * q[batch["next_obs"]].max(axis=1) * ~batch["terminals"]
            q[batch["obs"], batch["actions"]] += RATE * (targets - q[batch["obs"], batch["actions"]])
            updates += 1
            if updates % PUBLISH_EVERY == 0:
                values.add(q=q)
            if updates % SAVE_EVERY == 0:
                buffer.checkpoint({"model.npz": write_model})
    solved = play(make_env(), q, 0, np.random.default_rng()) == 1
    print(f"After {steps.stop} steps, the greedy policy {'reaches' if solved else 'misses'} the goal.")
    return int(not solved)


def everything() -> int:
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/replay.zarr"

        def launch(role: str) -> "subprocess.Popen[bytes]":
            return subprocess.Popen([sys.executable, __file__, role, path])

        processes = [launch("learner"), launch("actor"), launch("actor")]
        try:
            with mr.open(path) as buffer:
                while not buffer.checkpoints() and processes[0].poll() is None:
                    time.sleep(0.05)
            processes[0].kill()
            processes[1].kill()
            print("Killed the learner and an actor. Starting them again is all that it takes.", flush=True)
            processes += [launch("actor"), launch("learner")]
            return processes[-1].wait()
        finally:
            for process in processes:
                process.kill()
                process.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("role", nargs="?", choices=["actor", "learner"])
    parser.add_argument("path", nargs="?", default="runs/lake.zarr")
    arguments = parser.parse_args()
    sys.exit(
        {"actor": actor, "learner": learner}[arguments.role](arguments.path)
        if arguments.role
        else everything()
    )
