"""Passing an episode through a user's function, and finding out what its result has kept of the source.

The function may change its arrays in place. So images are recognized by their pixels, and never by the array
that holds them. An image that the function has only renamed, sliced or moved keeps its file.
"""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from mmreplay._engine.copies.steps.episode_source import CopiedEpisode
from mmreplay._engine.copies.steps.strides import stride_of
from mmreplay._engine.live.log import TaskLog
from mmreplay._schema.conversion import PreEncoded, count_steps, encode_images, first_leaf, infer_fields
from mmreplay._schema.element_names import Names, describe_conflict
from mmreplay._schema.fields import Field, checked_fields, have_same_encoding, is_plain, is_text
from mmreplay._schema.flags import END_FLAGS
from mmreplay._schema.roles import Roles, with_usual_flags
from mmreplay._schema.semantics import TaskSemantics
from mmreplay._util.arrays import Array, Ids, as_array, splitmix64
from mmreplay._util.trees import Batch, Path, flatten_batch, nest
from mmreplay.errors import ArgumentError, ArgumentTypeError

Transform = Callable[[Batch], Mapping[str, Any] | None]
"""A user's function, which gets one episode's arrays, and returns new ones or None."""

_RAGGED_PARTS = ("values", "lengths")


def transformed_fingerprints(dest: TaskLog, fingerprints: Ids) -> Ids:
    """Return the fingerprint of a transform's last step in `dest`, for each last step that it was given.

    A transform makes new steps. They differ from their originals, and from what is made for another task.
    """
    task_hash = hashlib.sha256(f"transform/{dest.buffer_uid}/{dest.id}".encode()).digest()
    hashes = splitmix64(fingerprints.astype(np.uint64) ^ np.frombuffer(task_hash, "<u8", 1))
    return np.asarray(np.maximum(hashes, 1).view(np.int64))


