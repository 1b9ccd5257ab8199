"""One call of `import_data`: all of its sources are checked, and then each is stored."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from errno import EEXIST
from functools import partial, reduce
from typing import Any

from mmreplay._api import internal
from mmreplay._api.base.private_access import declare_fields, set_meaning
from mmreplay._api.buffer import open
from mmreplay._api.task import Task
from mmreplay._format.names import escape
from mmreplay._format.record import FIRST_SOURCE_ATTR, SOURCES_ATTR
from mmreplay._schema.attrs import rate_to_adopt, require_same_rate
from mmreplay._schema.fields import Field
from mmreplay._schema.meaning import Meaning
from mmreplay._schema.roles import Roles
from mmreplay._util.arguments import Progress, progress_counter
from mmreplay._util.classes import Closing
from mmreplay._util.trees import Path, flatten, nest
from mmreplay._util.urls import redact_url
from mmreplay.errors import AmbiguityError, ArgumentError, ExistsError, FormatError, NotFoundError
from mmreplay.formats._containers.source import ImportSource
from mmreplay.formats._importing import sources, storing
from mmreplay.formats._importing.first_pass import FirstPass, SourceCounts
from mmreplay.formats._importing.readers import detect_format, read_segments
from mmreplay.formats._importing.sources import MAX_SOURCES, SourceFingerprint
from mmreplay.formats._reading.context import ImportContext, ImportOptions
from mmreplay.formats._reading.normalize import TERMINALS


@dataclass(frozen=True)
class Imported:
    """Made by `import_data`: what was understood.

    Attributes:
        task, format, steps: The task's name, the source's format, and the number of steps.
        episodes, terminated: How many episodes end, and how many of those in a terminal step.
        mapping, skipped, notes: Which arrays became which fields, which were left out, and what to know.
        is_new: False if the task had every source already. The counts are then the whole task's.
        fields: What is stored, as in `Task.fields`.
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
    format: str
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
        self._source_fields: dict[Path, Field] = {}
        self._notes: dict[str, None] = {}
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
        """Settle the task's name, and look at the task if it exists."""
        paths = (
            [self._only_source.root] if self._only_source else [sources.path_of(url) for url in self._urls]
        )
        self._task_name = sources.default_task_name(paths) if name is None else name
        self._may_append = append
        escape(self._task_name)  # It refuses a name that no task can have.
        try:
            buffer = open(self._path, "r")
        except NotFoundError:
            return
        with buffer:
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
        # Every source must have the rate of the first that has one, be that the task or a source.
        rate_attrs, rate_owner = attrs, f"task {self._task_name!r}"
        for url in self._urls:
            with self._using(url) as source:
                is_one_of_several = self._only_source is None
                context = ImportContext(
                    **vars(self._options), source=source, is_one_of_several=is_one_of_several
                )
                format = self._format = detect_format(context, given_format)
                description = sources.describe_source(context, format)
                if self._task_attrs is not None and not self._may_append:
                    self._require_same_import(context, description, attrs)
                    self._may_append = True  # It goes on with a call that may have been cut short.
                    continue
                fingerprint = SourceFingerprint.of(source, context.key)
                is_first = sources.is_unlisted_first_source(attrs, description, context.key)
                if is_first or fingerprint.is_among(listed, source.name):
                    self._notes[f"skipped {source.name}, which the task has already"] = None
                    continue
                counts = first_pass.add_source(context, read_segments(context, format))
                require_same_rate(rate_attrs, context.attrs, rate_owner, source.name)
                if rate_to_adopt(rate_attrs, context.attrs):
                    rate_attrs, rate_owner = context.attrs, source.name
                self._source_fields = first_pass.fields(context)
                self.pending.append(_PendingSource(url, context, format, fingerprint, description, counts))
                listed.append(fingerprint)
        if len(listed) > MAX_SOURCES:
            raise ArgumentError(f"a task takes in up to {MAX_SOURCES} sources; a folder counts as one")
        if self.pending and self._task_roles:
            self._require_task_fits(self._task_roles)

    def _require_same_import(
        self, context: ImportContext, description: dict[str, str], attrs: dict[str, Any]
    ) -> None:
        """Without `append`, a task that exists must have come from this source, with these options."""
        source, listed = context.source, attrs.get(SOURCES_ATTR)
        is_same = sources.is_first_source(attrs, description)
        # Two files on the web may have the same name, size and ETag.
        if is_same and source.is_download and listed:
            is_same = SourceFingerprint.of(source, context.key).is_among(listed, source.name)
        if not is_same:
            raise ExistsError(
                EEXIST,
                f"{self._path} has another task {self._task_name!r} already, or its source or options have "
                "changed; choose a name with --task, or pass --append",
            )

    def _require_task_fits(self, roles: Roles) -> None:
        name = self._task_name
        storing.require_fields_fit(self.pending[0].context, self._source_fields, roles, name)
        for pending in self.pending:
            if pending.context.meaning.jumps == "allow" and roles.cutting_successions():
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

    def _step_counter(self, progress: Progress) -> Callable[[int], None]:
        return progress_counter(progress, sum(pending.counts.steps for pending in self.pending))

    def dry_run(self, progress: Progress) -> None:
        """Run the second pass for a dry run: read every value, and store none."""
        advance = self._step_counter(progress)
        for pending in self._reopen_pending():
            for segment in read_segments(pending.context, pending.format):
                for block in storing.read_segment(segment, self._source_fields):
                    advance(len(block[TERMINALS]))

    def store(self, progress: Progress) -> None:
        """Run the second pass: store each pending source wholly or not at all."""
        advance = self._step_counter(progress)
        path, name = self._path, self._task_name
        exists = self._task_attrs is not None
        if exists and not self._task_fields:
            with open(path, "r+") as buffer:
                set_meaning(buffer[name], self._meaning())
                declare_fields(buffer[name], self._source_fields)
                self._task_roles = internal.steps_of(buffer[name]).roles
        for pending in self._reopen_pending():
            fill = partial(self._fill, pending, advance)
            if not exists:
                about_source = {FIRST_SOURCE_ATTR: pending.description, SOURCES_ATTR: [pending.fingerprint]}
                attrs = pending.context.attrs | about_source
                internal.create_task_atomically(path, name, self._source_fields, attrs, fill)
                exists = True
            elif not internal.append_atomically(path, name, partial(self._attrs_with, pending), fill):
                note = f"skipped {redact_url(pending.url)}, which another import has added meanwhile"
                self._notes[note] = None
                pending.counts = SourceCounts()

    def _meaning(self) -> Meaning:
        """Return the roles and jumps that the task has, or that a new one takes from its sources."""
        if self._task_roles:
            return self._task_roles.meaning
        return reduce(Meaning.updated, (pending.context.meaning for pending in self.pending))

    def _fill(self, pending: _PendingSource, advance: Callable[[int], None], staged: Task) -> None:
        set_meaning(staged, self._meaning())
        segments = read_segments(pending.context, pending.format)
        steps = pending.counts.steps
        storing.store_segments(pending.context, segments, self._source_fields, staged, steps, advance)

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
            with suppress(AmbiguityError):  # Its steps form no episodes.
                terminated = task.episodes()["terminated"]
                counts.episodes, counts.terminated = len(terminated), int(terminated.sum())
        return counts
