"""Reading a buffer's files by their names, while a rewind may be moving them."""

from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

from mmreplay._engine.durability.store import BufferStore
from mmreplay._util.retries import StaleRead, attempts
from mmreplay.errors import Error, StorageError

_T = TypeVar("_T")


def run_settled(store: BufferStore, function: Callable[[BufferStore], _T]) -> _T:
    """Return `function(store)`, for a function that reads the buffer's files by their names.

    It is called again if a rewind has moved the files meanwhile. While a rewind is unfinished, a reader's
    function gets a store of the checkpoint instead, which has the same content.
    """
    for _ in attempts():
        store.check(writing=False)
        timeline = store.root.timeline()
        unfinished = store.root.catalog().rewinding
        try:
            if unfinished and not store.root.writable:
                with closing(
                    BufferStore(store.root.checkpoint_path(unfinished.checkpoint), "r", None)
                ) as other:
                    return function(other)
            store.finish_rewind()
            result = function(store)
        except (Error, StaleRead):
            if store.root.timeline() == timeline:
                raise
            continue
        if store.root.timeline() == timeline:
            return result
    raise StorageError(f"{store.root.path} is rewound faster than it can be read")
