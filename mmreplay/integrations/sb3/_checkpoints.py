"""A callback that saves a model together with its buffer, and restores the two."""

import io
import os
import pickle
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from mmreplay._api import internal
from mmreplay._api.buffer import Buffer, open
from mmreplay._format.checkpoint import USER_FILES
from mmreplay._format.manifest import Manifest
from mmreplay._util.arguments import checked_path, whole_number
from mmreplay._util.classes import PicklesByPublicName
from mmreplay._util.urls import checked_url, redact_url
from mmreplay.errors import ArgumentError, FormatError
from mmreplay.integrations.sb3._buffer import DiskReplayBuffer
from mmreplay.integrations.sb3._old_checkpoints import MODEL_RECORD, newest_snapshot, restore_old_checkpoint

_Model = TypeVar("_Model", bound=OffPolicyAlgorithm)

_MODEL = "model.zip"
_STATISTICS = "vec_normalize.pkl"
# A run's first checkpoint has only this empty file. It has no model, so that a script which fails early and
# is corrected builds its model anew.
_START = "start"
_OWN_FILES = {f"{USER_FILES}/{_MODEL}", f"{USER_FILES}/{_START}", MODEL_RECORD}


class Checkpoints(BaseCallback, metaclass=PicklesByPublicName):
    """A callback that saves the model and its `DiskReplayBuffer` now and then, and when training ends.

    It calls `Buffer.checkpoint` with the model as the file "model.zip", so the two cannot come apart.

    Args:
        dest: The directory or URL that each checkpoint is sent to. It survives the loss of the buffer.
        every: The number of steps between two checkpoints.
        keep: How many of the newest checkpoints to keep.
        storage_options: Options for fsspec, such as credentials.
    """

    def __init__(
        self,
        dest: str | os.PathLike[str],
        every: int,
        *,
        keep: int = 2,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        text = checked_url("dest", dest)
        self._dest = text if "://" in text else checked_path("dest", text)
        self._every = whole_number("every", every, 1)
        self._keep = whole_number("keep", keep, 1)
        self._storage_options = storage_options
        self._saved_at = 0
        self.stopping = False

    def stop(self, *_: object) -> None:
        """Have `learn` save and return at its next step.

        Every later `learn` does the same, until you set `stopping` to False. The method ignores its
        arguments, `_`, so that it may serve as a signal handler.
        """
        self.stopping = True

    def _on_training_start(self) -> None:
        """Refuse a `dest` that belongs to another run. If it has no checkpoint yet, take the first."""
        uid = internal.uid_of(self._buffer())  # This also refuses a model that has a stock buffer.
        owner = self._owner()
        if owner is None:
            self._checkpoint({_START: b""})
        elif owner != uid:
            raise ArgumentError(
                f"{redact_url(self._dest)} holds the checkpoints of another run, which this one would "
                "displace; restore from it, or use another place"
            )
        self._saved_at = self.model.num_timesteps

    def _on_step(self) -> bool:
        return not self.stopping

    def _on_rollout_start(self) -> None:
        # Saving in `_on_step` would be wrong: there the model has counted a step that the buffer still lacks.
        if self.model.num_timesteps - self._saved_at >= self._every:
            self._save()

    def _on_training_end(self) -> None:
        if self.stopping:
            # The environments have made a step that the model has not seen, so the next `learn` must reset.
            self.model._last_obs = None  # noqa: SLF001 (SB3's own way to ask for a reset)
        self._save()

    def _buffer(self) -> Buffer:
        replay = getattr(self.model, "replay_buffer", None)
        if not isinstance(replay, DiskReplayBuffer):
            raise ArgumentError("Checkpoints needs a model with replay_buffer_class=DiskReplayBuffer")
        return replay.buffer

    def _save(self) -> None:
        model = io.BytesIO()
        self.model.save(model)
        normalizer = self.model.get_vec_normalize_env()
        names = ("obs_rms", "ret_rms")
        statistics = {name: getattr(normalizer, name) for name in names if hasattr(normalizer, name)}
        self._checkpoint({_MODEL: model.getvalue(), _STATISTICS: pickle.dumps(statistics)})
        self._saved_at = self.model.num_timesteps

    def _checkpoint(self, files: dict[str, bytes]) -> None:
        self._buffer().checkpoint(
            files, keep=self._keep, backup=self._dest, storage_options=self._storage_options
        )

    def _newest_at_dest(self) -> tuple[int, Manifest] | None:
        """Return the number and the manifest of the newest backup that this class has made."""
        return internal.newest_backup(
            self._dest, self._storage_options, lambda manifest: not _OWN_FILES.isdisjoint(manifest.files)
        )

    def _owner(self) -> str | None:
        """Return the uid of the buffer that has checkpoints at `dest`, if one has."""
        if newest := self._newest_at_dest():
            return newest[1].buffer_uid
        if snapshot := newest_snapshot(self._dest):
            with open(snapshot, "r") as buffer:
                return internal.uid_of(buffer)
        return None

    def restore(
        self, algorithm: type[_Model], env: Any, path: str | os.PathLike[str], **options: Any
    ) -> _Model | None:
        """Go back to the newest checkpoint. This unpickles the model, so use only checkpoints that you trust.

        If the model cannot be loaded, the buffer stays as it is.

        Args:
            algorithm: The model's class, such as `SAC`.
            env: The environment. A `VecNormalize` in it gets its statistics back.
            path: The buffer's directory. The buffer is rewound, or fetched from `dest` if it is missing.
            options: They are passed on to `algorithm.load`.

        Returns:
            The model, or None if none was saved yet. If a run was killed before it saved one, the buffer
            goes back to where that run began.

        Raises:
            ArgumentError: `env` does not fit the model, or `path` has the steps of another run.
        """
        path = checked_path("path", path)
        load = partial(_load_model, algorithm, env, path, options)
        if newest := self._newest_at_dest():
            number, manifest = newest
            if manifest.checkpoint_id is not None:
                return self._rewind(manifest.checkpoint_id, path, load)
            return restore_old_checkpoint(self._dest, number, self._storage_options, path, load)
        if snapshot := newest_snapshot(self._dest):
            return restore_old_checkpoint(snapshot, None, None, path, load)
        if internal.newest_backup(self._dest, self._storage_options, lambda _: True):
            raise FormatError(f"the backups at {redact_url(self._dest)} hold no model; use another place")
        return None

    def _rewind(
        self, checkpoint_id: str, path: str, load: Callable[[bytes, dict[str, Any]], _Model]
    ) -> _Model | None:
        """Load a checkpoint's model if it has one, and then take the buffer at `path` back to it."""
        with open(path) as buffer:
            model = None
            for each in buffer.checkpoints(self._dest, storage_options=self._storage_options):
                if each.id == checkpoint_id and _MODEL in each.files:
                    model = load(
                        each.files[_MODEL].read_bytes(), pickle.loads(each.files[_STATISTICS].read_bytes())
                    )
            buffer.rewind(checkpoint_id, backup=self._dest, storage_options=self._storage_options)
        return model


def _load_model(
    algorithm: type[_Model],
    env: Any,
    path: str,
    options: dict[str, Any],
    content: bytes,
    statistics: dict[str, Any],
) -> _Model:
    """Load the model from its zip file's `content`, and point it to the buffer at `path`. Open no buffer."""
    normalizer = unwrap_vec_normalize(env) if isinstance(env, VecEnv) else None
    if statistics and normalizer is None:
        raise ArgumentError("the model was trained with VecNormalize; wrap env in one")
    model = algorithm.load(io.BytesIO(content), env, **options)
    if normalizer is not None:
        vars(normalizer).update(statistics)
    model.replay_buffer_kwargs["path"] = path
    if isinstance(model.replay_buffer, DiskReplayBuffer):
        model.replay_buffer.path = path
    if model.seed is not None:
        model.set_random_seed(model.seed + model.num_timesteps)  # Or it would repeat its first episodes.
    return model
