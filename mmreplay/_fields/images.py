"""The kinds of field whose frames are JPEG or PNG files.

On the disk they are laid out like compressed and deduplicated fields.

A step's checksum covers the files, not the pixels. So only a batch needs them decoded, and no copy of a task
encodes them again. A writer may give either pixels or files.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from mmreplay._fields import threads
from mmreplay._fields.base import EncodedSteps, NewSteps
from mmreplay._fields.columns import ColumnSet
from mmreplay._fields.compressed import CompressedField
from mmreplay._fields.deduplicated import DeduplicatedField
from mmreplay._fields.packs import encode_frame, prepare_pack_write, read_encoded
from mmreplay._format.arrays import ArraySpec
from mmreplay._kernel import core
from mmreplay._schema.fields import Field, image_codec, split_frames
from mmreplay._schema.forms import object_array
from mmreplay._util.arrays import Array, Ids


def _encode_files(array: ArraySpec, frames: Sequence[Any]) -> list[bytes]:
    """Return the image file for each buffer of pixels. Many or large ones are encoded on several threads."""
    files = [b""] * len(frames)

    def work(start: int, stop: int) -> None:
        files[start:stop] = [encode_frame(array, frame) for frame in frames[start:stop]]

    threads.share(work, len(frames), len(frames) * array.field.row_bytes)
    return files


class ImageField(CompressedField):
    """A field with one image file for each step."""

    feature = "images"
    stores_encoded = True

    @classmethod
    def accepts(cls, field: Field) -> bool:
        return not field.dedupe and image_codec(field) is not None

    @classmethod
    def encode(cls, sharers: Sequence[Self], columns: ColumnSet, new: NewSteps, memory: Any) -> EncodedSteps:
        array, path = sharers[0].array, sharers[0].path
        values = new.values[path]
        files = values[:, 0].tolist() if values.dtype.hasobject else _encode_files(array, list(values))
        pack = prepare_pack_write(columns[array], files)
        return EncodedSteps(pack=pack, encoded_values={path: object_array(files)[:, None]})

    def take_encoded(self, columns: ColumnSet, ids: Ids, stop: int = -1) -> Array:
        return object_array(read_encoded(columns, self.array, ids, stop))[:, None]


@dataclass(eq=False, slots=True)
class _ImageFrame:
    """A frame that a writer has stored, or is about to store."""

    given: bytes  # What the writer was given: the pixels, or the file if `is_file`.
    is_file: bool
    reference: int  # The frame's entry if it is stored. Otherwise it is `-1 - n` for entry n of this write.
    file: bytes  # For new pixels, this is set once they are encoded.

    def entry(self, first_entry: int) -> int:
        """Return the frame's entry, given the first entry of the write that is under way."""
        return self.reference if self.reference >= 0 else first_entry - 1 - self.reference


@dataclass(frozen=True)
class DeduplicatedImageField(DeduplicatedField):
    """A field whose frames are image files. A frame of the stream's last step is not encoded or stored again.

    The `memory` of `encode` maps each stream to the `_ImageFrame`s of its last step.
    """

    feature = "images"
    stores_encoded = True

    @classmethod
    def accepts(cls, field: Field) -> bool:
        return field.dedupe and image_codec(field) is not None

    @classmethod
    def encode(cls, sharers: Sequence[Self], columns: ColumnSet, new: NewSteps, memory: Any) -> EncodedSteps:
        array, memory = sharers[0].data, memory or {}
        frames, fresh, last_frames = cls._match_frames(sharers, new, memory)
        pixels = [frame for frame in fresh if not frame.is_file]
        for frame, file in zip(pixels, _encode_files(array, [item.given for item in pixels]), strict=True):
            frame.file = file
        sizes = np.full((len(new.streams), array.lanes), -1)
        sizes.flat[[frame.entry(0) for frame in fresh]] = [len(frame.file) for frame in fresh]

        def by_field(items: Array) -> Array:
            """Rearrange one item for each of `frames` into the shape (fields, steps, stack)."""
            return np.ascontiguousarray(items.reshape(len(new.streams), len(sharers), -1).swapaxes(0, 1))

        references = by_field(np.array([frame.reference for frame in frames], np.int64))
        files = by_field(object_array([frame.file for frame in frames]))
        pack = core.PackWrite(columns[array], b"".join(frame.file for frame in fresh), sizes, references)

        def remember() -> Any:
            first_entry = pack.start * array.lanes
            return memory | {
                stream: [
                    _ImageFrame(old.given, old.is_file, old.entry(first_entry), old.file) for old in last
                ]
                for stream, last in last_frames.items()
            }

        paths = [sharer.path for sharer in sharers]
        rows = dict(zip(paths, references, strict=True))
        return EncodedSteps(rows, pack, remember, dict(zip(paths, files, strict=True)))

    @classmethod
    def _match_frames(
        cls, sharers: Sequence[Self], new: NewSteps, memory: dict[int, list[_ImageFrame]]
    ) -> tuple[list[_ImageFrame], list[_ImageFrame], dict[int, list[_ImageFrame]]]:
        """Find out which frames of the new steps repeat a frame of their stream.

        Return three things:

        - all frames of the new steps, step by step and field by field;
        - the frames that must be stored, in the order of their entries;
        - for each stream that has new steps, the distinct frames of its last one.
        """
        array, field = sharers[0].data, sharers[0].field
        first_entry = new.first_id * array.lanes
        frames: list[_ImageFrame] = []
        fresh: list[_ImageFrame] = []
        last_frames: dict[int, list[_ImageFrame]] = {}
        for step, stream in enumerate(new.streams.tolist()):
            oldest_entry = first_entry + (step - array.rows_kept_behind) * array.lanes
            before = last_frames.get(stream) or memory.get(stream, [])
            reusable = [frame for frame in before if frame.entry(first_entry) >= oldest_entry]
            next_entry = step * array.lanes  # Counted from the start of this write.
            for sharer in sharers:
                value = new.values[sharer.path][step]
                is_file = value.dtype.hasobject
                for given in value if is_file else [part.tobytes() for part in split_frames(field, value)]:
                    repeated = (old for old in reusable if old.given == given and old.is_file == is_file)
                    frame = next(repeated, None)
                    if frame is None:
                        frame = _ImageFrame(given, is_file, -1 - next_entry, file=given)
                        next_entry += 1
                        reusable.append(frame)
                        fresh.append(frame)
                    frames.append(frame)
            last_frames[stream] = list(dict.fromkeys(frames[-len(sharers) * field.stack :]))
        return frames, fresh, last_frames

    def take_encoded(self, columns: ColumnSet, ids: Ids, stop: int = -1) -> Array:
        references = self.take_references(columns, ids, stop)
        files = read_encoded(columns, self.data, references.ravel(), stop)
        return object_array(files).reshape(references.shape)
