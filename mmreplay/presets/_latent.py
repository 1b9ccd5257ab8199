"""A buffer for model-based learning, which keeps real steps apart from those that a model made up."""

from numpy.typing import ArrayLike

import mmreplay as mr
from mmreplay.formats import checked_rows, load_arrays, save_arrays
from mmreplay.presets._base import Array, Location, Preset, float_fields


class LatentReplayBuffer(Preset):
    """A buffer for model-based learning, with two pools: the tasks "real" and "latent".

    `len` counts the steps of both pools. In a batch, `rewards` and `terminals` have the shape (N, 1). `save`
    and `load` need the extra `hdf5`.

    Args:
        path: The buffer's directory. The steps that are stored there are resumed.
        real_size, latent_size: The most steps to keep in each pool.
        obs_dim, action_dim: The sizes of an observation and an action.
        immutable: Refuse `add_samples`.
        load_from: A file to fill the real pool from, if that pool has never had a step.
        silent: Print nothing.
        seed: Makes the samples repeatable.
    """

    def __init__(
        self,
        path: Location,
        real_size: int,
        latent_size: int,
        obs_dim: int,
        action_dim: int,
        immutable: bool = False,
        load_from: Location | None = None,
        silent: bool = False,
        seed: int | None = 0,
    ) -> None:
        self._fields = float_fields(obs=obs_dim, actions=action_dim, next_obs=obs_dim, rewards=1, terminals=1)
        super().__init__(path, seed)
        self.immutable = immutable
        self.silent = silent
        self._real = self.buffer.task("real", capacity=real_size, fields=self._fields)
        self._latent = self.buffer.task("latent", capacity=latent_size, fields=self._fields)
        if load_from is not None and self._real.stop == 0:
            self.load(load_from)

    @property
    def obs_dim(self) -> int:
        """The size of an observation."""
        return int(self._fields["obs"].shape[0])

    @property
    def action_dim(self) -> int:
        """The size of an action."""
        return int(self._fields["actions"].shape[0])

    def __len__(self) -> int:
        return len(self._real) + len(self._latent)

    def add_samples(
        self,
        obs_feats: ArrayLike,
        actions: ArrayLike,
        next_obs_feats: ArrayLike,
        rewards: ArrayLike,
        terminals: ArrayLike,
        sample_type: str = "latent",
    ) -> None:
        """Add a batch to one pool.

        Args:
            obs_feats, actions, next_obs_feats, rewards, terminals: Arrays with the steps along axis 0.
            sample_type: The pool: "real" or "latent".
        """
        if self.immutable:
            raise mr.errors.ArgumentError("this buffer is immutable; build it with immutable=False to add")
        if sample_type not in ("real", "latent"):
            raise mr.errors.ArgumentError(f'sample_type must be "real" or "latent", not {sample_type!r}')
        self.buffer[sample_type].extend(
            obs=obs_feats, actions=actions, next_obs=next_obs_feats, rewards=rewards, terminals=terminals
        )

    def sample(self, batch_size: int, return_dict: bool = False) -> dict[str, Array]:
        """Return `batch_size` real rows, followed by as many latent ones.

        The result is always a dict, so `return_dict` is ignored.
        """
        batch = self.buffer.sample(2 * batch_size, mix={"real": 1, "latent": 1})
        return {name: batch[name] for name in self._fields}

    def save(self, location: Location) -> None:
        """Write the real pool, oldest first, as HDF5 to `location`."""
        steps = self._real.read()
        save_arrays({name: steps[name] for name in self._fields}, location, format="hdf5")
        self._say(f"Saved {len(steps['ids'])} real steps to {location}")

    def load(self, location: Location) -> None:
        """Replace the real pool with the newest rows of the HDF5 file at `location`.

        If the file is refused or cannot be stored, nothing changes.
        """
        rows = checked_rows(load_arrays(location, self._fields), self._fields, location)
        newest = slice(-(self._real.capacity or 0), None)  # Without a capacity, this takes all rows.
        self._real.end_episode()
        # The old steps go only once the new ones are stored, so that a full disk loses nothing.
        count = len(self._real.extend({name: array[newest] for name, array in rows.items()}))
        if not count:
            self._real.clear()
        elif count < len(self._real):
            capacity = self._real.capacity
            self._real.resize(count)
            self._real.resize(capacity)
        self.buffer.flush()
        self._say(f"Loaded {len(self._real)} of {len(rows['obs'])} real steps from {location}")

    def _say(self, text: str) -> None:
        if not self.silent:
            print(text)
