"""What must hold while a purge, a rewrite or offers go on, and after a fault has met them."""

import itertools
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np

import mmreplay as mr
from campaigns.editing import history, steps
from campaigns.editing.history import (
    BEGUN,
    BESIDE,
    COMMITTED,
    DISCARDED,
    LATER,
    OF_THE_CALL,
    OLD,
    PURGED_BEFORE,
    RETURNED,
    REWRITTEN,
    UPDATED,
    Round,
    Rows,
)
from campaigns.editing.steps import length_of
from campaigns.system import require
from campaigns.workload import TASK

_GONE = (PURGED_BEFORE, *DISCARDED)


def check_all(round: Round, after_power_cut: bool = False, buffer: mr.Buffer | None = None) -> bool:
    """Check the outcome, and go on with `buffer` or a new handle. Return whether the call has happened."""
    rows, has_happened = check_outcome(round, after_power_cut)
    check_going_on(round, buffer or round.open(), rows)
    return has_happened


def check_outcome(round: Round, after_power_cut: bool = False) -> tuple[Rows, bool]:
    """Return the steps, and whether the call has happened. Nobody may be writing."""
    if round.call == "purge" and round.ledger["call"] == RETURNED:
        _check_no_bytes(round, DISCARDED, TASK)
    if round.call == "purge-and-drop" and round.ledger["call"] == RETURNED:
        _check_no_bytes(round, DISCARDED)
    outcomes = []
    for mode in ("r", "r+"):
        with mr.open(round.path, mode) as buffer:
            _verify(buffer)
            outcomes.append(
                check_task(round, task := buffer[TASK], COMMITTED if after_power_cut else RETURNED)
            )
            if not round.has_keep:
                require(task.start == task.stop - history.CAPACITY, "no step is evicted early")
    require(outcomes[0] == outcomes[1], "a reader and a writer find the same")
    _check_copies(round, may_drop=round.call == "purge-and-drop")
    return outcomes[0]


def check_repair(round: Round, repaired: Path) -> None:
    """A repair finds nothing wrong with what a fault has left, even before a writer has recovered it."""
    with mr.open(round.path, "r") as buffer:
        rows = round.read(buffer[TASK])
    require(not (losses := mr.repair(round.path, repaired)), f"repair loses nothing, not {losses[:3]}")
    with mr.open(repaired, "r") as buffer:
        _verify(buffer)
        require(
            list(round.read(buffer[TASK]).values()) == list(rows.values()), "repair copies the same steps"
        )
    shutil.rmtree(repaired)


def check_new_snapshot(round: Round, buffer: mr.Buffer) -> None:
    """One that is taken during the call shows one moment."""
    before = round.ledger.copy()
    before["updates"] = 0  # A reader's snapshot has only what is committed.
    buffer.snapshot(place := round.directory / "new-snapshot")
    with mr.open(place, "r") as copy:
        _verify(copy)
        check_task(round, copy[TASK], COMMITTED, before)
    shutil.rmtree(place)


def check_task(
    round: Round, task: mr.Task, sure_stage: int = RETURNED, before: np.ndarray | None = None
) -> tuple[Rows, bool]:
    """Return the steps, and whether the call has happened. Others may be writing.

    The episodes that had reached `sure_stage` must count, and those that have begun since may. `before` is
    the ledger of that moment, if it is not now.
    """
    before = round.ledger.copy() if before is None else before
    rows = round.read(task)
    for id, (episode, position, _) in rows.items():
        require(before["ids"][episode, position] in (0, id + 1), "an id keeps its step")
    for options in ({}, {"pick": mr.Prioritized()}, {"view": mr.Sequence(3)}):
        steps.check_batch(round.kind, batch := task.sample(8, **options))
        require(round.has_keep or not np.isin(batch["where"][..., 0], _GONE).any(), "no discard is drawn")
    if round.has_keep:
        _check_held(round, rows, before["stages"] >= sure_stage)
        return rows, bool(before["call"] == RETURNED)

    start, present = task.start, {where[:2] for where in rows.values()}
    require(not {episode for episode, _ in present} & set(_GONE), "what is discarded stays out")
    for episode in set(np.flatnonzero(before["stages"] >= sure_stage).tolist()) - set(_GONE):
        stored = np.flatnonzero(round.ids_of([episode]) >= start).tolist()
        require(all((episode, each) in present for each in stored), f"episode {episode} is there")
    updates = task.read(round.ids_of([UPDATED]), fields="updates")["updates"]
    require((updates >= before["updates"]).all(), "no update is lost")

    is_rewritten, is_erased = _is_rewritten(round, rows), _is_erased(round, task)
    has_happened = is_rewritten if "rewrite" in round.call else is_erased
    require(not (is_erased if "rewrite" in round.call else is_rewritten), "nothing happens unasked")
    require(has_happened or before["call"] != RETURNED, "a call that has returned is done")
    return rows, has_happened


