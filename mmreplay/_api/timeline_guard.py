"""`TimelineGuard`: keeps a call of many reads or writes from mixing the steps before and after a rewind."""

from mmreplay._api.handles import BufferHandle
from mmreplay.errors import RewoundError


class TimelineGuard:
    """Raises a `RewoundError` if the buffer has been rewound since the guard was made.

    As a context manager, it checks when the block ends, and may be entered again. It also checks if the block
    fails, because a rewind is then the likely cause.
    """

    def __init__(self, buffer: BufferHandle, call: str, timeline: int | None = None) -> None:
        """Guard the `call`, which is a phrase such as "the export". It began in `timeline`, or else now."""
        self._root, self._call = buffer.store.root, call
        self.timeline = self._root.timeline() if timeline is None else timeline

    def check(self, timeline: int | None = None) -> None:
        """Raise unless the buffer is in the call's timeline. Before a write to a log, pass that log's."""
        if (self._root.timeline() if timeline is None else timeline) != self.timeline:
            raise RewoundError(
                f"{self._root.path} was rewound to a checkpoint during {self._call}, which has stopped so as "
                "not to mix the steps from before and after; run it again"
            )

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or (isinstance(error, Exception) and not isinstance(error, RewoundError)):
            self.check()
