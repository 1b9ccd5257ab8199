"""What a TorchRL buffer saves of its source: the id of a checkpoint of each buffer, and the random state.

A checkpoint covers a whole mmreplay buffer, on which several TorchRL buffers may work. These *siblings* are
saved one after the other, and each takes a checkpoint of its own. So `keep` is multiplied by their number.
Each also rewinds the whole buffer when it is loaded, so the last one decides. If that moves a task which
another has just loaded, the user is warned.
"""

import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from errno import ENOENT, EROFS
from typing import Any, NamedTuple
from weakref import WeakSet

from mmreplay._api import internal
from mmreplay._api.base.task import BaseTask
from mmreplay._api.buffer import Buffer
from mmreplay._api.checkpoint_places import require_backup_for
from mmreplay._api.mix import Mix
from mmreplay._api.selection import LocalSteps
from mmreplay._sampling.random_state import restore_state, save_state
from mmreplay._sharding.buffer import ClusterBuffer
from mmreplay._sharding.buffer import buffer_of as sharded_buffer_of
from mmreplay._util.arguments import checked_flag, whole_number
from mmreplay._util.urls import Url, absolute_url
from mmreplay.errors import ArgumentError, DataWarning, NotFoundError, ReadOnlyError

_Stops = dict[str, int]  # The `stop` of some tasks, by name.

_WITHOUT_REWIND = "To load the rest and go on with the present steps, pass rewind=False to replay_buffer"


@dataclass(frozen=True)
class CheckpointOptions:
    """The arguments of `replay_buffer` that concern saving and loading."""

    keep: int
    backup: str | None
    storage_options: Mapping[str, Any] | None
    rewind: bool


def checked_options(
    keep: int, backup: Url | None, storage_options: Mapping[str, Any] | None, rewind: bool
) -> CheckpointOptions:
    keep = whole_number("keep", keep, 0)
    if keep == 1:
        raise ArgumentError(
            "keep=1 would remove the checkpoint of your last saved state before the next state is written; "
            "pass at least 2, or 0 to take no checkpoints"
        )
    require_backup_for(storage_options, backup)
    backup = None if backup is None else absolute_url("backup", backup)
    return CheckpointOptions(keep, backup, storage_options, checked_flag("rewind", rewind))


@dataclass
class _Siblings:
    """What this process knows of the TorchRL buffers on one mmreplay buffer.

    Attributes:
        members: Those that exist.
        tasks: The tasks that they work on, or did. A program may make a TorchRL buffer only to save it.
        loaded: The tasks that were loaded since the last save, with the stops that their states asked for.
    """

    members: "WeakSet[SourceCheckpoints]" = field(default_factory=WeakSet)
    tasks: set[frozenset[str]] = field(default_factory=set)
    loaded: _Stops = field(default_factory=dict)

    def checkpoints_to_keep(self) -> int:
        keeps = [member.options.keep for member in self.members]
        return max(keeps) * max(len(keeps), len(self.tasks))

    def note_load(self, wanted: _Stops, now: _Stops) -> None:
        """Record a rewind for the tasks in `wanted`, and warn if it has moved those of an earlier one."""
        # A task that is loaded again begins a new round of loads.
        earlier = self.loaded if self.loaded.keys().isdisjoint(wanted) else {}
        self.loaded = earlier | wanted
        for name, stop in earlier.items():
            if now.get(name, 0) != stop:
                warnings.warn(
                    f"task {name!r} was loaded at step {stop}, but loading {list(wanted)} has moved it to "
                    f"step {now.get(name, 0)}, since a rewind takes all tasks of a buffer along. Save the "
                    "TorchRL buffers together while nothing is added, or give each its own directory",
                    DataWarning,
                    stacklevel=2,
                )


_SIBLINGS: dict[str, _Siblings] = {}  # By the path of the mmreplay buffer.


class _Part(NamedTuple):
    """An mmreplay buffer that a source draws from, with a task or selection for each task that it uses."""

    buffer: Buffer | ClusterBuffer
    sources: dict[str, Any]

    @property
    def is_writable(self) -> bool:
        return isinstance(self.buffer, ClusterBuffer) or self.buffer.mode != "r"

    @property
    def siblings(self) -> _Siblings:
        return _SIBLINGS.setdefault(self.buffer.path, _Siblings())

    def stops(self) -> _Stops:
        return {name: internal.step_counts_of(source)[1] for name, source in self.sources.items()}


def _parts_of(source: Any) -> list[_Part]:
    parts: dict[str, _Part] = {}
    for each in source.sources if isinstance(source, Mix) else [source]:
        buffer = internal.buffer_of(each) if isinstance(each, LocalSteps) else sharded_buffer_of(each)
        part = parts.setdefault(buffer.path, _Part(buffer, {}))
        part.sources[each.name] = each
        if not part.is_writable:  # The same directory may be open in two modes.
            parts[buffer.path] = part._replace(buffer=buffer)
    return list(parts.values())


