"""The public call for exporting, and putting the result in its place. `_datasets` has the writers."""

import os
import posixpath
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from errno import EEXIST
from functools import cache, partial
from typing import Any

from mmreplay._api import internal
from mmreplay._api.base.source import Source
from mmreplay._files import staging
from mmreplay._format.names import RUNTIME
from mmreplay._remote.files import RemoteFiles, open_for_writing
from mmreplay._util.arguments import Progress, checked_flag, checked_path, checked_progress
from mmreplay._util.imports import importing
from mmreplay._util.urls import checked_url, protocols, redact_url
from mmreplay.errors import ArgumentError, ExistsError
from mmreplay.formats._containers.file_io import Location
from mmreplay.formats._containers.scratch import ScratchFolder
from mmreplay.formats._datasets import d3rlpy, diffusion_policy, flat_writing, lerobot_writing, minari
from mmreplay.formats._opening import only_task, open_steps
from mmreplay.formats._writing.export import Export

# Each writer takes the export, and the path or Zarr store to write it to.
WRITERS: dict[str, Callable[[Export, Any], None]] = {
    "hdf5": flat_writing.write_hdf5,
    "npz": flat_writing.write_npz,
    "minari": minari.write,
    "diffusion-policy": diffusion_policy.write,
    "zarr": flat_writing.write_zarr,
    "lerobot": lerobot_writing.write,
    "parquet": flat_writing.write_parquet,
    "d3rlpy": d3rlpy.write,
}
# These formats cannot mark an episode that stops early, and their readers take every episode for a whole one.
_WHOLE_EPISODES = ("diffusion-policy", "lerobot")
# These formats take what follows a step from the next step of its episode.
_NEED_SUCCESSORS = (*_WHOLE_EPISODES, "d3rlpy")
_SUFFIXES = {".h5": "hdf5", ".hdf5": "hdf5", ".npz": "npz", ".zarr": "zarr", ".parquet": "parquet"}
# A folder is taken for an earlier export, and may be replaced, only if it has one of these files.
_FOLDER_MARKS = ("zarr.json", ".zgroup", "data/metadata.json", "meta/info.json")


@dataclass(frozen=True)
class Exported:
    """The result of `export_data`.

    It has the name of the `task`, the `format`, the numbers of `steps` and `episodes`, and `notes` on what
    was left out or changed. Unfinished episodes count too.
    """

    task: str
    format: str
    steps: int
    episodes: int
    notes: list[str]


