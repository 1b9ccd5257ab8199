"""What must hold after a fault has met a checkpoint or a rewind."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from unittest import mock

import mmreplay as mr
from campaigns import workload
from campaigns.checkpoints.history import CHECKPOINT_CALLS, KEEP, Round, State, files_of, state_of
from campaigns.system import require
from mmreplay._engine.copies.checkpoints import rewinding
from mmreplay._format.names import CHECKPOINTS, RUNTIME, ZARR_JSON, cursor_name


def require_state(found: State, wanted: State, promise: str) -> None:
    differing = sorted(part for part in {*found, *wanted} if found.get(part) != wanted.get(part))
    require(not differing, f"{promise}, but these parts differ: {differing}")


def require_no_damage(buffer: mr.Buffer) -> None:
    damage = buffer.verify()
    require(not damage, f"verify finds nothing, not {list(map(str, damage[:3]))}")


def check_outcome(round: Round, is_power_cut: bool = False) -> bool:
    """Check that the call has happened wholly or not at all, and return whether it has.

    The ledger learns of the checkpoint or undo that the call has left.
    """
    with mr.open(round.path, "r") as reader:
        state, seen = state_of(reader), [each.id for each in reader.checkpoints()]
        require_no_damage(reader)
        with mr.open(round.path, "r+") as writer:
            _check_no_leftovers(round.path, writer)
            require_state(state_of(writer), state, "a reader and a writer find the same state")
            listed = [each.id for each in writer.checkpoints()]
        require_state(state_of(reader), state, "a reader finds the same after a writer has come")
    require(set(seen) <= set(listed), "a writer lists the checkpoints that a reader did")

    new = [id for id in listed if id not in round.saved]
    is_rewind = round.call not in CHECKPOINT_CALLS
    require([id.endswith("-undo") for id in new] in ([], [is_rewind]), f"the call leaves one, not {new}")
    round.saved |= dict.fromkeys(new, (round.before, None if is_rewind else round.serial))
    has_happened = state != round.before if round.call == "fetch" else bool(new)
    require(has_happened or not round.returned, "a call that has returned has happened")
    if is_rewind and has_happened:
        require_state(state, round.saved[round.target][0], "a rewind leads to its checkpoint")
        require(round.target in listed, "the checkpoint of a rewind stays")
    elif has_happened or not is_power_cut or state != round.committed:
        require_state(state, round.before, "the buffer is as it was")
    _check_kept(round.local, listed, has_happened)
    return has_happened


def _check_kept(before: list[str], now: list[str], may_prune: bool) -> None:
    for id in set(before) - set(now):
        later = [other for other in now if other > id and (id.endswith("-undo") or "-undo" not in other)]
        require(may_prune and len(later) >= KEEP, f"{id} stays until {KEEP} later checkpoints exist")


def _check_no_leftovers(path: Path, buffer: mr.Buffer) -> None:
    listed = [each.id for each in buffer.checkpoints()]
    found = {*os.listdir(path)} - {*buffer, RUNTIME, ZARR_JSON, CHECKPOINTS}
    if (path / CHECKPOINTS).exists():
        found |= {*os.listdir(path / CHECKPOINTS)} - {*listed, ZARR_JSON}
    cursors = {path / cursor_name(buffer[name].id) for name in buffer}
    for file in (path / RUNTIME).iterdir():
        if file.is_dir() or (file.name.startswith("cursor") and file not in cursors):
            found.add(file.name)
    require(not found, f"opening deletes what was staged, also {found}")


def check_files(checkpoint: mr.types.Checkpoint, serial: int | None) -> None:
    found = {name: file.read_bytes() for name, file in checkpoint.files.items()}
    require(found == ({} if serial is None else files_of(serial)), "a checkpoint has its files")


def check_every_checkpoint(round: Round, buffer: mr.Buffer) -> None:
    """Rewind to each one that is listed, also at the backup, and then go on writing."""
    if round.is_thorough:
        _rewind_to_each(round, buffer, buffer.checkpoints(), None)
    if round.call == "fetch":
        wanted = [each for each in buffer.checkpoints(round.backup) if each.id == round.target]
        _rewind_to_each(round, buffer, wanted, round.backup)
    task = buffer[workload.TASK]
    workload.Stream(task, None, 101).write(5)
    if not round.is_thorough:
        return
    workload.sample(task)
    require_no_damage(buffer)

    if round.call == "checkpoint-and-send":
        with mr.open(elsewhere := round.ledger_file.with_name("elsewhere")) as new:
            listed = new.checkpoints(round.backup)
            ids = [each.id for each in listed]
            require(round.returned in (None, *ids), "a checkpoint that has returned is at its backup")
            _check_kept(round.remote, ids, may_prune=True)
            _rewind_to_each(round, new, listed, round.backup)
        shutil.rmtree(elsewhere)


def _rewind_to_each(
    round: Round, buffer: mr.Buffer, checkpoints: Iterable[mr.types.Checkpoint], backup: Path | None
) -> None:
    with mock.patch.object(rewinding, "prune_undos"):  # Or these rewinds would displace the listed undos.
        for checkpoint in checkpoints:
            require(checkpoint.id in round.saved, "a checkpoint at the backup was saved locally first")
            state, serial = round.saved[checkpoint.id]
            check_files(buffer.rewind(checkpoint, backup=backup), serial)
            require_state(state_of(buffer), state, f"{checkpoint.id} holds the state of its moment")
            require(checkpoint.stop == {name: buffer[name].stop for name in buffer}, "`stop` is right")


def check_all(round: Round, is_power_cut: bool = False) -> bool:
    """Make all checks of a buffer that nobody has open, and return whether the call has happened."""
    has_happened = check_outcome(round, is_power_cut)
    if round.is_thorough:
        with mr.open(round.path, "r+") as buffer:
            check_every_checkpoint(round, buffer)
    return has_happened
