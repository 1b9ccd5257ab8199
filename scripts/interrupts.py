"""Press Ctrl-C again and again while batches are decoded on several threads.

    python scripts/interrupts.py [--count N] [--threads N ...] [--seed N]

A child process samples compressed fields into the same arrays, and this one sends it SIGINT at random
moments, some of them in bursts. After each interrupt the child checks that no thread still writes to those
arrays, and that the next batch is right. The exit status is 1 if it hangs or a batch is wrong.
"""

import argparse
import faulthandler
import mmap
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np

import mmreplay as mr

STEPS, ROW_BYTES = 200, 32 << 10
BATCH = 64  # 2 MiB, which is enough for four threads.
MARK = 255  # No stored byte has this value.


class Board:
    """Numbers that the child shares with its parent."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, 24)
        self.interrupts, self.batches, self.is_done = np.frombuffer(self._memory, np.int64).reshape(3, 1)


class Learner:
    """Its handler raises KeyboardInterrupt only inside mmreplay, so that the checks run to their end."""

    def __init__(self, path: Path, board: Board) -> None:
        self.board, self.rows = board, np.random.default_rng(0).integers(0, 16, (STEPS, ROW_BYTES), np.uint8)
        self.buffer = mr.open(path, seed=0)
        self.tasks = [
            self.buffer.task(name, fields={"obs": mr.Field(ROW_BYTES, "uint8", codec="zstd", dedupe=dedupe)})
            for name, dedupe in (("compressed", False), ("deduplicated", True))
        ]
        for task in self.tasks:
            task.extend(obs=self.rows)
            self.out = task.sample(BATCH)
        self.is_sampling = False
        signal.signal(signal.SIGINT, self.on_interrupt)

    def on_interrupt(self, *_: object) -> None:
        if self.is_sampling:
            self.board.interrupts[0] += 1
            raise KeyboardInterrupt

    def sample(self, task: mr.Task) -> bool:
        """Whether the call came to its end."""
        try:
            try:
                self.is_sampling = True
                task.sample(BATCH, out=self.out)
            finally:
                self.is_sampling = False
        except KeyboardInterrupt:
            return False
        return True

    def check(self) -> None:
        assert np.array_equal(self.out["obs"], self.rows[self.out["ids"]]), "a batch is wrong"
        self.board.batches[0] += 1

    def run(self) -> None:
        while not self.board.is_done[0]:
            task = self.tasks[self.board.batches[0] % 2]
            if not self.sample(task):
                self.out["obs"][:, -1] = MARK
                time.sleep(0.001)
                assert (self.out["obs"][:, -1] == MARK).all(), "a thread wrote to the batch after the call"
                task.sample(BATCH, out=self.out)
            self.check()
        self.buffer.close()


def learn(path: Path, threads: int, board: Board) -> int:
    os.environ["MMREPLAY_NUM_THREADS"] = str(threads)
    faulthandler.register(signal.SIGUSR1)
    try:
        Learner(path, board).run()
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def interrupt(child: int, board: Board, count: int, patience_s: float, rng: random.Random) -> str | None:
    """Send signals until `count` of them have interrupted a call. Returns what went wrong, if anything."""
    batches, progressed = 0, time.monotonic()
    while True:
        pid, status = os.waitpid(child, os.WNOHANG)
        if pid:
            return f"the learner ended with status {os.waitstatus_to_exitcode(status)}" if status else None
        if board.batches[0] != batches:
            batches, progressed = int(board.batches[0]), time.monotonic()
        silence_s = time.monotonic() - progressed
        if silence_s > patience_s:
            os.kill(child, signal.SIGUSR1)  # It prints where its threads are.
            time.sleep(0.2)
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            return "it hangs"
        board.is_done[0] = board.interrupts[0] >= count
        time.sleep(rng.uniform(0, 0.004))
        # A learner that makes no progress is left alone, since another signal could free it by chance.
        if batches and silence_s < 0.1 and not board.is_done[0]:
            for _ in range(rng.choice([1, 1, 2, 5])):
                os.kill(child, signal.SIGINT)
                time.sleep(rng.uniform(0, 0.0001))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--count", type=int, default=10_000, help="interrupts for each number of threads")
    parser.add_argument("--threads", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--patience", type=float, default=30, help="seconds without a batch that are a hang")
    arguments = parser.parse_args()
    for threads in arguments.threads:
        board = Board()
        with tempfile.TemporaryDirectory(prefix="mmreplay-interrupts-") as directory:
            child = os.fork()
            if child == 0:
                os._exit(learn(Path(directory, "replay.zarr"), threads, board))
            rng = random.Random(arguments.seed)
            fault = interrupt(child, board, arguments.count, arguments.patience, rng)
        tally = f"{threads} threads: {board.interrupts[0]} interrupts, {board.batches[0]} batches checked"
        print(f"{tally}; {fault or 'no hang, and no wrong batch'}", flush=True)
        if fault:
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
