"""One import: each of its sources is checked, and then each is stored."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from errno import EEXIST
from functools import reduce
from typing import Any

import numpy as np

from mmreplay._api import internal
from mmreplay._api.base.private_access import declare_fields, set_meaning
from mmreplay._api.buffer import open
from mmreplay._api.task import Task
from mmreplay._format.names import escape
from mmreplay._schema.attrs import rate_to_adopt, require_same_rate
from mmreplay._schema.fields import Field
from mmreplay._schema.meaning import Meaning
from mmreplay._schema.roles import Roles
from mmreplay._util.arguments import Progress
from mmreplay._util.arrays import squeezed
from mmreplay._util.trees import Path, flatten, format_path, nest
from mmreplay._util.urls import redact_url
from mmreplay.errors import AmbiguityError, ArgumentError, ExistsError, FormatError, NotFoundError
from mmreplay.formats._containers.source import ImportSource
from mmreplay.formats._importing import sources as origins
from mmreplay.formats._importing import storing
from mmreplay.formats._importing.first_pass import Survey, Tally
from mmreplay.formats._importing.readers import format_of, parts
from mmreplay.formats._importing.sources import ALL, FIRST, Origin
from mmreplay.formats._reading.context import ImportContext
from mmreplay.formats._reading.normalize import TERMINALS, TRUNCATIONS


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
class _Surveyed:
    url: str
    context: ImportContext
    format: str
    origin: Origin
    first: dict[str, str]  # What the attr `imported` holds if it makes the task.
    tally: Tally


class Intake:
    """All sources are checked before the first is stored. Several are opened one at a time, and so twice."""

    def __init__(
        self, urls: list[str], options: dict[str, Any], storage_options: Any, closing: ExitStack
    ) -> None:
        self._urls, self._options, self._storage_options = urls, options, storage_options
        self._only = None if urls[1:] else closing.enter_context(self._open(urls[0]))
        self._attrs: dict[str, Any] | None = None  # Of the task, if it exists.
        self._stored: dict[Path, Field] = {}
        self._roles: Roles | None = None  # Of the task, if it has fields.
        self._fields: dict[Path, Field] = {}
        self._notes: dict[str, None] = {}
        self._format = self._name = ""
        self._may_append = False
        self.pending: list[_Surveyed] = []

    def _open(self, url: str) -> ImportSource:
        return ImportSource(url, self._storage_options, list(self._options["chosen_names"]))

    @contextmanager
    def _opened(self, url: str) -> Iterator[ImportSource]:
        with ExitStack() as closing:
            source = self._only or closing.enter_context(self._open(url))
            yield source
            self._notes |= source.notes

    def find_task(self, path: str, name: str | None, append: bool) -> None:
        roots = [self._only.root] if self._only else [origins.address(url) for url in self._urls]
        self._name, self._may_append = origins.default_name(roots) if name is None else name, append
        escape(self._name)
        try:
            buffer = open(path, "r")
        except NotFoundError:
            return
        with buffer:
            if append and name is None and self._name not in buffer and (tasks := buffer.tasks):
                if tasks[1:]:
                    raise ArgumentError(f"{path} has the tasks {tasks[:20]}; choose one with --task")
                self._name = tasks[0]
            if self._name in buffer:
                self._attrs, self._stored = buffer[self._name].attrs, flatten(buffer[self._name].fields)
                self._roles = internal.steps_of(buffer[self._name]).roles if self._stored else None
        self._exists = ExistsError(
            EEXIST,
            f"{path} has another task {self._name!r} already, or its source or options have changed; choose "
            "a name with --task, or pass --append",
        )

    def survey(self, given_format: str | None) -> None:
        survey, attrs = Survey(), self._attrs or {}
        listed = list(attrs.get(ALL, ()))
        rated, rated_name = attrs, f"task {self._name!r}"  # The first that has a rate.
        for url in self._urls:
            with self._opened(url) as source:
                context = ImportContext(source, is_one_of_several=self._only is None, **self._options)
                self._format = format = format_of(context, given_format)
                first = {
                    "from": source.basename,
                    "format": format,
                    "stamp": source.stamp(),
                    "options": _text(context),
                }
                if self._attrs is not None and not self._may_append:
                    if not origins.is_same_first(attrs.get(FIRST), first):
                        raise self._exists
                    # Two files on the web may have the same name, size and ETag.
                    if (
                        source.is_download
                        and listed
                        and not Origin.of(source, context.key).is_among(listed, source.name)
                    ):
                        raise self._exists
                    self._may_append = True  # It goes on with a call that was cut short.
                    continue
                origin = Origin.of(source, context.key)
                is_first = _is_of_release_1(attrs) and origins.is_same_first(
                    attrs.get(FIRST), first, ("from", "stamp", "options")[: 3 if context.key else 2]
                )
                if is_first or origin.is_among(listed, source.name):
                    self._notes[f"skipped {source.name}, which the task has already"] = None
                    continue
                tally = survey.add(context, parts(context, format))
                require_same_rate(rated, context.attrs, rated_name, source.name)
                if rate_to_adopt(rated, context.attrs):
                    rated, rated_name = context.attrs, source.name
                self._fields = survey.fields(context)
                self.pending.append(_Surveyed(url, context, format, origin, first, tally))
                listed.append(origin)
        if len(listed) > origins.MAX_SOURCES:
            raise ArgumentError(
                f"a task takes in up to {origins.MAX_SOURCES} sources; a folder counts as one"
            )
        if self.pending and self._roles:
            _require_fit(self.pending[0].context, self._fields, self._roles, self._name)
        for each in self.pending if self._roles and self._roles.cutting_successions() else ():
            if each.context.meaning.jumps == "allow":
                raise ArgumentError(
                    f"the observations in {redact_url(each.url)} jump from step to step, and task "
                    f"{self._name!r} cuts its episodes at jumps. Choose another task with --task, or first "
                    "call "
                    f'buffer.task({self._name!r}, jumps="allow")'
                )

    def _semantics(self) -> Meaning:
        """Return what the task has been told, or what a new one learns from its sources."""
        if self._roles:
            return self._roles.meaning
        return reduce(Meaning.updated, (each.context.meaning for each in self.pending))

    def _each(self) -> Iterator[_Surveyed]:
        for each in self.pending:
            with self._opened(each.url) as source:
                if source.stamp() != each.origin.stamp:
                    raise FormatError(f"{source.name} changed while it was read")
                each.context = replace(each.context, source=source)
                yield each

    def _counter(self, show: Progress) -> Any:
        done, total = 0, sum(each.tally.steps for each in self.pending)

        def advance(steps: int) -> None:
            nonlocal done
            show(done := done + steps, total)

        return advance

    def check_only(self, show: Progress) -> None:
        advance = self._counter(show)
        for each in self._each():
            for part in parts(each.context, each.format):
                for block in storing.blocks_of(part, self._fields):
                    advance(len(block[TERMINALS]))

    def store(self, path: str, show: Progress) -> None:
        advance, exists = self._counter(show), self._attrs is not None
        if exists and not self._stored:
            with open(path, "r+") as buffer:
                set_meaning(buffer[self._name], self._semantics())
                declare_fields(buffer[self._name], self._fields)
                self._roles = internal.steps_of(buffer[self._name]).roles
        for each in self._each():

            def fill(task: Task, each: _Surveyed = each) -> None:
                set_meaning(task, self._semantics())
                storing.copy(
                    each.context,
                    parts(each.context, each.format),
                    self._fields,
                    task,
                    each.tally.steps,
                    advance,
                )

            def noted(attrs: dict[str, Any], each: _Surveyed = each) -> dict[str, Any] | None:
                listed = attrs.get(ALL, [])
                if each.origin.is_among(listed, redact_url(each.url)):
                    return None
                require_same_rate(attrs, each.context.attrs, f"task {self._name!r}", redact_url(each.url))
                return attrs | rate_to_adopt(attrs, each.context.attrs) | {ALL: [*listed, each.origin]}

            if not exists:
                attrs = {**each.context.attrs, FIRST: each.first, ALL: [each.origin]}
                internal.create_task_atomically(path, self._name, self._fields, attrs, fill)
            elif not internal.append_atomically(path, self._name, noted, fill):
                self._notes[f"skipped {redact_url(each.url)}, which another import has added meanwhile"] = (
                    None
                )
                each.tally = Tally()
            exists = True

    def result(self, path: str) -> Imported:
        fields, notes = nest((self._stored or self._fields).items()), list(self._notes)
        if not self.pending:
            with open(path, "r") as buffer:
                steps, ended = len(buffer[self._name]), np.zeros(0, bool)
                with suppress(AmbiguityError):  # Its steps form no episodes.
                    ended = buffer[self._name].episodes()["terminated"]
            return Imported(
                self._name, self._format, steps, len(ended), int(ended.sum()), {}, {}, notes, False, fields
            )
        skipped = {name: why for each in self.pending for name, why in each.context.skipped.items()}
        mapping = {a: b for each in self.pending for a, b in each.context.mapping.items() if a not in skipped}
        steps, episodes, terminated = (
            sum(getattr(each.tally, name) for each in self.pending)
            for name in ("steps", "episodes", "terminated")
        )
        return Imported(
            self._name, self._format, steps, episodes, terminated, mapping, skipped, notes, True, fields
        )


def _is_of_release_1(attrs: dict[str, Any]) -> bool:
    """Whether its first source is known only by its name and stamp."""
    first = attrs.get(FIRST)
    return isinstance(first, dict) and all(
        Origin(*each).stamp != first.get("stamp") for each in attrs.get(ALL, ())
    )


def _text(context: ImportContext) -> str:
    """The options that decide what the steps are, as release 1 wrote them if they are only its own."""
    options = (
        sorted(context.chosen_names.items()),
        context.derive_next_obs,
        context.key,
        context.rows,
        context.second_axis,
    )
    return repr(options + (context.envs, context.is_shuffled) * bool(context.envs or context.is_shuffled))


def _require_fit(context: ImportContext, fields: dict[Path, Field], roles: Roles, name: str) -> None:
    where, stored = context.source.name, roles.fields
    given: set[Path] = set()
    for standard, own in fields.items():
        path, theirs = storing.path_in_task(standard, roles), context.their_name("/".join(standard))
        if path in given:
            role = roles.locate(path)[0]
            raise FormatError(
                f"two arrays in {where} would both be {format_path(path)} in task {name!r}; "
                + (f"if {path[0]} is its {role}, pass --map {path[0]}={role}" if role else "see --map")
            )
        given.add(path)
        if path not in stored and path not in (TERMINALS, TRUNCATIONS):
            raise FormatError(
                f"task {name!r} has no {format_path(path)}, which {where} has; to leave it out: --map "
                f"{theirs}="
            )
        if path in stored and squeezed(own.shape) != squeezed(stored[path].shape):
            raise FormatError(
                f"{format_path(path)} has the shape {own.shape} in {where}, and {stored[path].shape} in task "
                f"{name!r}"
            )
    if lacking := [path for path, own in stored.items() if path not in given and own.default is None]:
        raise FormatError(f"{where} lacks {format_path(lacking[0])}, which task {name!r} has; see --map")
