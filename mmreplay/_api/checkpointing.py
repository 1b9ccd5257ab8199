"""`Checkpointing`: the calls `checkpoint`, `checkpoints` and `rewind` of a local buffer."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from errno import EROFS
from functools import partial
from typing import Any

from mmreplay._api.checkpoint import Checkpoint
from mmreplay._api.checkpoint_places import BackupLocation, CheckpointPlaces, describe, require_backup_for
from mmreplay._api.handle_state import Picks, checked_picks, prepare_restoring, state_of
from mmreplay._api.handles import BufferHandle, change_patiently
from mmreplay._api.upload import Upload
from mmreplay._engine.copies.buffers.chunk_files import link_checkpoint
from mmreplay._engine.copies.checkpoints import folder, remote, rewinding, taking
from mmreplay._engine.copies.checkpoints.user_files import FileSource, checked_files
from mmreplay._files import staging
from mmreplay._format.checkpoint import CheckpointRecord, new_id
from mmreplay._util.arguments import checked_flag, whole_number
from mmreplay._util.urls import Url
from mmreplay.errors import ArgumentError, Error, ReadOnlyError, StorageError


class Checkpointing(ABC):
    """The part of `Buffer` that saves a whole run, and resumes it."""

    _handle: BufferHandle

    @abstractmethod
    def _follow_rewind(self) -> None:
        """Have this object's tasks look at the buffer again, so that none takes the rewind for another's."""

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
        """Save one moment of every task together with your files, wholly or not at all. Writers go on.

        The checkpoint holds the steps, priorities, mutable values, labels, attrs and consumers' offsets, and
        this object's random state and open episodes. It outlasts a power cut once the call has returned. It
        shares its files with the buffer, so it costs what has changed, and a few files for each task.

        In mode "r", it needs `backup` and lies only there. It then holds no steps, but all the rest.

        Args:
            files: What to save by name, such as `{"model.pt": lambda f: torch.save(state, f)}`. Each is
                bytes, the path of a file or folder to copy, or a function that writes to an open binary file.
            keep: How many of the newest checkpoints to keep, here and at the backup. Unless it is 1, the
                first checkpoint after a rewind also keeps the one that was rewound to.
            backup: A directory or URL to send the checkpoint to, as for `Buffer.backup`.
            wait: With False, it is sent in the background. `Checkpoint.wait` then raises a failure. If you do
                not call that, `close` raises it, or the next `checkpoint` that has a `backup`.
            picks: Each `Shuffled` whose place in its pass is to be saved, by a name of your choice.
            storage_options: What fsspec needs to reach the URL, such as credentials.

        Returns:
            The checkpoint.

        Raises:
            ArgumentError: A file's name would leave its folder, or the backup belongs to another buffer.
            StorageError: The disk is full, or the backup cannot be reached. In that last case, the checkpoint
                is saved locally all the same.

        Examples:
            >>> saved = buffer.checkpoint({"step.txt": b"100"})
            >>> saved.stop, saved.files["step.txt"].read_text()
            ({'demo': 100}, '100')
        """
        store = self._handle.store
        store.check(writing=False)
        sources, keep, wait = checked_files(files), whole_number("keep", keep, 1), checked_flag("wait", wait)
        state = partial(state_of, self._handle, checked_picks(picks))
        location = _checked_backup(backup, storage_options)
        if location is None and not store.root.writable:
            raise ReadOnlyError(
                EROFS,
                f'{store.root.path} is open in mode "r"; pass backup=, a folder or URL for its checkpoints',
            )
        with ExitStack() as stack:
            if store.root.writable:
                record = taking.take_checkpoint(store, sources, state, keep)
                path: str | None = store.root.checkpoint_path(record.id)
                if location is not None:  # What is sent is a copy, which no later checkpoint can prune.
                    outgoing = stack.enter_context(folder.stage_in(store.root))
                    link_checkpoint(store.root.checkpoint_path(record.id), outgoing)
                folder.prune(store, record)
            else:
                path, outgoing = None, stack.enter_context(staging.stage(tempfile.gettempdir()))
                with CheckpointPlaces(store, location) as places:
                    checkpoint_id = new_id(places.ids)
                record = taking.stage_without_steps(store, outgoing, sources, state, keep, checkpoint_id)
            upload = None if location is None else self._send(record, outgoing, location, stack, wait)
        self._handle.rewound_to = None
        return describe(record, path, location, upload)

    def _send(
        self, record: CheckpointRecord, outgoing: str, location: BackupLocation, stack: ExitStack, wait: bool
    ) -> Upload | None:
        """Send the checkpoint at `outgoing` after the last one, and then raise that one's failure.

        Whoever sends it closes the stack afterwards, which deletes `outgoing`.
        """
        handle = self._handle

        def send(cleanup: ExitStack) -> None:
            try:
                with cleanup, location.open() as repository:
                    remote.send_checkpoint(handle.store.root, outgoing, record, repository)
            except Error as error:
                where = "is saved locally, but" if record.has_steps else "is not saved, since it"
                error.add_note(f"Checkpoint {record.id} {where} has not reached its backup.")
                raise

        with handle.uploads.next_in_line(record.id):
            if not wait:
                return handle.uploads.start(record.id, partial(send, stack.pop_all()))
            send(stack.pop_all())
        return None

    def checkpoints(
        self, backup: Url | None = None, *, storage_options: Mapping[str, Any] | None = None
    ) -> list[Checkpoint]:
        """List the checkpoints, oldest first. The undos that rewinds have left are among them.

        To load a model and keep the newer steps, take the `files` of the last that is no undo, and do not
        rewind.

        Args:
            backup: A directory or URL whose checkpoints are listed too.
            storage_options: What fsspec needs to reach the URL, such as credentials.

        Raises:
            ArgumentError: The backup belongs to another buffer.
            DamagedError: The record of the newest checkpoint is damaged.

        Examples:
            >>> saved = buffer.checkpoint()
            >>> buffer.checkpoints() == [saved]
            True
        """
        with CheckpointPlaces(self._handle.store, _checked_backup(backup, storage_options)) as places:
            return places.all()

    def rewind(
        self,
        checkpoint: Checkpoint | str | None = None,
        *,
        backup: Url | None = None,
        picks: Picks | None = None,
        continue_episodes: bool | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Checkpoint | None:
        """Take the open buffer back to a checkpoint, wholly or not at all, with this object's random state.

        What the buffer held is not destroyed, but is listed as an undo until `keep` later checkpoints exist.
        Ids past the checkpoint are given out again. Other processes follow at their next call, and their open
        episodes are cut. A task that the checkpoint lacks is removed, until one of its writers adds to it.

        A buffer that has never had a step or a checkpoint can rewind to any other's, and becomes that buffer.
        So on a new machine, call this before any step is added. In mode "r", only a checkpoint that was taken
        in that mode can be rewound to, and only while the buffer has the same steps.

        Args:
            checkpoint: A checkpoint or its id. By default it is the newest that is no undo.
            backup: A directory or URL. Its checkpoints count too, and one that is only there is fetched.
            picks: The `Shuffled` picks to put back, by the names that `checkpoint` was given. One that the
                checkpoint lacks begins anew.
            continue_episodes: Whether this object's tasks and writers go on with the episodes that they had
                open. Pass True if you restore the environments, and False to cut the episodes. By default an
                episode goes on only if its next `obs` proves to be its last `next_obs`. Writers that are made
                later go on too, in the order in which they were made before.
            storage_options: What fsspec needs to reach the URL, such as credentials.

        Returns:
            The checkpoint, or None if there is none at all. Nothing is changed then.

        Raises:
            ArgumentError: The checkpoint belongs to another buffer.
            NotFoundError: There is no such checkpoint, or no longer.
            DamagedError: The checkpoint is damaged. An older one never stands in for it.
            StorageError: The disk is full, or the backup cannot be reached.

        Examples:
            >>> saved = buffer.checkpoint()
            >>> task.clear()
            >>> buffer.rewind() == saved, len(task)
            (True, 100)
        """
        handle, named_picks = self._handle, checked_picks(picks)
        store = handle.store
        if continue_episodes is not None:
            continue_episodes = checked_flag("continue_episodes", continue_episodes)
        with CheckpointPlaces(store, _checked_backup(backup, storage_options)) as places:
            record = places.choose(checkpoint)
            if record is None:
                return None
            restore_state = prepare_restoring(handle, record, named_picks, continue_episodes)
            if record.has_steps:
                store.check(writing=True)
                places.make_local(record)
                with rewinding.staged_rewind(store, record) as swap:
                    timeline = change_patiently(store, partial(swap, state_of(handle, named_picks), None))
                self._follow_rewind()
            else:
                _require_same_steps(handle, record)
                timeline = store.root.timeline()
            restore_state(timeline)
            if record.has_steps:
                with suppress(StorageError):  # The rewind is done, and the next checkpoint prunes them too.
                    rewinding.prune_undos(store, record)
            return places.describe(record)


def _checked_backup(url: Url | None, storage_options: Mapping[str, Any] | None) -> BackupLocation | None:
    require_backup_for(storage_options, url)
    return None if url is None else BackupLocation(url, storage_options)


def _require_same_steps(handle: BufferHandle, record: CheckpointRecord) -> None:
    """Refuse the checkpoint of a read-only handle if the buffer has changed since."""
    now = taking.present_bounds(handle.store)
    for name in {**record.bounds, **now}:
        then, present = (
            f"the steps {each[name][0]} to {each[name][1]}" if name in each else "no such task"
            for each in (record.bounds, now)
        )
        if then != present:
            raise ArgumentError(
                f'checkpoint {record.id} was taken in mode "r" and holds no steps, but task {name!r} has '
                f"changed since, from {then} to {present}. To go on with the present steps, load "
                "buffer.checkpoints(backup)[-1].files and do not rewind"
            )