class SourceCheckpoints:
    """Saves the state of a task, a selection or a `Mix` as plain data, and goes back to such a state."""

    def __init__(self, source: Any, options: CheckpointOptions) -> None:
        self._source, self.options = source, options
        self._parts = _parts_of(source)
        writable = [part for part in self._parts if part.is_writable] if options.keep else []
        if options.backup is not None and len(writable) != 1:
            raise ArgumentError(
                f"backup= takes the checkpoints of one buffer, and this would take those of {len(writable)}. "
                'Each buffer has checkpoints unless it is open in mode "r" or keep is 0'
            )
        for part in writable:
            part.siblings.members.add(self)
            part.siblings.tasks.add(frozenset(part.sources))

    def __reduce__(self) -> tuple[Any, ...]:
        return SourceCheckpoints, (self._source, self.options)

    def save(self) -> dict[str, Any]:
        if isinstance(self._source, BaseTask) and not self.options.keep:
            internal.commit(self._source)
        return {
            "stop": internal.step_counts_of(self._source)[1],
            "buffers": [self._save_part(part) for part in self._parts],
            # It is text, since some formats cannot hold its integers of 128 bits.
            "rng_state": json.dumps(save_state(internal.random_of(self._source))),
        }

    def _save_part(self, part: _Part) -> dict[str, Any]:
        options = self.options
        if not (part.is_writable and options.keep):
            return {"checkpoint": None, "stops": part.stops()}
        siblings = part.siblings
        siblings.members.add(self)  # The buffer's directory may have been renamed.
        siblings.loaded = {}
        saved = part.buffer.checkpoint(
            keep=siblings.checkpoints_to_keep(),
            backup=options.backup,
            storage_options=options.storage_options,
        )
        return {"checkpoint": saved.id, "stops": {name: saved.stop[name] for name in part.sources}}

    def load(self, state: Mapping[str, Any]) -> None:
        """Go back to a state from `save`. One of release 2 has only "stop", and changes nothing."""
        buffers = state.get("buffers", ())
        if self.options.rewind and any(saved["checkpoint"] for saved in buffers):
            self._rewind(buffers)
        else:
            _require_steps(self._source, state["stop"])
        if "rng_state" in state:
            restore_state(internal.random_of(self._source), json.loads(state["rng_state"]))

    def _rewind(self, buffers: list[dict[str, Any]]) -> None:
        """Rewind each buffer that has a checkpoint, once all of them are known to fit."""
        then, now = [sorted(saved["stops"]) for saved in buffers], [sorted(p.sources) for p in self._parts]
        if then != now:
            raise ArgumentError(
                f"the state was saved from the tasks {then}, and this replay buffer is on {now}. Load it "
                f"into its own replay buffer. {_WITHOUT_REWIND}"
            )
        pairs = list(zip(self._parts, buffers, strict=True))
        to_rewind = [(part, saved) for part, saved in pairs if part.is_writable and saved["checkpoint"]]
        for part, saved in pairs:
            if not saved["checkpoint"]:
                for name, source in part.sources.items():
                    _require_steps(source, saved["stops"][name])
            elif not part.is_writable and part.stops() != saved["stops"]:
                raise ReadOnlyError(
                    EROFS,
                    f"the state was saved at the steps {saved['stops']}, and {part.buffer.path} is now at "
                    f'{part.stops()}. It cannot be rewound in mode "r"; open it in mode "r+". '
                    f"{_WITHOUT_REWIND}",
                )
        try:
            for part, saved in to_rewind[1:]:  # No buffer of a Mix may go back if another cannot.
                if all(each.id != saved["checkpoint"] for each in part.buffer.checkpoints()):
                    raise NotFoundError(ENOENT, f"{part.buffer.path} has no checkpoint {saved['checkpoint']}")
            for part, saved in to_rewind:
                checkpoint = part.buffer.rewind(
                    saved["checkpoint"],
                    backup=self.options.backup,
                    storage_options=self.options.storage_options,
                )
                assert checkpoint is not None
                part.siblings.note_load(saved["stops"], checkpoint.stop)
        except NotFoundError as error:
            raise NotFoundError(
                ENOENT,
                f"the steps of this state are gone: {error.strerror}. Load a newer state; replay_buffer's "
                f"keep={self.options.keep} says how many can be loaded. {_WITHOUT_REWIND}",
            ) from None


def _require_steps(source: Any, stop: int) -> None:
    added = internal.step_counts_of(source)[1]
    if added < stop:
        raise ArgumentError(
            f"the state was made after {stop} steps, but {source} has had only {added}. A state does not "
            "hold the steps: bring their buffer here. To go on without them, do not load this state"
        )