def _is_rewritten(round: Round, rows: Rows) -> bool:
    versions = {(episode, version) for episode, _, version in rows.values()}
    changed = {each for each in versions if each[1] != round.old_version(each[0])}
    is_whole = changed == {(episode, 2) for episode in REWRITTEN} and len(versions) == len(dict(versions))
    require(is_whole or not changed, f"a rewrite is done wholly or not at all, not for {changed}")
    return is_whole


def _is_erased(round: Round, task: mr.Task) -> bool:
    """A purge may come between two of the reads, but it cannot be taken back."""
    are_erased = []
    for episode in (*DISCARDED[1:], DISCARDED[1]):
        try:
            rows = round.read(task, round.ids_of([episode]))
            require({where[0] for where in rows.values()} == {episode}, "a discarded id keeps its step")
            are_erased.append(False)
        except mr.errors.IdError as error:
            require("erased" in str(error), f"the error says that the step is erased, not: {error}")
            are_erased.append(True)
    require(are_erased == sorted(are_erased), "a purge takes all its steps at once")
    return are_erased[-1]


def _check_held(round: Round, rows: Rows, is_sure: np.ndarray) -> None:
    """The task holds the best of the sure offers, and of some beginning of each writer's other offers."""
    held = _whole_episodes(rows)
    choices = []
    for episodes in (OLD, OF_THE_CALL, BESIDE, LATER):
        begun = [each for each in episodes if round.ledger["stages"][each] >= BEGUN]
        choices.append([begun[:count] for count in range(is_sure[episodes].sum(), len(begun) + 1)])
    possible = [_best_of(round, itertools.chain(*offers)) for offers in itertools.product(*choices)]
    require(held in possible, f"it holds the best offers that fit, such as {possible[0]}, and not {held}")


def _whole_episodes(rows: Rows) -> set[int]:
    episodes = list(dict.fromkeys(episode for episode, _, _ in rows.values()))
    whole = [(episode, position, 0) for episode in episodes for position in range(length_of(episode))]
    require(list(rows.values()) == whole, "each episode is whole, and there once")
    return set(episodes)


def _best_of(round: Round, offers: Iterable[int]) -> set[int]:
    order = sorted(offers, key=lambda episode: -round.ledger["scores"][episode])
    totals = itertools.accumulate(map(length_of, order))
    return {each for each, total in zip(order, totals, strict=True) if total <= history.KEPT_CAPACITY}


def check_going_on(round: Round, buffer: mr.Buffer, rows: Rows) -> None:
    """A purge now leaves no byte of what is gone and changes nothing else. Then the task takes more."""
    with buffer:
        task = buffer[TASK]
        require(round.read(task) == rows, "the handle finds what others have found")
        task.purge(drop_checkpoints=True)
        require(round.read(task) == rows, "a purge changes no other step")
        if round.has_keep:
            offered = np.flatnonzero(round.ledger["stages"]).tolist()
            _check_no_bytes(round, tuple(set(offered) - _whole_episodes(rows)))
        else:
            _check_no_bytes(round, _GONE)
            round.rewrite(task, REWRITTEN[-1:], 3)
            rows = {id: (*where[:2], 3) if where[0] == REWRITTEN[-1] else where for id, where in rows.items()}
        for episode in LATER:
            round.write(task, episode)
        round.ledger["stages"][LATER] = COMMITTED  # No fault can take these.
        now = round.read(task)
        older = {id: where for id, where in now.items() if where[0] not in LATER}
        if round.has_keep:
            require(older.items() <= rows.items(), "nothing that was displaced comes back")
            _check_held(round, now, round.ledger["stages"] == COMMITTED)
        else:
            require(older == {id: rows[id] for id in rows if id >= task.start}, "the other steps stay")
            require(set(round.ids_of(LATER).tolist()) <= now.keys(), "the task takes more steps")
        _verify(buffer)
    _check_copies(round, may_drop=True)


def _verify(buffer: mr.Buffer) -> None:
    require(not (damage := buffer.verify()), f"verify finds nothing, not {list(map(str, damage[:3]))}")


def _check_no_bytes(round: Round, episodes: tuple[int, ...], folder: str = "") -> None:
    values = [value for episode in episodes for value in steps.stored_bytes(round.kind, episode)]
    if found := steps.files_with(round.path / folder, values):
        left = [
            n for n in episodes if steps.files_with(round.path / folder, steps.stored_bytes(round.kind, n))
        ]
        require(False, f"no file has a byte of the purged episodes, unlike {left} in {sorted(found)[:5]}")


def _check_copies(round: Round, may_drop: bool) -> None:
    for number, (name, rows) in enumerate(round.copies.items()):
        holds_erased_steps = name != "snapshot" and (number > 0 or round.has_keep)
        if (round.directory / name).exists() or not (may_drop and holds_erased_steps):
            with mr.open(round.directory / name, "r") as copy:
                require(round.read(copy[TASK]) == rows, f"{name} is as it was")
