"""Steps whose values all follow from their episode's number, their position and their version.

A rewrite gives a step its next version. The values are noise, so zeros, a mixture and a leftover all show.
"""

import hashlib
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import mmreplay as mr
from campaigns.system import require
from mmreplay._codecs import parse_codec
from mmreplay._schema.fields import image_codec
from mmreplay._util.trees import flatten, nest

LONGEST = 7
_STACK = mr.Field((3, 32), "uint8", dedupe=True, stack=3)
_PLAIN = {
    "where": mr.Field(3, "int64"),
    "plain": mr.Field(100, "uint8"),
    "mutable": mr.Field(64, "uint8", mutable=True),
    "updates": mr.Field((), "int64", mutable=True, default=0),
    "rewards": mr.Field((), "float32"),
    "terminals": mr.Field((), "bool"),
}
_ENCODED = {
    "packed": mr.Field(40, "uint8", codec="zstd"),
    "obs": {"stack": _STACK},
    "next_obs": {"stack": _STACK},
    "instruction": mr.Field((), str),
    "tokens": mr.Field((None,), "uint8"),
}
if find_spec("imagecodecs"):
    _ENCODED["depth"] = mr.Field((6, 6), "uint16", codec="png")
    for _group in ("obs", "next_obs"):
        _ENCODED[_group]["camera"] = mr.Field((6, 6, 3), "uint8", codec="png", dedupe=True)
KINDS = {"plain": _PLAIN, "encoded": _PLAIN | _ENCODED}


def length_of(episode: int) -> int:
    return LONGEST - episode % 5


def return_of(episode: int) -> float:
    """No two are equal, and later episodes tend to be better."""
    return episode * 11 % 30 + 8 * (episode >= 30) + episode / 128


def label_of(episode: int) -> str:
    return f"the operator of <{episode}>"


def _noise(size: int, *key: object) -> np.ndarray:
    return np.frombuffer(hashlib.shake_128(repr(key).encode()).digest(size), np.uint8)


@cache
def _leaves(kind: str, episode: int, position: int, version: int) -> dict[tuple[str, ...], object]:
    key, is_last = (episode, version), position == length_of(episode) - 1
    values = {
        "where": np.array([episode, position, version]),
        "plain": _noise(100, "plain", *key, position),
        "mutable": _noise(64, "mutable", *key, position),
        "packed": _noise(40, "packed", *key, position),
        "depth": _noise(72, "depth", *key, position).view(np.uint16).reshape(6, 6),
        "instruction": f"version {version} of the secret of <{episode}>",
        "tokens": _noise(16 + position + version, "tokens", *key, position),
        "rewards": np.float32(return_of(episode) * is_last),
        "terminals": is_last,
    }
    for name, time in (("obs", position), ("next_obs", position + 1)):
        values[name] = {
            "stack": np.stack([_noise(32, "frame", *key, time + age) for age in range(3)]),
            "camera": _noise(108, "camera", *key, time).reshape(6, 6, 3),
        }
    fields = flatten(KINDS[kind])
    return {path: value for path, value in flatten(values).items() if path in fields}


def step(kind: str, episode: int, position: int) -> dict:
    return nest(_leaves(kind, episode, position, 0).items()) | {"updates": np.int64(0)}


def corrections(kind: str, episodes: Iterable[int], version: int) -> dict:
    """Return what a rewrite needs to give all steps of these episodes that version."""
    rows = [
        _leaves(kind, each, position, version) for each in episodes for position in range(length_of(each))
    ]
    return nest((path, [row[path] for row in rows]) for path in rows[0] if path != ("terminals",))


def check_batch(kind: str, batch: dict) -> None:
    """Each row has all the values of the step and the version that it says it is."""
    found, rank = flatten(batch), batch["ids"].ndim
    found = {path: array.reshape(batch["ids"].size, *array.shape[rank:]) for path, array in found.items()}
    for row, where in enumerate(found["where",].tolist()):
        for path, wanted in _leaves(kind, *where).items():
            if path == ("tokens",):
                value = found["tokens", "values"][row, : found["tokens", "lengths"][row]]
            else:
                value = found[path][row]
            require(np.array_equal(value, wanted), f"{path} of step {where} is as it was written")
    if rank == 2:
        require(
            (np.diff(batch["where"], axis=1) == (0, 1, 0)).all(), "a window has one version of an episode"
        )


@cache
def stored_bytes(kind: str, episode: int, version: int = 0) -> list[tuple[str, bytes]]:
    """Return what the episode's values look like in the files, each with its field's name."""
    found, fields = [("label", label_of(episode).encode())], flatten(KINDS[kind])
    for position in range(length_of(episode)):
        for path, value in _leaves(kind, episode, position, version).items():
            field = fields[path]
            if path[0] in ("where", "rewards", "terminals"):
                continue
            if isinstance(value, str):
                parts = [value.encode()]
            elif field.codec:
                parts = [(image_codec(field) or parse_codec(field.codec)).encode(value)]
            else:
                parts = np.split(value, field.stack)
            found += [("/".join(path), bytes(part)) for part in parts]
    return found


def files_with(folder: Path, values: list[tuple[str, bytes]]) -> set[tuple[str, str]]:
    """Return (file, field) for each of the values that a file under the folder has."""
    files = {
        file: file.read_bytes().rstrip(b"\0") + bytes(64) for file in folder.rglob("*") if file.is_file()
    }
    everything = b"".join(files.values())
    return {
        (str(file.relative_to(folder)), name)
        for name, value in values
        if value in everything
        for file, content in files.items()
        if value in content
    }
