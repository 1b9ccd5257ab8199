"""LeRobot v2 and v3: Parquet tables under data/, with one or many episodes each."""

from collections.abc import Iterator, Mapping
from typing import Any

from mmreplay._base.arguments import Path
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import Lazy
from mmreplay.formats._conversion.reading import Part, Reading, attributes

_MARKER = "meta/info.json"


def recognises(reading: Reading) -> bool:
    source = reading.source
    if source.folder_with(_MARKER):
        return True
    tables = [file for file in source.files if file.endswith(".parquet")]
    return bool(tables) and {"episode_index", "frame_index"} <= attributes(source.tree(tables[0])).keys()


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
    if isinstance(column, Lazy) and len(column.shape) == 2 and len(feature.get("shape", ())) > 1:
        return Lazy((column.shape[0], *feature["shape"]), column.dtype, column.read)
    return column


def read(reading: Reading) -> Iterator[Part]:
    source = reading.source
    folder = source.folder_with(_MARKER)
    info = source.json(f"{folder}/{_MARKER}") if folder else {}
    features = info.get("features", {})
    for key in (key for key, feature in features.items() if feature.get("dtype") == "video"):
        reading.skip((key,), "video is not imported")
    files = [
        file
        for file in (source.under(f"{folder}/data") if folder else source.files)
        if file.endswith(".parquet")
    ]
    if not files:
        raise FormatError(f"{source.name} has no Parquet files under data/")
    reading.attrs |= {key: info[key] for key in ("fps", "robot_type") if key in info}
    count = 0
    for file in files:
        tree = {key: _shaped(column, features.get(key, {})) for key, column in source.tree(file).items()}
        columns = reading.named(tree, _fixed(list(tree)))
        if ("episode_index",) not in columns:
            raise FormatError(f"{source.shown(file)} has no episode_index")
        count += columns["episode_index",].shape[0]
        yield Part(columns, source.shown(file), ends_episode=True)
    if count != info.get("total_frames", count):
        reading.note(f"its metadata lists {info['total_frames']} steps, and {count} are there")
