"""The library's errors and warnings. Each error derives from `Error` and from the built-in that fits."""


class Error(Exception):
    """The base of all errors that mmreplay raises."""


class ArgumentError(Error, ValueError):
    """An argument or a step breaks a rule. Nothing was stored."""


class ArgumentTypeError(ArgumentError, TypeError):
    """An argument is of the wrong type. Nothing was stored."""


class AmbiguityError(ArgumentError):
    """The call would have to guess what the steps mean. The message names the cause and the remedy."""


class EmptyError(Error, ValueError):
    """There is nothing to draw. If the error is about one task, `task` has its name."""

    def __init__(self, message: str, task: str | None = None) -> None:
        super().__init__(message)
        self.task = task


class IdError(Error, IndexError):
    """An id names a step that was evicted, or one that is not written yet."""


class UnknownTaskError(Error, KeyError):
    """The buffer has no such task, or the task was dropped."""

    def __str__(self) -> str:
        # KeyError would put the message in quotes.
        return Exception.__str__(self)


class ClosedError(Error, ValueError):
    """The buffer, writer or consumer is closed, or the object belongs to another process."""


class FormatError(Error, ValueError):
    """The path holds no buffer that this version can open, or no data set that it can read."""


class StorageError(Error, OSError):
    """The file system refused an operation; `errno` says why (`ENOSPC` for a full disk)."""


class DamagedError(StorageError):
    """A file of the buffer is missing, short or altered."""


class NotFoundError(StorageError, FileNotFoundError):
    """There is no buffer, or no file, at the path."""


class ExistsError(StorageError, FileExistsError):
    """There is a buffer at the path already."""


class ReadOnlyError(StorageError, PermissionError):
    """A write was tried on a buffer opened in mode "r"."""


class ShardError(StorageError, ConnectionError):
    """A shard of a sharded buffer cannot be reached."""


class RewoundError(StorageError):
    """The buffer was rewound during a call that takes many reads or writes. Make the call again."""


class WaitTimeoutError(Error, TimeoutError):
    """The steps that were waited for did not arrive in time."""


class MissingExtraError(Error, ImportError):
    """An optional library is not installed. The message has the command that installs it."""


class StorageWarning(UserWarning):
    """The buffer works, but its files or their location need attention."""


class DataWarning(UserWarning):
    """The steps are stored and returned correctly, but the way in which they are given needs attention."""
