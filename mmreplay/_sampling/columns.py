"""Which of a task's fields a batch holds."""

from collections.abc import Iterable
from typing import Any

from mmreplay._base.arguments import Path, field_path, label
from mmreplay._engine.live.log import Log
from mmreplay._fields.unpacking import Gatherer
from mmreplay.errors import ArgumentError

FieldNames = str | Iterable[str | Path] | None
Prefixes = tuple[Path, ...] | None

_CACHE_ENTRIES = 256


def checked_names(fields: Any) -> Prefixes:
    """`fields=` as paths. A name selects a field or a whole group; a tuple of names, one inside a group."""
    if fields is None:
        return None
    return tuple(
        map(field_path, [fields] if isinstance(fields, str) or not isinstance(fields, Iterable) else fields)
    )


class Columns:
    """Some fields of one log, with what samplers derive from that choice. Safe between threads."""

    def __init__(self, log: Log, paths: tuple[Path, ...]) -> None:
        self.paths = paths
        self.selection: Gatherer = log.select(paths)
        self.names = frozenset(path[0] for path in paths)
        self.kinds = {path: f"{log.fields[path].dtype} {log.fields[path].shape}" for path in paths}
        self.signature = repr(self.kinds)
        self.last_checked: object = None
        self.derived: dict[object, Any] = {}


def columns_of(log: Log, prefixes: Prefixes) -> Columns:
    columns: Columns | None = log.cache.get(prefixes)
    if columns is None:
        if prefixes is None:
            paths = tuple(log.fields)
        else:
            paths = tuple(
                {path: 0 for prefix in prefixes if prefix != ("ids",) for path in log.paths_under(prefix)}
            )
        columns = remember(log, prefixes, Columns(log, paths))
    return columns


def columns_like(log: Log, prefixes: Prefixes, first: Columns, first_name: str) -> Columns:
    """The same fields as another task's, in the same order."""
    columns = columns_of(log, prefixes)
    if columns.signature == first.signature:
        return columns
    for path in first.kinds | columns.kinds:
        if first.kinds.get(path) != columns.kinds.get(path):
            raise ArgumentError(
                f"{label(path)} is {first.kinds.get(path, 'absent')} in task {first_name!r}, but "
                f"{columns.kinds.get(path, 'absent')} in task {log.name!r}; name the fields that they share "
                "in fields=, or sample them apart"
            )
    return columns_of(log, first.paths)


def remember(log: Log, key: object, value: Any) -> Any:
    if len(log.cache) >= _CACHE_ENTRIES:
        log.cache.clear()
    log.cache[key] = value
    return value
