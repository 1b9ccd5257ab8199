"""A task's document: what the task is, and how far it is committed."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from mmreplay._format.documents import MAX_DOCUMENT_BYTES, group_document, parsing, seal, unseal
from mmreplay._format.features import ENDS, JUMPS_ALLOWED, ROLES, require_known
from mmreplay._format.layout import Layout
from mmreplay._format.names import SPARE_RECORD, ZARR_JSON, escape
from mmreplay._format.stored_field import Kinds
from mmreplay._schema.meaning import Meaning
from mmreplay._util.arguments import MAX_COUNT, real_number, whole_number
from mmreplay._util.trees import field_path
from mmreplay.errors import ArgumentError, ArgumentTypeError

MAX_ATTRS_BYTES = 1 << 20
SOURCES_ATTR = "imported_sources"  # An attr that only the record can have, since it changes with `stop`.
FIRST_SOURCE_ATTR = "imported"  # An attr that says where an imported task came from.
SPLICING_ATTR = (
    "_splicing_from"  # An attr that users never see: rows from that id on may be half of a source.
)
MAX_ALPHA = 100
UNBOUNDED = MAX_COUNT + 1
"""The capacity, in a live cursor, of a task that has none."""


@dataclass(frozen=True)
class TaskRecord:
    """Replacing this document is the commit."""

    buffer_uid: str
    name: str
    id: int
    capacity: int | None
    attrs: dict[str, Any]
    layout: Layout | None  # None until the fields are known.
    start: int = 0
    stop: int = 0
    synced: int = 0  # Rows below it are on the disk. Less than `stop` only after a scratch commit.
    # The layout has it too, but priorities may be switched on before there is one.
    alpha: float | None = None
    largest_mass: float = 1.0
    features: frozenset[str] = frozenset()  # Only in a buffer of format 2. They are never taken away.
    meaning: Meaning = field(default_factory=Meaning)

    def with_layout(self, layout: Layout | None) -> Self:
        """It gains the features of the new fields."""
        needed = (layout.features if layout else set()) - (self.layout.features if self.layout else set())
        return replace(self, layout=layout, features=self.features | needed)

    def with_meaning(self, meaning: Meaning) -> Self:
        """It gains the features that the meaning needs. `ends` and `jumps` are stored as features alone."""
        needed = {ENDS[meaning.ends]} if meaning.ends else set()
        if meaning.given or meaning.taken:
            needed.add(ROLES)
        if meaning.jumps == "allow":
            needed.add(JUMPS_ALLOWED)
        return replace(self, meaning=meaning, features=self.features | needed)

    def oldest(self, stop: int, start: int | None = None) -> int:
        """The first id that its capacity leaves at that `stop`, and no earlier than `start` or its own."""
        return max(self.start if start is None else start, stop - (self.capacity or UNBOUNDED))

    @property
    def document_name(self) -> str:
        return record_name(self.name)

    def encode(self) -> bytes:
        task: dict[str, Any] = {"buffer": self.buffer_uid, "name": self.name, "id": self.id}
        if ROLES in self.features:
            task["roles"] = {"given": dict(self.meaning.given), "taken": dict(self.meaning.taken)}
        attributes = {
            "cursor": {"start": self.start, "stop": self.stop},
            "synced": self.synced,
            "capacity": self.capacity,
            "attrs": self.attrs,
            "task": task,
            "priorities": None if self.alpha is None else {"alpha": self.alpha, "largest": self.largest_mass},
            "layout": self.layout and self.layout.encode(),
        } | ({"features": sorted(self.features)} if self.features else {})
        return group_document(seal(attributes))

    def documents(self) -> dict[str, bytes]:
        """By file name: the record, and a spare from which `repair` can tell how to read the steps."""
        names = [self.document_name] + [f"{escape(self.name)}/{SPARE_RECORD}"] * (self.layout is not None)
        return dict.fromkeys(names, self.encode())

    def encode_new(self) -> bytes:
        """For a record with new fields or attrs, whose size nobody has checked yet."""
        content = self.encode()
        if len(content) > MAX_DOCUMENT_BYTES // 4:
            raise ArgumentError(
                f"the description of task {self.name!r} takes {len(content)} bytes, over the limit of "
                f"{MAX_DOCUMENT_BYTES // 4}; use scalar defaults"
            )
        return content

    @classmethod
    def decode(cls, content: bytes, path: str, kinds: Kinds) -> Self:
        with parsing(path):
            ours = _attributes(content)
            task, features = dict(ours["task"]), frozenset(map(str, ours.get("features", ())))
        require_known(features, (kind.feature for kind in kinds), task.get("name", ""), path)
        with parsing(path):
            capacity = ours["capacity"]
            priorities = ours["priorities"]
            alpha = None if priorities is None else real_number("alpha", priorities["alpha"], 0, MAX_ALPHA)
            layout = (
                None
                if ours["layout"] is None
                else Layout.decode(task["name"], ours["layout"], alpha, features, kinds)
            )
            stop = whole_number("stop", ours["cursor"]["stop"], 0, MAX_COUNT if layout else 0)
            return cls(
                buffer_uid=task["buffer"],
                name=task["name"],
                id=task["id"],
                capacity=None if capacity is None else whole_number("capacity", capacity, 1),
                attrs=checked_attrs(ours["attrs"]),
                layout=layout,
                start=whole_number("start", ours["cursor"]["start"], 0, stop),
                stop=stop,
                synced=whole_number("synced", ours["synced"], 0, stop),
                alpha=alpha,
                largest_mass=1.0
                if priorities is None
                else real_number("largest", priorities["largest"], 1, 2.0**128),
                features=features,
                meaning=_decode_semantics(task, features, ours["attrs"]),
            )


def _decode_semantics(task: dict[str, Any], features: frozenset[str], attrs: dict[str, Any]) -> Meaning:
    given, taken = (dict(task["roles"][key]) if ROLES in features else {} for key in ("given", "taken"))
    return Meaning(
        given={role: None if path is None else field_path(tuple(path)) for role, path in given.items()},
        ends=next((ends for ends, feature in ENDS.items() if feature in features), None),
        jumps="allow" if JUMPS_ALLOWED in features or _was_imported_shuffled(attrs) else None,
        taken={role: field_path(tuple(path)) for role, path in taken.items()},
    )


def _was_imported_shuffled(attrs: dict[str, Any]) -> bool:
    """Whether the steps are transitions in no order, which release 2 noted only among an import's options."""
    imported = attrs.get("imported")
    return isinstance(imported, dict) and str(imported.get("options")).endswith(", None, True)")