class TransformResult:
    """What a user's function has made of one episode.

    Attributes:
        length: The number of steps in the result. It is 0 if the function has left the episode out.
    """

    def __init__(self, transform: Transform, episode: CopiedEpisode, source: Roles) -> None:
        """Call the function. The episode must have been read with decoded values."""
        self._episode, self._source = episode, source
        # For each image field, the files by the digests of their pixels.
        self._files = {
            path: dict(zip(_digests(episode.values[path]), files, strict=True))
            for path, files in episode.files.items()
        }
        batch = nest((path, source.fields[path].form.to_batch(rows)) for path, rows in episode.values.items())
        self._given = flatten_batch(batch)
        try:
            result = transform(batch)
        except Exception as error:
            hint = ""
            if isinstance(error, KeyError):
                hint = f"; the fields are {', '.join('/'.join(path) for path in source.fields)}"
            raise ArgumentError(f"the transform raised {error!r:.200}{hint}") from error
        if result is not None and not isinstance(result, Mapping):
            raise ArgumentTypeError(f"the transform must return a dict of arrays or None, not {result!r:.60}")
        self.length = 0 if result is None else count_steps(result)
        self._values = {} if result is None else flatten_batch(result)

    def episode_for(self, fields: Mapping[Path, Field], dest: TaskLog) -> CopiedEpisode:
        """Return the result as an episode for `dest`, which has these fields or is about to get them."""
        values = dict(self._values)
        for path in values.keys() & fields.keys():
            values[path] = self._with_known_files(path, fields[path])
            ours = fields[path].names
            theirs = ours and self.element_names(path)
            if ours and theirs and theirs != ours and sorted(theirs) == sorted(ours):
                conflict = describe_conflict(
                    path, ours, theirs, f"task {dest.name!r}", "the transform's result"
                )
                raise ArgumentError(f"{conflict}; have the transform put them into the task's order")
        identity, _ = self._episode.identities[0]
        last = transformed_fingerprints(dest, self._episode.identities[-1:, 1])
        earlier = splitmix64(last.astype(np.uint64) + np.arange(1, self.length, dtype=np.uint64))
        fingerprints = np.append(np.maximum(earlier, 1).view(np.int64), last)
        identities = np.stack([np.full(self.length, identity), fingerprints], axis=1)
        return self._episode._replace(values=values, identities=identities)

    def _with_known_files(self, path: Path, field: Field) -> Any:
        """Return a field's values, with the source's file in the place of each image that is unchanged."""
        pixels = self._values[path]
        known: dict[bytes, Array] = {}
        for source_path, files in self._files.items():
            if have_same_encoding(self._source.fields[source_path], field):
                known |= files
        if not known or not _is_exact(pixels, field) or len(pixels) != self.length:
            return pixels
        found = [known.get(digest) for digest in _digests(pixels)]
        is_new = np.array([files is None for files in found])
        if is_new.all():
            return pixels
        encoded = np.empty((self.length, field.stack), object)
        encoded[~is_new] = [files for files in found if files is not None]
        encoded[is_new] = encode_images({path: pixels[is_new]}, {path: field})[path]
        return PreEncoded(encoded)

    def stride(self) -> Fraction | None:
        """Return how many of the given steps pass for each step of the result, or None if that is unknown.

        If the length has changed, the fields that the function has passed on show which steps it has kept.
        They must all agree.
        """
        if self.length == self._episode.length:
            return Fraction(1)
        strides = set()
        for path, field in self._source.fields.items():
            for value in self._values.values() if field.form.has_fixed_shape else ():
                if not _is_exact(value, field):
                    continue
                # A counter that is numbered anew would look like the episode's first steps.
                may_be_counter = field.dtype.kind in "iu" and np.array_equal(
                    value, self._given[path][: len(value)]
                )
                if path in self._views_of(value) or not may_be_counter:
                    gaps = _gaps_between(value, self._given[path])
                    strides |= set() if gaps is None else {stride_of(gaps)}
        return strides.pop() if len(strides) == 1 else None

    def element_names(self, path: Path) -> Names | None:
        """Return the source's names for a value's elements in their new order, if it shows that order."""
        value = self._values[path]
        for origin, field in self._source.fields.items():
            if (
                field.names
                and _is_exact(value, field)
                and (origin == path or origin in self._views_of(value))
            ):
                order = _element_order(value, self._given[origin])
                if order is not None:
                    return tuple(field.names[index] for index in order)
        return None

    # The fields and roles for a task that has none yet

    def new_roles(self, told: TaskSemantics) -> Roles:
        """Return the fields and roles that the result implies. `told` is what the user has told the task."""
        values = dict(self._values)
        fields, origins = {}, {}
        for path in self._ragged_paths():
            padded = as_array("/".join(path), values.pop((*path, "values")))
            del values[*path, "lengths"]
            fields[path] = Field((None, *padded.shape[2:]), padded.dtype)
            for origin in (*(each[:-1] for each in self._views_of(padded)), path):
                known = self._source.fields.get(origin)
                if known is not None and known.form.can_share_batch(fields[path].form):
                    fields[path], origins[path] = known, origin
                    break
        for path, value in values.items():
            found = self._origin_of(path, value)
            if found is not None:
                fields[path], origins[path] = self._source.fields[found], found
                if names := self.element_names(path):
                    fields[path] = replace(fields[path], names=names)
        rest = {path: value for path, value in values.items() if path not in fields}
        if rest:
            fields |= infer_fields(rest, (self.length,), told)
        # The fields keep the order of the result.
        paths = [path if path in fields else path[:-1] for path in self._values]
        fields = checked_fields(nest((path, fields[path]) for path in paths))
        return Roles(fields, self._new_semantics(fields, origins, told))

    def _ragged_paths(self) -> list[Path]:
        """Return the groups of the result that are padded ragged values, as a batch has them."""
        groups = [path[:-1] for path in self._values if len(path) > 1 and path[-1] == "lengths"]
        return [
            group
            for group in groups
            if {path[len(group) :] for path in self._values if path[: len(group)] == group}
            == {(part,) for part in _RAGGED_PARTS}
            and np.ndim(self._values[*group, "values"]) > 1
            and (*group, "values") not in self._source.fields
        ]

    def _views_of(self, value: Any) -> list[Path]:
        """Return the paths of the given arrays that the value is, or is a slice of."""
        if not isinstance(value, np.ndarray):
            return []
        return [path for path, given in self._given.items() if np.may_share_memory(value, given)]

    def _origin_of(self, path: Path, value: Any) -> Path | None:
        """Return the source's field that a value comes from, if it still fits that field."""
        fields = self._source.fields
        for origin in (*self._views_of(value), path):
            if origin in fields and _fits(path, value, fields[origin]):
                return origin
        # A mask or a copy makes a new array, but its first image may still be one of the source's.
        for origin, files in self._files.items():
            if _is_exact(value, fields[origin]) and any(digest in files for digest in _digests(value[:1])):
                return origin
        return None

    def _new_semantics(
        self, fields: Mapping[Path, Field], origins: Mapping[Path, Path], told: TaskSemantics
    ) -> TaskSemantics:
        """Return the source's settings for the new fields. A role follows its field to a new name."""
        source = self._source

        def exists(prefix: Path, paths: Mapping[Path, Field]) -> bool:
            return any(path[: len(prefix)] == prefix for path in paths)

        given: dict[str, Path | None] = {}
        for role, path in source.semantics.given.items():
            if path is None:
                # That no field has the role stays true, unless the result adds one with the role's name.
                if exists((role,), source.fields) or not exists((role,), fields):
                    given[role] = None
            elif exists(path, fields) and path not in told.given.values():
                given[role] = path
        semantics = replace(source.semantics, given=given).updated(told)
        by_names = Roles(fields, with_usual_flags(fields, semantics))
        for role in sorted(source.names.keys() - by_names.names.keys() - semantics.given.keys()):
            prefix = _renamed_prefix(source.parts(role), origins)
            if prefix and not Roles(fields, with_usual_flags(fields, semantics)).has_role(prefix):
                semantics = replace(semantics, given={**semantics.given, role: prefix})
        return with_usual_flags(fields, semantics)


