"""`SourceLayout`, the explicit description of how steps lie in a source."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mmreplay._codecs import canonical_codec
from mmreplay._util.arguments import checked_flag, whole_number
from mmreplay.errors import ArgumentError
from mmreplay.formats._containers.image_files import KEEP
from mmreplay.formats._reading.names import FLAGS

EPISODE = "{episode}"  # In `key` and `map`, this stands for each episode's number or name.
NONZERO = "nonzero"  # As `rows`, this says that the rows of zeros at the end were never written.
FINAL_ROW = "row"  # As `last_obs`, this says that an episode's last row holds only its last observation.
CHOICES = {"second_axis": ("envs", "steps", "batches", "values"), "padding": ("zeros", "repeats")}
_EPISODES = re.compile(r"flags|file|group|jumps|[1-9]\d{0,17}|(numbers|counter|starts|ends|lasts|lengths)=.+")

Changes = dict[str, Any]
"""The arguments of `SourceLayout.updated`."""


@dataclass(frozen=True)
class SourceLayout:
    """The arguments of `import_data` that say how to read a source, under their names.

    The user gives some of them, and `formats/_proposing` fills in others from what the source shows.
    """

    format: str | None = None
    key: str | None = None
    map: Mapping[str, str] = field(default_factory=dict)
    text: tuple[str, ...] = ()
    ragged: tuple[str, ...] = ()
    bgr: tuple[str, ...] = ()
    rows: int | str | None = None
    oldest: int | str | None = None
    second_axis: str | None = None
    envs: int | str | None = None
    relink: bool = False
    shuffled: bool = False
    shift: Mapping[str, int] = field(default_factory=dict)
    padding: str | None = None
    episodes: tuple[str, ...] = ()
    last_obs: str | None = None
    derive_next_obs: bool = False
    codec: Any = None

    @classmethod
    def of_arguments(cls, **given: Any) -> "SourceLayout":
        """Check a user's arguments, and return their layout."""
        for name in ("text", "ragged", "bgr", "episodes"):
            items = given[name] if isinstance(given[name], (list, tuple)) else [given[name]]
            given[name] = tuple(str(item) for item in items if item is not None)
        for name, least in (("rows", 1), ("oldest", 0), ("envs", 1)):
            if isinstance(given[name], str) and re.fullmatch(r"-?\d{1,18}", given[name]):
                given[name] = int(given[name])
            if not isinstance(given[name], str | None):
                given[name] = whole_number(name, given[name], least)
        for name in ("relink", "shuffled", "derive_next_obs"):
            given[name] = checked_flag(name, given[name])
        for name, choices in CHOICES.items():
            if given[name] not in (None, *choices):
                raise ArgumentError(f"{name} must be one of {', '.join(choices)}, not {given[name]!r:.60}")
        for way in given["episodes"]:
            if not _EPISODES.fullmatch(way):
                raise ArgumentError(
                    "episodes must be flags, file, group, jumps, a length, or one of numbers=, counter=, "
                    f"starts=, ends=, lasts= and lengths= with an array's name, not {way!r:.60}"
                )
        given["map"] = {str(theirs): str(ours or "") for theirs, ours in (given["map"] or {}).items()}
        given["shift"] = {str(k): whole_number("shift", n, -1, 1) for k, n in (given["shift"] or {}).items()}
        if 0 in given["shift"].values():
            raise ArgumentError("a shift of 0 has no effect; to take a flag as it is, name it with --map")
        if given["codec"] not in (None, KEEP):
            given["codec"] = canonical_codec(given["codec"])
        for name in ("envs", "relink", "derive_next_obs") if given["shuffled"] else ():
            if given[name]:
                raise ArgumentError(f"shuffled rows have no order, which {name} needs; give one of the two")
        return cls(**given)

    def updated(self, **changes: Any) -> "SourceLayout":
        """Return a layout with those changes. A dict or a tuple is added to what is there.

        None resets an option, or an entry of a dict.
        """
        changes = {name: new for name, new in changes.items() if new is not getattr(self, name)}
        for name, new in changes.items():
            if new is None:
                changes[name] = getattr(_NOTHING, name)
            elif isinstance(new, Mapping):
                changes[name] = {k: v for k, v in {**getattr(self, name), **new}.items() if v is not None}
            elif isinstance(new, tuple):
                changes[name] = tuple(dict.fromkeys([*getattr(self, name), *new]))
        return replace(self, **changes) if changes else self

    def stated(self) -> dict[str, Any]:
        """Return the arguments that differ from their defaults."""
        return {name: value for name, value in vars(self).items() if value != getattr(_NOTHING, name)}

    @property
    def names_flags(self) -> bool:
        """Whether `map` says which array is a flag or a mark."""
        return any(ours in FLAGS for ours in self.map.values())

    def episode_arrays(self, *ways: str) -> list[tuple[str, str]]:
        """Return the entries of `episodes` that have one of those ways, as in ("lengths", "ep_lens")."""
        return [
            (way, name) for way, _, name in (each.partition("=") for each in self.episodes) if way in ways
        ]


_NOTHING = SourceLayout()


def as_options(arguments: Mapping[str, Any]) -> list[str]:
    """Return the words of the command line that stand for some arguments of `import_data`."""
    words = []
    for name, value in arguments.items():
        option = "--" + name.replace("_", "-")
        if isinstance(value, Mapping):
            value = tuple(f"{key}={entry}" for key, entry in value.items())
        for item in value if isinstance(value, tuple) else (value,):
            words += [option] if item is True else [option, str(item)]
    return words
