"""What `--without` takes out of mmreplay, to show that these campaigns notice."""

import zlib
from dataclasses import replace

from campaigns.system import without_syncs
from mmreplay._engine.durability import chunk_edits, edit_records
from mmreplay._engine.editing import erasing, rewriting
from mmreplay._format.erasure import Erasure
from mmreplay._format.names import STAGED_SUFFIX


def _rewrite_staging() -> None:
    """The new chunks take their places before the record is stored."""
    stage = rewriting._stage

    def stage_and_rename(root, log, changes) -> None:
        stage(root, log, changes)
        for name in edit_records.staged_chunks(root, log):
            root.directory.rename([name], [name.removesuffix(STAGED_SUFFIX)])

    rewriting._stage = stage_and_rename


def _rewrite_sync() -> None:
    rewriting._stage = without_syncs(rewriting._stage)


def _purge_sync() -> None:
    chunk_edits.ChunkEdit.replace = without_syncs(chunk_edits.ChunkEdit.replace)


def _purge_journal() -> None:
    chunk_edits.wipe_update_journal = lambda root, log: None


def _erased_checksum() -> None:
    parse = Erasure.parse
    Erasure.parse = lambda self, content, stop: parse(replace(self, crc=zlib.crc32(content)), content, stop)


def _keep_cutoff() -> None:
    """An erasure forgets the best offer that did not fit."""
    find_doomed = erasing.find_doomed

    def find_without_cutoff(*arguments, **options) -> erasing.Doomed:
        steps, retention = find_doomed(*arguments, **options)
        return erasing.Doomed(steps, retention and replace(retention, cutoff=None))

    erasing.find_doomed = find_without_cutoff


PARTS = {
    "rewrite-staging": _rewrite_staging,
    "rewrite-sync": _rewrite_sync,
    "purge-sync": _purge_sync,
    "purge-journal": _purge_journal,
    "erased-checksum": _erased_checksum,
    "keep-cutoff": _keep_cutoff,
}
