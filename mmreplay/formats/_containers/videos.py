"""Reading and writing video files, with PyAV. Frames are decoded and encoded as they are needed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from fractions import Fraction
from typing import IO, Any

import numpy as np

from mmreplay._util.arrays import Array
from mmreplay._util.classes import Closing
from mmreplay._util.imports import needing
from mmreplay.errors import FormatError

with needing("av", "video"):
    import av

# The format is stated, since FFmpeg would otherwise follow a playlist to other files and hosts.
_FORMAT = "mp4"
_WORTH_A_SEEK_S = 2  # For a frame that is less far ahead, the frames in between are decoded instead.


class VideoReader(Closing):
    """Decodes frames by their time, from one video file after another. It is fast while the times rise."""

    def __init__(
        self, open_file: Callable[[str], IO[bytes]], name_of: Callable[[str], str], shape: tuple[int, ...]
    ) -> None:
        """`name_of` names a file in messages. All frames must have the height and width of `shape`."""
        self._open, self._name_of, self._shape = open_file, name_of, shape
        self._closing = ExitStack()
        self._file = ""
        self._frames: Iterator[Any] = iter(())
        self._container: Any = None
        self._stream: Any = None
        self._before: Any = None  # This and `_after` are the two frames that were decoded last.
        self._after: Any = None

    def frame_at(self, file: str, time_s: float, tolerance_s: float) -> Array:
        """Return the frame that is nearest to a time, with the shape (height, width, 3)."""
        try:
            self._move_to(file, time_s)
            frames = [each for each in (self._before, self._after) if each is not None]
            frame = min(frames, key=lambda each: abs(each.time - time_s), default=None)
            if frame is None or not abs(frame.time - time_s) <= tolerance_s:
                raise FormatError(
                    f"{self._name_of(file)} has no frame at {time_s:.4f} s, where a row needs one"
                )
            self._require_size(frame)
            return np.asarray(frame.to_ndarray(format="rgb24"))
        except av.FFmpegError as error:
            raise FormatError(f"{self._name_of(file)} cannot be decoded: {error}") from None

    def _move_to(self, file: str, time_s: float) -> None:
        """Decode until the time lies between the frames `_before` and `_after`, or the video ends."""
        if file != self._file:
            self.close()
            opened = self._closing.enter_context(self._open(file))
            self._container = self._closing.enter_context(av.open(opened, format=_FORMAT))
            if not self._container.streams.video:
                raise FormatError(f"{self._name_of(file)} holds no video")
            self._stream, self._file = self._container.streams.video[0], file
            self._stream.thread_type = "AUTO"
            self._require_size(self._stream)
        current = self._before or self._after
        if current is None or not current.time <= time_s < current.time + _WORTH_A_SEEK_S:
            self._container.seek(max(int(time_s / self._stream.time_base), 0), stream=self._stream)
            self._frames = self._container.decode(self._stream)
            self._before, self._after = None, next(self._frames, None)
        while self._after is not None and self._after.time < time_s:
            self._before, self._after = self._after, next(self._frames, None)

    def _require_size(self, video: Any) -> None:
        """Refuse a stream or a frame that has another size than is expected."""
        if (video.height, video.width) != self._shape[:2]:
            raise FormatError(
                f"{self._name_of(self._file)} has frames of {video.height} by {video.width}, and its "
                f"metadata says {self._shape}"
            )

    def close(self) -> None:
        self._file = ""
        self._before = self._after = None
        self._frames = iter(())
        self._closing.close()


class VideoWriter(Closing):
    """Writes a video as H.264. Every other frame is a key frame, so that any frame is quick to decode."""

    def __init__(self, path: str, height: int, width: int, fps: float) -> None:
        self._count = 0
        # The usual yuv420p halves the resolution of the colours, so it needs an even height and width.
        self.pixel_format = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        self._container = av.open(path, "w", format=_FORMAT)
        options = {"crf": "18", "g": "2", "preset": "veryfast"}
        rate = Fraction(fps).limit_denominator(1001)  # That is enough for NTSC's 30000/1001.
        self._stream: Any = self._container.add_stream("libx264", rate, options)
        self._stream.height, self._stream.width, self._stream.pix_fmt = height, width, self.pixel_format

    def add(self, image: Array) -> None:
        """Append a frame of the shape (height, width, 3)."""
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24")
        frame.pts = self._count
        self._count += 1
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._container:
            self._container.mux(self._stream.encode())