def _attributes(content: bytes) -> dict[str, Any]:
    attributes = json.loads(content)["attributes"]
    keys = ("cursor", "synced", "capacity", "attrs", "task", "priorities", "layout")
    try:
        return unseal(attributes, keys)  # In format 1, "features" may be somebody else's.
    except ValueError:
        if "features" not in attributes:
            raise
        return unseal(attributes, (*keys, "features"))


def decode_owner(content: bytes, path: str) -> tuple[str, str, int, int]:
    """(buffer's uid, task's name, its id, its `stop`), whatever features the record has."""
    with parsing(path):
        ours = _attributes(content)
        return (
            str(ours["task"]["buffer"]),
            str(ours["task"]["name"]),
            int(ours["task"]["id"]),
            int(ours["cursor"]["stop"]),
        )


def record_name(task_name: str) -> str:
    return f"{escape(task_name)}/{ZARR_JSON}"


def checked_attrs(attrs: Any) -> dict[str, Any]:
    """A copy of `attrs` as it reads back from JSON."""
    if not isinstance(attrs, Mapping):
        raise ArgumentTypeError(f"attrs must be a dict, not {attrs!r:.60}")
    try:
        text = json.dumps(_plain(attrs, depth=0), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"attrs must be JSON (text keys; text, finite numbers, bools, None, lists and dicts): {error}"
        ) from None
    if len(text) > MAX_ATTRS_BYTES:
        raise ArgumentError(
            f"attrs take {len(text)} bytes, over the limit of {MAX_ATTRS_BYTES}; keep large data in a task"
        )
    return dict(json.loads(text))


def _plain(value: Any, depth: int) -> Any:
    if depth > 64:
        raise ValueError("they are nested more than 64 deep")
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        return [_plain(item, depth + 1) for item in value]
    if not isinstance(value, Mapping):
        return value
    for key in value:
        if not isinstance(key, str):
            raise TypeError(f"the key {key!r} is not text")
    return {key: _plain(item, depth + 1) for key, item in value.items()}
