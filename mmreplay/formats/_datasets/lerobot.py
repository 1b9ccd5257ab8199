"""LeRobot v2 and v3: Parquet tables under `data/`, with one or many episodes in each.

The cameras' frames are in videos. `meta/info.json` describes the features, and `meta/tasks` has the text of
the instruction that each `task_index` stands for.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from mmreplay._schema.forms import object_array
from mmreplay._util.arrays import Array
from mmreplay._util.imports import importing
from mmreplay._util.trees import Path
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import DataColumn, LazyColumn, NotAColumn, is_text, text_column
from mmreplay.formats._containers.source import ImportSource
from mmreplay.formats._datasets.lerobot_names import element_names
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.segment_columns import SegmentColumns
from mmreplay.formats._reading.selecting import as_mapping
from mmreplay.formats._refusals import RefusalError, leaving_out

_MARKER = "meta/info.json"
DESCRIPTION_FILE = "meta/mmreplay.json"  # Only our own exports have it.
INSTRUCTION = "instruction"
INDEX_COLUMNS = ("timestamp", "frame_index", "episode_index", "index", "task_index")


def recognises(context: ImportContext) -> bool:
    source = context.source
    if source.folder_with(_MARKER):
        return True
    tables = [file for file in source.files if file.endswith(".parquet")]
    return bool(tables) and {"episode_index", "frame_index"} <= as_mapping(source.open_tree(tables[0])).keys()


def read(context: ImportContext) -> Iterator[Segment]:
    source = context.source
    folder = source.folder_with(_MARKER)  # Tables without any metadata are read too.
    info = source.read_json(f"{folder}/{_MARKER}") if folder else {}
    features = info.get("features", {})
    candidates = source.files_under(f"{folder}/data") if folder else source.files
    files = [file for file in candidates if file.endswith(".parquet")]
    if not files:
        raise FormatError(f"{source.name} has no Parquet files under data/")
    exported_names = context.read_description(folder and source.read_json(f"{folder}/{DESCRIPTION_FILE}"))
    is_export = exported_names is not None
    context.attrs |= {key: info[key] for key in ("fps", "robot_type") if info.get(key) is not None}
    # In an export of ours too, the names in info.json come first, since LeRobot's users may have edited them.
    stated = {key: element_names(key, feature) for key, feature in features.items()}
    context.stated_names = {**context.stated_names, **{key: names for key, names in stated.items() if names}}
    instructions = _read_instructions(source, folder) if folder else {}
    count = 0
    with ExitStack() as closing:
        cameras = _Cameras(context, folder or "", info, closing)
        for file in files:
            where = source.name_of(file)
            table = source.open_tree(file)
            tree = {key: _apply_feature(column, features.get(key, {})) for key, column in table.items()}
            if "episode_index" not in tree:
                raise FormatError(f"{where} has no episode_index")
            if "task_index" in tree and INSTRUCTION not in tree:
                if instructions:
                    tree[INSTRUCTION] = _instruction_column(instructions, tree["task_index"], where)
                else:
                    context.note("meta/tasks is missing, so there is no instruction")
            tree |= {key: cameras.column(key, tree) for key in cameras.keys}
            columns = _name_columns(context, tree, exported_names, where)
            video_names = [context.mapping[key] for key in cameras.keys if key in context.mapping]
            context.video_fields |= {tuple(name.split("/")) for name in video_names}
            count += next(iter(columns.values())).shape[0]
            yield Segment(columns, where, ends_episode=not is_export, continues=is_export)
    if count != info.get("total_frames", count):
        context.note(f"its metadata lists {info['total_frames']} steps, and {count} are there")


def _apply_feature(column: Any, feature: Mapping[str, Any]) -> Any:
    """Give a column the shape that its feature states. Of a column of images, return the files' bytes."""
    if isinstance(column, Mapping) and "bytes" in column:
        return column["bytes"]
    if isinstance(column, LazyColumn) and len(column.shape) == 2 and len(feature.get("shape", ())) > 1:
        return column.with_row_shape(feature["shape"])
    return column


def _name_columns(
    context: ImportContext, tree: dict[str, Any], exported_names: Mapping[Path, Path] | None, where: str
) -> SegmentColumns:
    """Give a table's columns our names. For an export of ours, `exported_names` has them."""
    if exported_names is not None:
        # The columns that only LeRobot needed are left out. It stores the shape (1,) as a single value.
        added = [key for key in (*INDEX_COLUMNS, INSTRUCTION) if (key,) not in exported_names]
        tree = {key: column for key, column in tree.items() if key not in added}
        tree |= {key: tree[key].with_row_shape((1,)) for key in context.vector_arrays}
        return context.name_columns(tree, exported_names)
    renames: dict[Path, Path] = {}
    for key in tree:
        head, _, rest = key.partition(".")
        if head == "observation" and rest:
            renames[key,] = ("obs", rest)
        elif head == "action" and rest and "action" not in tree:
            renames[key,] = ("actions", rest)
        elif head == "next" and rest:
            # "next.done" is no flag: it may be set on an episode's last two rows, and does not say why.
            renames[key,] = ("rewards",) if rest == "reward" else (f"next_{rest}",)
    columns = context.name_columns(tree, renames)
    return columns | {("episode_ends",): np.diff(np.ravel(tree["episode_index"][:]), append=-1) != 0}


