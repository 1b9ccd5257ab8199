"""The task record: the document that says what a task stores, and how far its steps are committed."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from mmreplay._format.arrays import ArraySpec
from mmreplay._format.documents import MAX_DOCUMENT_BYTES, group_document, parsing, seal, unseal
from mmreplay._format.features import ENDS, JUMPS_ALLOWED, KEEP, ROLES, require_known
from mmreplay._format.layout import Layout
from mmreplay._format.names import SPARE_RECORD, ZARR_JSON, escape
from mmreplay._format.retention import Retention
from mmreplay._format.stored_field import Kinds
from mmreplay._schema.keep import Best
from mmreplay._schema.roles import Roles
from mmreplay._schema.scores import scorer_for
from mmreplay._schema.semantics import TaskSemantics
from mmreplay._util.arguments import MAX_COUNT, real_number, whole_number
from mmreplay._util.trees import field_path
from mmreplay.errors import ArgumentError, ArgumentTypeError

MAX_ATTRS_BYTES = 1 << 20
MAX_ALPHA = 100
UNBOUNDED = MAX_COUNT + 1
"""The capacity that a live cursor holds for a task that has none."""

FIRST_SOURCE_ATTR = "imported"
"""The attr that says where an imported task came from."""
SOURCES_ATTR = "imported_sources"
"""The attr that lists what was imported. Only the record can hold it, since it must change with `stop`."""
SPLICING_ATTR = "_splicing_from"
"""An attr that users never see. It holds an id, from which on the rows may be an unfinished import."""


@dataclass(frozen=True)
class TaskRecord:
    """The content of a task's `zarr.json`. Replacing that file is what commits the task.

    Attributes:
        buffer_uid: The uid of the buffer that the task belongs to.
        attrs: The attrs that the task was created with. Later ones are in its metadata.
        layout: The task's arrays, or None until its fields are known.
        start: The first committed id.
        stop: The id after the last committed one.
        synced: The rows below this id are on the disk. It is less than `stop` only after a commit that was
            not durable (`sync_every=None`).
        alpha: The exponent of the priorities, if there are any. The layout has it too, but priorities can be
            switched on before there is a layout.
        largest_mass: The largest `priority ** alpha` so far, which is what a new step gets.
        features: What a reader must know beyond format 1. A record never loses a feature.
        semantics: The roles, `ends` and `jumps` that the task was given.
        retention: The task's `keep`, if it has one.
    """

    buffer_uid: str
    name: str
    id: int
    capacity: int | None
    attrs: dict[str, Any]
    layout: Layout | None
    start: int = 0
    stop: int = 0
    synced: int = 0
    alpha: float | None = None
    largest_mass: float = 1.0
    features: frozenset[str] = frozenset()
    semantics: TaskSemantics = field(default_factory=TaskSemantics)
    retention: Retention | None = None

    def with_layout(self, layout: Layout | None) -> Self:
        """Return the record with another layout, and with the features that the change brings."""
        if layout and self.retention:
            layout = replace(layout, has_scores=True)
        before = self.layout.features if self.layout else set()
        after = layout.features if layout else set()
        return replace(self, layout=layout, features=self.features | (after - before))

    def with_retention(self, retention: Retention | None) -> Self:
        """Return a new task's record with that `keep`, whose capacity takes the place of the record's."""
        if retention is None:
            return self
        return replace(self, retention=retention, capacity=None, features=self.features | {KEEP})

    def with_offers(self, count: int) -> Self:
        """Return the record with that count of offers, if it has a `keep`."""
        return replace(self, retention=replace(self.retention, offers=count)) if self.retention else self

    @property
    def offers(self) -> int:
        return self.retention.offers if self.retention else 0

    def with_semantics(self, semantics: TaskSemantics) -> Self:
        """Return the record with other semantics. `ends` and `jumps` are stored only as features."""
        needed = {ENDS[semantics.ends]} if semantics.ends else set()
        if semantics.given or semantics.taken:
            needed.add(ROLES)
        if semantics.jumps == "allow":
            needed.add(JUMPS_ALLOWED)
        return replace(self, semantics=semantics, features=self.features | needed)

    @property
    def arrays(self) -> tuple[ArraySpec, ...]:
        """The task's arrays. It has none until its fields are known."""
        return self.layout.arrays if self.layout else ()

    @property
    def mutable_arrays(self) -> tuple[ArraySpec, ...]:
        """The arrays that `update` writes to."""
        return self.layout.mutable_arrays if self.layout else ()

    def oldest_id(self, stop: int, start: int | None = None) -> int:
        """Return the first id that the capacity keeps when the steps end at `stop`.

        The result is no less than `start`, which is by default the record's.
        """
        return max(self.start if start is None else start, stop - (self.capacity or UNBOUNDED))

    @property
    def document_name(self) -> str:
        return record_name(self.name)

    @property
    def erased_list_name(self) -> str:
        """The name of the file that lists the erased steps. The task must have one."""
        assert self.layout is not None and self.layout.erasure is not None
        return self.layout.erasure.chunk_name(self.layout.directory)

    def documents(self) -> dict[str, bytes]:
        """Return the content of the record's files, by name.

        Once the task has fields, there is a spare copy, which `repair` reads if the `zarr.json` is lost.
        """
        names = [self.document_name]
        if self.layout is not None:
            names.append(f"{escape(self.name)}/{SPARE_RECORD}")
        return dict.fromkeys(names, self.encode())

    def encode(self) -> bytes:
        task: dict[str, Any] = {"buffer": self.buffer_uid, "name": self.name, "id": self.id}
        if ROLES in self.features:
            task["roles"] = {"given": dict(self.semantics.given), "taken": dict(self.semantics.taken)}
        if self.retention:
            task["keep"] = self.retention.encode()
        attributes = {
            "cursor": {"start": self.start, "stop": self.stop},
            "synced": self.synced,
            "capacity": self.capacity,
            "attrs": self.attrs,
            "task": task,
            "priorities": None if self.alpha is None else {"alpha": self.alpha, "largest": self.largest_mass},
            "layout": self.layout and self.layout.encode(),
        }
        if self.features:
            attributes["features"] = sorted(self.features)
        return group_document(seal(attributes))

    def encode_new(self) -> bytes:
        """Encode a record that has new fields or attrs.

        Raise `ArgumentError` if they make it too large, or
        if the fields give no score for its `keep`.
        """
        if self.layout and self.retention and isinstance(self.retention.keep, Best):
            scorer_for(self.retention.keep, Roles(self.layout.fields, self.semantics))
        content = self.encode()
        if len(content) > MAX_DOCUMENT_BYTES // 4:
            raise ArgumentError(
                f"the description of task {self.name!r} takes {len(content)} bytes, over the limit of "
                f"{MAX_DOCUMENT_BYTES // 4}; use scalar defaults"
            )
        return content

    @classmethod
    def decode(cls, content: bytes, path: str, kinds: Kinds) -> Self:
        """Parse a record. Raise `FormatError` if it has an unknown feature, and `DamagedError` for damage."""
        with parsing(path):
            ours = _unseal_record(content)
            task = dict(ours["task"])
            features = frozenset(map(str, ours.get("features", ())))
        require_known(features, (kind.feature for kind in kinds), task.get("name", ""), path)
        with parsing(path):
            alpha, largest_mass = _decode_priorities(ours["priorities"])
            layout = None
            if ours["layout"] is not None:
                layout = Layout.decode(task["name"], ours["layout"], alpha, features, kinds)
            stop = whole_number("stop", ours["cursor"]["stop"], 0, MAX_COUNT if layout else 0)
            return cls(
                buffer_uid=task["buffer"],
                name=task["name"],
                id=task["id"],
                capacity=None if ours["capacity"] is None else whole_number("capacity", ours["capacity"], 1),
                attrs=checked_attrs(ours["attrs"]),
                layout=layout,
                start=whole_number("start", ours["cursor"]["start"], 0, stop),
                stop=stop,
                synced=whole_number("synced", ours["synced"], 0, stop),
                alpha=alpha,
                largest_mass=largest_mass,
                features=features,
                semantics=_decode_semantics(task, features, ours["attrs"]),
                retention=Retention.decode(task["keep"]) if KEEP in features else None,
            )


