"""The recipes that need processes of their own. `test_docs.py` runs the others."""

import json
import re
import signal
import subprocess
import sys

import numpy as np

import mmreplay as mr
from tests.engine.editing.secrets import all_bytes
from tests.helpers import ROOT, extra

RECIPES = (ROOT / "docs/recipes.md").read_text()
TELEOPERATION, LEARNER, ROBOT = re.findall(r"^```py\n(.*?)^```", RECIPES, re.M | re.S)


def test_a_recorder_that_is_killed_exports_the_good_episodes(tmp_path):
    parquet, _, _ = extra("pyarrow.parquet"), extra("av"), extra("simplejpeg")
    program = f"""
import os, sys, numpy as np
episodes = iter(sys.argv[1:])
def operate():
    global name
    name = next(episodes)
    for step in range(4):
        if name == "2" and step == 3:
            os.kill(os.getpid(), 9)
        yield np.full((480, 640, 3), 9 * step, np.uint8), np.zeros(7), np.full(7, int(name))
def operator_approves():
    return name != "4"
{TELEOPERATION}
"""
    for episodes, status in (("12", -signal.SIGKILL), ("345", 0)):
        assert subprocess.run([sys.executable, "-c", program, *episodes], cwd=tmp_path).returncode == status
    table = parquet.read_table(tmp_path / "cups/data/chunk-000/file-000.parquet").to_pydict()
    assert [action[0] for action in table["action"]] == [1] * 4 + [3] * 4 + [5] * 4
    assert (tmp_path / "cups/videos/observation.images.top/chunk-000/file-000.mp4").stat().st_size


def test_a_learner_that_is_killed_skips_no_rollout(tmp_path):
    program = f"""
import os, sys
def learn(batch):
    (number,) = set(batch["rollout"].tolist())
    if number == int(sys.argv[1]):
        os.kill(os.getpid(), 9)
    print(number, flush=True)
{LEARNER}
"""
    learned = []
    with mr.open(tmp_path / "rollouts.zarr") as buffer:
        task = buffer.task("rollouts")
        for fatal in (3, 4, 11):
            command = [sys.executable, "-c", program, str(fatal)]
            with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as learner:
                while task.stop <= (fatal + 2) * 128:
                    task.extend(rollout=np.full(128, task.stop // 128))
                try:
                    learned += map(int, learner.communicate(timeout=60)[0].split())
                finally:
                    learner.kill()
            assert learner.returncode == -signal.SIGKILL
    assert learned == list(range(11))


def test_the_life_of_a_robots_data_set(tmp_path, monkeypatch):
    parquet, _, _ = extra("pyarrow.parquet"), extra("av"), extra("simplejpeg")
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)

    def frames(count):
        return rng.integers(0, 256, (count, 48, 64, 3), np.uint8)

    def demonstration():
        """It moves from step 3 to step 14, and its state tells the step."""
        for step, frame in enumerate(frames(20)):
            yield frame, np.full(3, step), np.full(3, 3 <= step < 15)

    with mr.open("other.zarr") as other:
        camera = mr.Field((48, 64, 3), "uint8", codec="jpeg")
        fields = {"camera": camera, "goal": mr.Field((), str), "force": mr.Field((), "float32")}
        demos = other.task(
            "demos",
            fields=fields | dict.fromkeys(("degrees", "commands"), mr.Field(3, "float32")),
            attrs={"fps": 15},
        )
        demos.extend(
            camera=frames(4),
            degrees=np.full((4, 3), 180),
            commands=np.ones((4, 3)),
            goal=["pour"] * 4,
            force=np.ones(4),
        )
        demos.end_episode()
        theirs = demos.read()["camera"]
    names = {"demonstration": demonstration}
    exec(ROBOT, names)
    names["buffer"].close()

    with (
        mr.open(f"file://{tmp_path}/public", "r", cache_dir=tmp_path / "cache") as public,
        mr.open("private.zarr", "r") as private,
    ):
        assert list(public.tasks) == ["cups"]
        raw, cups = private["raw"], public["cups"].read()
        assert cups["obs"]["state"][:, 0].tolist() == [3, 5, 7, 9, 11, 13] * 2 + [np.float32(np.pi)] * 4
        assert cups["instruction"].tolist() == ["stack the cups"] * 12 + ["pour"] * 4
        assert public["cups"].episodes()["operator"].tolist() == ["ours", "ours", ""]
        # No image was encoded again, which would have changed its pixels.
        assert (cups["obs"]["top"][:6] == raw.read(range(3, 15, 2))["obs"]["top"]).all()
        assert (cups["obs"]["top"][12:] == theirs).all()
    for folder in ("robot.zarr", "private.zarr", "public", "lerobot"):
        content = all_bytes(tmp_path / folder)
        assert b"stack the cups" in content and b"badge" not in content and b"guest" not in content

    info = json.loads((tmp_path / "lerobot/meta/info.json").read_text())
    assert (info["fps"], info["total_episodes"]) == (15, 3)
    assert info["features"]["action"]["names"] == ["shoulder", "elbow", "gripper"]
    table = parquet.read_table(tmp_path / "lerobot/data/chunk-000/file-000.parquet").to_pydict()
    assert table["frame_index"] == [*range(6), *range(6), *range(4)]
