"""The list of the kinds of field. A new field gets the first kind that accepts it. `PlainField` stays last.

To add a kind:

1. Write a subclass of `FieldKind` in a new file here. `plain.py` is the shortest example, `compressed.py` has
   values of any size, `deduplicated.py` has a second array, and `images.py` stores encoded values.
2. Give it a new `feature`. Task records list that name, so that older releases refuse the task.
3. Write `accepts`, `encode`, `gather`, `read` and `replacements`. If the rows of its array do not have the
   field's shape and dtype, write `row` too. Rewards, flags and mutable fields must stay plain.
4. Put it into `KINDS`, before any kind that would also accept its fields.
5. Add a field of that kind to `tests/fields/test_kinds.py`, which holds every kind to the same contract.

Commit, recovery, eviction, copies, `verify` and `repair` go by the kind's arrays, and need nothing more. If
the values are also held differently in memory, they need a form too: see `_schema/forms.py`.
"""

from mmreplay._fields.base import FieldKind
from mmreplay._fields.compressed import CompressedField
from mmreplay._fields.deduplicated import DeduplicatedField
from mmreplay._fields.images import DeduplicatedImageField, ImageField
from mmreplay._fields.plain import PlainField
from mmreplay._fields.variable_length import RaggedField, TextField

KINDS: tuple[type[FieldKind], ...] = (
    TextField,
    RaggedField,
    DeduplicatedImageField,
    ImageField,
    DeduplicatedField,
    CompressedField,
    PlainField,
)