def _decode_priorities(priorities: dict[str, Any] | None) -> tuple[float | None, float]:
    """Return a record's `alpha` and `largest_mass`."""
    if priorities is None:
        return None, 1.0
    alpha = real_number("alpha", priorities["alpha"], 0, MAX_ALPHA)
    return alpha, real_number("largest", priorities["largest"], 1, 2.0**128)


def _decode_semantics(task: dict[str, Any], features: frozenset[str], attrs: dict[str, Any]) -> TaskSemantics:
    roles = task["roles"] if ROLES in features else {"given": {}, "taken": {}}
    given, taken = dict(roles["given"]), dict(roles["taken"])
    return TaskSemantics(
        given={role: None if path is None else field_path(tuple(path)) for role, path in given.items()},
        ends=next((ends for ends, feature in ENDS.items() if feature in features), None),
        jumps="allow" if JUMPS_ALLOWED in features or _was_imported_shuffled(attrs) else None,
        taken={role: field_path(tuple(path)) for role, path in taken.items()},
    )


def _was_imported_shuffled(attrs: dict[str, Any]) -> bool:
    """Return whether the steps are transitions in no order. Release 2 said so only in an import's options."""
    imported = attrs.get(FIRST_SOURCE_ATTR)
    # The options are the `repr` of a tuple, whose last two items are `envs` and `shuffled`.
    return isinstance(imported, dict) and str(imported.get("options")).endswith(", None, True)")


