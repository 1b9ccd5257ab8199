"""`import_data`, which runs an `ImportJob`, and adds advice if that is refused."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmreplay._util.arguments import Progress, checked_flag, checked_path, checked_progress, progress_counter
from mmreplay.errors import ArgumentError
from mmreplay.formats._containers.file_io import Location
from mmreplay.formats._importing.advice import add_advice
from mmreplay.formats._importing.job import Imported, ImportJob
from mmreplay.formats._importing.readers import ALIASES, READERS
from mmreplay.formats._importing.sources import as_urls, expand_patterns
from mmreplay.formats._reading.layout import SourceLayout
from mmreplay.formats._refusals import RefusalError


def import_data(
    source: Location | Sequence[Location],
    path: Location,
    *,
    task: str | None = None,
    format: str | None = None,
    map: Mapping[str, str] | None = None,
    derive_next_obs: bool = False,
    key: str | None = None,
    rows: int | str | None = None,
    oldest: int | str | None = None,
    second_axis: str | None = None,
    envs: int | str | None = None,
    relink: bool = False,
    shuffled: bool = False,
    episodes: int | str | Sequence[int | str] | None = None,
    last_obs: str | None = None,
    shift: Mapping[str, int] | None = None,
    padding: str | None = None,
    text: str | Sequence[str] | None = None,
    ragged: str | Sequence[str] | None = None,
    bgr: str | Sequence[str] | None = None,
    codec: Any = None,
    append: bool = False,
    dry_run: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Imported:
    """Store other libraries' data sets in a task. Each source is stored completely or not at all.

    The arguments from `format` to `codec` describe the source's layout. What you leave out is proposed from
    the source's names and values, and the result's `layout` has the whole description. The manual's page
    "Importing files from your own code" has examples of each. No code from a source runs.

    The task remembers its sources, even after their steps are evicted or cleared. A source that it has
    imported before is skipped, and so is a copy of such a local file. Repeating a call therefore does
    nothing. A source that has changed since it was imported from the same location is refused. Each `key` of
    a file counts as a source of its own.

    With `append`, the task may be any whose fields fit the source. The task keeps its own names for the
    roles, and its dtypes, codecs and capacity. Each source is first written to a temporary task, so the disk
    needs room for it twice. The task's other writers wait while the steps are copied from there.

    Pickles, JSON documents and PyTorch's files from before version 1.6 are read into memory whole, and RLDS
    one record at a time. Everything else is streamed. That takes about 10 bytes of memory a step, or 80 if
    the rows must be reordered. Reordered rows, text tables, large tensors, Fortran-ordered arrays and sources
    on a web server are copied to the temporary directory, which you can choose with `TMPDIR`.

    A source on a web server is read without listing its folders. So if it is a Zarr store without
    consolidated metadata, only the arrays with usual names and those in `map` are found. A URL's query string
    is never stored.

    Args:
        source: A file, folder, URL or glob pattern, or a list of those.
        path: The buffer, which is created if it does not exist.
        task: The task's name. By default the task is named after the source.
        format: The source's format. By default it is detected from the content.
        map: A dict from the source's name of an array or group to the name that it should get. The former
            may be a path, a position such as "0" or "0:4", several names with commas or a `*`, or a pattern
            such as "states_{episode}". The new name "" leaves the array out. An array that is named `done`,
            `not_done`, `episode_starts` or `episode_ends` is converted to `terminals` and `truncations`.
        derive_next_obs: Make `next_obs` from the following step's `obs`. Each episode's last step has no
            following step, so it is dropped, together with its reward and its flag.
        key: The group or list that holds the steps. With "{episode}" in it, each match is a group of steps.
        rows: How many rows are written: a number, the name of one in the file, or "nonzero".
        oldest: The row at which a full ring begins: a number, or the name of one in the file.
        second_axis: "envs" for arrays of (steps, environments), "steps" for (episodes, steps), "batches" for
            rows that hold runs of steps, or "values" if the axis belongs to one step's value.
        envs: How many environments take turns in the rows, or the name of the array that tells them apart.
            With 1, the rows keep their order. If observations jump in that order, the task allows jumps.
        relink: Put the rows in the order in which `next_obs` leads to `obs`.
        shuffled: Whether the rows are transitions in no order. No step is then linked to another.
        episodes: What ends episodes besides the flags: one or several of "file", "group", "jumps", a length,
            "numbers=NAME", "counter=NAME", "starts=NAME", "ends=NAME", "lasts=NAME" and "lengths=NAME".
            "flags" says that nothing else does.
        last_obs: The array that has each episode's last observation, or "row" if its last row has only that.
        shift: A dict from a flag's name to -1 or 1, which moves it to the row before or the row after.
        padding: Drop the "zeros" at the end of each episode's room, or the "repeats" of its last row.
        text, ragged: The arrays to store as text, and those to store with a first axis of any length.
        bgr: The arrays or groups of images whose red and blue are to be swapped.
        codec: The codec for fields of images, as in `Field`. A source may hold its images as JPEG or PNG
            files, which by default are decoded. They are stored unchanged if `codec` is their own format,
            or is "keep". A field that the codec cannot hold gets zstd instead, and a note says so.
        append: Add the steps to the task if it exists.
        dry_run: Read and check everything, and write nothing.
        storage_options: Options for fsspec, such as credentials.
        progress: A function that is called with the work done so far and its total.

    Returns:
        The counts of steps and episodes, the layout, and what was assumed or could not be checked.

    Raises:
        FormatError: The source cannot be read, or its meaning is in doubt. The message has the cause, and
            then commands that were tried on the source, or else the source's tree.
        ArgumentError: An argument is invalid, or has no effect on this source. It is also raised if the
            frame rates (the attr `fps`) of the sources and the task differ, or if a source needs
            `jumps="allow"` and the existing task cuts its episodes at jumps.
        NotFoundError: There is no such source.
        ExistsError: The task came from another source or with other options, and `append` is not set. Or a
            source has changed since it was imported.
        RewoundError: The buffer was rewound meanwhile. Repeat the call to add what the task now lacks.

    Examples:
        >>> from mmreplay.formats import import_data
        >>> np.savez("old.npz", observations=np.eye(3), actions=[0, 1, 0], rewards=[0, 0, 1], dones=[0, 0, 1])
        >>> import_data("old.npz", "new.zarr").steps
        3
    """
    arguments = locals()
    layout = SourceLayout.of_arguments(**{name: arguments[name] for name in vars(SourceLayout())})
    path, progress = checked_path("path", path), checked_progress(progress)
    append, dry_run = checked_flag("append", append), checked_flag("dry_run", dry_run)
    if format and format not in READERS | ALIASES:
        raise ArgumentError(f"format must be one of {', '.join(READERS)}, not {format!r}")
    with ImportJob(expand_patterns(source, storage_options), path, layout, storage_options) as job:
        job.find_task(task, append)
        try:
            job.check_sources()
            if job.pending:
                second_pass = job.dry_run if dry_run else job.store
                second_pass(progress_counter(progress, sum(pending.counts.steps for pending in job.pending)))
        except RefusalError as refusal:
            job.find_task(task, append)  # Some sources may have been stored by now.
            others = {name: arguments[name] for name in ("task", "append", "dry_run") if arguments[name]}
            add_advice(refusal, job, [*as_urls(source), path], others)
            raise
        return job.result()
