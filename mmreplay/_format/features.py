"""What a reader must know beyond format 1. A task's record lists the features that the task uses.

A kind of field that format 1 lacks brings a feature of its own. The others are named here.
"""

from collections.abc import Collection, Iterable

from mmreplay._schema.flags import Ends, flag_paths
from mmreplay._util.trees import Path
from mmreplay.errors import FormatError

AGENT_FLAGS = "agent-flags"
"""`terminals` or `truncations` is a group. A writer that did not know would end no episode by it."""

LABELS, CONSUMERS, UPDATED_ATTRS = "labels", "consumers", "updated-attrs"
"""The task has such notes. A reader that did not know would draw discarded steps, or lose them in a copy."""

NOTE_JOURNALS = "note-journals"
"""The task's notes lie in journals. A reader that did not know would look for documents."""

ENDS: dict[Ends, str] = {"any": "ends-any", "all": "ends-all"}
"""The task was given that `ends`. The feature is all that is stored of it."""

ROLES = "roles"
"""The record says which fields have which roles. A writer that did not know would end no episode by them."""

JUMPS_ALLOWED = "jumps-allowed"
"""The task was given `jumps="allow"`. The feature is all that is stored of it."""

IDENTITIES = "identities"
"""Steps were copied into the task. A reader that did not know would split it otherwise than their source."""

WHOLE_UPDATES = "whole-updates"
"""Mutable values have checksums and a journal. A writer that did not know would part them from both."""

_KNOWN = frozenset(
    {AGENT_FLAGS, ROLES, JUMPS_ALLOWED, IDENTITIES, WHOLE_UPDATES, *ENDS.values()}
    | {LABELS, CONSUMERS, UPDATED_ATTRS, NOTE_JOURNALS}
)


def features_of(paths: Iterable[Path]) -> set[str]:
    """Those that a task needs for its fields' names."""
    return {AGENT_FLAGS for path in flag_paths(paths) if path[1:]}


def require_known(features: Collection[str], also_known: Iterable[str | None], task: str, path: str) -> None:
    if unknown := sorted(set(features) - _KNOWN - set(also_known)):
        raise FormatError(
            f"task {task!r} ({path}) uses {', '.join(f'{name!r:.60}' for name in unknown[:10])}, which this "
            "mmreplay does not know; upgrade mmreplay. The buffer's other tasks can be used"
        )