def _unseal_record(content: bytes) -> dict[str, Any]:
    """Return the attributes of a record that its checksum covers. Raise `ValueError` on a mismatch."""
    attributes = json.loads(content)["attributes"]
    keys = ("cursor", "synced", "capacity", "attrs", "task", "priorities", "layout")
    try:
        # Try first without "features", since another program may have added that key to a record of format 1.
        return unseal(attributes, keys)
    except ValueError:
        if "features" not in attributes:
            raise
        return unseal(attributes, (*keys, "features"))


def decode_owner(content: bytes, path: str) -> tuple[str, str, int, int]:
    """Return a record's buffer uid, task name, task id and `stop`, even if it has unknown features."""
    with parsing(path):
        ours = _unseal_record(content)
        task = ours["task"]
        return str(task["buffer"]), str(task["name"]), int(task["id"]), int(ours["cursor"]["stop"])


def record_name(task_name: str) -> str:
    """Return the name of the file that holds a task's record, from the buffer's root."""
    return f"{escape(task_name)}/{ZARR_JSON}"


def checked_attrs(attrs: Any) -> dict[str, Any]:
    """Return a copy of `attrs` as it would read back from JSON.

    Raise `ArgumentError` if it cannot be stored.
    """
    if not isinstance(attrs, Mapping):
        raise ArgumentTypeError(f"attrs must be a dict, not {attrs!r:.60}")
    try:
        text = json.dumps(_to_builtin_types(attrs, depth=0), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"attrs must be JSON (text keys; text, finite numbers, bools, None, lists and dicts): {error}"
        ) from None
    if len(text) > MAX_ATTRS_BYTES:
        raise ArgumentError(
            f"attrs take {len(text)} bytes, over the limit of {MAX_ATTRS_BYTES}; keep large data in a task"
        )
    return dict(json.loads(text))


def _to_builtin_types(value: Any, depth: int) -> Any:
    """Convert NumPy's values, tuples and mappings to what `json` takes. Refuse a key that is not text."""
    if depth > 64:
        raise ValueError("they are nested more than 64 deep")
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        return [_to_builtin_types(item, depth + 1) for item in value]
    if not isinstance(value, Mapping):
        return value
    for key in value:
        if not isinstance(key, str):
            raise TypeError(f"the key {key!r} is not text")
    return {key: _to_builtin_types(item, depth + 1) for key, item in value.items()}
