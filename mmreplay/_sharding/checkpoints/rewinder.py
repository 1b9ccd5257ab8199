"""`ShardRewinder`: one shard's timeline, its votes, and the swap that takes it into the next timeline.

They are kept in one document in the shard's directory. Before a swap, the document says which timeline is
being entered, and how often the shard's own buffer has been rewound. After a crash, that count tells whether
the swap took place. So the shard changes its steps and its timeline in one step.
"""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from mmreplay._api.checkpoint_places import BackupLocation, CheckpointPlaces
from mmreplay._api.handles import change_patiently
from mmreplay._engine.copies.checkpoints import rewinding
from mmreplay._engine.durability.store import BufferStore
from mmreplay._format.checkpoint import CheckpointRecord, HandleState, checked_id
from mmreplay._format.documents import MAX_DOCUMENT_BYTES, parsing, seal, unseal
from mmreplay._format.names import RUNTIME
from mmreplay._sharding.timeline import Timeline
from mmreplay.errors import DamagedError, Error, RewoundError, StorageError

_DOCUMENT = f"{RUNTIME}/shard-timeline.json"

_Ranges = dict[str, tuple[int, int]]


@dataclass(frozen=True)
class _ShardHistory:
    """The content of the document.

    Attributes:
        timeline: The timeline that the shard is in.
        abandoned: By task, the range of ids that the last rewind has taken back.
        votes: The checkpoint of each rewind that the shard is ready for, by the timeline that it begins.
        swap: What is known of a swap under way: the timeline that it begins, the ids that it takes back,
            and the number of the buffer's own timeline before it.
    """

    timeline: Timeline = field(default_factory=Timeline)
    abandoned: _Ranges = field(default_factory=dict)
    votes: dict[Timeline, str] = field(default_factory=dict)
    swap: tuple[Timeline, _Ranges, int] | None = None

    def encode(self) -> bytes:
        votes = [[*timeline, checkpoint_id] for timeline, checkpoint_id in self.votes.items()]
        shard = json.loads(json.dumps(asdict(replace(self, votes={})) | {"votes": votes}))
        return json.dumps(seal({"shard": shard})).encode()

    @staticmethod
    def decode(content: bytes) -> "_ShardHistory":
        shard: dict[str, Any] = unseal(json.loads(content), ("shard",))["shard"]
        votes = {Timeline(number, undo_id): checked_id(id) for number, undo_id, id in shard["votes"]}
        swap = shard["swap"] and (Timeline(*shard["swap"][0]), *shard["swap"][1:])
        return _ShardHistory(Timeline(*shard["timeline"]), shard["abandoned"], votes, swap)

    def entering(self, timeline: Timeline, abandoned: _Ranges) -> "_ShardHistory":
        later = {each: id for each, id in self.votes.items() if each.number > timeline.number}
        return _ShardHistory(timeline, abandoned, later)


class _StagedRewind(NamedTuple):
    """A rewind that lacks only the swap. Closing `cleanup` deletes what was staged."""

    record: CheckpointRecord
    swap: rewinding.Swap
    cleanup: ExitStack


