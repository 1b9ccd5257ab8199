"""What several test files share."""

import importlib.util
import multiprocessing
import os
import signal
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest

import mmreplay as mr

PATIENCE_S = int(os.environ.get("MMREPLAY_TEST_PATIENCE_S", 60))
ROOT = Path(__file__).parent.parent
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it asks Linux about the process")
FORK = multiprocessing.get_context("fork")
# For `chunking`: chunks of a few rows, so that small tests cross many of them.
TINY_CHUNKS = {
    "_SMALLEST_CHUNK_BYTES": 16,
    "_UNBOUNDED_CHUNK_ROWS": 8,
    "_LEAST_REACH_ENVS": 1,
    "_SMALLEST_PACK_ROWS": 4,
}


def extra(module):
    """An optional library. Without it users' tests skip, and the project's own CI fails."""
    if os.environ.get("MMREPLAY_TEST_EXTRAS"):
        return importlib.import_module(module)
    return pytest.importorskip(module, reason=f"it needs {module}, which is an extra")


def require(module):
    """Like `extra`, for one that only another process imports."""
    if not os.environ.get("MMREPLAY_TEST_EXTRAS") and not importlib.util.find_spec(module):
        pytest.skip(f"it needs {module}", allow_module_level=True)


def numbered(start, stop, width=3):
    """Steps in which every field tells the step's number."""
    numbers = np.arange(start, stop)
    return {
        "obs": np.repeat(numbers[:, None], width, axis=1).astype(np.float32),
        "actions": numbers,
        "rewards": numbers.astype(np.float32),
    }


def noise(count, seed, width=20):
    return {"obs": np.random.default_rng(seed).standard_normal((count, width), np.float32)}


def numbered_fields(width=3, **options):
    return {
        "obs": mr.Field(width, "float32", **options),
        "actions": mr.Field((), "int64"),
        "rewards": mr.Field((), "float32"),
    }


def one(number, width=3):
    return {name: array[0] for name, array in numbered(number, number + 1, width).items()}


def assert_numbered(batch):
    """Each row is that of the step which its id names."""
    ids = batch["ids"]
    assert (batch["obs"] == ids[..., None].astype(np.float32)).all()
    assert (batch["actions"] == ids).all()
    assert (batch["rewards"] == ids.astype(np.float32)).all()


def assert_holds(task, start, stop):
    assert (task.start, task.stop, len(task)) == (start, stop, stop - start)
    batch = task.read()
    assert batch["ids"].tolist() == list(range(start, stop))
    assert_numbered(batch)
    assert_numbered(task.read(batch["ids"]))


def assert_same(found, expected, where="batch"):
    """Nested dicts of arrays are equal, in their shapes and dtypes too."""
    if isinstance(expected, dict):
        assert sorted(found) == sorted(expected), where
        for key in expected:
            assert_same(found[key], expected[key], f"{where}[{key!r}]")
    elif not _is_identical(found, expected):
        np.testing.assert_array_equal(found, expected, err_msg=where, strict=True)


def _is_identical(one, other):
    """The usual case, which NumPy's assertion is slow at."""
    is_plain = type(one) is type(other) is np.ndarray and one.dtype.kind in "biufc"
    return is_plain and (one.shape, one.dtype, one.tobytes()) == (other.shape, other.dtype, other.tobytes())


def assert_frequencies(drawn, expected):
    """The draws fit the weights in `expected`, a dict by outcome, within five standard deviations."""
    values, counts = np.unique(drawn, return_counts=True)
    found = dict(zip(values.tolist(), counts.tolist(), strict=True))
    assert found and set(found) <= {outcome for outcome, weight in expected.items() if weight > 0}
    total = sum(expected.values())
    for outcome, weight in expected.items():
        share = weight / total
        spread = (counts.sum() * share * (1 - share)) ** 0.5
        count, mean = found.get(outcome, 0), counts.sum() * share
        assert abs(count - mean) <= 5 * spread + 1, f"{outcome!r} came {count} times, not about {mean:.0f}"


