"""Video files, by PyAV. Frames are decoded and encoded as they are needed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from fractions import Fraction
from typing import IO, Any

import numpy as np

from mmreplay._base.arguments import Array
from mmreplay._base.closing import Closing
from mmreplay._base.extras import needing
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
        self._frame: Any = None

    def frame_at(self, file: str, time_s: float, tolerance_s: float) -> Array:
        """(height, width, 3)."""
        try:
            frame = self._first_from(file, time_s - tolerance_s)
            if frame is None or not frame.time < time_s + tolerance_s:
                raise FormatError(
                    f"{self._shown(file)} has no frame at {time_s:.4f} s, where a row needs one"
                )
            return np.asarray(frame.to_ndarray(format="rgb24"))
        except av.FFmpegError as error:
            raise FormatError(f"{self._shown(file)} cannot be decoded: {error}") from None

    def _first_from(self, file: str, time_s: float) -> Any:
        if file != self._file:
            self.close()
            self._container = self._closing.enter_context(
                av.open(self._closing.enter_context(self._open(file)), format=_FORMAT)
            )
            if not self._container.streams.video:
                raise FormatError(f"{self._shown(file)} holds no video")
            self._stream, self._file = self._container.streams.video[0], file
            self._stream.thread_type = "AUTO"
            self._require_size(self._stream)
        if self._frame is None or not self._passed_s < time_s < self._frame.time + _WORTH_A_SEEK_S:
            self._container.seek(max(int(time_s / self._stream.time_base), 0), stream=self._stream)
            self._frames = self._container.decode(self._stream)
            self._frame = next(self._frames, None)
            self._passed_s = time_s - 1e-9 if self._frame is None else min(time_s - 1e-9, self._frame.time)
        while self._frame is not None and self._frame.time < time_s:
            self._passed_s, self._frame = self._frame.time, next(self._frames, None)
        return self._frame and self._require_size(self._frame)

    _container: Any
    _stream: Any
    _passed_s: float  # Every frame after this time is the present one, or still to come.

    def _require_size(self, own: Any) -> Any:
        if (own.height, own.width) != self._shape[:2]:
            raise FormatError(
                f"{self._shown(self._file)} has frames of {own.height} by {own.width}, and its "
                f"metadata says {self._shape}"
            )
        return own

    def close(self) -> None:
        self._file, self._frame, self._frames = "", None, iter(())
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
