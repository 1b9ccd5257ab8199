"""LeRobot's side of the tests and the benchmark that need it. It has pins of its own, and needs Python 3.12:

python3.12 -m venv peer && peer/bin/pip install "lerobot[dataset]"    # and FFmpeg, for its faster decoder
export MMREPLAY_LEROBOT_PYTHON=$PWD/peer/bin/python
"""

import os
import sys
import tempfile
from importlib.metadata import version

import numpy as np

_HOME = tempfile.TemporaryDirectory()
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": _HOME.name, "SVT_LOG": "1"}

from lerobot.datasets.lerobot_dataset import LeRobotDataset  # noqa: E402

CAMERA = "observation.images.top"


def record(root: str, steps: str) -> None:
    """With its default encoder. A row's action is its number."""
    with np.load(steps) as given:
        frames, length = given["frames"], int(given["episode_steps"])
    features = {
        CAMERA: {"dtype": "video", "shape": frames.shape[1:], "names": ["height", "width", "channels"]},
        "action": {"dtype": "float32", "shape": (2,), "names": None},
    }
    dataset = LeRobotDataset.create("local/peer", fps=30, features=features, root=root)
    for number, frame in enumerate(frames):
        dataset.add_frame(
            {CAMERA: frame, "action": np.full(2, number, "f"), "task": f"task {number // length}"}
        )
        if number % length == length - 1 or number == len(frames) - 1:
            dataset.save_episode()
    dataset.finalize()


def read(root: str, output: str) -> None:
    dataset = LeRobotDataset("local/peer", root=root)
    items = [dataset[index] for index in range(len(dataset))]
    np.savez(output, **{key: np.array([np.asarray(item[key]) for item in items]) for key in items[0]})


def serve(root: str, backend: str) -> None:
    """For each line with a number, fetch that many random items, and answer."""
    dataset = LeRobotDataset("local/peer", root=root, video_backend=backend, return_uint8=True)
    rng = np.random.default_rng()
    print(version("lerobot"), flush=True)
    for line in sys.stdin:
        print(len([dataset[int(index)] for index in rng.integers(len(dataset), size=int(line))]), flush=True)


if __name__ == "__main__":
    {"record": record, "read": read, "serve": serve}[sys.argv[1]](*sys.argv[2:])
