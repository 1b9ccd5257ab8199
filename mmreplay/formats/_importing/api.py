"""The public call for importing, which checks its arguments and runs an `ImportJob`."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmreplay._codecs.registry import canonical_codec
from mmreplay._util.arguments import Progress, checked_flag, checked_path, checked_progress, whole_number
from mmreplay.errors import ArgumentError
from mmreplay.formats._containers.file_io import Location
from mmreplay.formats._containers.images import KEEP
from mmreplay.formats._importing.job import Imported, ImportJob
from mmreplay.formats._importing.readers import ALIASES, READERS
from mmreplay.formats._importing.sources import expand_patterns
from mmreplay.formats._reading.context import ImportOptions


def import_data(
    source: Location | Sequence[Location],
    path: Location,
    *,
    task: str | None = None,
    format: str | None = None,
    map: Mapping[str, str] | None = None,
    derive_next_obs: bool = False,
    key: str | None = None,
    rows: int | None = None,
    second_axis: str | None = None,
    envs: int | None = None,
    shuffled: bool = False,
    codec: Any = None,
    append: bool = False,
    dry_run: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Imported:
    """Store data sets in a task, each wholly or not at all. The same call again does nothing.

    The reading is checked against the data first. No code from a source runs.

    In `map`, `done`, `not_done`, `episode_starts` and `episode_ends` are marks, which become the two flags.
    `derive_next_obs` drops each episode's last step, with its reward and its flag. By default `rows` is all
    but the zeros at the end. `second_axis="steps"` also says that a list's dicts are episodes. Without
    `codec`, images that are files are decoded; what a codec cannot hold gets zstd, with a note.

    Pickles, PyTorch's format from before 1.6, and one record of RLDS are read whole. All else is streamed,
    with about 10 bytes of memory a step, or 80 where rows change their order. Those rows, text tables, large
    tensors, Fortran-ordered arrays and sources on a web server go through the temporary directory, which
    `TMPDIR` chooses.

    A web server need list nothing. Of a Zarr store without consolidated metadata, only the arrays with usual
    names and those in `--map` are found. A URL's query is never stored.

    - The task remembers its sources, even after their steps are evicted or cleared. One that it has is
      skipped, and so is a copy of a local file; each `--key` of a file counts as a source. One that has
      changed in its place is refused.
    - `--append` takes any task whose fields fit, with its own names for the roles, dtypes, codecs and
      capacity. A source is gathered aside first, which needs room for it twice. The task's other writers wait
      while it is copied in.

    Args:
        source: A file, folder, URL or glob, or a list of those.
        path: The buffer, which is created if need be.
        task: The task's name. By default it comes from the source.
        format: By default it is told by the content.
        map: Our name for each array or group of theirs that has no usual one. "" leaves it out.
        derive_next_obs: Make `next_obs` from the following step's `obs`.
        key: The group inside the source that holds the data.
        rows: How many rows are filled, in a source that was allocated whole.
        second_axis: "envs" or "steps", for arrays with two leading axes; "values" if it is a step's own.
        envs: How many environments take turns in the rows. With 1, their order is taken as it is. If the
            observations jump all the same, the task gets `jumps="allow"`.
        shuffled: The rows are transitions in no order, so none is linked to another.
        codec: For the images, as in `Field`. Those that are files of that codec are stored as they are, and
            with "keep" all that are files.
        append: Add to the task if it exists. A source that it has taken in already is skipped.
        dry_run: Read and check everything, and write nothing.
        storage_options: For fsspec, such as credentials.
        progress: A function that is called with the work done so far and its total.

    Returns:
        What was understood.

    Raises:
        FormatError: The source cannot be read, or its meaning is in doubt. The message names the remedy.
        ArgumentError: The sources, or a source and the task, have different values for the attr `fps`.
        NotFoundError: There is no such source.
        ExistsError: The task exists, or a source has changed since the task took it in.

    Examples:
        >>> from mmreplay.formats import import_data
        >>> np.savez("old.npz", observations=np.eye(3), actions=[0, 1, 0], rewards=[0, 0, 1], dones=[0, 0, 1])
        >>> import_data("old.npz", "new.zarr").steps
        3
    """
    path = checked_path("path", path)
    progress = checked_progress(progress)
    if format and format not in READERS | ALIASES:
        raise ArgumentError(f"format must be one of {', '.join(READERS)}, not {format!r}")
    if second_axis not in (None, "envs", "steps", "values"):
        raise ArgumentError(f'second_axis must be "envs", "steps" or "values", not {second_axis!r}')
    options = ImportOptions(
        chosen_names=dict(map or {}),
        key=key,
        rows=None if rows is None else whole_number("rows", rows, 1),
        second_axis=second_axis,
        codec=codec if codec is None or codec == KEEP else canonical_codec(codec),
        envs=None if envs is None else whole_number("envs", envs, 1),
        is_shuffled=checked_flag("shuffled", shuffled),
        derive_next_obs=checked_flag("derive_next_obs", derive_next_obs),
    )
    if shuffled and envs:
        raise ArgumentError(
            "rows that are shuffled have no environments that take turns; give only one of the two"
        )
    with ImportJob(expand_patterns(source, storage_options), path, options, storage_options) as job:
        job.find_task(task, checked_flag("append", append))
        job.check_sources(format)
        if job.pending:
            second_pass = job.dry_run if checked_flag("dry_run", dry_run) else job.store
            second_pass(progress)
        return job.result()
