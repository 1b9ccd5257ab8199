"""`BufferHandle`: keeps a buffer's store open, and opens it again after a fork or an unpickling."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mmreplay._engine.copies.buffers.backup_reader import BackupAddress, BackupDirectory
from mmreplay._engine.durability.store import BufferStore
from mmreplay._sampling.executor import seeded_random
from mmreplay._util import system
from mmreplay._util.classes import Closing
from mmreplay.errors import ClosedError, NotFoundError


class BufferHandle:
    """The state that one call of `open` creates: the open store and the random generator.

    A buffer and all its tasks and writers share one handle. It is safe between threads. The store's thread
    has no reference to the handle, so the buffer is closed when its last user is collected.
    """

    def __init__(
        self, path: str | BackupAddress, mode: str, seed: int | None, sync_every_s: float | None
    ) -> None:
        self._address = path if isinstance(path, BackupAddress) else None
        self.mode = mode
        self.sync_every_s = sync_every_s
        self.random = seeded_random(seed)
        self._store = self._open(path, mode)
        self._forked_stores: dict[int, BufferStore] = {}  # By the `lineage` of the process.
        self.consumers = weakref.WeakSet[Closing]()

    @property
    def path(self) -> str:
        """Where the buffer is now, if it is open and still exists. Otherwise, where it was opened."""
        with suppress(NotFoundError):
            return self._store.root.location()
        return self._store.root.path

    def _open(self, path: str | BackupAddress, mode: str) -> BufferStore:
        root = BackupDirectory(path) if isinstance(path, BackupAddress) else path
        store = BufferStore(root, mode, self.sync_every_s)
        weakref.finalize(self, store.close_soon).atexit = False
        return store

    @property
    def _mode_to_reopen(self) -> str:
        return "r" if self.mode == "r" else "r+"

    @property
    def store(self) -> BufferStore:
        """This process's store. A forked child opens the buffer again when it first asks for it."""
        store = self._store
        if store.inherited and not store.closed:
            opened = self._open(self._address or self.path, self._mode_to_reopen)
            if opened.uid != store.uid:
                opened.close()
                raise ClosedError(f"the buffer at {self.path} was replaced by another; open it again")
            # Two threads may have got here at once. Both use the store of the first.
            self._store = store = self._forked_stores.setdefault(system.lineage(), opened)
            if store is not opened:
                opened.close()
        return store

    def close(self) -> None:
        """Close the store, and then the consumers, even if the last commit fails."""
        try:
            self._store.close()
        finally:
            for consumer in list(self.consumers):
                consumer.close()

    @property
    def closed(self) -> bool:
        return self._store.closed

    def post(self, function: Callable[[], object]) -> None:
        """Run `function` in the store's background thread. A finalizer may call this."""
        self._store.post(function)

    def __reduce__(self) -> tuple[Any, ...]:
        # The seed is left out, since many workers may load one pickle and must not repeat each other's draws.
        return BufferHandle, (self._address or self.path, self._mode_to_reopen, None, self.sync_every_s)
