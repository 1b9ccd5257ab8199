"""LeRobot v2 and v3: Parquet tables under data/ with one or many episodes each, videos, and instructions."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from mmreplay._schema.fields import Field
from mmreplay._schema.forms import object_array
from mmreplay._util.arrays import Array
from mmreplay._util.imports import importing
from mmreplay._util.trees import Path
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import DataColumn, LazyColumn, NotAColumn, object_dtype_for
from mmreplay.formats._containers.source import ImportSource
from mmreplay.formats._reading.context import ImportContext, Segment, as_mapping
from mmreplay.formats._reading.descriptions import read_description

_MARKER = "meta/info.json"
DESCRIPTION = "meta/mmreplay.json"
INSTRUCTION = "instruction"
INDEX = ("timestamp", "frame_index", "episode_index", "index", "task_index")


def recognises(context: ImportContext) -> bool:
    source = context.source
    if source.folder_with(_MARKER):
        return True
    tables = [file for file in source.files if file.endswith(".parquet")]
    return bool(tables) and {"episode_index", "frame_index"} <= as_mapping(source.open_tree(tables[0])).keys()


def _fixed(keys: list[str]) -> dict[Path, Path]:
    fixed: dict[Path, Path] = {}
    for key in keys:
        head, _, rest = key.partition(".")
        if head == "observation" and rest:
            fixed[key,] = ("obs", rest)
        elif head == "action" and rest and "action" not in keys:
            fixed[key,] = ("actions", rest)
        elif head == "next" and rest:
            # Its "done" may be set on an episode's last two rows, and says nothing of why it ended.
            fixed[key,] = ("rewards",) if rest == "reward" else (f"next_{rest}",)
    return fixed


def _shaped(column: Any, feature: Mapping[str, Any]) -> Any:
    if isinstance(column, Mapping) and "bytes" in column:
        return column["bytes"]  # An image.
    if isinstance(column, LazyColumn) and len(column.shape) == 2 and len(feature.get("shape", ())) > 1:
        return LazyColumn((column.shape[0], *feature["shape"]), column.dtype, column.read)
    return column


def read(context: ImportContext) -> Iterator[Segment]:
    source = context.source
    folder = source.folder_with(_MARKER)
    info = source.read_json(f"{folder}/{_MARKER}") if folder else {}
    features = info.get("features", {})
    files = [
        file
        for file in (source.files_under(f"{folder}/data") if folder else source.files)
        if file.endswith(".parquet")
    ]
    if not files:
        raise FormatError(f"{source.name} has no Parquet files under data/")
    exported = read_description(context, folder and source.read_json(f"{folder}/{DESCRIPTION}"))
    context.attrs |= {key: info[key] for key in ("fps", "robot_type") if info.get(key) is not None}
    context.takes_text, count = True, 0
    instructions = _instructions(source, folder) if folder else {}
    with ExitStack() as closing:
        videos = _Videos(context, folder or "", info, closing)
        for file in files:
            tree = {
                key: _shaped(column, features.get(key, {})) for key, column in source.open_tree(file).items()
            }
            if "episode_index" not in tree:
                raise FormatError(f"{source.name_of(file)} has no episode_index")
            if instructions and "task_index" in tree and INSTRUCTION not in tree:
                tree[INSTRUCTION] = _looked_up(instructions, tree["task_index"], source.name_of(file))
            elif "task_index" in tree and INSTRUCTION not in tree:
                context.note("meta/tasks is missing, so there is no instruction")
            tree |= videos.columns(tree)
            if exported is not None:  # What LeRobot needs beside the task's own fields is left out.
                tree = {
                    key: own
                    for key, own in tree.items()
                    if (key,) in exported or key not in (*INDEX, INSTRUCTION)
                }
                tree |= {
                    key: LazyColumn((tree[key].shape[0], 1), tree[key].dtype, tree[key].read)
                    for key in context.vector_arrays
                }
            columns = context.name_columns(tree, _fixed(list(tree)) if exported is None else exported)
            if exported is None and ("episode_index",) not in columns:
                raise FormatError(f"{source.name_of(file)} has no episode_index")
            context.video_fields |= {
                tuple(context.mapping[key].split("/")) for key in videos.keys if key in context.mapping
            }
            count += next(iter(columns.values())).shape[0]
            yield Segment(
                columns, source.name_of(file), ends_episode=exported is None, continues=exported is not None
            )
    if count != info.get("total_frames", count):
        context.note(f"its metadata lists {info['total_frames']} steps, and {count} are there")


def _instructions(source: ImportSource, folder: str) -> dict[int, str]:
    """By `task_index`."""
    if (file := f"{folder}/meta/tasks.jsonl") in source.files:
        return {line["task_index"]: line["task"] for line in source.read_json_lines(file)}
    if (file := f"{folder}/meta/tasks.parquet") in source.files:
        tree = source.open_tree(file)  # The text is pandas' index, under one name or another.
        for column in tree.values():
            if isinstance(column, NotAColumn) and column.text is not None:
                return dict(zip(tree["task_index"][:].tolist(), column.text[:], strict=True))
    return {}


def _looked_up(instructions: dict[int, str], numbers: DataColumn, where: str) -> DataColumn:
    def read(start: int, stop: int) -> Array:
        try:
            return object_array([instructions[number] for number in numbers[start:stop].ravel().tolist()])
        except KeyError as error:
            raise FormatError(f"{where} has the task_index {error}, which meta/tasks lacks") from None

    return LazyColumn(numbers.shape[:1], object_dtype_for(Field((), str)), read)


class _Videos:
    """The cameras of one data set. A row's frame is the one at its timestamp, counted in its episode."""

    def __init__(
        self, context: ImportContext, folder: str, info: Mapping[str, Any], closing: ExitStack
    ) -> None:
        self._reading, self._folder, self._info, self._closing = context, folder, info, closing
        self._files = set(context.source.files)
        self._readers: dict[str, Any] = {}
        self.keys = [key for key, own in info.get("features", {}).items() if own.get("dtype") == "video"]
        self._places: dict[str, dict[int, tuple[int, int, float]]] = {key: {} for key in self.keys}
        for file in context.source.files_under(f"{folder}/meta/episodes") if self.keys else ():
            tree = context.source.open_tree(file) if file.endswith(".parquet") else {}
            for key in (key for key in self.keys if f"videos/{key}/chunk_index" in tree):
                parts = (
                    tree[f"videos/{key}/{name}"][:].tolist()
                    for name in ("chunk_index", "file_index", "from_timestamp")
                )
                self._places[key] |= zip(
                    tree["episode_index"][:].tolist(), zip(*parts, strict=True), strict=True
                )

    def columns(self, tree: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self._column(key, tree) for key in self.keys}

    def _column(self, key: str, tree: Mapping[str, Any]) -> Any:
        feature, episodes = self._info["features"][key], np.ravel(tree["episode_index"][:])
        about = (feature.get("info") or {}) | (feature.get("video_info") or {})
        if about.get("is_depth_map") or about.get("video.is_depth_map"):
            return NotAColumn("depth in video is not imported")
        places = {episode: self._place(key, episode) for episode in np.unique(episodes).tolist()}
        if absent := [file for file, _ in places.values() if file not in self._files]:
            if not any(re.search(rf"/{re.escape(key)}(/|_episode).*mp4$", file) for file in self._files):
                return NotAColumn("its video is missing")
            if self._reading.chosen_names.get(key) != "":
                shown = self._reading.source.name_of(absent[0])
                raise FormatError(f"{shown} is missing; to leave that camera out: --map {key}=")
        channels_first = feature["shape"][0] in (1, 3) and feature["shape"][2] not in (1, 3)
        shape = (*(feature["shape"][1:] if channels_first else feature["shape"][:2]), 3)
        times, half_period_s = np.ravel(tree["timestamp"][:]).astype(float), 0.5 / self._info["fps"]

        def read(start: int, stop: int) -> Array:
            reader = self._reader(key, shape)
            rows = zip(
                map(places.__getitem__, episodes[start:stop].tolist()),
                times[start:stop].tolist(),
                strict=True,
            )
            return np.stack(
                [reader.frame_at(file, first + time, half_period_s) for (file, first), time in rows]
            )

        return LazyColumn((len(episodes), *shape), np.dtype(np.uint8), read)

    def _reader(self, key: str, shape: tuple[int, ...]) -> Any:
        with importing():
            from mmreplay.formats._containers.videos import VideoReader

        if key not in self._readers:
            source = self._reading.source
            self._readers[key] = self._closing.enter_context(VideoReader(source.open, source.name_of, shape))
        return self._readers[key]

    def _place(self, key: str, episode: int) -> tuple[str, float]:
        """(the file, the time at which the episode begins in it)."""
        chunk, number, first_s = self._places[key].get(episode, (-1, -1, 0.0))
        values = {"video_key": key, "episode_index": episode, "chunk_index": chunk, "file_index": number}
        values["episode_chunk"] = episode // self._info.get("chunks_size", 1000)
        # Not `str.format`, which would let the file choose attributes and any width.
        name = re.sub(
            r"\{(\w+)(?::0(\d)d)?\}",
            lambda match: str(values.get(match[1])).zfill(int(match[2] or 0)),
            self._info.get("video_path") or "",
        )
        return f"{self._folder}/{name}", first_s