def contents(path, runtime=False):
    """Every file's bytes, to show that nothing has changed."""
    files = (file for file in Path(path).rglob("*") if file.is_file())
    return {
        str(file.relative_to(path)): file.read_bytes()
        for file in files
        if runtime or "_runtime" not in file.parts
    }


def flip(file, offset):
    with open(file, "r+b") as opened:
        opened.seek(offset)
        byte = opened.read(1)[0]
        opened.seek(offset)
        opened.write(bytes([byte ^ 1]))


def unsanitized():
    """The environment for another project's program, which the sanitizers would only slow or stop."""
    return os.environ | {"LD_PRELOAD": "", "PYTHONMALLOC": "default"}


def eventually(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)


def start(function, *arguments):
    process = FORK.Process(target=function, args=arguments)
    process.start()
    return process


def finish(process, status=0):
    process.join(PATIENCE_S)
    if process.is_alive():
        process.kill()
        raise AssertionError("the process hangs")
    assert process.exitcode == status


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run_and_die(path, work):
    """Call `work(buffer)` in a process that is then killed, with no commit but those that `work` makes."""

    def main():
        buffer = mr.open(path, sync_every=3600)
        work(buffer)
        die()

    finish(start(main), -signal.SIGKILL)


def write_every_kind(task, count):
    """Two streams, with episodes that end by a flag and by `end_episode`."""
    with warnings.catch_warnings(action="ignore"), task.writer(2) as writer:  # Tiny chunks shorten the reach.
        for _ in range(count):
            rng = np.random.default_rng(task.stop)
            frames = (task.stop + np.arange(2)[:, None] + 2 * np.arange(4)).astype(np.uint8)
            images = np.broadcast_to(frames[:, :, None], (2, 4, 5))
            writer.add(
                obs={"image": images[:, :3], "state": rng.random((2, 3))},
                next_obs={"image": images[:, 1:]},
                raw=images[:, 0],
                packed=rng.integers(0, 9, (2, 20)),
                rewards=rng.random(2),
                terminals=rng.random(2) < 0.1,
            )
            writer.end_episode(rng.random(2) < 0.1)


def every_kind(buffer, mutable=True):
    """Every kind of field and of task that format 1 has. A new task with a mutable field needs format 2."""
    image = mr.Field((3, 5), "uint8", dedupe=True, stack=3, codec="zstd")
    fields = {
        "obs": {"image": image, "state": mr.Field(3, "float32")},
        "next_obs": {"image": image},
        "raw": mr.Field(5, "uint8", dedupe=True),
        "packed": mr.Field(20, "int16", codec="lz4"),
        "value": mr.Field((), "float32", default=0, mutable=mutable),
        "rewards": mr.Field((), "float32"),
        "terminals": mr.Field((), "bool"),
    }
    buffer.task("dropped")
    task = buffer.task("all", capacity=70, fields=fields, attrs={"gravity": 9.8})
    buffer.drop("dropped")
    task.prioritize(0.5)
    write_every_kind(task, 30)
    task.add_field("late", mr.Field(2, "complex64", default=1j))
    write_every_kind(task, 21)
    ids = np.arange(task.start, task.stop)
    if mutable:
        task.update(ids, value=ids)
    task.update_priorities(ids, ids % 5)
    buffer.task("odd/name", capacity=3)
    buffer.task("cleared").extend(numbered(0, 13))
    buffer["cleared"].clear()


def read_all(buffer, ids=True):
    steps = {name: buffer[name].read() for name in buffer.tasks}
    return steps if ids else {name: {**batch, "ids": len(batch["ids"])} for name, batch in steps.items()}


def nested_items(tree, prefix=""):
    """("a/b", leaf) for each leaf."""
    for key, value in tree.items():
        yield from (
            nested_items(value, f"{prefix}{key}/") if isinstance(value, dict) else [(prefix + key, value)]
        )


def import_torchrl():
    """Without its changing how every process is started."""
    method = multiprocessing.get_start_method()
    try:
        return extra("torchrl")
    finally:
        multiprocessing.set_start_method(method, force=True)


def allow_ctrl_c():
    """For `preexec_fn`. A shell starts background jobs with the signal ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
