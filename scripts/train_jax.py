"""Q-learning in JAX, with environments and updates in jitted scans. Kill it, run it again, and it goes on.

    pip install ".[jax]"
    python scripts/train_jax.py DIRECTORY [--backup FOLDER_OR_URL]

However often it is killed, it ends with the same values, bit for bit. With a backup, it may lose the
directory too.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import mmreplay as mr
from mmreplay.integrations.jax import to_jax

CELLS, ENVS, HORIZON, UPDATES = 10, 16, 32, 20  # A corridor, with a reward at its right end.
SAVE_EVERY_ROUNDS = 20


@jax.jit
def rollout(values, cells, key):
    def step(cells, key):
        noise = jax.random.uniform(key, (2, ENVS))
        actions = jnp.where(noise[0] < 0.5, noise[1] < 0.5, values[cells].argmax(-1)).astype(jnp.int32)
        following = jnp.maximum(cells + 2 * actions - 1, 0)
        won = following == CELLS - 1
        steps = {
            "obs": cells,
            "actions": actions,
            "rewards": won * 1.0,
            "next_obs": following,
            "terminals": won,
        }
        return jnp.where(won, 0, following), steps

    return jax.lax.scan(step, cells, jax.random.split(key, HORIZON))


@jax.jit
def learn(values, batches):
    def loss(values, batch):
        best = jax.lax.stop_gradient(values[batch["next_obs"]].max(-1))
        return jnp.mean(
            (batch["rewards"] + batch["discounts"] * best - values[batch["obs"], batch["actions"]]) ** 2
        )

    return jax.lax.scan(
        lambda values, batch: (values - jax.grad(loss)(values, batch), None), values, batches
    )[0]


def train(buffer: mr.Buffer, rounds: int, backup: str | None) -> jax.Array:
    def save(**state) -> None:
        buffer.checkpoint({"state.npz": lambda file: np.savez(file, **state)}, backup=backup)

    # The environments' cells are saved too, so their episodes can go on.
    if saved := buffer.rewind(backup=backup, continue_episodes=True):
        with np.load(saved.files["state.npz"]) as state:
            done, values, cells = int(state["done"]), state["values"], state["cells"]
    else:
        done, values, cells = 0, jnp.ones((CELLS, 2)), jnp.zeros(ENVS, jnp.int32)
        save(done=done, values=values, cells=cells)  # Even an early kill then has a start to go back to.

    replay = buffer.task("corridor", capacity=100_000)
    print(f"from round {done}, with {replay.stop} steps added", flush=True)
    writer = replay.writer(ENVS)
    while done < rounds:
        cells, steps = rollout(values, cells, jax.random.key(done))
        writer.extend(steps)  # (HORIZON, ENVS, ...), in one call
        values = learn(values, to_jax(replay.sample((UPDATES, 256), view=mr.NStep(1, 0.9))))
        done += 1
        if done % SAVE_EVERY_ROUNDS == 0 or done == rounds:
            save(done=done, values=values, cells=cells)
    return values


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--backup", help="a folder or URL that each checkpoint is sent to")
    parser.add_argument("--rounds", type=int, default=200)
    arguments = parser.parse_args()
    with mr.open(arguments.directory / "replay.zarr", seed=0) as buffer:
        values = train(buffer, arguments.rounds, arguments.backup)
    print(f"the first cell is worth {values[0].max():.3f}, and ideally {0.9 ** (CELLS - 2):.3f}")


if __name__ == "__main__":
    main()
