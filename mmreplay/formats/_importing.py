"""Bringing a data set into a task."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from errno import EEXIST
from types import ModuleType
from typing import Any

from mmreplay._base.arguments import (
    Progress,
    checked_path,
    checked_progress,
    flag,
    whole_number,
)
from mmreplay._base.codecs.table import plainly
from mmreplay._base.urls import checked_url
from mmreplay._buffer import open
from mmreplay._format.names import escape
from mmreplay.errors import ArgumentError, ExistsError, FormatError, NotFoundError
from mmreplay.formats._containers.files import Location, decoding
from mmreplay.formats._containers.images import KEEP
from mmreplay.formats._containers.source import Source
from mmreplay.formats._conversion import storing
from mmreplay.formats._conversion.normalise import TERMINALS, normalised
from mmreplay.formats._conversion.reading import Part, Reading, attributes
from mmreplay.formats._datasets import (
    diffusion_policy,
    dreamer,
    drq,
    flat,
    lerobot,
    lists,
    minari,
    ogbench,
    robomimic,
    sb3,
    tianshou,
    torchrl,
)

# In the order in which they are tried.
READERS: dict[str, ModuleType] = {
    "torchrl": torchrl,
    "lerobot": lerobot,
    "minari": minari,
    "diffusion-policy": diffusion_policy,
    "robomimic": robomimic,
    "sb3": sb3,
    "tianshou": tianshou,
    "dreamerv3": dreamer,
    "drq": drq,
    "ogbench": ogbench,
    "lists": lists,
    "flat": flat,
}
ALIASES = {
    **dict.fromkeys(["d4rl", "d3rlpy", "hdf5", "npz", "zarr"], "flat"),
    **dict.fromkeys(["drqv2", "exorl", "dreamerv2"], "drq"),
    **dict.fromkeys(["libero", "isaac-lab"], "robomimic"),
    "umi": "diffusion-policy",
}


@dataclass(frozen=True)
class Imported:
    """Made by `import_data`: what was understood.

    Attributes:
        task, format, steps: The task's name, the source's format, and the number of steps.
        episodes, terminated: How many episodes end, and how many of those in a terminal step.
        mapping, skipped, notes: Which arrays became which fields, which were left out, and what to know.
        is_new: False if the task was there already.
    """

    task: str
    format: str
    steps: int
    episodes: int
    terminated: int
    mapping: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    is_new: bool = True


def import_data(
    source: Location,
    path: Location,
    *,
    task: str | None = None,
    format: str | None = None,
    map: Mapping[str, str] | None = None,
    derive_next_obs: bool = False,
    key: str | None = None,
    rows: int | None = None,
    second_axis: str | None = None,
    codec: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Imported:
    """Store a data set as a new task. The same call again does nothing. No code from the source runs.

    Args:
        source: A file, folder or URL.
        path: The buffer, which is created if need be.
        task: The task's name. By default it comes from the source.
        format: By default it is told by the content.
        map: Our name for each array or group of theirs that has no usual one. "" leaves it out.
        derive_next_obs: Make `next_obs` from the following step's `obs`.
        key: The group inside the source that holds the data.
        rows: How many rows are filled, in a source that was allocated whole.
        second_axis: "envs" or "steps", for arrays with two leading axes.
        codec: For the images, as in `Field`. Those that are files of that codec are stored as they are, and
            with "keep" all that are files.
        storage_options: For fsspec, such as credentials.
        progress: A function that is called with the work done so far and its total.

    Returns:
        What was understood.

    Raises:
        FormatError: The source cannot be read, or its meaning is in doubt. The message names the remedy.
        NotFoundError: There is no such source.

    Example:
        >>> from mmreplay.formats import import_data
        >>> np.savez("old.npz", observations=np.eye(3), actions=[0, 1, 0], rewards=[0, 0, 1], dones=[0, 0, 1])
        >>> import_data("old.npz", "new.zarr").steps
        3
    """
    path, show = checked_path("path", path), checked_progress(progress)
    format = ALIASES.get(format, format) if format else None
    if format is not None and format not in READERS:
        raise ArgumentError(f"format must be one of {', '.join(READERS)}, not {format!r}")
    if second_axis not in (None, "envs", "steps"):
        raise ArgumentError(f'second_axis must be "envs" or "steps", not {second_axis!r}')
    rows = None if rows is None else whole_number("rows", rows, 1)
    derive = flag("derive_next_obs", derive_next_obs)
    codec = codec if codec is None or codec == KEEP else plainly(codec)
    with Source(checked_url("source", source), storage_options) as opened:
        escape(name := _default_name(opened) if task is None else task)
        reading = Reading(opened, dict(map or {}), key, rows, second_axis, codec)
        reading.loses_rows = derive
        with decoding(opened.name, "a data set"):
            format = format or _recognised(reading)
        options = repr((sorted(reading.chosen_names.items()), derive, key, rows, second_axis))
        origin = {
            "from": os.path.basename(opened.root),
            "format": format,
            "stamp": opened.stamp(),
            "options": options,
        }
        if (earlier := _earlier(path, name, origin)) is not None:
            return earlier
        if format != "flat" and (rows or (second_axis and format != "lists")):
            raise ArgumentError(
                f"--rows and --second-axis are for flat arrays, and {opened.name} is {format}"
            )

        def parts() -> Iterator[Part]:
            with decoding(opened.name, f"a data set of the format {format}"):
                for part in READERS[format].read(reading):
                    if (part := normalised(reading, part, derive)).columns[TERMINALS].shape[0]:
                        yield part

        fields, total = storing.survey(reading, parts())
        attrs = {**reading.attrs, "imported": origin}
        counts = storing.build(
            path, name, fields, attrs, lambda new: storing.copy(reading, parts(), new, total, show)
        )
        mapping = {theirs: ours for theirs, ours in reading.mapping.items() if theirs not in reading.skipped}
        return Imported(name, format, total, *counts, mapping, reading.skipped, list(opened.notes))


def _default_name(source: Source) -> str:
    parts = [part for part in source.root.split("/") if part not in ("", "data", "main_data.hdf5", "storage")]
    return (
        re.sub(
            r"(\.(gz|bz2|xz|zip|pkl|pickle|npy|npz|h5|hdf5|zarr|parquet))+$", "", parts[-1] if parts else ""
        )
        or "data"
    )


def _recognised(reading: Reading) -> str:
    for name, reader in READERS.items():
        if reader.recognises(reading):
            return name
    content = reading.first()
    held = f"the keys {list(attributes(content))[:20]}" if attributes(content) else "no named arrays"
    raise FormatError(
        f"{reading.source.name} is no data set of a known format: it has {held}. If those are steps, "
        "name them with --map THEIRS=obs and so on"
    )


def _earlier(path: str, name: str, origin: dict[str, str]) -> Imported | None:
    try:
        buffer = open(path, "r")
    except NotFoundError:
        return None
    with buffer:
        if name not in buffer:
            return None
        if buffer[name].attrs.get("imported") != origin:
            raise ExistsError(EEXIST, f"{path} has another task {name!r} already; choose a name with --task")
        ended = buffer[name].episodes()["terminated"]
        return Imported(name, origin["format"], len(buffer[name]), len(ended), int(ended.sum()), is_new=False)
