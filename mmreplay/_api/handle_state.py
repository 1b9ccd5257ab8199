"""What a checkpoint holds of the handle that took it: the random state, the picks and the open episodes."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from mmreplay._api.open_episodes import WriterRegistry
from mmreplay._format.checkpoint import CheckpointRecord, HandleState
from mmreplay._format.documents import parsing
from mmreplay._sampling.executor import seeded_random
from mmreplay._sampling.picks.pick import Pick
from mmreplay._sampling.random_state import restore_state, save_state
from mmreplay._sampling.steps import Random
from mmreplay.errors import ArgumentTypeError

Picks = Mapping[str, Pick]


class StatefulHandle(Protocol):
    """A local buffer's handle, or what stands for it in the client of a sharded buffer."""

    random: Random
    writers: WriterRegistry
    rewound_to: str | None


def checked_picks(picks: Any) -> dict[str, Pick]:
    """Check the argument `picks` of `checkpoint` or `rewind`."""
    if picks is None:
        return {}
    if isinstance(picks, Mapping) and all(
        isinstance(name, str) and isinstance(pick, Pick) for name, pick in picks.items()
    ):
        return dict(picks)
    raise ArgumentTypeError(f'picks must be a dict such as {{"train": mr.Shuffled()}}, not {picks!r:.60}')


def positions_of(picks: Picks) -> dict[str, str]:
    return {name: pick.position_text() for name, pick in picks.items()}


def state_of(handle: StatefulHandle, picks: Picks) -> HandleState:
    return HandleState(
        save_state(handle.random), positions_of(picks), handle.writers.save(), handle.rewound_to
    )


def prepare_restoring(
    handle: StatefulHandle, record: CheckpointRecord, picks: Picks, continue_episodes: bool | None
) -> Callable[[int], None]:
    """Check the state in a record, and return the function that gives it to the handle after the rewind.

    That function takes the number of the timeline that the rewind has begun.
    """
    state = record.state
    positions = {name: state.picks.get(name, "") for name in picks}
    with parsing(f"the state in checkpoint {record.id}"):
        restore_state(seeded_random(0), state.rng_state)
        for name, pick in picks.items():
            pick.copy().move_to(positions[name])

    def restore(timeline: int) -> None:
        restore_state(handle.random, state.rng_state)
        handle.rewound_to = record.id
        for name, pick in picks.items():
            pick.move_to(positions[name])
        if record.has_steps:
            writers = [] if continue_episodes is False else state.writers
            handle.writers.restore(writers, bool(continue_episodes), timeline)

    return restore
