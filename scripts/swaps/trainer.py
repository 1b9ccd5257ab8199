"""Runs TorchRL's own DQN example with its buffer swapped, kills it, and checks that it resumes."""

import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import mmreplay as mr

STOCK = re.compile(r"replay_buffer = TensorDictReplayBuffer\(.*?\n    \)", re.DOTALL)
OURS = (
    "import mmreplay.integrations.torchrl; replay_buffer = mmreplay.integrations.torchrl.replay_buffer("
    "mmreplay.open({path!r}).task('dqn', capacity=cfg.buffer.buffer_size), cfg.buffer.batch_size)"
)
FRAMES = 6000


def kill_and_resume(source: Path, scratch: Path) -> str:
    """Run the example from TorchRL's `source` in the folder `scratch`. Return the result as text."""
    script = Path(shutil.copytree(source / "sota-implementations/dqn", scratch / "dqn")) / "dqn_cartpole.py"
    path, checkpoint = scratch / "trainer.zarr", scratch / "checkpoint"
    text, count = STOCK.subn(OURS.format(path=str(path)), script.read_text())
    if count != 1:
        raise SystemExit(f"{script.name} makes its buffer in another way now")
    script.write_text(text)
    command = [
        sys.executable,
        script,
        "logger.backend=",  # Its default logger would send to a service.
        f"checkpoint.path={checkpoint}",
        "checkpoint.interval=1000",
        f"collector.total_frames={FRAMES}",
        "collector.init_random_frames=2000",
        "loss.num_updates=20",
    ]
    with subprocess.Popen(command, cwd=scratch) as first:
        while not checkpoint.exists() and first.poll() is None:
            time.sleep(0.1)
        time.sleep(1)
        first.kill()
    with mr.open(path, "r") as buffer:
        before = buffer["dqn"].read(fields="obs")["obs"]
    subprocess.run([*command, "checkpoint.resume=true"], cwd=scratch, check=True)
    with mr.open(path, "r") as buffer:
        after = buffer["dqn"].read(fields="obs")["obs"]
    has_resumed = 0 < len(before) < FRAMES <= len(after) < FRAMES + len(before)
    if not has_resumed or (after[: len(before)] != before).any():
        raise SystemExit(f"the trainer did not resume: it had {len(before)} steps, and has {len(after)}")
    return (
        f"TorchRL's DQN example was killed with {len(before)} steps, kept them, and ended with {len(after)}."
    )
