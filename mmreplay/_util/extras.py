"""Saying how to install what an optional feature needs."""

from collections.abc import Iterator
from contextlib import contextmanager

from mmreplay.errors import MissingExtraError


@contextmanager
def needing(requirement: str, purpose: str = "this") -> Iterator[None]:
    """Put it round the imports of an extra. `requirement` is what pip takes."""
    try:
        yield
    except ImportError as error:
        raise MissingExtraError(f'{purpose} needs an extra ({error}): pip install "{requirement}"') from error
