"""Q-learning in JAX, with environments and updates in jitted scans. Kill it, run it again, and it goes on.

    pip install ".[jax]"
    python scripts/train_jax.py DIRECTORY

The steps are in one task and the weights in another, so there is no other checkpoint.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp

import mmreplay as mr
from mmreplay.integrations.jax import to_jax

CELLS, ENVS, HORIZON, UPDATES = 10, 16, 32, 20  # A corridor, with a reward at its right end.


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


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rounds", type=int, default=200)
    arguments = parser.parse_args()
    with mr.open(arguments.directory / "replay.zarr") as buffer:
        replay, weights = buffer.task("corridor", capacity=100_000), buffer.task("weights", capacity=1)
        values = jnp.asarray(weights[-1]["values"]) if len(weights) else jnp.ones((CELLS, 2))
        print(f"from round {weights.stop}, with {len(replay)} steps", flush=True)
        cells, writer = jnp.zeros(ENVS, jnp.int32), replay.writer(ENVS)
        for round in range(weights.stop, arguments.rounds):
            cells, steps = rollout(values, cells, jax.random.key(round))
            writer.extend(steps)  # (HORIZON, ENVS, ...), in one call
            values = learn(values, to_jax(replay.sample((UPDATES, 256), view=mr.NStep(1, 0.9))))
            weights.add(values=values)
        print(f"the first cell is worth {values[0].max():.3f}, and ideally {0.9 ** (CELLS - 2):.3f}")


if __name__ == "__main__":
    main()
