"""`ShardedCheckpointing`: the calls `checkpoint`, `checkpoints` and `rewind` of a sharded buffer."""

import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from errno import ENOENT
from functools import partial
from typing import Any

from mmreplay._api.checkpoint import Checkpoint, checked_checkpoint_id, record_of
from mmreplay._api.checkpoint_places import require_backup_for
from mmreplay._api.handle_state import Picks, checked_picks, prepare_restoring, state_of
from mmreplay._api.upload import Uploads
from mmreplay._engine.copies.checkpoints.user_files import FileSource, checked_files, save_files
from mmreplay._files import staging
from mmreplay._format.checkpoint import CheckpointRecord, HandleState, UserFiles, is_undo, new_id
from mmreplay._sampling.random_state import restore_state
from mmreplay._sharding.checkpoints import transfer
from mmreplay._sharding.checkpoints.rounds import (
    CheckpointRounds,
    ShardedBackup,
    default_id,
    displaced_ids,
    join_records,
    whole_ids,
)
from mmreplay._sharding.cluster import Cluster
from mmreplay._sharding.sampler import ShardSampler
from mmreplay._sharding.timeline import Timeline
from mmreplay._util.arguments import checked_flag, whole_number
from mmreplay._util.retries import attempts
from mmreplay._util.urls import Url
from mmreplay.errors import Error, NotFoundError, StorageError


