"""Pickling, fork and threads."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._format.record import TaskRecord
from tests.helpers import (
    FORK,
    assert_holds,
    assert_numbered,
    eventually,
    finish,
    linux_only,
    numbered,
    one,
    start,
)


def draw(task):
    batch = task.sample(16)
    assert_numbered(batch)
    return tuple(batch["ids"].tolist())


def test_a_pickle_holds_the_path_and_mode_only(path):
    with mr.open(path, "x", seed=0) as buffer:
        task = buffer.task("a")
        task.extend(numbered(0, 10_000))
        data = pickle.dumps((buffer, task, task.writer(2)))
        assert len(data) < 1000
        copy, task_copy, writer = pickle.loads(data)
        assert (copy.mode, writer.num_envs) == ("r+", 2)
        task_copy.add(one(10_000))
        assert_holds(task, 0, 10_001)
        assert len({draw(pickle.loads(data)[1]) for _ in range(3)} | {draw(task)}) == 4
        copy.close()
    with mr.open(path, "r") as buffer, pytest.raises(errors.ReadOnlyError):
        pickle.loads(pickle.dumps(buffer["a"])).add(one(0))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_loader_workers_all_get_data_and_never_repeat_each_other(buffer, method):
    task = buffer.task("a")
    task.extend(numbered(0, 1000))
    task.end_episode()
    with multiprocessing.get_context(method).Pool(4) as pool:
        assert len(set(pool.map(draw, [task] * 8, chunksize=1))) == 8


def test_forked_children_draw_their_own_batches(buffer):
    task = buffer.task("a")
    task.extend(numbered(0, 1000))
    draw(task)
    results = FORK.SimpleQueue()
    for child in [start(lambda: results.put(draw(task))) for _ in range(3)]:
        finish(child)
    assert len({results.get() for _ in range(3)} | {draw(task)}) == 4


def test_a_forked_child_neither_continues_nor_cuts_its_parents_episode(buffer):
    task = buffer.task("a")
    task.extend(rewards=[1, 1], terminals=[False, False])

    def child():
        task.add(rewards=10, terminals=True)
        buffer.close()

    finish(start(child))
    finish(start(buffer.close))
    task.add(rewards=1, terminals=True)
    assert task.episodes()["returns"].tolist() == [3, 10]


@pytest.mark.slow
def test_forking_while_threads_write_and_commit(path):
    done = threading.Event()

    def write():
        while not done.is_set():
            task.extend(x=np.ones((100, 500)))

    def child():
        task.add(x=np.ones(500))
        assert (task.sample(10)["x"] == 1).all()
        buffer.flush()

    with mr.open(path, sync_every=0.01) as buffer, ThreadPoolExecutor() as pool:
        task = buffer.task("a", capacity=2000, fields={"x": mr.Field(500, "float64")})
        writing = pool.submit(write)
        try:
            for _ in range(15):
                finish(start(child))
        finally:
            done.set()
        writing.result()
        assert buffer.verify() == []


def test_processes_that_create_the_same_buffer_task_and_fields_at_once(path):
    gate = FORK.Barrier(6)

    def main(number):
        gate.wait()
        with mr.open(path) as buffer:
            buffer.task("shared", capacity=100).add(x=number)
            buffer.task(f"own-{number}")

    for process in [start(main, number) for number in range(6)]:
        finish(process)
    with mr.open(path, "r") as buffer:
        assert sorted(buffer["shared"].read()["x"]) == list(range(6))
        assert sorted(buffer[name].id for name in buffer.tasks) == list(range(7))


def test_threads_write_and_sample_while_the_task_turns_over(path, tiny_chunks):
    def write(number):
        with task.writer() as writer:
            for count in range(300):
                rows = 40 if count % 10 == 0 else 1
                writer.extend(
                    a=np.full((rows, 1000), count), b=np.full(rows, count), who=np.full(rows, number)
                )

    def sample(n):
        task.wait(1)
        while not all(each.done() for each in writers):
            batch = task.sample(n)
            assert (batch["a"] == batch["b"][:, None]).all()

    with mr.open(path, sync_every=0.005) as buffer, ThreadPoolExecutor(5) as pool:
        task = buffer.task("a", capacity=200)
        writers = [pool.submit(write, number) for number in range(3)]
        for future in [pool.submit(sample, 4), pool.submit(sample, 200), *writers]:
            future.result()
        assert task.stop == 3 * (270 + 30 * 40)
        assert buffer.verify() == []


def test_closing_under_running_threads_loses_no_step(path):
    def run(call):
        count = 0
        with pytest.raises(errors.ClosedError):
            while True:
                call()
                count += 1
        return count

    for _ in range(5):
        buffer = mr.open(path)
        task = buffer.task("a", capacity=1000)
        before = task.add(x=np.ones(1000)) + 1
        with ThreadPoolExecutor() as pool:
            extends = pool.submit(run, lambda task=task: task.extend(x=np.ones((50, 1000))))
            samples = pool.submit(run, lambda task=task: task.sample(100))
            eventually(lambda task=task, before=before: task.stop > before + 500)
            buffer.close()
        samples.result()
        with mr.open(path, "r") as reader:
            assert reader["a"].stop == before + 50 * extends.result()
            assert reader.verify() == []


def test_a_signal_handler_may_flush_whatever_it_interrupts(path):
    def main():
        flushes = []

        def handler(*_):
            buffer.flush()
            flushes.append(1)
            signal.setitimer(signal.ITIMER_REAL, 0.002)

        buffer = mr.open(path)
        task = buffer.task("a", capacity=500)
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.002)
        while len(flushes) < 40:
            if task.add(one(task.stop)) % 50 == 0:
                buffer.flush()
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        assert_holds(task, max(task.stop - 500, 0), task.stop)

    finish(start(main))


def test_an_unclosed_buffer_commits_when_the_interpreter_exits(path):
    code = "import sys, mmreplay; task = mmreplay.open(sys.argv[1]).task('a'); task.add(x=1)"
    result = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, check=True)
    assert result.stderr == ""
    assert '"stop": 1' in (path / "a" / "zarr.json").read_text()


@linux_only
def test_idle_processes_let_go_of_deleted_chunks(buffer, path):
    def chunk_maps(pid):
        with open(f"/proc/{pid}/maps") as maps:
            return [line for line in maps if str(path) in line and "/c." in line]

    def deleted_maps(pid):
        return [line for line in chunk_maps(pid) if "(deleted)" in line]

    task = buffer.task("a", capacity=5000)
    task.extend(numbered(0, 5000))
    task.sample(1000)
    assert chunk_maps(os.getpid())
    bystander = start(signal.pause)
    try:
        with mr.open(path, "r") as reader:
            reader["a"].sample(1000)
            task.extend(numbered(5000, 20_000))
            buffer.flush()
            eventually(lambda: not deleted_maps(os.getpid()))
            assert not deleted_maps(bystander.pid)
            reader["a"].sample(1000)
            buffer.drop("a")
            eventually(lambda: not deleted_maps(os.getpid()))
    finally:
        bystander.kill()
        bystander.join()


def test_a_forked_childs_steps_are_committed_when_it_exits(buffer, path):
    finish(start(lambda: buffer.task("a").add(x=1)))
    assert '"stop": 1' in (path / "a" / "zarr.json").read_text()


@pytest.mark.slow
def test_forking_while_the_background_thread_reads_records(path):
    with mr.open(path, sync_every=0.001) as buffer:
        tasks = [buffer.task(str(number)) for number in range(30)]
        for number in range(25):
            for task in tasks:
                task.add(one(number))
            finish(start(lambda: draw(mr.open(path, "r")["0"])))


@pytest.mark.parametrize("same_handle", [False, True])
def test_a_finalizer_may_close_a_buffer_in_the_middle_of_a_commit(buffer, path, monkeypatch, same_handle):
    victim = buffer if same_handle else mr.open(path)
    victim.task("a").add(one(0))
    real = TaskRecord.encode
    # The garbage collector may run a __del__ at any such point.
    monkeypatch.setattr(TaskRecord, "encode", lambda record: (victim.close(), real(record))[1])
    buffer.flush()
    eventually(lambda: victim.closed)
    with mr.open(path, "r") as reader:
        assert_holds(reader["a"], 0, 1)
