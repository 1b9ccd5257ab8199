"""The kinds of field. A new field is of the first that accepts it, and `Plain` stays last."""

from mmreplay._fields.compressed import Compressed
from mmreplay._fields.deduplicated import Deduplicated
from mmreplay._fields.images import DeduplicatedImages, Images
from mmreplay._fields.kind import Kind
from mmreplay._fields.plain import Plain
from mmreplay._fields.varied import Ragged, Text

KINDS: tuple[type[Kind], ...] = (Text, Ragged, DeduplicatedImages, Images, Deduplicated, Compressed, Plain)
