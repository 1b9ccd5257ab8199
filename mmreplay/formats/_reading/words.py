"""Reading the words in a name that is no usual spelling, such as `state_before` or `expertActions`."""

import re
from functools import lru_cache

from mmreplay.formats._reading import names

OBS_WORDS = {"obs", "observation", "state"}
# These words say that a value is from before the action (-1), or from after it (1).
_PHASES = dict.fromkeys(("prev", "previous", "old", "last", "cur", "curr", "current", "before", "pre"), -1)
_PHASES |= dict.fromkeys(("next", "new", "after", "post", "prime", "tp1"), 1)
# With one of these words, a name is about actions or rewards, and yet is not the step's own.
_DERIVED = {"mask", "prob", "logprob", "logit", "valid", "legal", "available", "space", "value", "mean"}
_DERIVED |= {"std", "total", "cum", "cumulative", "sum", "episode", "avg", "max", "min", "count", "num", "go"}
_DERIVED |= {"dim", "size", "shape", "name", "high", "low"}


def _words(name: str) -> list[str]:
    """Split a name in snake case or in camel case."""
    return [word.lower() for word in re.findall(r"tp1|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+", name)]


def stem_of(name: str) -> tuple[str, ...]:
    """Return a name's words, without those that say when."""
    return tuple(word for word in _words(name) if word not in _PHASES)


def phase_of(name: str) -> int:
    """Return -1 if a name says "before", 1 if it says "after", and else 0."""
    return max((_PHASES[word] for word in _words(name) if word in _PHASES), default=0)


def is_about(name: str, wanted: set[str]) -> bool:
    """Return whether a name has one of those words, and none that makes it a figure about that."""
    words = {word if word == "obs" else word.removesuffix("s") for word in _words(name)}
    return not words.isdisjoint(wanted) and words.isdisjoint(_DERIVED)


@lru_cache(4096)
def likely_role(name: str) -> str | None:
    """Return the standard name that a name spells, or else the one that its words suggest."""
    if names.role_of(name) or is_about(name, OBS_WORDS):
        return names.role_of(name) or ("next_obs" if phase_of(name) > 0 else "obs")
    return next((f"{w}s" for w in ("action", "reward") if is_about(name, {w}) and not phase_of(name)), None)
