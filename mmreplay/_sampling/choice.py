"""Which of a task's fields a batch holds."""

from collections.abc import Iterable
from typing import Any

from mmreplay._sampling.plan import FieldRows
from mmreplay._sampling.steps import Steps
from mmreplay._util.trees import Path, field_path, format_path, resolve_path
from mmreplay.errors import ArgumentError

FieldNames = str | Iterable[str | Path] | None
Prefixes = tuple[Path, ...] | None


def check_field_names(fields: Any) -> tuple[Path, ...]:
    """`fields=` as paths. A name selects a field or a whole group; a tuple of names, one inside a group."""
    return tuple(
        map(field_path, [fields] if isinstance(fields, str) or not isinstance(fields, Iterable) else fields)
    )


class FieldChoice:
    """Some fields of one task. Safe between threads."""

    def __init__(self, steps: Steps, paths: tuple[Path, ...]) -> None:
        self.paths = paths
        self.rows = FieldRows(steps, paths)
        self.names = frozenset(path[0] for path in paths)
        self.forms = {path: f"{field.dtype.name} {field.shape}" for path, field in self.rows.fields.items()}
        self.signature = repr(self.forms)
        self.last_checked: object = None
        self.derived: dict[object, Any] = {}  # For what views work out once.


def choice_of(steps: Steps, prefixes: Prefixes) -> FieldChoice:
    choice: FieldChoice | None = steps.cache.get(prefixes)
    if choice is None:
        paths = steps.fields
        if prefixes is not None:
            named = [resolve_path(steps.fields, prefix) for prefix in prefixes if prefix != ("ids",)]
            paths = {path: paths[path] for prefix in named for path in steps.paths_under(prefix)}
        choice = steps.remember(prefixes, FieldChoice(steps, tuple(paths)))
    return choice


def choice_like(
    steps: Steps, prefixes: Prefixes, first: FieldChoice, first_name: str, name: str, any_dtype: bool = False
) -> FieldChoice:
    """The same fields as another task's, in the same order. The names are what an error calls the tasks."""
    choice = choice_of(steps, prefixes)
    for path in first.forms | choice.forms:
        one, other = first.rows.fields.get(path), choice.rows.fields.get(path)
        if one is None or other is None or not one.form.can_share_batch(other.form, may_cast=any_dtype):
            raise ArgumentError(
                f"{format_path(path)} is {first.forms.get(path, 'absent')} in {first_name}, but "
                f"{choice.forms.get(path, 'absent')} in {name}; name the fields that they share "
                "in fields=, or sample them apart"
            )
    return choice_of(steps, first.paths)