class ShardRewinder:
    """Rewinds one shard. `prepare` and `staying_in` may run on any thread, the rest on the shard's."""

    def __init__(self, store: BufferStore) -> None:
        self._store = store
        self._lock = threading.Lock()  # Whoever holds it keeps the shard in its timeline.
        self._staged: list[_StagedRewind] = []  # It has at most one item, which a thread takes by `pop`.
        self._history = _ShardHistory()
        if content := store.root.directory.read(_DOCUMENT, MAX_DOCUMENT_BYTES):
            with parsing(os.path.join(store.root.path, _DOCUMENT)):
                self._history = _ShardHistory.decode(content)
            self._settle()

    @property
    def timeline(self) -> Timeline:
        return self._history.timeline

    def abandoned_ids(self, task: str) -> range:
        """Return the ids in that task which the last rewind has taken back."""
        return range(*self._history.abandoned.get(task, (0, 0)))

    @contextmanager
    def staying_in(self, timeline: Timeline) -> Iterator[None]:
        """Hold off any swap. Raise an error if the shard is not in that timeline."""
        with self._lock:
            if self.timeline.number != timeline.number:
                raise RewoundError("another client has rewound the buffer meanwhile; make the call again")
            yield

    def prepare(self, checkpoint_id: str, backup: BackupLocation | None) -> CheckpointRecord:
        """Fetch the checkpoint if need be, check it, and stage it. Return its record."""
        self.discard_staged()
        staged = self._stage(checkpoint_id, backup)
        self.discard_staged()  # Another client may have staged one meanwhile.
        self._staged.append(staged)
        return staged.record

    def _stage(
        self, checkpoint_id: str, backup: BackupLocation | None, has_voted: bool = False
    ) -> _StagedRewind:
        with CheckpointPlaces(self._store, backup) as places:
            record = places.choose(checkpoint_id)
            assert record is not None
            places.make_local(record)
        if has_voted:
            self._make_way_for(record)
        cleanup = ExitStack()
        return _StagedRewind(
            record, cleanup.enter_context(rewinding.staged_rewind(self._store, record)), cleanup
        )

    def discard_staged(self) -> None:
        with suppress(IndexError):
            self._staged.pop().cleanup.close()

    def vote(self, timeline: Timeline, checkpoint_id: str, buffer_uid: str) -> None:
        """Note durably that the shard is ready to begin that timeline from that checkpoint."""
        rewinding.require_own(self._store, buffer_uid, f"checkpoint {checkpoint_id}")
        if timeline.number > self.timeline.number:
            self._save(replace(self._history, votes=self._history.votes | {timeline: checkpoint_id}))

    def decide(self, timeline: Timeline, state: HandleState) -> bool:
        """Begin a timeline as the first shard, and return False if another rewind has come first.

        `state` is the client's, for the undo.
        """
        if timeline in self._history.votes:
            self._swap(timeline, state)
        return self.timeline == timeline

    def follow(self, timeline: Timeline) -> None:
        """Enter a timeline that has been decided, unless the shard is in it or past it."""
        if timeline.number <= self.timeline.number:
            return
        if timeline not in self._history.votes:
            # Every shard has voted for it. So this directory has been restored since, and must stay as it is.
            with self._lock:
                self._save(self._history.entering(timeline, {}))
            return
        try:
            self._swap(timeline, None)
        except Error as error:
            error.add_note(
                f"Other shards have been rewound, so {self._store.root.path} serves no call until it is too. "
                "Remove the cause and make the call again, or call rewind again."
            )
            raise

    def _swap(self, timeline: Timeline, state: HandleState | None) -> None:
        """Swap in the checkpoint of a vote. Only the shard that decides has a `state`."""
        store, checkpoint_id, follows = self._store, self._history.votes[timeline], state is None
        staged = None
        with suppress(IndexError):
            staged = self._staged.pop()
        if staged is None or staged.record.id != checkpoint_id:
            if staged is not None:
                staged.cleanup.close()
            staged = self._stage(checkpoint_id, None, has_voted=follows)
        elif follows:
            self._make_way_for(staged.record)
        # A shard that has missed a rewind holds steps of an older timeline, which are no part of this undo.
        undo_id = timeline.undo_id if timeline.number == self.timeline.number + 1 else None
        with staged.cleanup, self._lock:
            swap = timeline, self._ids_past(staged.record), store.root.timeline()
            try:
                self._save(replace(self._history, swap=swap))
                change_patiently(store, partial(staged.swap, state or staged.record.state, undo_id))
            finally:
                self._settle()

    def _make_way_for(self, record: CheckpointRecord) -> None:
        """Drop a new buffer's tasks if it is to become another buffer, which it can only while it is empty.

        It was empty at its vote. So any steps were added during the rewind, and are of the abandoned future.
        """
        catalog = self._store.root.catalog()
        if catalog.uid != record.buffer_uid:
            for name, task_id in catalog.task_ids.items():
                if self._store.log(name, task_id).bounds()[1]:
                    self._store.drop(name)

    def _ids_past(self, record: CheckpointRecord) -> _Ranges:
        """Return, by task, the ids that have been given out since the checkpoint."""
        ranges = {}
        for name, task_id in self._store.root.catalog().task_ids.items():
            with suppress(DamagedError):
                stop = max(self._store.log(name, task_id).bounds()[1], self.abandoned_ids(name).stop)
                ranges[name] = record.bounds.get(name, (0, 0))[1], stop
        return ranges

    def _settle(self) -> None:
        """Find out whether the swap that the document names has taken place."""
        history = self._history
        if history.swap is not None:
            timeline, abandoned, rewinds_before = history.swap
            is_done = self._store.root.timeline() > rewinds_before
            self._history = history.entering(timeline, abandoned) if is_done else replace(history, swap=None)
            with suppress(StorageError):  # The old document leads to the same result.
                self._save(self._history)

    def _save(self, history: _ShardHistory) -> None:
        root = self._store.root
        self._store.change(partial(root.replace, {_DOCUMENT: history.encode()}, later=False))
        self._history = history
