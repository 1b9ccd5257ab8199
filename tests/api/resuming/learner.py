"""A PyTorch learner in which every number depends on every batch, and each action on the weights."""

import copy
import zlib
from contextlib import ExitStack

import gymnasium as gym
import numpy as np
import torch
import torch._dynamo  # The first optimiser would import it, in each forked process again.

import mmreplay as mr
from tests.api.resuming import actors, kills
from tests.api.resuming.actors import FIELDS

ENVS, CAPACITY, SAVE_EVERY = 3, 200, 7


class Agent:
    """Deep Q-learning, with all that it must save besides the buffer."""

    def __init__(self):
        torch.set_num_threads(1)
        torch.manual_seed(0)
        self.network = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))
        self.target = copy.deepcopy(self.network)
        self.optimiser = torch.optim.Adam(self.network.parameters(), 1e-2)
        self.rng = np.random.default_rng(0)
        self.envs = [gym.make("CartPole-v1", max_episode_steps=25) for _ in range(ENVS)]
        self.obs = np.array([env.reset(seed=seed)[0] for seed, env in enumerate(self.envs)])
        self.step = 0
        # Beside actors: the rewinds that led here, and the buffer as it was just before the last checkpoint.
        self.rewinds, self.known_stop, self.fingerprint = [], 0, 0

    def weights(self):
        return torch.nn.utils.parameters_to_vector(self.network.parameters()).detach().numpy()

    def values(self, batch):
        return self.network(torch.tensor(batch["obs"]))[np.arange(len(batch["ids"])), batch["actions"]]

    def targets(self, batch):
        best = self.target(torch.tensor(batch["next_obs"])).detach().numpy().max(axis=1)
        return batch["rewards"] + batch["discounts"] * best

    def descend(self, loss):
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        self.step += 1
        if self.step % 10 == 0:
            self.target.load_state_dict(self.network.state_dict())

    def act(self):
        """Return one step of each environment."""
        values = self.network(torch.tensor(self.obs)).detach().numpy()
        actions = (values + 0.3 * self.rng.normal(size=values.shape)).argmax(axis=1)
        results = [env.step(action)[:4] for env, action in zip(self.envs, actions, strict=True)]
        next_obs, rewards, terminals, truncations = map(np.array, zip(*results, strict=True))
        obs, self.obs = self.obs, next_obs.copy()
        for number in np.flatnonzero(terminals | truncations):
            self.obs[number] = self.envs[number].reset()[0]
        return dict(zip(FIELDS, (obs, actions, rewards, next_obs, terminals, truncations), strict=False))

    def learn(self, task, prioritized, *others):
        targets = (self.targets(prioritized) + prioritized["last_target"]) / 2
        errors = self.values(prioritized) - torch.tensor(targets)
        loss = (torch.tensor(prioritized["weights"]) * errors**2).mean()
        for batch in others:
            loss = loss + ((self.values(batch) - torch.tensor(self.targets(batch))) ** 2).mean()
        self.descend(loss)
        task.update_priorities(prioritized["ids"], errors.detach().abs() + 0.01)
        task.update(prioritized["ids"], last_target=targets)


def files_of(agent):
    return {"agent.pt": lambda file: torch.save(agent, file)}


def load(checkpoint):
    torch.set_num_threads(1)
    return torch.load(checkpoint.files["agent.pt"], weights_only=False)


