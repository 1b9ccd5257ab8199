"""Reads the checkpoints that `Checkpoints` stored in releases 1 and 2.

Each is a snapshot or a plain backup of the buffer, with one more task. The rows of that task are a pickle of
the model's zip file and the statistics of `VecNormalize`, padded with zeros.
"""

import os
import pickle
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from mmreplay._api.restore import restore
from mmreplay._files import staging
from mmreplay._format.names import ZARR_JSON

_T = TypeVar("_T")

_TASK = "model checkpoint"
MODEL_RECORD = f"{_TASK}/{ZARR_JSON}"  # A backup that has this file is such a checkpoint.
_SNAPSHOT = re.compile(r"checkpoint-(\d{6,})\.zarr", re.ASCII)


def newest_snapshot(dest: str) -> str | None:
    """Return the path of the newest checkpoint-NNNNNN.zarr, if `dest` is a local folder that has one."""
    folder = dest.removeprefix("file://")
    matches = filter(None, map(_SNAPSHOT.fullmatch, os.listdir(folder) if os.path.isdir(folder) else ()))
    newest = max(matches, key=lambda match: int(match[1]), default=None)
    return None if newest is None else os.path.join(folder, newest[0])


def restore_old_checkpoint(
    source: str,
    number: int | None,
    storage_options: Mapping[str, Any] | None,
    path: str,
    load: Callable[[bytes, dict[str, Any]], _T],
) -> _T:
    """Return `load(model's zip, statistics)`, and only if that succeeds replace the buffer at `path`."""
    with staging.stage(os.path.dirname(path)) as staged:
        with restore(source, staged, number=number, storage_options=storage_options) as buffer:
            model = load(*pickle.loads(buffer[_TASK].read()["bytes"].tobytes()))
            buffer.drop(_TASK)
        restore(staged, path, replace=True).close()
    return model
