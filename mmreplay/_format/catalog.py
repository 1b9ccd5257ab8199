"""The catalog: the buffer's root document, which has its format version and lists its tasks."""

import json
import os
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from mmreplay._format.checkpoint import checked_id
from mmreplay._format.documents import canonical_json, parsing, sealed_group_document, unseal
from mmreplay._format.names import ZARR_JSON, escape
from mmreplay._util.arguments import whole_number
from mmreplay._util.classes import lazy_property
from mmreplay.errors import FormatError

FORMAT_VERSION = 2
"""The newest version. A buffer stays at version 1 until one of its tasks needs a feature."""
MAX_TASKS = 20_000  # A process keeps one memory map for each task that it uses.
MAX_TASK_ID = 2**40
_PLAIN_KEYS = ("format", "uid", "next_task_id", "rng_state")  # These are stored as the attributes are named.
# The `format` of a catalog during a rewind. A release that could not finish the rewind refuses it.
_REWINDING = "2+rewinding"


class Rewinding(NamedTuple):
    """A rewind that counts as done, although its files may not all have been moved yet.

    Attributes:
        checkpoint: The id of the checkpoint that the buffer now equals.
        undo: The id of the checkpoint that the old tasks become, or None if they are deleted.
        timeline: The number of the timeline that begins with this rewind.
        old_tasks: For each task from before: its name, its id, and the first id that now means another step.
    """

    checkpoint: str
    undo: str | None
    timeline: int
    old_tasks: list[tuple[str, int, int]]

    @classmethod
    def decode(cls, document: dict[str, Any]) -> Self:
        old_tasks = [
            (name, whole_number("a task's id", id, 0), whole_number("stop", stop, 0))
            for name, id, stop in document["old_tasks"]
        ]
        undo = None if document["undo"] is None else checked_id(document["undo"])
        timeline = whole_number("timeline", document["timeline"], 1)
        return cls(checked_id(document["checkpoint"]), undo, timeline, old_tasks)


@dataclass(frozen=True)
class Catalog:
    """The list of a buffer's tasks. A task exists exactly while it is listed here.

    Attributes:
        uid: Random text that tells this buffer from others. Snapshots and backups keep it.
        task_ids: The id of each task by its name, in order of creation.
        next_task_id: The id that the next task gets. Only a rewind gives an id out again.
        rng_state: In a snapshot, the random state of the handle that made it, as JSON.
        format: The buffer's format version.
        rewinding: The rewind that is not finished, if there is one. The other attributes describe its result.
    """

    uid: str = field(default_factory=lambda: os.urandom(16).hex())
    task_ids: dict[str, int] = field(default_factory=dict)
    next_task_id: int = 0
    rng_state: str | None = None
    format: int = 1
    rewinding: Rewinding | None = None

    @lazy_property
    def _tasks_json(self) -> bytes:
        return canonical_json(list(self.task_ids.items()))

    def with_task(self, name: str, task_id: int) -> Self:
        """Return the catalog with one more task. The tasks that it has are not encoded again."""
        longer = replace(self, task_ids=self.task_ids | {name: task_id}, next_task_id=task_id + 1)
        # Extend the JSON that is there, and store it as the value of the new catalog's lazy property.
        separator = b"," if self.task_ids else b""
        last_item = canonical_json([name, task_id])
        vars(longer)["_tasks_json"] = self._tasks_json[:-1] + separator + last_item + b"]"
        return longer

    def encode(self) -> bytes:
        attributes = {key: getattr(self, key) for key in _PLAIN_KEYS}
        if self.rewinding:
            attributes["format"] = _REWINDING
            attributes["rewinding"] = self.rewinding._asdict() | {"format": self.format}
        return sealed_group_document(attributes, "tasks", self._tasks_json)

    @classmethod
    def decode(cls, content: bytes, buffer_path: str) -> Self:
        """Parse a catalog. Raise `FormatError` for another program's store or a newer version."""
        path = os.path.join(buffer_path, ZARR_JSON)
        with parsing(path):
            attributes = json.loads(content).get("attributes", {})
            version = attributes["mmreplay"]["format"] if "mmreplay" in attributes else None
        if version is None:
            raise FormatError(f"{buffer_path} is a Zarr store but not an mmreplay buffer; use another path")
        is_rewinding = version == _REWINDING
        if not is_rewinding and version not in range(1, FORMAT_VERSION + 1):
            raise FormatError(
                f"{buffer_path} has format version {version!r}, and this mmreplay reads versions up to "
                f"{FORMAT_VERSION}; upgrade mmreplay"
            )
        keys = (*_PLAIN_KEYS, "tasks", "rewinding") if is_rewinding else (*_PLAIN_KEYS, "tasks")
        with parsing(path):
            ours = unseal(attributes["mmreplay"], keys)
            rewinding = Rewinding.decode(ours["rewinding"]) if is_rewinding else None
            if is_rewinding:
                version = whole_number("format", ours["rewinding"]["format"], 1, FORMAT_VERSION)
            next_id = whole_number("next_task_id", ours["next_task_id"], 0, MAX_TASK_ID)
            task_ids = {name: whole_number("a task's id", id, 0, next_id - 1) for name, id in ours["tasks"]}
            if len({escape(name) for name in task_ids}) != len(set(task_ids.values())):
                raise ValueError("two tasks have one id")
            rng_state = ours["rng_state"] and str(ours["rng_state"])
            return cls(str(ours["uid"]), task_ids, next_id, rng_state, int(version), rewinding)
