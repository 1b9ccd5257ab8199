"""What all readers and writers of foreign files share."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from errno import ENOENT

from mmreplay.errors import Error, FormatError, NotFoundError

Location = str | os.PathLike[str]


@contextmanager
def decoding(location: Location, kind: str) -> Iterator[None]:
    """Whatever a library raises over a file's content means that the file is not a whole one of its kind."""
    try:
        yield
    except Error:
        raise
    except FileNotFoundError as error:
        raise NotFoundError(ENOENT, f"there is no file {error.filename or location}") from error
    except Exception as error:
        reason = str(error) or type(error).__name__
        raise FormatError(f"{location} cannot be read as {kind}; is it cut short? ({reason:.200})") from error


@contextmanager
def replacing(location: Location) -> Iterator[str]:
    """A path to write a file to. It takes the place of `location` once it is whole and on the disk."""
    directory, name = os.path.split(os.path.realpath(os.path.expanduser(location)))
    os.makedirs(directory, exist_ok=True)
    staged = os.path.join(directory, f".{name[:100]}.{os.urandom(4).hex()}.partial")
    try:
        yield staged
        _sync(staged)
        with suppress(FileNotFoundError):
            shutil.copymode(os.path.join(directory, name), staged)
        os.replace(staged, os.path.join(directory, name))
        _sync(directory)
    finally:
        with suppress(FileNotFoundError):
            os.remove(staged)


def _sync(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