class ShardedCheckpointing(ABC):
    """The part of a sharded buffer that saves a whole run, and resumes it. Its calls need all shards."""

    _cluster: Cluster
    _sampler: ShardSampler
    _uploads: Uploads

    @abstractmethod
    def _flush_writers(self) -> None:
        """Send the waiting steps of this object's tasks and writers."""

    def checkpoint(
        self,
        files: Mapping[str, FileSource] | None = None,
        *,
        keep: int = 3,
        backup: Url | None = None,
        wait: bool = True,
        picks: Picks | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Checkpoint:
        """Save all shards together with your files, wholly or not at all, as `Buffer.checkpoint` does.

        It holds this object's waiting steps, and all steps that were acknowledged before the call. Other
        clients go on, and each shard is saved at its own moment.

        Args:
            files: What to save by name. Each is bytes, the path of a file or folder on this node, or a
                function that writes to an open binary file.
            keep: How many of the newest checkpoints to keep, on the shards and at the backup.
            backup: A directory or URL that every node reaches. Each shard sends its part to a folder there.
            wait: With False, it is sent in the background. `Checkpoint.wait` then raises a failure. If you do
                not call that, `close` raises it, or the next `checkpoint` that has a `backup`.
            picks: Each `Shuffled` whose place in its pass is to be saved, by a name of your choice.
            storage_options: What fsspec needs to reach the URL, such as credentials.

        Returns:
            The checkpoint. Its `stop` has each task's sum over the shards. Its `files` are copied to this
            node when you first use them, for which the buffer must be open.

        Raises:
            ArgumentError: A file's name would leave its folder, or the backup belongs to another buffer.
            StorageError: A shard is missing or its disk is full, or the backup cannot be reached. In that
                last case, the checkpoint is saved on the shards all the same.
        """
        sources, keep, wait = checked_files(files), whole_number("keep", keep, 1), checked_flag("wait", wait)
        named_picks, rounds = checked_picks(picks), self._rounds(backup, storage_options)
        timeline = self._cluster.catch_up()
        with staging.stage(tempfile.gettempdir()) as path:
            user_files = save_files(sources, path)
            self._flush_writers()
            state = state_of(self._sampler, named_picks)
            record = _take(rounds, timeline, state, keep, user_files, path)
        # From here on, this client draws as one that has been rewound to the checkpoint.
        restore_state(self._sampler.random, state.rng_state)
        self._sampler.begin_afresh()

        upload = None
        with nullcontext() if rounds.backup is None else self._uploads.next_in_line(record.id):
            with suppress(StorageError):  # The checkpoint is whole, and the next one prunes the old ones too.
                old = displaced_ids(rounds.local_ids(), keep, record.spared)
                rounds.remove(timeline, old - self._uploads.running_ids())
            if rounds.backup is not None and wait:
                _send(rounds, record)
            elif rounds.backup is not None:
                upload = self._uploads.start(record.id, partial(_send, rounds, record))
        self._sampler.rewound_to = None
        return Checkpoint(record, partial(rounds.fetch_files, record), upload)

    def checkpoints(
        self, backup: Url | None = None, *, storage_options: Mapping[str, Any] | None = None
    ) -> list[Checkpoint]:
        """List the checkpoints that all shards have, oldest first, as `Buffer.checkpoints` does.

        Args:
            backup: A directory or URL whose checkpoints are listed too.
            storage_options: What fsspec needs to reach the URL, such as credentials.

        Raises:
            ArgumentError: The backup belongs to another buffer, or has another number of shards.
            DamagedError: A record of the newest checkpoint is damaged.
        """
        rounds = self._rounds(backup, storage_options)
        self._look_round(rounds)
        return [Checkpoint(each, partial(rounds.fetch_files, each)) for each in rounds.whole_records()]

    def rewind(
        self,
        checkpoint: Checkpoint | str | None = None,
        *,
        backup: Url | None = None,
        picks: Picks | None = None,
        continue_episodes: bool | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Checkpoint | None:
        """Take all shards back to a checkpoint, or none, as `Buffer.rewind` does.

        Other clients follow at their next call. Their open episodes are cut, and the steps that they were
        still holding back are dropped. If this call is interrupted after the first shard has been rewound,
        the next call of any client finishes it.

        Args:
            checkpoint: A checkpoint or its id. By default it is the newest that is no undo.
            backup: A directory or URL. Its checkpoints count too, and a shard fetches a part that it lacks.
            picks: The `Shuffled` picks to put back, by the names that `checkpoint` was given.
            continue_episodes: Whether this object's tasks and writers go on with the episodes that they had
                open. By default an episode goes on only if its next `obs` proves to be its last `next_obs`.
            storage_options: What fsspec needs to reach the URL, such as credentials.

        Returns:
            The checkpoint, with its files in a temporary folder on this node. It is None if there is no
            checkpoint at all, and nothing is changed then.

        Raises:
            ArgumentError: The checkpoint belongs to another buffer, or has another number of shards.
            NotFoundError: Not every shard has that checkpoint.
            DamagedError: A shard's part is damaged. An older checkpoint never stands in for it.
            StorageError: A shard is missing or its disk is full, or the backup cannot be reached.
        """
        named_picks, rounds = checked_picks(picks), self._rounds(backup, storage_options)
        if continue_episodes is not None:
            continue_episodes = checked_flag("continue_episodes", continue_episodes)
        self._look_round(rounds)
        ids_by_shard = rounds.run_with_backup("ids")
        checkpoint_id = self._choose(rounds, checkpoint, whole_ids(ids_by_shard))
        if checkpoint_id is None:
            return None
        parts = rounds.run_with_backup("rewinder.prepare", checkpoint_id)
        record = join_records(parts)
        restore = prepare_restoring(self._sampler, record, named_picks, continue_episodes)
        folder = rounds.fetch_files(record) if record.files.names else ""
        with suppress(Error):  # They belong in the undo, but a failure must not stand in the way of a rewind.
            self._flush_writers()
        timeline = self._decide(rounds, parts, state_of(self._sampler, named_picks), ids_by_shard)
        try:
            self._cluster.finish_rewind(timeline)
        except Error as error:
            error.add_note(f"The rewind to {record.id} is decided, and the next call will finish it.")
            raise
        leases_end = time.monotonic() + self._cluster.lease_s
        restore(timeline.number)
        self._sampler.begin_afresh()
        with suppress(StorageError):
            old = displaced_ids(rounds.local_ids(), record.keep, spared=record.id)
            rounds.remove(timeline, set(filter(is_undo, old)))
        time.sleep(max(leases_end - time.monotonic(), 0))  # After this, every client asks before it goes on.
        return Checkpoint(record, lambda: folder)

    def _rounds(self, backup: Url | None, storage_options: Mapping[str, Any] | None) -> CheckpointRounds:
        require_backup_for(storage_options, backup)
        return CheckpointRounds(
            self._cluster, None if backup is None else ShardedBackup(backup, storage_options)
        )

    def _look_round(self, rounds: CheckpointRounds) -> None:
        """Check the backup, and finish an interrupted rewind. One that cannot be finished can be replaced."""
        if rounds.backup is not None:
            rounds.backup.require_fit(self._cluster.count)
        with suppress(StorageError):
            self._cluster.catch_up()

    def _choose(
        self, rounds: CheckpointRounds, wanted: Checkpoint | str | None, ids: list[str]
    ) -> str | None:
        """Return the id for the argument `checkpoint` of `rewind`, or None if there is no default."""
        if wanted is None:
            return default_id(ids)
        if isinstance(wanted, Checkpoint):
            rounds.ask({0: ("require_own", wanted.id, record_of(wanted).buffer_uid)})
        wanted = checked_checkpoint_id(wanted)
        if wanted not in ids:
            advice = "" if rounds.backup else " If it is at a backup, pass backup=."
            raise NotFoundError(
                ENOENT,
                f"not every shard of {self._cluster.path} has a checkpoint {wanted!r:.60}: it was pruned or "
                f"never finished, or belongs to another buffer.{advice} The checkpoints are: "
                f"{', '.join(ids[-10:]) or 'none'}",
            )
        return wanted

    def _decide(
        self,
        rounds: CheckpointRounds,
        parts: list[CheckpointRecord],
        state: HandleState,
        ids: list[list[str]],
    ) -> Timeline:
        """Collect the votes for the prepared parts, have shard 0 rewind, and return the new timeline."""
        for _ in attempts():
            last = self._cluster.timeline
            undo_id = new_id(set().union(*ids, filter(None, [last.undo_id])), is_undo=True)
            timeline = Timeline(last.number + 1, undo_id)
            rounds.ask(
                {n: ("rewinder.vote", timeline, each.id, each.buffer_uid) for n, each in enumerate(parts)}
            )
            if rounds.ask({0: ("rewinder.decide", timeline, state)})[0]:
                return timeline
            self._cluster.catch_up()
        raise StorageError(f"other clients keep rewinding {self._cluster.path}; let only one rewind it")


def _take(
    rounds: CheckpointRounds, timeline: Timeline, state: HandleState, keep: int, files: UserFiles, path: str
) -> CheckpointRecord:
    """Have each shard take its part, and shard 0 the files at `path`. After a failure, remove all parts."""
    checkpoint_id = new_id(set().union(*rounds.local_ids()))
    calls = {
        shard: ("take", timeline, checkpoint_id, state, keep, UserFiles() if shard else files)
        for shard in rounds.shards
    }
    try:
        for _ in attempts():
            for spans in transfer.spans_by_call(files):
                rounds.ask({0: ("receive_files", checkpoint_id, spans, transfer.read_spans(path, spans))})
            parts = rounds.run(calls)
            if None not in parts:
                return join_records(parts)
        raise StorageError("shard 0 keeps losing the files that are sent to it; see why it restarts")
    except Error:
        rounds.remove(timeline, {checkpoint_id})
        raise


def _send(rounds: CheckpointRounds, record: CheckpointRecord) -> None:
    try:
        rounds.send(record)
    except Error as error:
        error.add_note(f"Checkpoint {record.id} is saved on the shards, but has not reached its backup.")
        raise
