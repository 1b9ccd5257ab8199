"""Turning a refusal's remedies into whole commands, each of which has been tried on the source."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from mmreplay._util.text import printable
from mmreplay._util.urls import redact_url
from mmreplay.errors import Error
from mmreplay.formats._importing.job import ImportJob
from mmreplay.formats._loading import load_source
from mmreplay.formats._outline import outline
from mmreplay.formats._reading.layout import SourceLayout, as_options
from mmreplay.formats._refusals import IdleOptionError, RefusalError

_MOST_COMMANDS = 4
_MOST_TRIALS = 24
_MOST_REMEDIES = 4  # One command applies at most this many, one after another.
_MOST_TREE_LINES = 40


def add_advice(refusal: RefusalError, job: ImportJob, places: list[str], others: dict[str, Any]) -> None:
    """Add to a refusal the commands that work, each after its condition, or else the source's tree.

    `places` are the sources and the buffer, and `others` the options that are no part of the layout.
    """
    shown = [f"./{place}" if place.startswith("-") else redact_url(place) for place in places]
    lines = []
    for condition, layout in islice(_try_remedies(refusal, job, job.layout, [], []), _MOST_COMMANDS):
        words = ["mmreplay", "import", *shown, *as_options(others | layout.stated())]
        lines += [printable(f"{condition}:"), printable(shlex.join(words))]
    if lines and (job.storage_options or list(map(redact_url, places)) != places):
        lines.append("Add your credentials and storage options to the command again.")
    if not lines:
        with suppress(Error), job.open_last_source() as source:
            lines = [
                "No options were found that import it. It holds:",
                *(f"  {line}" for line in outline(load_source(source), _MOST_TREE_LINES)),
                "Describe its layout with the options that `mmreplay import --help` lists. Or read it in",
                f"Python with mmreplay.formats.load({source.name!r}), and store its steps with task.extend.",
            ]
    refusal.cause, refusal.advice = printable(refusal.cause), lines


def _try_remedies(
    refusal: RefusalError,
    job: ImportJob,
    layout: SourceLayout,
    conditions: list[str],
    tried: list[SourceLayout],
) -> Iterator[tuple[str, SourceLayout]]:
    """Yield the condition and the layout of each remedy that works.

    If a remedy is refused in its turn, that refusal's remedies are added to it. `conditions` are those of the
    remedies that `layout` has already.
    """
    for remedy in refusal.remedies if len(conditions) < _MOST_REMEDIES else ():
        changed = layout.updated(**remedy.changes)
        is_typable = "".join(as_options(changed.stated())).isprintable() and "=" not in "".join(changed.map)
        takes_back = (
            isinstance(refusal, IdleOptionError) and job.layout.updated(**remedy.changes) == job.layout
        )
        if not is_typable or takes_back or changed in (job.layout, *tried) or len(tried) == _MOST_TRIALS:
            continue
        tried.append(changed)
        first_letter = remedy.condition[0].lower() if conditions else remedy.condition[0]
        said = [*conditions, first_letter + remedy.condition[1:]]
        try:
            yield f"{', and '.join(said)} ({job.attempt(changed)})", changed
        except RefusalError as further:
            yield from _try_remedies(further, job, changed, said, tried)
        except Error:
            continue
