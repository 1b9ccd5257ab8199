"""`ImportJob`, which checks all sources before it stores any."""

import copy
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from errno import EEXIST
from functools import partial, reduce
from typing import Any

from mmreplay._api import internal
from mmreplay._api.buffer import open
from mmreplay._api.task import Task
from mmreplay._format.names import escape
from mmreplay._format.record import FIRST_SOURCE_ATTR, SOURCES_ATTR
from mmreplay._schema.fields import Field
from mmreplay._schema.roles import Roles
from mmreplay._schema.semantics import TaskSemantics, rate_to_adopt, require_same_rate
from mmreplay._util.classes import Closing
from mmreplay._util.trees import Path, flatten, format_path, nest
from mmreplay._util.urls import redact_url
from mmreplay.errors import AmbiguityError, ArgumentError, ExistsError, FormatError, NotFoundError
from mmreplay.formats._containers.source import ImportSource
from mmreplay.formats._importing import checks, passes, sources
from mmreplay.formats._importing.passes import FirstPass, SourceCounts
from mmreplay.formats._importing.readers import detect_format, read_segments
from mmreplay.formats._importing.sources import MAX_SOURCES, SourceFingerprint
from mmreplay.formats._reading.context import ImportContext
from mmreplay.formats._reading.layout import SourceLayout, as_options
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
        layout: The arguments of `import_data` that describe the first source, given or proposed.
        unchecked: What the data could not confirm, such as the order of rows without `next_obs`.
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
    layout: dict[str, Any] = field(default_factory=dict)
    unchecked: list[str] = field(default_factory=list)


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
        self, urls: list[str], path: str, layout: SourceLayout, storage_options: Mapping[str, Any] | None
    ) -> None:
        self._urls, self._path, self._source_count = urls, path, len(urls)
        self.layout, self.storage_options = layout, storage_options
        self._is_trial = False
        self._last_url = urls[0]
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
        return ImportSource(url, self.storage_options, list(self.layout.map), self.layout.text)

    @contextmanager
    def _using(self, url: str) -> Iterator[ImportSource]:
        """Give the open source for one pass, and collect its notes afterwards."""
        self._last_url = url
        with self.open_last_source() as source:
            yield source
            self._notes |= source.notes

    def open_last_source(self) -> AbstractContextManager[ImportSource]:
        """Return the source that was read last, to be used in a `with` statement."""
        return nullcontext(self._only_source) if self._only_source else self._open(self._last_url)

    def attempt(self, layout: SourceLayout) -> str:
        """Check the first source and the last one read under another layout, and say what they would give.

        Of a large source, only the beginning is checked. Nothing is written.
        """
        urls = list(dict.fromkeys([self._urls[0], self._last_url]))
        trial = copy.copy(self)  # It shares the open source.
        vars(trial).update(layout=layout, pending=[], _urls=urls, _notes={}, _is_trial=True)
        trial.check_sources()
        trial.dry_run(lambda _: None)
        result = trial.result()
        left_out = [name for name, ours in layout.map.items() if not ours and name not in self.layout.map]
        if left_out and not self._task_fields and not result.fields.keys() >= {"obs", "actions"}:
            raise FormatError("leaving out the observations or the actions is no advice")
        is_whole = len(self._urls) == 1 and not any(each.context.is_cut_short for each in trial.pending)
        counts = f"{result.steps} steps, {result.episodes} episodes"
        return counts if is_whole else f"{counts}, in the part that was tried"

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

    def check_sources(self) -> None:
        """Run the first pass over each source that the task does not have yet, and add it to `pending`."""
        first_pass, task_names = FirstPass(), {path[0] for path in self._task_fields}
        attrs, are_several = self._task_attrs or {}, self._source_count > 1
        listed = list(attrs.get(SOURCES_ATTR, ()))
        # A task has one frame rate, in the attr `fps`. If the task has none yet, the first source that has
        # one sets it, and the later sources must agree.
        rate_attrs, rate_owner = attrs, f"task {self._task_name!r}"
        for url in self._urls:
            with self._using(url) as source:
                context = ImportContext(self.layout, source, are_several, task_names, self._is_trial)
                context.format = self._format = detect_format(context)
                description = sources.describe_source(context)
                if self._task_attrs is not None and not self._may_append:
                    self._require_same_import(context, description)
                    # The task came from this first source, so this call repeats an earlier one. That one may
                    # have been interrupted, so those of the other sources that the task lacks are appended.
                    self._may_append = True
                    continue
                fingerprint = SourceFingerprint.of(source, self.layout.key)
                # Release 1 stored no fingerprints, so a source that it imported is recognised in another way.
                is_old_import = sources.was_imported_by_release_1(attrs, description, self.layout.key)
                if is_old_import or fingerprint.is_among(listed, source.name):
                    self._notes[f"skipped {source.name}, which the task has already"] = None
                    continue
                counts = first_pass.add_source(context)
                description["format"] = self._format = context.format
                require_same_rate(rate_attrs, context.attrs, rate_owner, source.name)
                if rate_to_adopt(rate_attrs, context.attrs):
                    rate_attrs, rate_owner = context.attrs, source.name
                self._source_fields = first_pass.fields(context)
                self.pending.append(_PendingSource(url, context, fingerprint, description, counts))
                listed.append(fingerprint)
        if len(listed) > MAX_SOURCES:
            raise ArgumentError(f"a task takes in up to {MAX_SOURCES} sources; a folder counts as one")
        if self.pending:
            contexts = [pending.context for pending in self.pending]
            is_part = (
                self._task_fields
                or len(contexts) < self._source_count
                or any(c.is_cut_short for c in contexts)
            )
            checks.refuse_idle_options(contexts, are_all_rows=not is_part)
        if self.pending and self._task_roles:
            self._require_task_fits(self._task_roles)

    def _require_same_import(self, context: ImportContext, description: dict[str, str]) -> None:
        """Without `append`, a task that exists must have come from this source, with these options."""
        attrs, source = self._task_attrs or {}, context.source
        is_same = sources.is_first_source(attrs, description)
        # Two files on the web may have the same name, size and ETag.
        if is_same and source.is_download and attrs.get(SOURCES_ATTR):
            is_same = SourceFingerprint.of(source, self.layout.key).is_among(attrs[SOURCES_ATTR], source.name)
        if not is_same:
            raise ExistsError(
                EEXIST,
                f"{self._path} has another task {self._task_name!r} already, or its source or options have "
                "changed; choose a name with --task, or pass --append",
            )

    def _require_task_fits(self, roles: Roles) -> None:
        """Refuse the sources if the existing task has other fields or names, or would cut them at jumps."""
        name = self._task_name
        passes.require_fields_fit(self.pending[0].context, self._source_fields, roles, name)
        task_cuts_at_jumps = bool(roles.cutting_successions())
        for pending in self.pending:
            if unnamed := passes.require_names_fit(pending.context, roles, name):
                listed = ", ".join(map(format_path, unnamed))
                pending.context.doubt(
                    f"the order of the elements of {listed}, for which the task has no names"
                )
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
        layouts: dict[str, str] = {}  # For each layout's options, this has where it was first used.
        for layout, where in (each for context in contexts for each in context.layouts):
            layouts.setdefault(shlex.join(as_options(layout.stated())), where)
        others = [f"{where} has another layout: {options}" for options, where in list(layouts.items())[1:4]]
        return Imported(
            self._task_name,
            self._format,
            steps=sum(each.steps for each in counts),
            episodes=sum(each.episodes for each in counts),
            terminated=sum(each.terminated for each in counts),
            mapping={theirs: ours for theirs, ours in mapping.items() if theirs not in skipped},
            skipped=skipped,
            notes=others + list(self._notes),
            is_new=bool(self.pending),
            fields=nest((self._task_fields or self._source_fields).items()),
            layout=contexts[0].layouts[0][0].stated() if contexts else {},
            unchecked=list({text: None for context in contexts for text in context.unchecked}),
        )

    def _count_task(self) -> SourceCounts:
        with open(self._path, "r") as buffer:
            task = buffer[self._task_name]
            counts = SourceCounts(steps=len(task))
            with suppress(AmbiguityError):  # If the ends of episodes are in doubt, none are counted.
                terminated = task.episodes()["terminated"]
                counts.episodes, counts.terminated = len(terminated), int(terminated.sum())
        return counts
