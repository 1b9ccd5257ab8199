"""Writing LeRobot v3: tables and videos that hold whole episodes, and the metadata that finds them."""

import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from fractions import Fraction
from typing import Any

import numpy as np

from mmreplay._codecs.jpeg import Jpeg
from mmreplay._format.names import escape
from mmreplay._schema.attrs import RATE
from mmreplay._schema.fields import Field, is_image, is_text
from mmreplay._util.arguments import real_number
from mmreplay._util.arrays import Array
from mmreplay._util.imports import importing, needing
from mmreplay._util.trees import Path, format_path
from mmreplay.errors import ArgumentError
from mmreplay.formats._datasets.lerobot import DESCRIPTION, INDEX, INSTRUCTION
from mmreplay.formats._writing.export import Export
from mmreplay.formats._writing.statistics import FeatureStatistics

FILE_STEPS = 9000  # A file ends with the episode that takes it past this.
# LeRobot adds a row's float32 time to its episode's offset in the video, and wants a frame within 1e-4 s of
# that. From 1,024 s on, float32 is coarser. So an episode that would end later begins a file, at offset 0.
_FILE_SECONDS = 1000
_EPISODES_A_GROUP = 256
_FILES_A_CHUNK = 1000
_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_PATHS = {"data_path": f"data/{_FILE}.parquet", "video_path": f"videos/{{video_key}}/{_FILE}.mp4"}
_NAMES = {"obs": "observation", "actions": "action", "rewards": "next.reward"}
_MOST_AXES = 5


def _video_form(field: Field) -> tuple[tuple[int, ...], bool] | None:
    """((height, width, 3), whether the channels come first) if it is a colour image."""
    form = Jpeg({}).form(field.shape) if is_image(field) and field.stack == 1 else None
    return form if form and form[0][2] == 3 else None


def _key(path: Path, is_video: bool) -> str:
    """LeRobot's policies go by these names."""
    head, rest = _NAMES.get(path[0], path[0]), list(path[1:])
    if path[0].startswith("next_"):
        head = f"next.{path[0].removeprefix('next_')}"
    if is_video and path[0] != "obs":
        head, rest = "observation", [head, *rest]
    if is_video and not (rest and rest[0].startswith("image")):
        rest = ["images", *rest] if rest else ["image"]
    return escape(".".join([head, *(rest or ["state"] * (path[0] == "obs"))]))


def _checked_fps(export: Export, given: float | None) -> float:
    stored = export.attrs.get(RATE)
    if given is None and stored is None:
        raise ArgumentError(
            f"LeRobot needs the rate of the steps, and task {export.task.name!r} has no attr {RATE}; pass "
            f"--fps, or store it with update_attrs({RATE}=...)"
        )
    if given is None:
        return real_number(f"the attr {RATE}", stored, 0.01, 10_000)
    return real_number("fps", given, 0.01, 10_000)


def _instruction(export: Export, given: str | None) -> Path | None:
    """Return the text field that holds the tasks, if there is one."""
    texts = [path for path, field in export.fields.items() if is_text(field)]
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


def write(export: Export, path: str, fps: float | None = None, instruction: str | None = None) -> None:
    export.require_known_rewards()
    export.leave_out(lambda p, _: p[0] == "next_obs", "LeRobot has none (--derive-next-obs makes it again)")
    export.leave_out(
        lambda _, f: None in f.shape or f.dtype.kind == "c" or len(f.shape) > _MOST_AXES,
        f"LeRobot holds no ragged or complex values, and at most {_MOST_AXES} axes",
    )
    export.leave_out(
        lambda p, _: p[0] in INDEX and not p[1:], "LeRobot has its own, which count from this export"
    )
    with ExitStack() as closing:
        writer = _Writer(export, path, closing, _checked_fps(export, fps), _instruction(export, instruction))
        for start, stop in zip(
            [0, *export.episode_stops[:-1].tolist()], export.episode_stops.tolist(), strict=True
        ):
            writer.add_episode(start, stop)
    writer.write_metadata()


