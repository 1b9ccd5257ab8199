"""Features: what a reader must know beyond format 1 to use a task. A task's record lists those that it uses.

A release refuses a task that lists a feature which it does not know. The text under each name says what would
go wrong otherwise. Each kind of field that format 1 lacks brings a feature of its own; all others are named
here.
"""

from collections.abc import Collection, Iterable

from mmreplay._schema.flags import Ends
from mmreplay.errors import FormatError

AGENT_FLAGS = "agent-flags"
"""`terminals` or `truncations` is a group of fields. An older writer would end no episode by it."""

LABELS, CONSUMERS, UPDATED_ATTRS = "labels", "consumers", "updated-attrs"
"""The task has metadata of that kind. An older reader would draw discarded steps, or lose it in a copy."""

METADATA_JOURNALS = "note-journals"
"""The task's metadata lies in journals. An older reader would look for it in documents."""

ENDS: dict[Ends, str] = {"any": "ends-any", "all": "ends-all"}
"""The task was given that value of `ends`. The feature is all that is stored of it."""

ROLES = "roles"
"""The record says which fields have which roles. An older writer would end no episode by them."""

JUMPS_ALLOWED = "jumps-allowed"
"""The task was given `jumps="allow"`. The feature is all that is stored of it."""

IDENTITIES = "identities"
"""Steps were copied into the task. An older reader would split them differently from their source."""

WHOLE_UPDATES = "whole-updates"
"""Mutable values have checksums and an update journal. An older writer would bypass both."""

ELEMENT_NAMES = "element-names"
"""The elements of a field have names. An older writer would drop them from the record."""

ERASED = "erased"
"""The task has a list of erased steps. An older reader would take their blank rows for values."""

REWRITES = "rewrites"
"""Stored values have been corrected. An older reader would miss staged chunks, or keep old ones mapped."""

KEEP = "keep"
"""The task holds the steps with the highest scores. An older reader would draw the displaced ones too."""

REPLACING_CHUNKS = frozenset({ERASED, REWRITES, KEEP})
"""In a task with one of these features, a chunk's name may come to mean another file."""

_KNOWN = frozenset(
    {AGENT_FLAGS, ROLES, JUMPS_ALLOWED, IDENTITIES, WHOLE_UPDATES, ELEMENT_NAMES, *ENDS.values()}
    | {LABELS, CONSUMERS, UPDATED_ATTRS, METADATA_JOURNALS}
    | REPLACING_CHUNKS
)


def require_known(features: Collection[str], of_kinds: Iterable[str | None], task: str, path: str) -> None:
    """Raise `FormatError` if a task record lists an unknown feature.

    `of_kinds` has the features that the kinds of field bring. `task` and `path` are for the message.
    """
    if unknown := sorted(set(features) - _KNOWN - set(of_kinds)):
        raise FormatError(
            f"task {task!r} ({path}) uses {', '.join(f'{name!r:.60}' for name in unknown[:10])}, which this "
            "mmreplay does not know; upgrade mmreplay. The buffer's other tasks can be used"
        )
