"""Publishing a buffer: making a backup for strangers, which has only what a reader is meant to see.

1. A capture of the buffer becomes a buffer of its own, the *draft*. A capture has no evicted steps, no
   overridden labels, no checkpoints and no random state.
2. The draft's tasks are purged. That only replaces files, so those that the buffer shares stay as they are.
3. The draft is captured in turn, and that capture's records and metadata are written anew, without what is
   private.
4. It is sent as a backup is, and displaces the earlier publication.

Nothing is sent before step 4, so a kill leaves nothing at the URL that a publication must not have.
"""

import os
from contextlib import closing
from dataclasses import replace
from typing import Any

from mmreplay._engine.copies.buffers import backup
from mmreplay._engine.copies.buffers.capture import CapturedBuffer, CapturedFile, capture
from mmreplay._engine.copies.buffers.repository import BackupRepository
from mmreplay._engine.copies.buffers.snapshot import finish_buffer
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.editing import erasing
from mmreplay._engine.live.log import TaskLog
from mmreplay._files import staging
from mmreplay._format.catalog import FORMAT_VERSION
from mmreplay._format.manifest import PUBLISHED, is_published
from mmreplay._format.names import ZARR_JSON
from mmreplay._format.record import FIRST_SOURCE_ATTR, SOURCES_ATTR, TaskRecord
from mmreplay._format.task_metadata import ATTRS, CONSUMERS, LABELS, MetadataStates, files_for_copy
from mmreplay._kernel import core
from mmreplay._schema.keep import Best
from mmreplay._util.arguments import Progress
from mmreplay.errors import ArgumentError


def make_publication(store: BufferStore, repository: BackupRepository, progress: Progress) -> backup.Backup:
    """Publish the buffer, and remove all that only the earlier publication needed."""
    root = store.root
    store.check(writing=False)
    backup.require_own_place(root, repository)
    if repository.local_path:
        staging.require_apart(root.location(), repository.local_path)
    require_no_inner_backups(repository)
    newest_before = backup.claim(repository, root.catalog().uid + PUBLISHED)
    with capture(store, None, backup.place_for_capture(root), lambda *_: None) as whole:
        finish_buffer(whole.path, skips_linked=True)
        with closing(BufferStore(whole.path, "r+", sync_every_s=None)) as draft:
            for name, task_id in whole.catalog.task_ids.items():
                _purge(draft, name, task_id)
            with capture(draft, None, whole.path, lambda *_: None) as purged:
                public = replace(_scrub(draft, purged), taken_ns=whole.taken_ns, is_publication=True)
                return backup.send_capture(root, public, repository, 1, newest_before, progress)


def require_no_inner_backups(repository: BackupRepository) -> None:
    """Refuse a place with backups in its folders, as those of a sharded buffer are."""
    for folder, owner in repository.inner_owners().items():
        if not is_published(owner):
            raise ArgumentError(
                f"{repository.name} has backups or checkpoints in its folder {folder!r}, which would be "
                "published along; publish to a URL of its own"
            )


def _purge(draft: BufferStore, name: str, task_id: int) -> None:
    """Erase what a task has discarded or displaced, and finish an earlier erasure."""

    def mark() -> bool:
        log = draft.attach(name, task_id)
        if log.layout is None:
            return False
        # An erasure brings a feature, which would lock older releases out of a task that needs none.
        if not (log.layout.erasure or erasing.find_doomed(log, True).steps.count(*log.bounds())):
            return False
        erasing.mark_erased(draft.root, log, with_discarded=True)
        return True

    eraser = erasing.ChunkEraser()
    is_unfinished = draft.change(mark)
    while is_unfinished:
        is_unfinished = draft.change(lambda: eraser.advance(draft.root, draft.attach(name, task_id)))


def _scrub(draft: BufferStore, captured: CapturedBuffer) -> CapturedBuffer:
    """Replace the records and the metadata in a capture of the draft by their public forms."""
    catalog = captured.catalog
    private: set[str] = set()
    documents: dict[str, bytes] = {}
    for name, task_id in catalog.task_ids.items():
        log, record = draft.log(name, task_id), draft.root.record(name, task_id)
        private.update(files_for_copy(record, {reader.kind: {} for reader in log.metadata_in_use()}))
        public = _public_record(log, record)
        documents |= public.documents() | files_for_copy(public, _public_metadata(log, public))
        if public.features:
            catalog = replace(catalog, format=FORMAT_VERSION)
    documents[ZARR_JSON] = catalog.encode()
    # The document of the index group comes with the metadata, but the index's arrays need it too.
    groups = {
        os.path.dirname(os.path.dirname(file.name)) for file in captured.files if file.name not in private
    }
    private -= {f"{group}/{ZARR_JSON}" for group in groups}
    files = [file for file in captured.files if file.name not in private and file.name not in documents]
    files += [CapturedFile(name, len(content), len(content)) for name, content in documents.items()]
    core.Directory(captured.path).write(list(documents), list(documents.values()))
    return replace(captured, catalog=catalog, files=files)


def _public_record(log: TaskLog, record: TaskRecord) -> TaskRecord:
    """Return the record with only the present attrs, and with no feature for consumers or updated attrs."""
    retention = record.retention
    if retention and isinstance(retention.keep, Best):  # Its cutoff has the score of a displaced offer.
        retention = replace(retention, cutoff=None)
    attrs = {name: value for name, value in log.current_attrs().items() if not _names_sources(name, value)}
    features = record.features - {CONSUMERS.name, ATTRS.name}
    # Release 2 said only in the attr of an import that a task allows jumps. A feature must now say it.
    return replace(record, attrs=attrs, features=features, retention=retention).with_semantics(
        record.semantics
    )


def _names_sources(name: str, value: Any) -> bool:
    """Return whether an attr is one in which an import has noted its files."""
    return name == SOURCES_ATTR or (name == FIRST_SOURCE_ATTR and isinstance(value, dict) and "from" in value)


def _public_metadata(log: TaskLog, record: TaskRecord) -> MetadataStates:
    """Return the labels, without the names of those that only erased or evicted episodes had."""
    if LABELS.name not in record.features:
        return {}
    labels = LABELS.without_steps_below(log.labels.now(), record.start)
    return {LABELS: {name: label for name, label in labels.items() if len(label.first_ids)}}
