"""The names that people use for the fields that have a meaning."""

import re
from collections.abc import Collection
from functools import lru_cache

# For each standard name, ranks of its spellings. A lower rank counts only where no higher one is present.
_RANKS = {
    "obs": ["obs observation ob obst observ observationvector", "state statefeature", "o s"],
    "actions": ["action act ac", "a"],
    "rewards": ["reward rew", "r"],
    "terminals": ["terminal terminated termination term isterminal isterminated"],
    "truncations": ["truncation truncated trunc timeout timelimittruncated istruncated istimeout"],
    # These say where episodes end, and an import does not store them.
    "done": ["done isdone", "donesfloat", "d"],
    "not_done": ["notdone nonterminal notterminal"],
    "episode_starts": ["episodestart isfirst first start newepisode epstart isstart"],
    "episode_ends": ["episodeterminal episodeend islast last"],
}
SPELLINGS = {role: [rank.split() for rank in ranks] for role, ranks in _RANKS.items()}
SUCCESSOR_PATTERNS = ("next{}", "{}next", "{}snext", "new{}", "{}2", "{}tp1", "{}prime", "{}sprime")


@lru_cache(1024)
def normalize_name(name: str) -> str:
    """Without case, separators, and the endings that mean nothing. A final prime or "_" is spelled out."""
    name = re.sub(r"(?<=[a-z])[_']$", "prime", name.lower().strip())
    return re.sub(r"[\W_]", "", re.sub(r"_(buf|buffer|memory)$", "", name))


def is_spelled(name: str, spellings: Collection[str]) -> bool:
    return any(normalize_name(name).removesuffix(ending) in spellings for ending in ("", "s", "es"))
