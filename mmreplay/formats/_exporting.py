"""Writing a task in somebody else's format."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from errno import EEXIST
from typing import Any

from mmreplay._base.arguments import Progress, checked_path, checked_progress, flag
from mmreplay._base.urls import checked_url, file_system_to_write, is_local, shown
from mmreplay._buffer import Buffer, open
from mmreplay._storage import staging
from mmreplay._storage.names import RUNTIME
from mmreplay._storage.snapshot import require_apart
from mmreplay._task import Task
from mmreplay.errors import ArgumentError, ExistsError
from mmreplay.formats._containers.files import Location
from mmreplay.formats._conversion.writing import Export
from mmreplay.formats._datasets import dense_zarr, diffusion_policy, flat, minari

WRITERS: dict[str, Callable[[Export, Any], None]] = {
    "hdf5": flat.write_hdf5,
    "npz": flat.write_npz,
    "minari": minari.write,
    "diffusion-policy": diffusion_policy.write,
    "zarr": dense_zarr.write,
}
_SUFFIXES = {".h5": "hdf5", ".hdf5": "hdf5", ".npz": "npz", ".zarr": "zarr"}
_FOLDER_MARKS = ("zarr.json", ".zgroup", "data/metadata.json")


@dataclass(frozen=True)
class Exported:
    """`episodes` counts the unfinished ones too."""

    task: str
    format: str
    steps: int
    episodes: int
    notes: list[str]


def export_data(
    path: Location,
    dest: Location,
    *,
    format: str | None = None,
    task: str | None = None,
    replace: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Exported:
    """Write a task of the buffer at `path` to `dest`, episode by episode.

    `format` may be left to `dest`'s suffix, and `task` if there is only one. Only "zarr" goes to a URL.
    """
    url, replace = checked_url("dest", dest).rstrip("/"), flag("replace", replace)
    format = format or _SUFFIXES.get(os.path.splitext(url)[1].lower())
    if format is None or format not in WRITERS:
        raise ArgumentError(f"format must be one of {', '.join(WRITERS)}, not {format!r}")
    fs, place = file_system_to_write(url, storage_options)
    if not is_local(fs) and format != "zarr":
        raise ArgumentError(f"only zarr is written to a URL; export {format} to a local path")
    with open(path, "r") as buffer:
        if is_local(fs):
            require_apart(buffer.path, place := checked_path("dest", place))
        is_taken = _check_dest(fs, place, shown(url), replace)
        export = Export(_chosen(buffer, task), os.path.basename(url), checked_progress(progress))
        if is_local(fs):
            _write_here(export, WRITERS[format], place, replace)
        else:
            _write_there(export, fs, place, is_taken)
        return Exported(export.task.name, format, export.count, len(export.ends), export.notes)


def _chosen(buffer: Buffer, name: str | None) -> Task:
    if name is None and len(names := buffer.tasks) != 1:
        raise ArgumentError(f"{buffer.path} has the tasks {names[:20]}; choose one with --task")
    return buffer[buffer.tasks[0] if name is None else name]


def _check_dest(fs: Any, place: str, name: str, replace: bool) -> bool:
    """Whether something is there, which may be replaced."""
    with staging.system_calls(name):
        fs.invalidate_cache()
        if (kind := _kind(fs, place)) is None:
            return False
        if not replace:
            raise ExistsError(EEXIST, f"{name} exists already; choose another, or pass --replace")
        if kind == "directory" and fs.ls(place):
            is_export = any(_kind(fs, f"{place}/{mark}") for mark in _FOLDER_MARKS)
            if not is_export or _kind(fs, f"{place}/{RUNTIME}"):
                raise ExistsError(
                    EEXIST, f"{name} is a buffer, or a folder of other things; it is not replaced"
                )
    return True


def _kind(fs: Any, place: str) -> str | None:
    """Not by `exists`, which takes any failure for absence."""
    try:
        return str(fs.info(place)["type"])
    except (FileNotFoundError, NotADirectoryError):
        return None


def _write_here(export: Export, write: Callable[[Export, Any], None], path: str, replace: bool) -> None:
    with staging.stage(os.path.dirname(path)) as staged:
        write(export, staged)
        staging.sync_tree(staged)
        if replace and os.path.lexists(path):
            os.rename(path, f"{staged}.old")
        try:
            staging.publish(staged, path)
        except BaseException:
            with suppress(OSError):
                if not os.path.lexists(path):
                    os.rename(f"{staged}.old", path)
            raise


def _write_there(export: Export, fs: Any, place: str, is_taken: bool) -> None:
    from mmreplay.formats._containers.zarrs import store_on

    with staging.system_calls(place):
        if is_taken:
            fs.rm(place, recursive=True)
        try:
            dense_zarr.write(export, store_on(fs, place, read_only=False))
        except BaseException:
            with suppress(Exception):
                fs.rm(place, recursive=True)
            raise
