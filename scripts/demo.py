"""The main job: record an environment, kill the recorder, resume it, and sample all the while.

python scripts/demo.py [--steps N]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np

import mmreplay as mr

ENV_ID = "CartPole-v1"
SECONDS_A_STEP = 0.02  # CartPole's.


def launch(*arguments: str) -> "subprocess.Popen[bytes]":
    print(f"\n$ mmreplay {' '.join(arguments)}", flush=True)
    return subprocess.Popen([sys.executable, "-m", "mmreplay", *arguments])


def attach(path: str, recorder: "subprocess.Popen[bytes]") -> mr.Task:
    while recorder.poll() is None:
        try:
            task = mr.open(path, "r")[ENV_ID]
        except (mr.errors.NotFoundError, mr.errors.UnknownTaskError):
            time.sleep(0.05)
        else:
            task.wait(1, timeout=60)
            return task
    raise SystemExit("the recorder stopped before it had stored a step")


def sample_while(task: mr.Task, going: Callable[[], bool]) -> int:
    """Draw batches, and check each step against the environment's physics."""
    batches = 0
    while going():
        batch = task.sample(256)
        position, velocity = batch["obs"][:, 0], batch["obs"][:, 1]
        if not np.allclose(batch["next_obs"][:, 0], position + SECONDS_A_STEP * velocity, atol=1e-5):
            raise SystemExit("a batch holds a step that the environment never took")
        batches += 1
    return batches


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100_000)
    steps = parser.parse_args().steps

    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/demo.zarr"
        record = [
            "record",
            ENV_ID,
            path,
            "--steps",
            str(steps),
            "--num-envs",
            "4",
            "--capacity",
            str(steps // 2 + 1),
        ]
        recorder = launch(*record)
        try:
            task = attach(path, recorder)
            batches = sample_while(task, lambda: task.stop < steps // 3 and recorder.poll() is None)
            recorder.kill()
            recorder.wait()
            print(f"\nKilled with SIGKILL. {task.stop} steps are there, and nobody saved them.")

            recorder = launch(*record)
            batches += sample_while(task, lambda: recorder.poll() is None)
        finally:
            recorder.kill()
        print(f"Meanwhile, this process drew and checked {batches} batches of 256 steps.")
        failed = recorder.wait() or launch("info", path).wait() or launch("verify", path).wait()
        return int(failed or task.stop != steps)


if __name__ == "__main__":
    sys.exit(main())
