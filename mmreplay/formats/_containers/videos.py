"""Video files, by PyAV. Frames are decoded and encoded as they are needed."""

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

# Named, since FFmpeg would otherwise follow a playlist to other files and hosts.
_FORMAT = "mp4"
_WORTH_A_SEEK_S = 2


class VideoReader(Closing):
    """Gives the frame at a time in any of some files. It is quick while the times rise."""

    def __init__(
        self, open: Callable[[str], IO[bytes]], shown: Callable[[str], str], shape: tuple[int, ...]
    ) -> None:
        self._open, self._shown, self._shape = open, shown, shape
        self._closing, self._file = ExitStack(), ""
        self._frames: Iterator[Any] = iter(())
        self._container: Any = None
        self._stream: Any = None
        self._before: Any = None  # With `_after`, the two frames that were decoded last.
        self._after: Any = None

    def frame_at(self, file: str, time_s: float, tolerance_s: float) -> Array:
        """The nearest, as (height, width, 3)."""
        try:
            self._move_to(file, time_s)
            frames = [each for each in (self._before, self._after) if each is not None]
            frame = min(frames, key=lambda each: abs(each.time - time_s), default=None)
            if frame is None or not abs(frame.time - time_s) <= tolerance_s:
                raise FormatError(
                    f"{self._shown(file)} has no frame at {time_s:.4f} s, where a row needs one"
                )
            return np.asarray(self._require_size(frame).to_ndarray(format="rgb24"))
        except av.FFmpegError as error:
            raise FormatError(f"{self._shown(file)} cannot be decoded: {error}") from None

    def _move_to(self, file: str, time_s: float) -> None:
        if file != self._file:
            self.close()
            opened = self._closing.enter_context(self._open(file))
            self._container = self._closing.enter_context(av.open(opened, format=_FORMAT))
            if not self._container.streams.video:
                raise FormatError(f"{self._shown(file)} holds no video")
            self._stream, self._file = self._container.streams.video[0], file
            self._stream.thread_type = "AUTO"
            self._require_size(self._stream)
        known = self._before or self._after
        if known is None or not known.time <= time_s < known.time + _WORTH_A_SEEK_S:
            self._container.seek(max(int(time_s / self._stream.time_base), 0), stream=self._stream)
            self._frames = self._container.decode(self._stream)
            self._before, self._after = None, next(self._frames, None)
        while self._after is not None and self._after.time < time_s:
            self._before, self._after = self._after, next(self._frames, None)

    def _require_size(self, own: Any) -> Any:
        if (own.height, own.width) != self._shape[:2]:
            raise FormatError(
                f"{self._shown(self._file)} has frames of {own.height} by {own.width}, and its "
                f"metadata says {self._shape}"
            )
        return own

    def close(self) -> None:
        self._file, self._before, self._after, self._frames = "", None, None, iter(())
        self._closing.close()


class VideoWriter(Closing):
    """H.264, in which every other frame can be decoded alone."""

    def __init__(self, path: str, height: int, width: int, fps: float) -> None:
        self.count = 0
        self.pixel_format = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        self._container = av.open(path, "w", format=_FORMAT)
        options = {"crf": "18", "g": "2", "preset": "veryfast"}
        self._stream: Any = self._container.add_stream(
            "libx264", Fraction(fps).limit_denominator(1001), options
        )
        self._stream.height, self._stream.width, self._stream.pix_fmt = height, width, self.pixel_format

    def add(self, image: Array) -> None:
        """(height, width, 3)."""
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24")
        frame.pts, self.count = self.count, self.count + 1
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._container:
            self._container.mux(self._stream.encode())
