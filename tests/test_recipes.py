"""The recipes that need processes of their own. `test_docs.py` runs the others."""

import re
import signal
import subprocess
import sys

import numpy as np

import mmreplay as mr
from tests.helpers import ROOT, extra

TELEOPERATION, LEARNER = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/recipes.md").read_text(), re.M | re.S)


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