class _Writer:
    def __init__(
        self, export: Export, root: str, closing: ExitStack, fps: float, instruction: Path | None
    ) -> None:
        with importing(), needing("pyarrow", "LeRobot's format"):
            import pyarrow
            from pyarrow import parquet

        self._arrow, self._parquet = pyarrow, parquet
        self._export, self._root, self._closing = export, root, closing
        self._open_files = closing.enter_context(ExitStack())  # Of the table and the videos.
        self._fps, self._instruction = fps, instruction
        self._rate = Fraction(self._fps).limit_denominator(1001)  # As a video can state it.
        fields = export.fields
        self._forms = {path: form for path, field in fields.items() if (form := _video_form(field))}
        if self._forms:
            export.notes.append(f"video is lossy: {', '.join(map(format_path, self._forms))}")
        texts = [path for path, field in fields.items() if is_text(field)]
        if self._instruction and (texts[1:] or self._instruction[-1] != INSTRUCTION):
            export.notes.append(f"the tasks are from {format_path(self._instruction)}")
        self._keys: dict[Path, str] = {}
        for path in (path for path in fields if path != self._instruction):
            key = _key(path, path in self._forms)
            while key in ("task", INSTRUCTION, *self._keys.values()):
                key += "_"
            self._keys[path] = key
        self._tasks: dict[str, int] = {}
        self._episode_count = 0
        self._episodes: list[dict[str, Any]] = []  # The rows of meta/episodes that are not written yet.
        self._episode_table: Any = None
        numeric = [key for path, key in self._keys.items() if path not in texts]
        self._summaries = {key: FeatureStatistics(export.step_count) for key in (*numeric, *INDEX)}
        self._number, self._first_row = -1, -FILE_STEPS  # Of the open files.
        self._table: Any = None
        self._videos: dict[Path, Any] = {}

    @property
    def _place(self) -> dict[str, int]:
        return dict(zip(("chunk_index", "file_index"), divmod(self._number, _FILES_A_CHUNK), strict=True))

    def _path(self, name: str) -> str:
        os.makedirs(os.path.dirname(path := os.path.join(self._root, name)), exist_ok=True)
        return path

    def _begin_files(self, row: int) -> None:
        self._open_files.close()
        self._number, self._first_row, self._table = self._number + 1, row, None
        for path, ((height, width, _), _) in self._forms.items():
            with importing():
                from mmreplay.formats._containers.videos import VideoWriter

            file = self._path(_PATHS["video_path"].format(video_key=self._keys[path], **self._place))
            self._videos[path] = self._open_files.enter_context(VideoWriter(file, height, width, self._fps))

    def add_episode(self, start: int, stop: int) -> None:
        is_too_late = stop - self._first_row > _FILE_SECONDS * self._fps
        if start - self._first_row >= FILE_STEPS or (self._forms and is_too_late):
            self._begin_files(start)
        summaries = {key: FeatureStatistics(stop - start) for key in self._summaries}
        tables, tasks = [], dict[str, None]()
        for first, block in self._export.blocks(list(self._export.fields), start, stop):
            rows = first + np.arange(len(block["terminals",]))
            texts = block[self._instruction] if self._instruction else [self._export.task.name] * len(rows)
            tasks |= dict.fromkeys(texts)
            numbers = np.array([self._tasks.setdefault(text, len(self._tasks)) for text in texts])
            times, episode = (
                ((rows - start) / float(self._rate)).astype("f4"),
                np.full(len(rows), self._episode_count),
            )
            columns = {key: block[path] for path, key in self._keys.items() if path not in self._forms}
            columns |= zip(INDEX, (times, rows - start, episode, rows, numbers), strict=True)
            for key in self._summaries.keys() & columns.keys():
                values = columns[key] if columns[key].ndim > 1 else columns[key][:, None]
                self._summaries[key].add(values)
                # LeRobot sums up all axes but the last, which keeps the table of episodes small.
                summaries[key].add(values.reshape(len(values), -1, values.shape[-1]), has_several=True)
            tables.append(self._arrow.table({key: self._column(values) for key, values in columns.items()}))
            for path in self._forms:
                pixels = self._add_frames(path, block[path])
                for own in (self._summaries, summaries):
                    own[self._keys[path]].add(pixels, has_several=True)
        table = self._arrow.concat_tables(tables)
        if self._table is None:
            file = self._path(_PATHS["data_path"].format(**self._place))
            self._table = self._open_files.enter_context(self._parquet.ParquetWriter(file, table.schema))
        self._table.write_table(table)
        self._add_episode_row(self._description(start, stop, list(tasks)) | self._statistics(summaries))

    def _statistics(self, summaries: dict[str, FeatureStatistics]) -> dict[str, Any]:
        """LeRobot's tools fail on those of a feature that is named like an image and has another shape."""
        videos = {self._keys[path] for path in self._forms}
        return {
            f"stats/{key}/{name}": figure
            for key, summary in summaries.items()
            if key in videos or "image" not in key
            for name, figure in summary.figures().items()
        }

    def _add_episode_row(self, row: dict[str, Any]) -> None:
        self._episodes.append(row)
        self._episode_count += 1
        if len(self._episodes) < _EPISODES_A_GROUP and self._episode_count < len(self._export.episode_stops):
            return
        table = self._arrow.Table.from_pylist(self._episodes)
        if self._episode_table is None:
            file = self._path(f"meta/episodes/{_FILE}.parquet".format(chunk_index=0, file_index=0))
            self._episode_table = self._closing.enter_context(self._parquet.ParquetWriter(file, table.schema))
        self._episode_table.write_table(table)
        self._episodes.clear()

    def _column(self, values: Array) -> Any:
        """As Hugging Face's `datasets` has arrays."""
        column = self._arrow.array(values.ravel())
        if values.shape[1:] == (1,) or values.ndim == 1:
            return column
        for size in values.shape[:0:-1]:
            column = self._arrow.FixedSizeListArray.from_arrays(column, size)
            column = column if values.ndim == 2 else column.cast(self._arrow.list_(column.type.value_type))
        return column

    def _add_frames(self, path: Path, values: Array) -> Array:
        """Returns a sample of each frame's pixels, from 0 to 1, for the statistics."""
        (height, width, _), is_first = self._forms[path]
        images = (
            values.reshape(-1, 3, height, width).transpose(0, 2, 3, 1)
            if is_first
            else values.reshape(-1, height, width, 3)
        )
        for image in images:
            self._videos[path].add(image)
        stride = max(min(height, width) // 32, 1)
        return images[:, ::stride, ::stride].reshape(len(images), -1, 3, 1, 1) / 255

    def _description(self, start: int, stop: int, tasks: list[str]) -> dict[str, Any]:
        row: dict[str, Any] = {"episode_index": self._episode_count, "tasks": tasks, "length": stop - start}
        row |= {"dataset_from_index": start, "dataset_to_index": stop}
        row |= {f"data/{name}": number for name, number in self._place.items()}
        times = {"from_timestamp": start - self._first_row, "to_timestamp": stop - self._first_row}
        for path in self._forms:
            own = self._place | {name: float(frame / self._rate) for name, frame in times.items()}
            row |= {f"videos/{self._keys[path]}/{name}": value for name, value in own.items()}
        return row | {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}

    def _feature(self, path: Path) -> dict[str, Any]:
        if path not in self._forms:
            field = self._export.fields[path]
            return {
                "dtype": "string" if is_text(field) else field.dtype.name,
                "shape": field.shape or [1],
                "names": None,
            }
        height, width, _ = shape = self._forms[path][0]
        about = {"height": height, "width": width, "channels": 3, "fps": self._fps, "codec": "h264"}
        about |= {"pix_fmt": self._videos[path].pixel_format, "is_depth_map": False}
        info = {f"video.{name}": value for name, value in about.items()} | {"has_audio": False}
        return {"dtype": "video", "shape": shape, "names": ["height", "width", "channels"], "info": info}

    def write_metadata(self) -> None:
        export, table = self._export, self._arrow.table
        features = {key: self._feature(path) for path, key in self._keys.items()}
        features |= {
            key: {"dtype": "float32" if key == "timestamp" else "int64", "shape": [1], "names": None}
            for key in INDEX
        }
        info = {
            "codebase_version": "v3.0",
            "robot_type": export.attrs.get("robot_type"),
            "total_episodes": self._episode_count,
            "total_frames": export.step_count,
            "total_tasks": len(self._tasks),
            "chunks_size": _FILES_A_CHUNK,
            "fps": int(self._fps) if self._fps.is_integer() else self._fps,
            "splits": {"train": f"0:{self._episode_count}"},
            **_PATHS,
            "features": features,
        }
        keys = self._keys | ({self._instruction: INSTRUCTION} if self._instruction else {})
        documents = {
            "meta/info.json": info,
            "meta/stats.json": {key: own.figures() for key, own in self._summaries.items()},
            DESCRIPTION: export.describe(keys),
        }
        for name, content in documents.items():
            with open(self._path(name), "w") as file:
                json.dump(content, file, indent=2)
        tasks = table({"task_index": list(self._tasks.values()), "task": list(self._tasks)}, metadata=_PANDAS)
        self._parquet.write_table(tasks, self._path("meta/tasks.parquet"))


# LeRobot reads the tasks with pandas, and finds their text in the index.
_PANDAS: Mapping[str, str] = {
    "pandas": json.dumps(
        {
            "index_columns": ["task"],
            "column_indexes": [],
            "columns": [
                {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
                for name, kind, dtype in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
            ],
        }
    )
}