def export_data(
    path: Location | Source,
    dest: Location,
    *,
    format: str | None = None,
    task: str | None = None,
    replace: bool = False,
    fps: float | None = None,
    instruction: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Exported:
    """Write a task in another library's format, episode by episode.

    - `hdf5`, `npz`: Flat arrays with D4RL's names.
    - `minari`: `minari.MinariDataset(dest + "/data")` loads the export from anywhere. For `minari list`,
      `minari show` and `load_dataset` to find it, `dest` must be Minari's own folder followed by an id, as in
      `~/.minari/datasets/lab/walker-v0`. The task must have `next_obs`. The environment's spec comes from the
      attr `env_spec` or `env_id`. Spaces are unbounded boxes, or for integers the `Discrete` that the data
      spans. Of the fields that have no role, Minari sees only `infos`.
    - `parquet`: A row a step, with `episode_index`, for pandas and Hugging Face `datasets`. Arrays and ragged
      values are lists. Complex fields are left out.
    - `d3rlpy`: HDF5 for d3rlpy 2's `ReplayBuffer.load`: only `obs`, `actions`, `rewards` and whether each
      episode terminated. A nested `obs` becomes a tuple.
    - `diffusion-policy`: Zarr v2, with `data/` and `meta/episode_ends`.
    - `lerobot`: LeRobot v3, with video.
    - `zarr`: Decoded arrays from row 0, for `xarray.open_zarr`. This one also goes to an fsspec URL.

    A field that has a role is exported as the role's standard name would be, whatever the task calls it.
    Images are decoded. In `hdf5`, `npz` and `zarr`, a ragged field becomes two arrays: `values`, with all
    items end to end, and `lengths`. Parquet stores it as lists, and the other formats leave it out. Text is
    stored in each format's own type for strings. HDF5 and npz leave out a text field that contains a NUL. npz
    pads every text to the longest, but where that would add over 1 MB and make the field eight times as
    large, it stores ragged bytes of UTF-8. The result's notes name everything that was left out.

    `.hdf5`, `.h5`, `.npz`, `.parquet` and `.zarr` imply their format. In Parquet and the two Zarr formats, a
    nested field's name is joined by dots.

    One task is written, episode by episode, however its streams interleave, and without what is discarded.
    `export_data` also takes a selection in the path's place, and cuts its episodes where steps are left out.
    `lerobot` and `diffusion-policy` hold only whole episodes: the others are left out and counted, and it is
    an error if none is whole. In the other formats, an episode that was cut or ended without a flag is marked
    as truncated, unless it is the last and the format is not Minari. Both flags are always there. Flags by
    agent give one flag a step, and are kept as `agent_terminals` and `agent_truncations`; Minari refuses
    rewards by agent. Priorities are left out. Importing an export, other than d3rlpy's, gives the same fields
    (less their codecs, and with the roles' standard names), attrs and labels again.

    For LeRobot, the frame rate is `fps` or the attr of that name, and the fields are converted like this:

    - Colour images become H.264 video, which is lossy, under `observation.images.X`. An import gives them
      back with their channels last.
    - `obs`, `obs["X"]`, `actions` and `rewards` become `observation.state`, `observation.X`, `action` and
      `next.reward`.
    - The text field that `instruction` names becomes what LeRobot calls tasks. By default that is the field
      whose name contains `instruction` or is `task`, or else the only text field. If there is no text field,
      the name of the exported task is used.
    - Other numbers and text, and both flags, keep their names. A name that is taken gets a `_` after it.
    - The names of a vector's elements become its feature's `names`, as a list.
    - `next_obs`, ragged fields and complex fields are left out.

    `timestamp` and the index columns are made anew. `meta/stats.json` has the statistics of the whole, and
    `meta/episodes` those of each episode, from which LeRobot's editing tools compute new ones.

    Args:
        path: The buffer, or a task or selection.
        dest: A file or directory. Only the format "zarr" goes to a URL.
        format: One of the formats above. By default the suffix of `dest` decides.
        task: The task's name. It may be left out if there is only one.
        replace: Whether an earlier export at `dest` may be replaced.
        fps: For LeRobot, the steps a second. It is needed unless the task has the attr `fps`.
        instruction: For LeRobot, the text field that holds the tasks. It is needed if several could.
        storage_options: Options for fsspec, such as credentials.
        progress: A function that is called with the work done so far and its total.

    Returns:
        What was written.

    Raises:
        ExistsError: `dest` exists.
        ArgumentError: The format is unknown, or cannot hold the task.
        AmbiguityError: It is not known where the episodes end, or which field is the rewards.
        DamagedError: A step does not match its checksum. Every step is checked.
        RewoundError: The buffer was rewound meanwhile. No export is left.

    Examples:
        >>> from mmreplay.formats import export_data
        >>> export_data("demo.zarr", "demo.npz").episodes
        10
    """
    url = checked_url("dest", dest).rstrip("/")
    replace = checked_flag("replace", replace)
    format = format or _SUFFIXES.get(os.path.splitext(url)[1].lower())
    if format is None or format not in WRITERS:
        raise ArgumentError(f"format must be one of {', '.join(WRITERS)}, not {format!r}")
    write = WRITERS[format]
    if format == "lerobot":
        write = partial(lerobot_writing.write, fps=fps, instruction=instruction)
    elif fps is not None or instruction is not None:
        raise ArgumentError(f"--fps and --instruction are for the format lerobot, not {format}")
    if protocols(url)[0] not in ("file", "local") and format != "zarr":
        raise ArgumentError(f"only zarr is written to a URL; export {format} to a local path")
    with (
        open_for_writing(url, storage_options) as files,
        open_steps(path, has_task_name=task is not None) as (buffer, given),
        ScratchFolder() as scratch,
    ):
        root = files.root
        if files.is_local:
            root = checked_path("dest", root)
            staging.require_apart(buffer.path, root)
        is_taken = _check_dest(files, root, replace)
        guard = internal.guard_timeline(buffer, "the export")
        shown = root if files.is_local else redact_url(url)
        only_whole = format in _WHOLE_EPISODES
        with guard:
            steps = given or only_task(buffer, task)
            if format in _NEED_SUCCESSORS and not internal.steps_of(steps).has_windows:
                raise ArgumentError(
                    f'task {steps.name!r} keeps single steps (unit="step"), and the format {format} needs '
                    "episodes; export it as hdf5, npz, parquet or zarr"
                )
            export = Export(steps, shown, checked_progress(progress), scratch, only_whole=only_whole)

        def write_to(target: Any) -> None:
            with guard:
                write(export, target)

        if files.is_local:
            _write_locally(write_to, root, replace)
        else:
            _write_zarr_to_url(write_to, files, is_taken)
        return Exported(export.task.name, format, export.step_count, len(export.episode_stops), export.notes)


def _check_dest(files: RemoteFiles, root: str, replace: bool) -> bool:
    """Return whether something is at `root` already. Refuse it unless it may be replaced."""
    kind = files.kind(root)
    if kind is None:
        return False
    if not replace:
        raise ExistsError(EEXIST, f"{files.name} exists already; choose another, or pass --replace")
    if kind == "directory" and files.listing(root):
        is_export = any(files.kind(posixpath.join(root, mark)) for mark in _FOLDER_MARKS)
        if not is_export or files.kind(posixpath.join(root, RUNTIME)):
            raise ExistsError(
                EEXIST, f"{files.name} is a buffer, or a folder of other things; it is not replaced"
            )
    return True


def _write_locally(write_to: Callable[[Any], None], path: str, replace: bool) -> None:
    """Write beside the path, and move the result there. If that move fails, an earlier export is put back."""
    with staging.stage(os.path.dirname(path)) as staged:
        write_to(staged)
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


def _write_zarr_to_url(write_to: Callable[[Any], None], files: RemoteFiles, is_taken: bool) -> None:
    """Write in place, since a URL cannot be renamed in one step. A failure removes what was written."""
    with importing():
        from mmreplay.formats._containers.zarr_store import CallbackStore

    make_folders = cache(files.make_folders)

    def read(key: str, start: int | None, end: int | None) -> bytes:
        return files.read(posixpath.join(files.root, key), start, end)

    def write(key: str, content: bytes) -> None:
        file = posixpath.join(files.root, key)
        make_folders(posixpath.dirname(file))
        files.write(file, content)

    if is_taken:
        files.remove_tree(files.root)
    try:
        with closing(CallbackStore((), files.threads, read, write)) as store:
            write_to(store)
    except BaseException:
        with suppress(Exception):
            files.remove_tree(files.root)
        raise
