"""Columns in which each row holds the bytes of a JPEG or PNG file."""

import io
from typing import Any

import numpy as np

from mmreplay._schema.fields import Field
from mmreplay._schema.forms import object_array
from mmreplay._util.arrays import Array
from mmreplay._util.imports import importing, needing
from mmreplay.formats._containers.columns import LazyColumn, field_of, object_dtype_for

KEEP = "keep"  # With this as its codec, an import stores image files as they are.


def holds_image_files(column: Any) -> bool:
    """Return whether the column's first row is an image file. Rows may be padded to one length."""
    if field_of(column) or not getattr(column, "shape", None) or not column.shape[0]:
        return False
    if not (column.dtype.kind in "OS" or (column.dtype == np.uint8 and len(column.shape) == 2)):
        return False
    first = column[:1][0]
    head = bytes(first[:10]) if isinstance(first, bytes) or getattr(first, "dtype", None) == np.uint8 else b""
    # These are the signatures of PNG and of JPEG, whose first marker has a code from 0xC0 up.
    return head.startswith(b"\x89PNG\r\n") or (head.startswith(b"\xff\xd8\xff") and head[3:4] >= b"\xc0")


def as_images(column: Any, codec: Any) -> Any:
    """Turn a column of JPEG or PNG files into a column of decoded images. Return anything else as it is.

    The files stay encoded if `codec`, which the user has asked for, is "keep" or is the files' own format.
    """
    if not holds_image_files(column):
        return column
    with importing(), needing("pillow", "decoding images"):
        from PIL import Image

    def read_pixels(start: int, stop: int) -> Array:
        files = (io.BytesIO(bytes(row)) for row in column[start:stop])
        return np.stack([np.asarray(Image.open(file, formats=["JPEG", "PNG"])) for file in files])

    def read_files(start: int, stop: int) -> Array:
        # Rows may be padded with zeros. Neither JPEG nor PNG ends in one.
        return object_array([bytes(row).rstrip(b"\0") for row in column[start:stop]])

    first = read_pixels(0, 1)[0]
    file_codec = "png" if bytes(column[:1][0][:1]) == b"\x89" else "jpeg"
    if codec != KEEP and not str(codec).startswith(file_codec):
        return LazyColumn((column.shape[0], *first.shape), first.dtype, read_pixels)
    field = Field(first.shape, first.dtype, codec=file_codec if codec == KEEP else codec)
    return LazyColumn(column.shape[:1], object_dtype_for(field), read_files)
