"""A callback that saves a model together with its buffer, and restores the two."""

import io
import os
import pickle
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from mmreplay._api import internal
from mmreplay._api.buffer import Buffer, open
from mmreplay._api.restore import restore
from mmreplay._files import staging
from mmreplay._util.arguments import checked_path, whole_number
from mmreplay._util.classes import PicklesByPublicName
from mmreplay._util.urls import checked_url
from mmreplay.errors import ArgumentError
from mmreplay.integrations.sb3._buffer import DiskReplayBuffer

_Model = TypeVar("_Model", bound=OffPolicyAlgorithm)

# While a checkpoint is made, the buffer has a task of this name. Its rows hold the pickled model.
_TASK = "model checkpoint"
_ROW_BYTES = 4096  # The last row is padded with zeros, which `pickle.loads` ignores.
_SNAPSHOT = re.compile(r"checkpoint-(\d{6,})\.zarr", re.ASCII)


class Checkpoints(BaseCallback, metaclass=PicklesByPublicName):
    """A callback that saves the model and its `DiskReplayBuffer` now and then, and when training ends.

    The model goes into a task of the buffer, so the two are saved in one step and cannot come apart.

    Args:
        dest: A local directory for snapshots, which are named checkpoint-000001.zarr and so on; or a URL,
            such as "file:///shared/run", for backups. In either, the model is the task "model checkpoint".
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
        self._is_url = "://" in text
        self._dest = text if self._is_url else checked_path("dest", text)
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
        """Check `dest`, and refuse a directory that has the snapshots of another buffer."""
        self._require_right_spelling()
        uid = internal.uid_of(self._buffer())  # This also refuses a model that has a stock buffer.
        if not self._is_url:
            for number in self._snapshot_numbers():
                with open(self._snapshot_path(number), "r") as earlier:
                    if internal.uid_of(earlier) != uid:
                        raise ArgumentError(
                            f"{self._dest} holds the checkpoints of another run, which this one would "
                            "displace; restore from it, or use another place"
                        )
        self._saved_at = self.model.num_timesteps

    def _require_right_spelling(self) -> None:
        """Refuse a folder of backups that is given as a path, and one of snapshots that is given as a URL.

        Such a folder would seem to hold no checkpoint, and the run would start anew.
        """
        folder = self._dest.removeprefix("file://")
        if not self._is_url and os.path.isdir(os.path.join(folder, "manifests")):
            raise ArgumentError(f"{folder} holds backups, not snapshots; pass it as 'file://{folder}'")
        if self._is_url and os.path.isdir(folder) and any(map(_SNAPSHOT.fullmatch, os.listdir(folder))):
            raise ArgumentError(f"{folder} holds snapshots, not backups; pass it without file://")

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
        """Put the model into the buffer as a task, take a snapshot or a backup, and drop that task again."""
        buffer = self._buffer()
        model = io.BytesIO()
        self.model.save(model)
        normalizer = self.model.get_vec_normalize_env()
        names = ("obs_rms", "ret_rms")
        statistics = {name: getattr(normalizer, name) for name in names if hasattr(normalizer, name)}
        content = pickle.dumps((model.getvalue(), statistics))
        rows = np.frombuffer(content + bytes(-len(content) % _ROW_BYTES), np.uint8).reshape(-1, _ROW_BYTES)
        if _TASK in buffer:  # A process was killed during its checkpoint.
            buffer.drop(_TASK)
        buffer.task(_TASK).extend(bytes=rows)
        try:
            if self._is_url:
                buffer.backup(self._dest, keep=self._keep, storage_options=self._storage_options)
            else:
                self._snapshot(buffer)
        finally:
            buffer.drop(_TASK)
        self._saved_at = self.model.num_timesteps

    def _snapshot(self, buffer: Buffer) -> None:
        """Take the next snapshot, and delete all but the newest `keep`."""
        numbers = self._snapshot_numbers()
        numbers.append(max(numbers, default=0) + 1)
        buffer.snapshot(self._snapshot_path(numbers[-1]))
        for number in numbers[: -self._keep]:
            # It is renamed first, so that a kill cannot leave a half-deleted snapshot.
            with staging.stage(self._dest) as doomed:
                os.rename(self._snapshot_path(number), doomed)

    def _snapshot_path(self, number: int) -> str:
        return os.path.join(self._dest, f"checkpoint-{number:06}.zarr")

    def _snapshot_numbers(self) -> list[int]:
        names = os.listdir(self._dest) if os.path.lexists(self._dest) else []
        return sorted(int(match[1]) for match in map(_SNAPSHOT.fullmatch, names) if match)

    def restore(
        self, algorithm: type[_Model], env: Any, path: str | os.PathLike[str], **options: Any
    ) -> _Model | None:
        """Go back to the newest checkpoint. This unpickles the model, so use only checkpoints that you trust.

        Args:
            algorithm: The model's class, such as `SAC`.
            env: The environment. A `VecNormalize` in it gets its statistics back.
            path: The buffer's directory. The checkpoint's buffer replaces what is there.
            options: They are passed on to `algorithm.load`.

        Returns:
            The model, or None if there is no checkpoint yet.
        """
        self._require_right_spelling()
        if self._is_url:
            source = self._dest
            # A newer backup may have been made in another way, and hold no model.
            number = internal.newest_backup_with(_TASK, source, self._storage_options, content="model")
            if number is None:
                return None
        elif numbers := self._snapshot_numbers():
            source, number = self._snapshot_path(numbers[-1]), None
        else:
            return None
        with restore(
            source, path, replace=True, number=number, storage_options=self._storage_options
        ) as buffer:
            content, statistics = pickle.loads(buffer[_TASK].read()["bytes"].tobytes())
            buffer.drop(_TASK)
        if statistics:
            normalizer = unwrap_vec_normalize(env) if isinstance(env, VecEnv) else None
            if normalizer is None:
                raise ArgumentError("the model was trained with VecNormalize; wrap env in one")
            vars(normalizer).update(statistics)
        model = algorithm.load(io.BytesIO(content), env, **options)
        model.replay_buffer_kwargs["path"] = buffer.path
        if isinstance(model.replay_buffer, DiskReplayBuffer):
            model.replay_buffer.path = buffer.path
        if model.seed is not None:
            model.set_random_seed(model.seed + model.num_timesteps)  # Or it would repeat its first episodes.
        return model