def _renamed_prefix(parts: Mapping[Path, Path], origins: Mapping[Path, Path]) -> Path:
    """Return the new name of a field or group, given its `Roles.parts`. It is () unless there is just one."""
    prefixes = set()
    for rest, old_path in parts.items():
        for path in [path for path, origin in origins.items() if origin == old_path]:
            depth = len(path) - len(rest)
            prefixes.add(path[:depth] if depth > 0 and path[depth:] == rest else ())
    return prefixes.pop() if len(prefixes) == 1 else ()


def _is_exact(value: Any, field: Field) -> bool:
    """Whether a value is an array of steps in exactly the field's shape and dtype."""
    is_array = isinstance(value, np.ndarray) and value.ndim > 0
    return is_array and (value.shape[1:], value.dtype) == (field.shape, field.dtype)


def _fits(path: Path, value: Any, field: Field) -> bool:
    """Whether a new task can keep one of the source's fields for a value, under that path."""
    if path[0] in ("rewards", *END_FLAGS) and not is_plain(field):
        return False
    if path[0] in END_FLAGS and field.mutable:
        return False
    if is_text(field):
        return isinstance(first_leaf(value), str)
    if not field.form.has_fixed_shape:  # A list may have an array for each step.
        first = value[0] if isinstance(value, (list, tuple)) and value else None
        return isinstance(first, np.ndarray) and _is_exact(first, Field(field.shape[1:], field.dtype))
    return _is_exact(value, field)


def _digests(rows: Array) -> list[bytes]:
    """Return a digest of each row's bytes, which no other row will have by chance."""
    return [hashlib.sha256(row.tobytes()).digest() for row in rows]


def _gaps_between(kept: Array, given: Array) -> Ids | None:
    """Return how far apart the neighbours among the `kept` rows lay among the `given` ones.

    Rows that occur several times tell nothing. Return None if a row is new, if too few tell their place, or
    if they are out of order.
    """
    places: dict[bytes, int] = {}
    for place, digest in enumerate(_digests(given)):
        places[digest] = -1 if digest in places else place
    digests = _digests(kept)
    if not places.keys() >= set(digests):
        return None
    found = np.array([places[digest] for digest in digests], np.int64)
    gaps: Ids = np.diff(found)[(found[1:] >= 0) & (found[:-1] >= 0)]
    return gaps if len(gaps) and 2 * len(gaps) >= len(kept) - 1 and (gaps > 0).all() else None


def _element_order(kept: Array, given: Array) -> Ids | None:
    """Return the given vectors' element for each of the `kept` ones, or None if the values do not show it."""
    distinct = kept[(np.diff(np.sort(kept), axis=1) != 0).all(axis=1)] if kept.dtype != bool else kept[:0]
    if not len(distinct):
        return None
    known = set(_digests(given))
    alike = given[(np.sort(given) == np.sort(distinct[0])).all(axis=1)][:1]
    for order in (
        np.arange(kept.shape[1]),
        *(row.argsort()[distinct[0].argsort().argsort()] for row in alike),
    ):
        if known.issuperset(_digests(kept[:, order.argsort()])):
            return np.asarray(order)
    return None
