"""A small training run in which every number depends on every batch: Q-learning with linear features."""

import pickle

import gymnasium as gym
import numpy as np

import mmreplay as mr

OPTIONS = {
    "plain": {},
    "prioritized": {"pick": mr.Prioritized(0.5)},
    "n-step prioritized": {"pick": mr.Prioritized(0.5), "view": mr.NStep(3, 0.9)},
    "shuffled": {"pick": mr.Shuffled()},
}


def new_state(kind):
    env = gym.make("CartPole-v1")
    return {
        "step": 0,
        "env": env,
        "obs": env.reset(seed=0)[0],
        "weights": np.zeros((2, 4)),
        "rng": np.random.default_rng(0),
        "options": pickle.loads(pickle.dumps(OPTIONS[kind])),
        "last_id": None,
    }


def train(buffer, state, until, after_step=lambda: None):
    task = buffer.task("cart", capacity=300)
    task.prioritize()
    writer, weights = task.writer(after=state["last_id"], cut_on_jump=True), state["weights"]
    while state["step"] < until:
        obs = state["obs"]
        action = int((weights @ obs + state["rng"].normal(size=2)).argmax())
        next_obs, reward, terminated, truncated, _ = state["env"].step(action)
        writer.add(obs=obs, actions=action, rewards=reward, next_obs=next_obs, terminals=terminated)
        state["obs"] = state["env"].reset()[0] if terminated or truncated else next_obs
        state["step"] += 1
        state["last_id"] = writer.last_ids
        if len(task) > 5:
            batch = task.sample(16, **state["options"])
            discounts = batch.get("discounts", 0.9 * ~batch["terminals"])
            targets = batch["rewards"] + discounts * (batch["next_obs"] @ weights.T).max(axis=1)
            errors = targets - (weights[batch["actions"]] * batch["obs"]).sum(axis=1)
            np.add.at(
                weights, batch["actions"], 1e-3 * (batch.get("weights", 1) * errors)[:, None] * batch["obs"]
            )
            task.update_priorities(batch["ids"], np.abs(errors) + 0.01)
        after_step()
    return weights
