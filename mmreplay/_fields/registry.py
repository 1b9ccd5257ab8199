"""The kinds of field. A new field is of the first that accepts it, and `Plain` stays last.

To add one, write a subclass of `FieldKind` in a new file here, and put it into `KINDS`, before the kinds
whose fields it is to take. `plain.py` is the shortest example. Its members are:

- `feature`: A new name. Records list it, so that older releases refuse the task.
- `accepts(field)`: Which fields are of this kind. Rewards, flags and mutable fields are always plain.
- `row(field)`: The shape and dtype of a step's row in the field's array, if they are not the field's.
- `encode(sharers, columns, new, memory)`: An `Encoded` with those rows for `new.values`, by path. `sharers`
  is a list of one field, unless fields share an array.
- `gather(sharers, columns, ids, outs)`: Decodes `columns.take(field.array, ids)` into `outs`. Padding must
  give zeros.
- `read(columns, start, stop, out)`: Decodes `columns[self.array].read(start, stop)` into `out`.

A step's checksum covers the decoded values, so they must be exactly those that were given; a kind with
`stores_encoded` has its stored bytes covered instead, as in `images.py`. Commit, recovery, eviction, copies,
`verify` and `repair` go by the kind's arrays, and need nothing more. With `shared_frames`, its frames go to a
device once. For entries of any size, see `compressed.py`; for a second array, `deduplicated.py`.
`tests/fields/test_kinds.py` tries every kind in the table; give it a field of yours.

A codec is a subclass of `Compressor` or `ImageCodec` in `_base/codecs/`, and a row in `table.py` there.
"""

from mmreplay._fields.base import FieldKind
from mmreplay._fields.compressed import Compressed
from mmreplay._fields.deduplicated import Deduplicated
from mmreplay._fields.images import DeduplicatedImages, Images
from mmreplay._fields.plain import Plain
from mmreplay._fields.variable_length import Ragged, Text

KINDS: tuple[type[FieldKind], ...] = (
    Text,
    Ragged,
    DeduplicatedImages,
    Images,
    Deduplicated,
    Compressed,
    Plain,
)
