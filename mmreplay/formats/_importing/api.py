"""`import_data`, and the `ImportJob` behind it, which checks all sources before it stores any."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from errno import EEXIST
from functools import partial, reduce
from typing import Any

from mmreplay._api import internal
from mmreplay._api.buffer import open
from mmreplay._api.task import Task
from mmreplay._codecs import canonical_codec
from mmreplay._format.names import escape
from mmreplay._format.record import FIRST_SOURCE_ATTR, SOURCES_ATTR
from mmreplay._schema.fields import Field
from mmreplay._schema.roles import Roles
from mmreplay._schema.semantics import TaskSemantics, rate_to_adopt, require_same_rate
from mmreplay._util.arguments import (
    Progress,
    checked_flag,
    checked_path,
    checked_progress,
    progress_counter,
    whole_number,
)
from mmreplay._util.classes import Closing
from mmreplay._util.trees import Path, flatten, nest
from mmreplay._util.urls import redact_url
from mmreplay.errors import AmbiguityError, ArgumentError, ExistsError, FormatError, NotFoundError
from mmreplay.formats._containers.columns import KEEP
from mmreplay.formats._containers.file_io import Location
from mmreplay.formats._containers.source import ImportSource
from mmreplay.formats._importing import passes, sources
from mmreplay.formats._importing.passes import FirstPass, SourceCounts
from mmreplay.formats._importing.readers import ALIASES, READERS, detect_format, read_segments
from mmreplay.formats._importing.sources import MAX_SOURCES, SourceFingerprint, expand_patterns
from mmreplay.formats._reading.context import ImportContext, ImportOptions
from mmreplay.formats._reading.names import TERMINALS


@dataclass(frozen=True)
class Imported:
    """The result of `import_data`, which says how the sources were understood.

    Attributes:
        task, format, steps: The task's name, the source's format, and the number of steps.
        episodes, terminated: How many episodes end, and how many of those end in a terminal step.
        mapping: The name that each of the source's arrays was given.
        skipped: The reason for each array that was left out.
        notes: Messages about what the import assumed or corrected.
        is_new: False if the task had every source already. The counts are then the whole task's.
        fields: The fields that are stored, as in `Task.fields`.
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
    fields: dict[str, Any] = field(default_factory=dict)


@dataclass
class _PendingSource:
    """A source that has passed the first pass, and that the task does not have yet."""

    url: str
    context: ImportContext
    fingerprint: SourceFingerprint
    description: dict[str, str]  # It goes into the attrs if this source creates the task.
    counts: SourceCounts