def _read_instructions(source: ImportSource, folder: str) -> dict[int, str]:
    """Return the text of each `task_index`. Version 2 has it in JSON Lines, and version 3 in Parquet."""
    stem = f"{folder}/meta/tasks"
    if f"{stem}.jsonl" in source.files:
        return {line["task_index"]: line["task"] for line in source.read_json_lines(f"{stem}.jsonl")}
    if f"{stem}.parquet" in source.files:
        tree = source.open_tree(f"{stem}.parquet")
        for column in tree.values():  # The text is pandas' index, whose name varies.
            if is_text(column):
                return dict(zip(tree["task_index"][:].tolist(), column[:], strict=True))
    return {}


def _instruction_column(instructions: dict[int, str], numbers: DataColumn, where: str) -> DataColumn:
    def read(start: int, stop: int) -> Array:
        try:
            return object_array([instructions[number] for number in numbers[start:stop].ravel().tolist()])
        except KeyError as error:
            raise FormatError(f"{where} has the task_index {error}, which meta/tasks lacks") from None

    return text_column(numbers.shape[0], read)


class _Cameras:
    """The videos of a data set. A row's frame is the one at its timestamp, counted from its episode's start.

    `keys` are the names of the features that are videos.
    """

    def __init__(self, context: ImportContext, folder: str, info: Any, closing: ExitStack) -> None:
        self._context, self._folder, self._info, self._closing = context, folder, info, closing
        source = context.source
        self._files = set(source.files)
        self._readers: dict[str, Any] = {}
        self.keys = [key for key, about in info.get("features", {}).items() if about.get("dtype") == "video"]
        # In version 3, episodes share a video. This has the video's chunk and number, and the episode's
        # starting time in it, by the camera and the episode.
        self._locations: dict[tuple[str, int], tuple[int, int, float]] = {}
        for file in source.files_under(f"{folder}/meta/episodes") if self.keys else ():
            tree = source.open_tree(file) if file.endswith(".parquet") else {}
            for key in self.keys:
                names = [f"videos/{key}/{name}" for name in ("chunk_index", "file_index", "from_timestamp")]
                if names[0] in tree:
                    columns = [tree[name][:].tolist() for name in (*names, "episode_index")]
                    for chunk, number, start_s, episode in zip(*columns, strict=True):
                        self._locations[key, episode] = (chunk, number, start_s)

    def column(self, key: str, tree: Mapping[str, Any]) -> Any:
        """Return a column with one camera's frame for each row of a table, or `NotAColumn`.

        Raise `FormatError` if only some of the camera's videos are missing, unless the user has left it out.
        """
        feature = self._info["features"][key]
        episodes = np.ravel(tree["episode_index"][:])
        about = (feature.get("info") or {}) | (feature.get("video_info") or {})
        if about.get("is_depth_map") or about.get("video.is_depth_map"):
            return NotAColumn("depth in video is not imported")
        videos = {episode: self._locate(key, episode) for episode in np.unique(episodes).tolist()}
        if absent := [file for file, _ in videos.values() if file not in self._files]:
            if not any(re.search(rf"/{re.escape(key)}(/|_episode).*mp4$", file) for file in self._files):
                return NotAColumn("its video is missing")
            if self._context.layout.map.get(key) != "":
                missing = self._context.source.name_of(absent[0])
                raise RefusalError(f"{missing} is missing", leaving_out(key))
        channels_first = feature["shape"][0] in (1, 3) and feature["shape"][2] not in (1, 3)
        shape = (*(feature["shape"][1:] if channels_first else feature["shape"][:2]), 3)
        times_s = np.ravel(tree["timestamp"][:]).astype(float)
        tolerance_s = 0.5 / self._info["fps"]

        def read(start: int, stop: int) -> Array:
            reader = self._reader(key, shape)
            frames = []
            for row in range(start, stop):
                file, start_s = videos[episodes[row].item()]
                frames.append(reader.frame_at(file, start_s + times_s[row].item(), tolerance_s))
            return np.stack(frames)

        return LazyColumn((len(episodes), *shape), np.dtype(np.uint8), read)

    def _reader(self, key: str, shape: tuple[int, ...]) -> Any:
        """Return a camera's `VideoReader`. It is made only now, since PyAV is not needed before."""
        with importing():
            from mmreplay.formats._containers.videos import VideoReader

        if key not in self._readers:
            source = self._context.source
            self._readers[key] = self._closing.enter_context(VideoReader(source.open, source.name_of, shape))
        return self._readers[key]

    def _locate(self, key: str, episode: int) -> tuple[str, float]:
        """Return the file that has an episode's video, and the time at which the episode begins in it."""
        chunk_of_episode = episode // self._info.get("chunks_size", 1000)  # That is so in version 2.
        chunk, number, start_s = self._locations.get((key, episode), (chunk_of_episode, episode, 0.0))
        values = {"video_key": key, "episode_index": episode, "chunk_index": chunk, "file_index": number}
        values["episode_chunk"] = chunk_of_episode
        # The path is a template with fields such as "{file_index:03d}". It is not given to `str.format`,
        # which would let an untrusted file read attributes, or ask for a huge width.
        name = re.sub(
            r"\{(\w+)(?::0(\d)d)?\}",
            lambda match: str(values.get(match[1])).zfill(int(match[2] or 0)),
            self._info.get("video_path") or "",
        )
        return f"{self._folder}/{name}", start_s
