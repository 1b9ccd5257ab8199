"""The recipes that need processes of their own. `test_docs.py` runs the others."""

import os
import re
import signal
import subprocess
import sys

import numpy as np

import mmreplay as mr
from tests.helpers import ROOT, extra

TELEOPERATION, RANKS, LEARNER = re.findall(
    r"^```py\n(.*?)^```", (ROOT / "docs/recipes.md").read_text(), re.M | re.S
)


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


def test_two_ranks_share_an_epoch(tmp_path):
    extra("torch")
    with mr.open(tmp_path / "demonstrations.zarr") as buffer:
        buffer.task("demonstrations").extend(obs=np.arange(1000))
    program = f"""
import sys, torch, torch.distributed as dist
dist.init_process_group("gloo", init_method="file://{tmp_path}/group", rank=int(sys.argv[1]), world_size=2)
seen = torch.zeros(1000)
def learn(batch):
    counts = torch.bincount(torch.from_numpy(batch["obs"]), minlength=1000)
    dist.all_reduce(counts)  # It would hang if a rank had more batches.
    seen.add_(counts)
{RANKS}
print(seen.unique().tolist())
dist.destroy_process_group()
"""
    options = {"cwd": tmp_path, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "stdout": subprocess.PIPE}
    ranks = [subprocess.Popen([sys.executable, "-c", program, rank], **options) for rank in "01"]
    try:
        assert [rank.communicate(timeout=120)[0] for rank in ranks] == [b"[1.0]\n"] * 2
    finally:
        for rank in ranks:
            rank.kill()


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