class ImportJob(Closing):
    """The state of one import. Call `find_task`, `check_sources`, `store` or `dry_run`, and `result`.

    A single source stays open throughout. Several are opened one at a time, and so once for each pass.
    """

    def __init__(
        self, urls: list[str], path: str, options: ImportOptions, storage_options: Mapping[str, Any] | None
    ) -> None:
        self._urls, self._path = urls, path
        self._options, self._storage_options = options, storage_options
        self._task_name = ""
        self._may_append = False
        self._task_attrs: dict[str, Any] | None = None  # It is None if the task does not exist.
        self._task_fields: dict[Path, Field] = {}
        self._task_roles: Roles | None = None  # It is None if the task has no fields.
        self._format = ""
        self._timeline = 0  # What was read of the task holds only until the buffer is rewound.
        self._source_fields: dict[Path, Field] = {}
        self._notes: dict[str, None] = {}  # The keys are the messages. The dict serves as an ordered set.
        self.pending: list[_PendingSource] = []
        self._only_source = self._open(urls[0]) if len(urls) == 1 else None

    def close(self) -> None:
        if self._only_source:
            self._only_source.close()

    def _open(self, url: str) -> ImportSource:
        return ImportSource(url, self._storage_options, list(self._options.chosen_names))

    @contextmanager
    def _using(self, url: str) -> Iterator[ImportSource]:
        """Give the open source for one pass, and collect its notes afterwards."""
        with nullcontext(self._only_source) if self._only_source else self._open(url) as source:
            yield source
            self._notes |= source.notes

    def find_task(self, name: str | None, append: bool) -> None:
        """Choose the task's name. If the task exists, read its attrs, fields and roles.

        With `append` and no `name`, the buffer's only task is chosen, unless one is named after the source.
        """
        paths = [self._only_source.root] if self._only_source else list(map(sources.path_of, self._urls))
        self._task_name = sources.default_task_name(paths) if name is None else name
        self._may_append = append
        escape(self._task_name)  # It refuses a name that no task can have.
        try:
            buffer = open(self._path, "r")
        except NotFoundError:
            return
        with buffer:
            self._timeline = internal.timeline_of(buffer)
            tasks = buffer.tasks
            if append and name is None and tasks and self._task_name not in tasks:
                if len(tasks) > 1:
                    raise ArgumentError(f"{self._path} has the tasks {tasks[:20]}; choose one with --task")
                self._task_name = tasks[0]
            if self._task_name in buffer:
                task = buffer[self._task_name]
                self._task_attrs, self._task_fields = task.attrs, flatten(task.fields)
                self._task_roles = internal.steps_of(task).roles if self._task_fields else None

    def check_sources(self, given_format: str | None) -> None:
        """Run the first pass over each source that the task does not have yet, and add it to `pending`."""
        first_pass = FirstPass()
        attrs = self._task_attrs or {}
        listed = list(attrs.get(SOURCES_ATTR, ()))
        # A task has one frame rate, in the attr `fps`. If the task has none yet, the first source that has
        # one sets it, and the later sources must agree.
        rate_attrs, rate_owner = attrs, f"task {self._task_name!r}"
        for url in self._urls:
            with self._using(url) as source:
                context = ImportContext(**vars(self._options), source=source, source_count=len(self._urls))
                context.format = self._format = detect_format(context, given_format)
                description = sources.describe_source(context)
                if self._task_attrs is not None and not self._may_append:
                    self._require_same_import(context, description)
                    # The task came from this first source, so this call repeats an earlier one. That one may
                    # have been interrupted, so those of the other sources that the task lacks are appended.
                    self._may_append = True
                    continue
                fingerprint = SourceFingerprint.of(source, context.key)
                # Release 1 stored no fingerprints, so a source that it imported is recognised in another way.
                is_old_import = sources.was_imported_by_release_1(attrs, description, context.key)
                if is_old_import or fingerprint.is_among(listed, source.name):
                    self._notes[f"skipped {source.name}, which the task has already"] = None
                    continue
                counts = first_pass.add_source(context)
                require_same_rate(rate_attrs, context.attrs, rate_owner, source.name)
                if rate_to_adopt(rate_attrs, context.attrs):
                    rate_attrs, rate_owner = context.attrs, source.name
                self._source_fields = first_pass.fields(context)
                self.pending.append(_PendingSource(url, context, fingerprint, description, counts))
                listed.append(fingerprint)
        if len(listed) > MAX_SOURCES:
            raise ArgumentError(f"a task takes in up to {MAX_SOURCES} sources; a folder counts as one")
        if self.pending and self._task_roles:
            self._require_task_fits(self._task_roles)

    def _require_same_import(self, context: ImportContext, description: dict[str, str]) -> None:
        """Without `append`, a task that exists must have come from this source, with these options."""
        attrs, source = self._task_attrs or {}, context.source
        is_same = sources.is_first_source(attrs, description)
        # Two files on the web may have the same name, size and ETag.
        if is_same and source.is_download and attrs.get(SOURCES_ATTR):
            is_same = SourceFingerprint.of(source, context.key).is_among(attrs[SOURCES_ATTR], source.name)
        if not is_same:
            raise ExistsError(
                EEXIST,
                f"{self._path} has another task {self._task_name!r} already, or its source or options have "
                "changed; choose a name with --task, or pass --append",
            )

    def _require_task_fits(self, roles: Roles) -> None:
        """Refuse the sources if the existing task has other fields, or would cut their episodes at jumps."""
        name = self._task_name
        passes.require_fields_fit(self.pending[0].context, self._source_fields, roles, name)
        task_cuts_at_jumps = bool(roles.cutting_successions())
        for pending in self.pending:
            if pending.context.semantics.jumps == "allow" and task_cuts_at_jumps:
                raise ArgumentError(
                    f"the observations in {redact_url(pending.url)} jump from step to step, and task "
                    f"{name!r} cuts its episodes at jumps. Choose another task with --task, or first call "
                    f'buffer.task({name!r}, jumps="allow")'
                )

    def _reopen_pending(self) -> Iterator[_PendingSource]:
        """Yield each pending source while it is open for the second pass."""
        for pending in self.pending:
            with self._using(pending.url) as source:
                if source.stamp() != pending.fingerprint.stamp:
                    raise FormatError(f"{source.name} changed while it was read")
                pending.context.source = source
                yield pending

    def dry_run(self, advance: Callable[[int], None]) -> None:
        """Run the second pass for a dry run: read every value, and store none."""
        for pending in self._reopen_pending():
            for segment in read_segments(pending.context):
                for block in passes.read_blocks(segment, self._source_fields):
                    advance(len(block[TERMINALS]))

    def store(self, advance: Callable[[int], None]) -> None:
        """Run the second pass: store each pending source wholly or not at all."""
        path, name = self._path, self._task_name
        exists = self._task_attrs is not None
        if exists and not self._task_fields:
            with open(path, "r+") as buffer:
                internal.set_semantics(buffer[name], self._semantics())
                internal.declare_fields(buffer[name], self._source_fields)
                self._task_roles = internal.steps_of(buffer[name]).roles
        for pending in self._reopen_pending():
            fill = partial(self._fill, pending, advance)
            if not exists:
                about_source = {FIRST_SOURCE_ATTR: pending.description, SOURCES_ATTR: [pending.fingerprint]}
                attrs = pending.context.attrs | about_source
                internal.create_task_atomically(path, name, self._source_fields, attrs, fill)
                exists = True
            elif not internal.append_atomically(
                path, name, self._timeline, partial(self._attrs_with, pending), fill
            ):
                note = f"skipped {redact_url(pending.url)}, which another import has added meanwhile"
                self._notes[note] = None
                pending.counts = SourceCounts()

    def _semantics(self) -> TaskSemantics:
        """Return the roles and jumps that the task has, or that a new one takes from its sources."""
        if self._task_roles:
            return self._task_roles.semantics
        return reduce(TaskSemantics.updated, (pending.context.semantics for pending in self.pending))

    def _fill(self, pending: _PendingSource, advance: Callable[[int], None], staged: Task) -> None:
        """Store one source's steps in an empty task that is staged beside the real one."""
        internal.set_semantics(staged, self._semantics())
        passes.store_segments(pending.context, self._source_fields, staged, pending.counts, advance)

    def _attrs_with(self, pending: _PendingSource, attrs: dict[str, Any]) -> dict[str, Any] | None:
        """Return the task's attrs with this source listed, or None if another import has added it by now."""
        listed, source_name = attrs.get(SOURCES_ATTR, []), redact_url(pending.url)
        if pending.fingerprint.is_among(listed, source_name):
            return None
        require_same_rate(attrs, pending.context.attrs, f"task {self._task_name!r}", source_name)
        rate = rate_to_adopt(attrs, pending.context.attrs)
        return attrs | rate | {SOURCES_ATTR: [*listed, pending.fingerprint]}

    def result(self) -> Imported:
        """Say what was imported. If no source was new, count the steps and episodes of the whole task."""
        counts = [pending.counts for pending in self.pending] or [self._count_task()]
        contexts = [pending.context for pending in self.pending]
        skipped = {name: reason for context in contexts for name, reason in context.skipped.items()}
        mapping = {theirs: ours for context in contexts for theirs, ours in context.mapping.items()}
        return Imported(
            self._task_name,
            self._format,
            steps=sum(each.steps for each in counts),
            episodes=sum(each.episodes for each in counts),
            terminated=sum(each.terminated for each in counts),
            mapping={theirs: ours for theirs, ours in mapping.items() if theirs not in skipped},
            skipped=skipped,
            notes=list(self._notes),
            is_new=bool(self.pending),
            fields=nest((self._task_fields or self._source_fields).items()),
        )

    def _count_task(self) -> SourceCounts:
        with open(self._path, "r") as buffer:
            task = buffer[self._task_name]
            counts = SourceCounts(steps=len(task))
            with suppress(AmbiguityError):  # If the ends of episodes are in doubt, none are counted.
                terminated = task.episodes()["terminated"]
                counts.episodes, counts.terminated = len(terminated), int(terminated.sum())
        return counts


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
    """Store other libraries' data sets in a task. Each source is stored completely or not at all.

    Before anything is written, the order of the rows and their flags are checked against the observations.
    `help(mmreplay.formats)` describes that check, and how each format is read. No code from a source runs.

    The task remembers its sources, even after their steps are evicted or cleared. A source that it has
    imported before is skipped, and so is a copy of such a local file. Repeating a call therefore does
    nothing. A source that has changed since it was imported from the same location is refused. Each `key` of
    a file counts as a source of its own.

    With `append`, the task may be any whose fields fit the source. The task keeps its own names for the
    roles, and its dtypes, codecs and capacity. Each source is first written to a temporary task, so the disk
    needs room for it twice. The task's other writers wait while the steps are copied from there.

    Pickles and PyTorch's files from before version 1.6 are read into memory whole, and RLDS is read one
    record at a time. Everything else is streamed. That takes about 10 bytes of memory a step, or 80 if the
    rows must be reordered. Reordered rows, text tables, large tensors, Fortran-ordered arrays and sources on
    a web server are copied to the temporary directory, which you can choose with `TMPDIR`.

    A source on a web server is read without listing its folders. So if it is a Zarr store without
    consolidated metadata, only the arrays with usual names and those in `map` are found. A URL's query string
    is never stored.

    Args:
        source: A file, folder, URL or glob pattern, or a list of those.
        path: The buffer, which is created if it does not exist.
        task: The task's name. By default the task is named after the source.
        format: The source's format. By default it is detected from the content.
        map: A dict from the source's name of an array or group to the name that it should get. Usual
            names are recognised without it. The new name "" leaves the array out. An array that gets the
            name `done`, `not_done`, `episode_starts` or `episode_ends` is not stored itself, but is
            converted to `terminals` and `truncations`.
        derive_next_obs: Make `next_obs` from the following step's `obs`. Each episode's last step has no
            following step, so it is dropped, together with its reward and its flag.
        key: The group inside the source that holds the data.
        rows: How many rows hold steps, if the source's arrays were allocated larger. By default only the
            rows of zeros at the end are left out.
        second_axis: What the arrays' second axis is. "envs" means (steps, environments), and "steps" means
            (episodes, steps). "values" means that the axis belongs to one step's value. For a list of
            dicts, "steps" says that each dict is an episode.
        envs: How many environments take turns in the rows. With 1, the rows keep their order. If the
            observations jump in the order that you have stated, the task gets `jumps="allow"`.
        shuffled: Whether the rows are transitions in no order. No step is then linked to another.
        codec: The codec for fields of images, as in `Field`. A source may hold its images as JPEG or PNG
            files, which by default are decoded. They are stored unchanged if `codec` is their own format,
            or is "keep". A field that the codec cannot hold gets zstd instead, and a note says so.
        append: Add the steps to the task if it exists.
        dry_run: Read and check everything, and write nothing.
        storage_options: Options for fsspec, such as credentials.
        progress: A function that is called with the work done so far and its total.

    Returns:
        The counts of steps and episodes, the name that each array was given, and notes on what was assumed.

    Raises:
        FormatError: The source cannot be read, or its meaning is in doubt. The message names the remedy.
        ArgumentError: An argument is invalid, or does not apply to this source. It is also raised if the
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
            second_pass(progress_counter(progress, sum(pending.counts.steps for pending in job.pending)))
        return job.result()
