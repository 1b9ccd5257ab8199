"""Writing LeRobot v3: tables and videos that hold whole episodes, and the metadata that locates them.

LeRobot calls a field a *feature*, and an instruction a *task*.
"""

import json
import math
import os
from collections.abc import Mapping
from contextlib import ExitStack
from fractions import Fraction
from typing import Any

import numpy as np

from mmreplay._codecs import Jpeg
from mmreplay._format.names import escape
from mmreplay._schema.fields import Field, is_image
from mmreplay._schema.semantics import RATE
from mmreplay._util.arguments import real_number
from mmreplay._util.arrays import Array
from mmreplay._util.imports import importing, needing
from mmreplay._util.moments import RunningMoments
from mmreplay._util.trees import Path, format_path
from mmreplay.errors import ArgumentError
from mmreplay.formats._datasets.lerobot import DESCRIPTION_FILE, INDEX_COLUMNS, INSTRUCTION
from mmreplay.formats._writing.export import Export, unused_name

FILE_STEPS = 9000  # A table and its videos end with the episode that takes them past this many steps.
# LeRobot adds a row's float32 time to its episode's offset in the video, and wants a frame within 1e-4 s of
# that. From 1,024 s on, float32 is coarser. So an episode that would end later begins a file, at offset 0.
_FILE_SECONDS = 1000
_EPISODES_A_GROUP = 256  # A row group of the table of episodes has this many rows.
_FILES_A_CHUNK = 1000
_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_PATHS = {"data_path": f"data/{_FILE}.parquet", "video_path": f"videos/{{video_key}}/{_FILE}.mp4"}
_LEROBOT_NAMES = {"obs": "observation", "actions": "action", "rewards": "next.reward"}
_MAX_AXES = 5
_KEPT_VALUES = 1 << 20  # About this many of a feature's values are kept for its quantiles.
_QUANTILES = (1, 10, 50, 90, 99)
# LeRobot reads the table of tasks with pandas, and expects their text in the index.
_TASK_COLUMNS = [
    {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
    for name, kind, dtype in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
]
_TASKS_FOR_PANDAS = json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": _TASK_COLUMNS})


def write(export: Export, dest: str, fps: float | None = None, instruction: str | None = None) -> None:
    """Write the data set to the folder `dest`. `fps` and `instruction` are as in `export_data`."""
    export.require_known_rewards()
    fields = export.fields
    next_obs = [path for path in fields if path[0] == "next_obs"]
    export.leave_out(next_obs, "LeRobot has none (--derive-next-obs makes it again)")
    unfit = [p for p, field in fields.items() if field.dtype.kind == "c" or len(field.shape) > _MAX_AXES]
    reason = f"LeRobot holds no ragged or complex values, and at most {_MAX_AXES} axes"
    export.leave_out(unfit + export.ragged_paths, reason)
    indices = [(name,) for name in INDEX_COLUMNS if (name,) in fields]
    export.leave_out(indices, "LeRobot has its own, which count from this export")
    fps = _choose_fps(export, fps)
    with ExitStack() as closing:
        writer = _LeRobotWriter(export, dest, closing, fps, _choose_instruction(export, instruction))
        for start, stop in export.episode_bounds():
            writer.add_episode(start, stop)
    writer.write_metadata()


def _choose_fps(export: Export, given: float | None) -> float:
    """Return the frame rate that the user gave, or else the task's own."""
    if given is not None:
        return real_number("fps", given, 0.01, 10_000)
    stored = export.attrs.get(RATE)
    if stored is None:
        raise ArgumentError(
            f"LeRobot needs the rate of the steps, and task {export.task.name!r} has no attr {RATE}; pass "
            f"--fps, or store it with update_attrs({RATE}=...)"
        )
    return real_number(f"the attr {RATE}", stored, 0.01, 10_000)


def _choose_instruction(export: Export, given: str | None) -> Path | None:
    """Return the text field that holds LeRobot's tasks, or None if there is no text field.

    Raise `ArgumentError` if several fields could, or if `given` names no text field.
    """
    texts = export.text_paths
    if given is not None:
        found = [path for path in texts if "/".join(path) == given]
    else:
        found = [path for path in texts if path[-1] == INSTRUCTION]
        found = found or [path for path in texts if INSTRUCTION in path[-1] or path[-1] == "task"] or texts
    if len(found) > 1 or (given is not None and not found):
        raise ArgumentError(
            f"LeRobot's tasks come from one text field, and task {export.task.name!r} has "
            f"{['/'.join(path) for path in texts]}; name one of them with --instruction"
        )
    return found[0] if found else None


def _find_cameras(fields: Mapping[Path, Field]) -> dict[Path, tuple[tuple[int, ...], bool]]:
    """For each field of colour images, return (height, width, 3), and whether its channels come first."""
    images = {path: field for path, field in fields.items() if is_image(field) and field.stack == 1}
    forms = {path: Jpeg({}).find_layout(field.shape) for path, field in images.items()}
    return {path: form for path, form in forms.items() if form and form[0][2] == 3}


def _feature_name(path: Path, is_video: bool) -> str:
    """Return the name under which LeRobot's policies expect a field."""
    head, rest = _LEROBOT_NAMES.get(path[0], path[0]), list(path[1:])
    if path[0].startswith("next_"):
        head = f"next.{path[0].removeprefix('next_')}"
    if is_video and path[0] != "obs":
        head, rest = "observation", [head, *rest]
    if is_video and not (rest and rest[0].startswith("image")):
        rest = ["images", *rest] if rest else ["image"]
    if path[0] == "obs" and not rest:
        rest = ["state"]
    return escape(".".join([head, *rest]))


class FeatureStatistics:
    """The statistics of each element of one column over a known number of steps.

    The quantiles come from a limited number of rows, which are spread evenly over all the steps.
    """

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._kept: list[Array] = []
        self._moments = RunningMoments()

    def add(self, values: Array, has_several: bool = False) -> None:
        """Add the values of some steps. With `has_several`, each step has several rows, along axis 1."""
        stride = math.ceil(self._steps * values[0].size / _KEPT_VALUES)
        rows = (values.reshape(-1, *values.shape[2:]) if has_several else values).astype(float)
        self._kept.append(rows[-self._moments.count % stride :: stride].copy())
        self._moments.add(rows)

    def figures(self) -> dict[str, Any]:
        """Return the statistics as plain data, under LeRobot's names and in its order."""
        moments = self._moments.figures()
        figures = {name: moments[name] for name in ("min", "max", "mean", "std")}
        with np.errstate(all="ignore"):
            quantiles = np.percentile(np.concatenate(self._kept), _QUANTILES, axis=0)
        figures |= {f"q{share:02}": value for share, value in zip(_QUANTILES, quantiles, strict=True)}
        return {name: value.tolist() for name, value in figures.items()} | {"count": [self._steps]}


class _LeRobotWriter:
    """Writes a data set episode by episode. Close `closing` after the last, and then write the metadata.

    One table of steps is open at a time, together with a video of the same steps for each camera.
    """

    def __init__(
        self, export: Export, root: str, closing: ExitStack, fps: float, instruction: Path | None
    ) -> None:
        with importing(), needing("pyarrow", "LeRobot's format"):
            import pyarrow
            from pyarrow import parquet

        self._arrow, self._parquet = pyarrow, parquet
        self._export, self._root, self._closing = export, root, closing
        self._fps, self._instruction = fps, instruction
        self._video_fps = Fraction(fps).limit_denominator(1001)  # This is the rate that the videos state.
        self._cameras = _find_cameras(export.fields)
        if self._cameras:
            export.notes.append(f"video is lossy: {', '.join(map(format_path, self._cameras))}")
        if instruction and (len(export.text_paths) > 1 or instruction[-1] != INSTRUCTION):
            export.notes.append(f"the tasks are from {format_path(instruction)}")
        self._keys: dict[Path, str] = {}  # It has each field's name as a feature.
        for path in (path for path in export.fields if path != instruction):
            key = _feature_name(path, is_video=path in self._cameras)
            self._keys[path] = unused_name(key, ("task", INSTRUCTION, *self._keys.values()))
        numeric = [key for path, key in self._keys.items() if path not in export.text_paths]
        self._statistics = {key: FeatureStatistics(export.step_count) for key in (*numeric, *INDEX_COLUMNS)}
        self._task_numbers: dict[str, int] = {}

        self._episode_count = 0
        self._pending_episodes: list[dict[str, Any]] = []  # These rows of meta/episodes are not written yet.
        self._tables: dict[str, Any] = {}  # It has the writer of each open Parquet file, by the file's name.

        self._open_files = closing.enter_context(ExitStack())  # It closes the table of steps and its videos.
        self._file_number = -1
        self._file_first_row = -FILE_STEPS  # With this value, the first episode begins a file.
        self._videos: dict[Path, Any] = {}

    def add_episode(self, start: int, stop: int) -> None:
        """Write the export's rows from `start` to before `stop` as the next episode."""
        ends_too_late = stop - self._file_first_row > _FILE_SECONDS * self._fps
        if start - self._file_first_row >= FILE_STEPS or (self._cameras and ends_too_late):
            self._begin_files(start)
        statistics = {key: FeatureStatistics(stop - start) for key in self._statistics}
        tables = []
        tasks: dict[str, None] = {}  # The keys are the episode's instructions, as an ordered set.
        for first, block in self._export.blocks(list(self._export.fields), start, stop):
            rows = first + np.arange(len(block["terminals",]))
            texts = block[self._instruction] if self._instruction else [self._export.task.name] * len(rows)
            tasks |= dict.fromkeys(texts)
            columns = {key: block[path] for path, key in self._keys.items() if path not in self._cameras}
            columns |= self._index_columns(rows, start, texts)
            for key in statistics.keys() & columns.keys():
                values = columns[key] if columns[key].ndim > 1 else columns[key][:, None]
                self._statistics[key].add(values)
                # For an episode, LeRobot reduces all axes but the last. That keeps their table small.
                statistics[key].add(values.reshape(len(values), -1, values.shape[-1]), has_several=True)
            tables.append(self._arrow.table({key: self._to_arrow(values) for key, values in columns.items()}))
            for path in self._cameras:
                pixels = self._add_frames(path, block[path])
                self._statistics[self._keys[path]].add(pixels, has_several=True)
                statistics[self._keys[path]].add(pixels, has_several=True)
        name = _PATHS["data_path"].format(**self._file_indices())
        self._append_rows(name, self._arrow.concat_tables(tables), self._open_files)
        self._pending_episodes.append(self._describe_episode(start, stop, list(tasks), statistics))
        self._episode_count += 1
        if len(self._pending_episodes) == _EPISODES_A_GROUP or stop == self._export.step_count:
            name = f"meta/episodes/{_FILE}.parquet".format(chunk_index=0, file_index=0)
            self._append_rows(name, self._arrow.Table.from_pylist(self._pending_episodes), self._closing)
            self._pending_episodes.clear()

    def _append_rows(self, name: str, rows: Any, closing: ExitStack) -> None:
        """Append a table to a Parquet file. The first rows open it, until `closing` is closed."""
        if name not in self._tables:
            self._tables[name] = self._parquet.ParquetWriter(self._make_path(name), rows.schema)
            closing.callback(lambda: self._tables.pop(name).close())
        self._tables[name].write_table(rows)

    def _file_indices(self) -> dict[str, int]:
        """Return the two numbers by which LeRobot locates the open files."""
        chunk_index, file_index = divmod(self._file_number, _FILES_A_CHUNK)
        return {"chunk_index": chunk_index, "file_index": file_index}

    def _make_path(self, name: str) -> str:
        """Return the full path of a file in the data set, and create its folder."""
        path = os.path.join(self._root, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return path

    def _begin_files(self, first_row: int) -> None:
        """Close the table of steps and its videos, and open the next videos."""
        self._open_files.close()
        self._file_number += 1
        self._file_first_row = first_row
        for path, ((height, width, _), _) in self._cameras.items():
            with importing():
                from mmreplay.formats._containers.videos import VideoWriter

            name = _PATHS["video_path"].format(video_key=self._keys[path], **self._file_indices())
            file = self._make_path(name)
            self._videos[path] = self._open_files.enter_context(VideoWriter(file, height, width, self._fps))

    def _index_columns(self, rows: Array, start: int, texts: Any) -> dict[str, Array]:
        """Return the `INDEX_COLUMNS` for some rows of the episode that begins at row `start`."""
        numbers = self._task_numbers
        return {
            "timestamp": ((rows - start) / float(self._video_fps)).astype("f4"),
            "frame_index": rows - start,
            "episode_index": np.full(len(rows), self._episode_count),
            "index": rows,
            "task_index": np.array([numbers.setdefault(text, len(numbers)) for text in texts]),
        }

    def _to_arrow(self, values: Array) -> Any:
        """Convert an array as Hugging Face's `datasets` does. Only a vector is a list of fixed size."""
        column = self._arrow.array(values.ravel())
        if values.shape[1:] in ((), (1,)):
            return column
        for size in values.shape[:0:-1]:
            column = self._arrow.FixedSizeListArray.from_arrays(column, size)
            if values.ndim > 2:
                column = column.cast(self._arrow.list_(column.type.value_type))
        return column

    def _add_frames(self, path: Path, values: Array) -> Array:
        """Append images to a camera's video. Return a sample of their pixels, from 0 to 1, for statistics."""
        (height, width, _), channels_first = self._cameras[path]
        if channels_first:
            values = values.reshape(-1, 3, height, width).transpose(0, 2, 3, 1)
        images = values.reshape(-1, height, width, 3)
        for image in images:
            self._videos[path].add(image)
        stride = max(min(height, width) // 32, 1)
        return images[:, ::stride, ::stride].reshape(len(images), -1, 3, 1, 1) / 255

    def _describe_episode(
        self, start: int, stop: int, tasks: list[str], statistics: dict[str, FeatureStatistics]
    ) -> dict[str, Any]:
        """Return an episode's row in the table meta/episodes."""
        row: dict[str, Any] = {"episode_index": self._episode_count, "tasks": tasks, "length": stop - start}
        row |= {"dataset_from_index": start, "dataset_to_index": stop}
        row |= {f"data/{name}": number for name, number in self._file_indices().items()}
        frames = {"from_timestamp": start - self._file_first_row, "to_timestamp": stop - self._file_first_row}
        location = self._file_indices() | {name: float(n / self._video_fps) for name, n in frames.items()}
        video_keys = [self._keys[path] for path in self._cameras]
        row |= {f"videos/{key}/{name}": value for key in video_keys for name, value in location.items()}
        row |= {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}
        for key, gathered in statistics.items():
            # LeRobot's tools fail on the statistics of a feature that is named like an image, but is none.
            if key in video_keys or "image" not in key:
                row |= {f"stats/{key}/{name}": figure for name, figure in gathered.figures().items()}
        return row

    def _describe_feature(self, path: Path) -> dict[str, Any]:
        """Return a field's entry under "features" in meta/info.json."""
        if path not in self._cameras:
            field = self._export.fields[path]
            dtype = "string" if path in self._export.text_paths else field.dtype.name
            return {"dtype": dtype, "shape": field.shape or [1], "names": field.names}
        shape, _ = self._cameras[path]
        about = {"height": shape[0], "width": shape[1], "channels": 3, "fps": self._fps, "codec": "h264"}
        about |= {"pix_fmt": self._videos[path].pixel_format, "is_depth_map": False}
        info = {f"video.{name}": value for name, value in about.items()} | {"has_audio": False}
        return {"dtype": "video", "shape": shape, "names": ["height", "width", "channels"], "info": info}

    def write_metadata(self) -> None:
        """Write the files under meta/ that describe the whole data set."""
        features = {key: self._describe_feature(path) for path, key in self._keys.items()}
        for key in INDEX_COLUMNS:
            dtype = "float32" if key == "timestamp" else "int64"
            features[key] = {"dtype": dtype, "shape": [1], "names": None}
        info = {
            "codebase_version": "v3.0",
            "robot_type": self._export.attrs.get("robot_type"),
            "total_episodes": self._episode_count,
            "total_frames": self._export.step_count,
            "total_tasks": len(self._task_numbers),
            "chunks_size": _FILES_A_CHUNK,
            "fps": int(self._fps) if self._fps.is_integer() else self._fps,
            "splits": {"train": f"0:{self._episode_count}"},
            **_PATHS,
            "features": features,
        }
        keys = self._keys | ({self._instruction: INSTRUCTION} if self._instruction else {})
        documents = {
            "meta/info.json": info,
            "meta/stats.json": {key: gathered.figures() for key, gathered in self._statistics.items()},
            DESCRIPTION_FILE: self._export.describe(keys),
        }
        for name, content in documents.items():
            with open(self._make_path(name), "w") as file:
                json.dump(content, file, indent=2)
        tasks = {"task_index": list(self._task_numbers.values()), "task": list(self._task_numbers)}
        table = self._arrow.table(tasks, metadata={"pandas": _TASKS_FOR_PANDAS})
        self._parquet.write_table(table, self._make_path("meta/tasks.parquet"))