def train_alone(folder, steps, kill=None, *, saves=True, rewinds=True):
    """Start or resume the run in that folder, and write its weights to a file after the last step."""
    journal, backup = kills.Journal(folder), folder / "backup"
    kills.watch(journal, kill, kills.PHASES | {"learning": (Agent, "learn")})
    picks = {"upright": mr.Shuffled()}
    with mr.open(folder / "local/replay.zarr", seed=0) as buffer, ExitStack() as stack:
        if rewinds:
            saved = buffer.rewind(backup=backup, picks=picks, continue_episodes=True)
        else:
            saved = buffer.checkpoints(backup)[-1]
        agent = load(saved) if saved else Agent()
        journal.add("began at", agent.step)
        task = buffer.task("cart", capacity=CAPACITY, fields=FIELDS)
        task.prioritize(0.6)
        if saves and not saved:
            buffer.checkpoint(files_of(agent), backup=backup, picks=picks)
        writer, upright = task.writer(ENVS), task.select(lambda step: abs(step["obs"][:, 2]) < 0.1)
        while len(task) < 30:
            writer.add(agent.act())
        batches = task.batches(8, view=mr.NStep(2, 0.9), pick=mr.Prioritized(), prefetch=2)
        stack.enter_context(batches)
        while agent.step < steps:
            writer.add(agent.act())
            prioritized = task.sample(16, view=mr.NStep(3, 0.9), pick=mr.Prioritized(0.5))
            shuffled = upright.sample(8, view=mr.NStep(1, 0.9), pick=picks["upright"])
            agent.learn(task, prioritized, shuffled, next(batches))
            journal.add("reached", agent.step)
            if saves and agent.step % SAVE_EVERY == 0:
                buffer.checkpoint(files_of(agent), backup=backup, picks=picks, wait=agent.step % 2 == 0)
        assert buffer.verify() == []
        journal.add("evicted", task.start)
    (folder / "weights").write_bytes(agent.weights().tobytes())


def fingerprint(task, stop):
    """Return a checksum of the steps before `stop`, with their mutable values and priorities."""
    ids = np.arange(stop)
    arrays = [*task.read(ids).values(), task.priorities(ids)]
    return zlib.crc32(b"".join(array.tobytes() for array in arrays))


def resume_beside_actors(buffer, backup, journal):
    """Rewind, check that the agent and the buffer are a pair, and return the agent."""
    before = actors.attach(buffer).read(fields=["actor", "serial"])
    newest = actors.newest_serials(before)
    if earlier := [each for each in buffer.checkpoints() if not each.is_undo]:
        agent = load(earlier[-1])
        journal.add("was a pair already", fingerprint(buffer["cart"], agent.known_stop) == agent.fingerprint)
    saved = buffer.rewind(backup=backup)
    if saved is None:
        return Agent()
    agent, task, stop = load(saved), buffer["cart"], saved.stop["cart"]
    assert agent.known_stop <= stop <= task.stop
    assert all(then == [agent.step, stop] for id, *then in journal["saved"] if id == saved.id)
    assert fingerprint(task, agent.known_stop) == agent.fingerprint
    assert not task.read(np.arange(agent.known_stop, task.stop))["last_target"].any()
    undo = buffer.checkpoints()[-1]
    unseen = undo.stop["cart"] - len(before["ids"]) if undo.is_undo else 0
    agent.rewinds.append(actors.Rewind(stop, newest, unseen))
    return agent


def train_beside_actors(folder, steps, kill, *, names):
    """Start or resume a learner beside the actors with those numbers, and make `steps` more updates."""
    journal, backup = kills.Journal(folder), folder / "backup"
    kills.watch(journal, kill, kills.PHASES | {"learning": (Agent, "learn")})
    with mr.open(folder / "local/replay.zarr") as buffer:
        agent, task = resume_beside_actors(buffer, backup, journal), buffer["cart"]
        journal.add("rewinds", agent.rewinds)
        journal.add("began at", agent.step)
        actors.wait_for_steps(task, names)
        if agent.rewinds:
            actors.assert_each_step_is_in_one_place(task, agent.rewinds[-1], names)
        for _ in range(steps):
            batch = task.sample(32, view=mr.NStep(3, 0.9), pick=mr.Prioritized())
            actors.assert_none_abandoned(batch, agent.rewinds)
            actors.check_draws(task, agent.rewinds)
            agent.learn(task, batch)
            if agent.step % SAVE_EVERY == 0:
                agent.known_stop = task.stop
                agent.fingerprint = fingerprint(task, agent.known_stop)
                saved = buffer.checkpoint(files_of(agent), backup=backup, wait=agent.step % 2 == 0)
                journal.add("saved", [saved.id, agent.step, saved.stop["cart"]])
